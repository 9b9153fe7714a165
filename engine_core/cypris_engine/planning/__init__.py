"""The parts of the memory plan, and the process behind `cypris plan`."""
