"""Several ranks: how they connect, what they exchange, and which share of the model each holds."""
