"""Ranks on a Ray cluster. Ray places one relay on each node and ends it with the core; all else goes our own way."""
