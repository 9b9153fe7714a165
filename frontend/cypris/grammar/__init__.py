"""Constraints on a request's output. They compose into the one llguidance grammar that reaches the worker."""

from cypris.grammar.checker import Checker
from cypris.grammar.constraint import Constraint, lark, literal, token
from cypris.grammar.schemas import json_schema

__all__ = ["Checker", "Constraint", "json_schema", "lark", "literal", "token"]
