"""Speculation: which requests get drafts, and how many."""
