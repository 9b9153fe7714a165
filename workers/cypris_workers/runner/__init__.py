"""Runs steps. Read `runner.py` first.

`interfaces.py` has what it asks of each feature, `assembly.py` builds its parts, and `start.py` gets them ready.
"""
