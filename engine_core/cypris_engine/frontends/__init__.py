"""The core's dealings with frontends: their connections, what it tells them, and what they leave with it."""
