"""Makes the tiny model say what a test wants, through a request's own fields."""

import json

# A template that knows tools and thinking, in the manner of Qwen3's.
TEMPLATE = """
{%- if tools %}[tools]{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}
Call as <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>{% endif %}
{%- for message in messages %}[{{ message.role }}]
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}[assistant]{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}
""".strip()
END = 1


def saying(server, text, headers=None):
    """The fields. Each token is banned but where the text has it."""
    tokens = [*server.send("/v1/tokenize", {"prompt": text, "add_special_tokens": False}, headers)[2]["tokens"], END]
    ranges, free_from = [], dict.fromkeys(tokens, 0)
    for position, token in enumerate(tokens):
        ranges.append([[token], free_from[token], position - free_from[token]])
        free_from[token] = position + 1
    ranges += [[[token], start, len(tokens)] for token, start in free_from.items()]
    return {"allowed_token_ids": list(free_from), "token_ban_ranges": ranges}


def written_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def named_events(stream):
    """The data of a stream's events, without pings."""
    events = []
    for lines in (event.split("\n") for event in stream.split("\n\n") if event and not event.startswith(":")):
        events.append(json.loads(lines[1].removeprefix("data: ")))
        assert lines[0] == f"event: {events[-1]['type']}"
    return [event for event in events if event["type"] != "ping"]
