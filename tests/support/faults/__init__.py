"""The variables for `sitecustomize.py`, to give to a service."""

from pathlib import Path


def poison(who, token, action="crash"):
    return {"PYTHONPATH": str(Path(__file__).parent), "POISON": f"{who} {token} {action}"}
