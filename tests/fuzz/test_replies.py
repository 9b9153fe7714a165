"""What reads a model's output takes any, and gives the same however it is cut."""

import json

import pytest

from cypris.calls import formats
from cypris.calls.parser import Parser
from cypris.calls.pieces import gather
from cypris.calls.tools import Layout, Tool, ToolUse
from cypris.calls.xml_values import branches
from cypris.responses.tools import InputReader
from cypris.text.detokenizer import Detokenizer
from cypris.text.phrases import BannedPhrases, Hit, Progress
from cypris.text.stops import StopMatcher
from tests.fuzz.mutation import cut, damaged_text, damaged_tree, rounds, survives
from tests.fuzz.samples import KEYWORDS, SCHEMA
from tests.support.chats import CALLS, MARKERS, Chat

FORMATS = formats.CALL_FORMATS["auto"]
WORDS = [*MARKERS, "<parameter=days>", "</parameter>", "</function>", "to=functions.weather", '"name": ', "```", "True"]


class Spellings(dict):
    """A vocabulary in which tokens begin and end within characters."""

    special, strips_first_space = frozenset(), False

    def containing(self, text):
        return [token for token, spelling in self.items() if text in spelling]


def written(calls, form):
    texts = []
    for name, arguments in CALLS:
        members = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        texts.append((members if form.body == "xml" else json.dumps(arguments)).join(form.around(name)))
    thinking = calls.channels or formats.THINK_TAGS
    return f"{thinking.opener}Hm.\n{thinking.closer}{form.begin}{form.between.join(texts)}{form.end}"


def layout_of(calls, parameters=SCHEMA, required=False, opening="start", **options):
    tools = {name: Tool(name, "", parameters, False, "tools") for name, _ in CALLS}
    use = ToolUse(list(tools.values()), tools, required)
    return Layout(calls.channels or formats.THINK_TAGS, opening, calls, use, **options)


def parse(layout, texts):
    parser = Parser(layout)
    reply = gather([piece for text in texts for piece in parser.push(text)] + parser.push("", last=True))
    return reply.reasoning, reply.answer, [(call.name, call.arguments, call.finished) for call in reply.calls]


@pytest.mark.parametrize("calls", FORMATS, ids=range(len(FORMATS)))
def test_calls_and_thinking(calls):
    finished = 0
    for rng in rounds(60):
        text = damaged_text(rng, written(calls, rng.choice(calls.forms)), WORDS)
        parameters = damaged_tree(rng, SCHEMA, keys=KEYWORDS) if calls is formats.QWEN_XML else SCHEMA
        opening, most = rng.choice(["start"] * 4 + ["thinking", "answer"]), rng.choice([None, None, 1])
        required, continues, constrained = (rng.random() < 0.2 for _ in range(3))
        layout = layout_of(
            calls, parameters, required, opening, most_calls=most, continues=continues, constrained=constrained
        )
        with survives((text, layout)):
            whole = parse(layout, [text])
            assert parse(layout, cut(rng, text)) == whole
            arguments = [json.loads(arguments) for _, arguments, is_finished in whole[2] if is_finished]
            assert all(isinstance(each, dict) for each in arguments)
            json.dumps([whole, arguments], ensure_ascii=False, allow_nan=False).encode()
            finished += len(arguments)
    assert finished > 10


@pytest.mark.slow
@pytest.mark.parametrize("calls", FORMATS, ids=range(len(FORMATS)))
def test_a_model_that_repeats_itself_costs_no_more_for_each_token(calls):
    for rng in rounds(8):
        text = written(calls, rng.choice(calls.forms))
        start = rng.randrange(len(text))
        piece = rng.choice([text[start : start + rng.randint(1, 30)], text[max(0, start - 60) : start], "\n", "{"])
        with survives((text[:start], piece)):
            parse(layout_of(calls), [text[:start], *[piece] * 3000])


@pytest.mark.parametrize(
    "schema",
    [{"type": ["string"] * 1000, **dict.fromkeys(map(str, range(1000)))}, {"anyOf": [*[{}] * 999, {"$ref": "#/a"}]}],
    ids=["types", "recursion"],
)
def test_an_arguments_schema_does_not_multiply(schema):
    assert len(json.dumps(branches(schema, {"a": schema}))) < 3 * len(json.dumps(schema))


def test_a_custom_tools_input():
    for rng in rounds(300):
        text = damaged_text(rng, json.dumps({"input": 'é"\\\n😀 a'}, ensure_ascii=rng.random() < 0.5))
        with survives(text):
            assert "".join(map(InputReader().push, cut(rng, text))) == InputReader().push(text)


def test_stops_are_found_where_a_plain_search_finds_them():
    for rng in rounds(500):
        text, *stops = ("".join(rng.choices("ab😀", k=length)) for length in (20, *rng.choices(range(1, 7), k=3)))
        include, shown, found = rng.random() < 0.5, "", None
        with survives((text, stops)):
            matcher = StopMatcher(stops, include=include)
            for piece in cut(rng, text):
                more, found = matcher.push(piece)
                shown += more
                if found:
                    break
            places = [(text.index(stop) + len(stop), text.index(stop), stop) for stop in stops if stop in text]
            end, start, stop = min(places, default=(len(text), len(text), None))
            assert (shown + matcher.flush(), found) == (text[: end if include else start], stop)


def test_any_tokens_decode_as_their_bytes_do():
    with Chat("") as chat:
        vocabulary = chat.model.prompts.vocabulary
        for rng in rounds(300):
            tokens = chat.encode("aé€😀<think>" * 2)
            tokens = [rng.randrange(len(MARKERS) + 270) if rng.random() < 0.2 else token for token in tokens]
            with survives(tokens):
                detokenizer = Detokenizer(vocabulary, skip_special=False)
                text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
                assert text == b"".join(vocabulary[token] for token in tokens).decode(errors="replace")


def test_a_banned_string_is_hit_by_the_token_that_completes_it():
    for rng in rounds(300):
        text, *strings = ("".join(rng.choices("a é😀", k=length)) for length in (20, *rng.choices(range(1, 6), k=2)))
        spellings = Spellings(enumerate(cut(rng, text.encode())))
        with survives((spellings, strings)):
            phrases, progress, seen = BannedPhrases(spellings, tuple(strings), ()), Progress(), b""
            for token, spelling in spellings.items():
                seen += spelling
                progress = phrases.step(progress, token, skip_special=True)
                assert isinstance(progress, Hit) == any(string.encode() in seen for string in strings)
                if isinstance(progress, Hit):
                    break
