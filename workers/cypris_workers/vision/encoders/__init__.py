"""The families' towers. Only the one that is served is imported."""
