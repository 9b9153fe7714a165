"""Terminal clients for a running server."""
