"""The workers' processes: their queues, and what happens when one stalls or dies."""
