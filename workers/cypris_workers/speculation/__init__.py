"""Drafters: they guess the next tokens of some rows, which the step then verifies."""
