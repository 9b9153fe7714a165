"""The memory plan, and the process behind `cypris plan`."""
