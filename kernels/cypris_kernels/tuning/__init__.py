"""Measures tiles on the card at hand and rewrites its part of the tile table: `make tiles`."""
