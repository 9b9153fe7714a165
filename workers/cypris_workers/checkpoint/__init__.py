"""From files on disk or on the hub to a config, a text interface and weights."""
