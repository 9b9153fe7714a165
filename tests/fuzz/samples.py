"""Valid inputs that use most of what their parsers know."""

import json

from tests.support.chats import ASK, CALLS, PLACE, called

KEYWORDS = """
    type properties required items prefixItems enum const anyOf oneOf allOf $ref $defs minLength maxLength pattern
    minimum maximum multipleOf minItems additionalProperties patternProperties format x-guidance
""".split()  # noqa: SIM905
SCHEMA = PLACE | {
    "properties": PLACE["properties"]
    | {
        "days": {"anyOf": [{"$ref": "#/$defs/day"}, {"type": ["number", "null"]}]},
        "metric": {"oneOf": [{"type": "boolean"}, {"const": "both"}]},
        "unit": {"type": "string", "enum": ["C", "F"]},
    },
    "$defs": {"day": {"type": "string", "pattern": "^[A-Z][a-z]{2}$"}},
}
GBNF = r"""# A list.
root ::= "[" (item ("," ws item){0,3})? "]" | <[1]>
item ::= [^"\\\x00-\x1f]+ | "\u00e9\n" . | root
ws ::= [ \t]*
"""
LARK = 'start: "a" WORD~1..3 [tail] -> one\n  | /[0-9]+/i\ntail: ("x".."z" | "\\n"i)+ // Its end.\nWORD: LETTER{2,}\n'
REGEX = r"(?i)(\d{1,3}\.){3}[a-f/]+|\w*?\s"

SAMPLERS = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 3, "stop": ["\n"], "min_tokens": 1}
SAMPLERS |= {"logit_bias": {"5": 2.5}, "custom_token_bans": "7,8", "token_ban_ranges": [[[9], 0, 2]], "skew": 1.0}
SAMPLERS |= {"dry_multiplier": 0.8, "dry_sequence_breakers": '["\\n", ":"]', "dry_range": 9, "bad_words": ["no"]}
SAMPLERS |= {"sampler_order": [6, 0, 1, 3, 4, 2, 5], "dynatemp_min": 0.5, "dynatemp_max": 1.5, "stop_token_ids": [4]}

FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": SCHEMA, "strict": False}
TEXT = [{"type": "text", "text": "Hello <think>"}]
COMPLETION = {"prompt": ["a", [5, 6]], "max_tokens": 4, "n": 2, "logprobs": 2, "echo": True, **SAMPLERS}
CHAT = {
    "messages": [{"role": "system", "content": TEXT}, *ASK, *called(CALLS[1:], reasoning_content="Hm.")],
    "tools": [{"type": "function", "function": FUNCTION}, {"type": "custom", "custom": {"name": "run"}}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "weather"}]}},
    "chat_template_kwargs": {"enable_thinking": True},
    "documents": [{"title": "a", "text": "b"}],
}
MESSAGES = {
    "system": TEXT,
    "messages": [
        {"role": "user", "content": [{"type": "document", "title": "a", "source": {"type": "text", "data": "b"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "Y3lwcmlzSG0u"},
                {"type": "tool_use", "id": "a", "name": "weather", "input": CALLS[1][1]},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": TEXT, "is_error": True}]},
    ],
    "tools": [{"type": "custom", "name": "weather", "input_schema": PLACE}],
    "tool_choice": {"type": "tool", "name": "weather"},
    "thinking": {"type": "enabled", "budget_tokens": 9},
    "stop_sequences": ["\n"],
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "user", "content": TEXT},
        {"type": "reasoning", "summary": TEXT, "encrypted_content": "Y3lwcmlzSG0u"},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": json.dumps(CALLS[1][1])},
        {"type": "function_call_output", "call_id": "a", "output": TEXT},
    ],
    "tools": [
        {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "weather", "parameters": PLACE}]},
        {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": "lark", "definition": LARK}},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "run"}]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}},
}
KOBOLD = {"prompt": "a", "memory": "b", "max_length": 4, "max_context_length": 64, "rep_pen": 1.1, **SAMPLERS}
KOBOLD |= {"dynatemp_range": 0.5, "stop_sequence": ["x"], "banned_tokens": ["y"], "mirostat": 0, "genkey": "k"}
