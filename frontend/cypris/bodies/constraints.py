"""From a body's many ways to constrain its answer, to the one grammar that the output follows."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from cypris.bodies.fields import SamplingBody, StructuredOutputs
from cypris.bodies.width import NOT_WITH_BEAMS
from cypris.errors import BadRequestError
from cypris.grammar import Constraint, json_schema, texts
from cypris.grammar.schemas import WHITESPACE, bounded_whitespace, forbid_additional_properties, read_schema
from cypris.served_model import ServedModel
from cypris_proto.sampling import NEVER, Grammar

MOST_GRAMMAR_CHARACTERS = 2**25  # Over all choices, each of which brings the engine a copy.
ANY_OBJECT = {"type": "object"}


def answer_constraint(body: SamplingBody) -> Constraint | None:
    """Clients that serve many kinds of server send one constraint under several names."""
    if not body.may_constrain():
        return None
    options = body.structured_outputs or StructuredOutputs()
    if options.structural_tag:
        raise BadRequestError("structured_outputs.structural_tag", "it is not supported; use tools, or a grammar")
    given = [*_schema_constraints(body, options), *_text_constraints(body, options)]
    for other in given[1:]:
        if other.name != given[0].name:
            raise BadRequestError(other.field, f"it conflicts with {given[0].field}; give only one constraint")
    return given[0] if given else None


def checked_grammar(constraint: Constraint, body: SamplingBody, model: ServedModel, sequences: int) -> Grammar:
    if body.use_beam_search:
        raise BadRequestError(constraint.field, NOT_WITH_BEAMS)
    grammar = model.grammars.grammar(constraint)
    if len(grammar.definition) * sequences > MOST_GRAMMAR_CHARACTERS:
        problem = f"its grammar's characters times prompts times n are limited to {MOST_GRAMMAR_CHARACTERS}"
        raise BadRequestError(constraint.field, problem)
    if not (ends := sorted({*grammar.end_tokens, *body.stop_token_ids})):
        raise BadRequestError(constraint.field, "this model has no end token to follow it; give stop_token_ids")
    return replace(grammar, end_tokens=ends, min_tokens=NEVER if body.ignore_eos else min(body.min_tokens, NEVER))


def _schema_constraints(body: SamplingBody, options: StructuredOutputs) -> Iterator[Constraint]:
    given = {"guided_json": body.guided_json, "json_schema": body.json_schema, "structured_outputs.json": options.json}
    schemas = {field: read_schema(schema, field) for field, schema in given.items() if schema}
    schemas |= _response_format(body.response_format)
    if options.json_object:
        schemas["structured_outputs.json_object"] = ANY_OBJECT
    closer = {field: schema for field, schema in schemas.items() if schema != ANY_OBJECT}
    if 0 < len(closer) < len(schemas) and all(schema.get("type", "object") == "object" for schema in closer.values()):
        schemas = {field: schema | ANY_OBJECT for field, schema in closer.items()}  # JSON mode, and a schema for it.
    for field, schema in schemas.items():
        if options.disable_additional_properties:
            forbid_additional_properties(schema)
        yield json_schema(schema, field, _whitespace(body, options))


def _response_format(shape: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Its schema, by the field that holds it. llama.cpp's clients put one beside the type."""
    match shape:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"response_format.json_schema.schema": schema}
        case {"type": "json_schema" | "json_object", "schema": dict(schema)} if schema:
            return {"response_format.schema": schema}
        case {"type": "json_object"}:
            return {"response_format": ANY_OBJECT}
        case {"type": "json_schema"}:
            raise BadRequestError("response_format.json_schema.schema", "it is required, and must be an object")
    raise BadRequestError("response_format.type", "it must be text, json_object or json_schema")


def _whitespace(body: SamplingBody, options: StructuredOutputs) -> str:
    if options.disable_any_whitespace:
        return ""
    if options.whitespace_pattern is not None:
        return bounded_whitespace(options.whitespace_pattern, "structured_outputs.whitespace_pattern")
    if body.guided_whitespace_pattern is not None:
        return bounded_whitespace(body.guided_whitespace_pattern, "guided_whitespace_pattern")
    return WHITESPACE


def _text_constraints(body: SamplingBody, options: StructuredOutputs) -> Iterator[Constraint]:
    regexes = {"guided_regex": body.guided_regex, "structured_outputs.regex": options.regex}
    choices = {"guided_choice": body.guided_choice, "structured_outputs.choice": options.choice}
    grammars = {"guided_grammar": body.guided_grammar, "structured_outputs.grammar": options.grammar}
    grammars |= {"grammar": body.grammar, "grammar_string": body.grammar_string}
    yield from (texts.regex(pattern, field) for field, pattern in regexes.items() if pattern)
    yield from (texts.choice(listed, field) for field, listed in choices.items() if listed)
    yield from (texts.grammar(source, field) for field, source in grammars.items() if source and source.strip())
