"""The error that ends a start-up without a traceback."""


class StartupError(Exception):
    """Something the operator can fix. The message names the cause and, where there is one, the remedy."""
