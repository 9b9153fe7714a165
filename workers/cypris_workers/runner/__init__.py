"""Runs steps: the rows on the device, the step inputs, graphs, sampling and scores."""
