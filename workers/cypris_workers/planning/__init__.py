"""The workers' side of `cypris plan`."""
