"""`make cluster` and `make down`: an engine, three frontends, nginx and Prometheus, with no containers."""
