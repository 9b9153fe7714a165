"""The HTTP server that every API dialect is mounted on."""
