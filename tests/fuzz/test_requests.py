"""A body becomes a request that the core admits, or is refused with a 4xx."""

import contextlib
import io
import json
import time

import msgspec
import pytest

from cypris.anthropic import requests as anthropic
from cypris.anthropic.schema import MessagesBody
from cypris.bodies.decoding import decode_fields
from cypris.bodies.fields import LONGEST_GRAMMAR
from cypris.errors import ApiError, BadRequestError
from cypris.grammar import texts
from cypris.images.decoding import UnreadableError, file_of
from cypris.kobold.requests import kobold_request
from cypris.offline.batch.ledger import Ledger, Line
from cypris.offline.batch.lines import Envelope, numbered_lines
from cypris.offline.batch.results import Results, failure, result_id, success
from cypris.openai.intake import read_fields
from cypris.openai.requests import chat_request, completion_request
from cypris.openai.schema import ChatBody, CompletionBody
from cypris.responses import requests as responses
from cypris.responses.schema import ResponsesBody
from cypris.responses.tools import Toolbox
from cypris.translation.body import read_translated
from cypris.translation.chat import Chat as Translation
from cypris_engine.admission import find_fault
from cypris_proto.description import Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.errors import StartupError
from tests.fuzz import samples
from tests.fuzz.mutation import UNUSUAL, VALUES, damaged_bytes, damaged_text, damaged_tree, rounds, survives
from tests.support.chats import Chat
from tests.support.scripted import TEMPLATE

SIZES = Sizes(max_model_len=2**20, rows=1, step_tokens=16, page_size=16, pages=1)
KEYS = [*samples.KEYWORDS, *ChatBody.__struct_fields__]
XML_TEMPLATE = "{# <tool_call> <function= #}" + TEMPLATE


def completion(raw, model):
    return completion_request(read_fields(raw, CompletionBody)[0], model)


def chat(raw, model):
    return chat_request(read_fields(raw, ChatBody)[0], model)


def messages(raw, model):
    body, ignored = read_translated(raw, MessagesBody)
    return chat_request(anthropic.translate(body, Translation(ignored, {}, model.abilities)), model)


def response(raw, model):
    body, ignored = read_translated(raw, ResponsesBody)
    translation = Translation(ignored, {}, model.abilities)
    return chat_request(responses.translate(body, [], body.items(), translation, Toolbox(translation)), model)


def kobold(raw, model):
    return kobold_request(decode_fields(raw), model, [])[0]


@pytest.fixture(scope="module")
def models():
    with Chat(TEMPLATE) as in_json, Chat(XML_TEMPLATE) as in_xml:
        yield in_json.model, in_xml.model


def is_admitted(read, raw, model):
    with survives(raw, BadRequestError):
        request = read(raw, model)
        spec = TokenRequest(0, [0], 1, 1, request.sampling)
        spec.stop_tokens = request.sampling.grammar.end_tokens if request.sampling.grammar else []
        spec.sampling = msgspec.structs.replace(spec.sampling, seed=0)  # Each choice gets its own.
        spec = msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=TokenRequest)
        assert find_fault(spec, SIZES, model.prompts.vocab_size, model.max_logprobs) is None
        return True
    return False


@pytest.mark.parametrize(
    ("read", "sample"),
    [
        (completion, samples.COMPLETION),
        (kobold, samples.KOBOLD),
        pytest.param(chat, samples.CHAT, marks=pytest.mark.slow),
        pytest.param(messages, samples.MESSAGES, marks=pytest.mark.slow),
        pytest.param(response, samples.RESPONSES, marks=pytest.mark.slow),
    ],
    ids=["completion", "kobold", "chat", "messages", "response"],
)
def test_bodies(models, read, sample):
    assert is_admitted(read, json.dumps(sample).encode(), models[0])
    admitted = 0
    for rng in rounds(200):
        raw = json.dumps(damaged_tree(rng, sample, VALUES + UNUSUAL, KEYS)).encode()
        admitted += is_admitted(read, damaged_bytes(rng, raw) if rng.random() < 0.05 else raw, rng.choice(models))
    assert admitted > 20


@pytest.mark.parametrize(
    ("field", "source"),
    [
        ("grammar", samples.GBNF),
        ("grammar", samples.LARK + "%import common.LETTER\n"),
        ("guided_regex", samples.REGEX),
        ("guided_json", json.dumps(samples.SCHEMA)),
    ],
    ids=["gbnf", "lark", "regex", "schema"],
)
def test_constraints(models, field, source):
    def is_taken(source):
        return is_admitted(completion, json.dumps({"prompt": "a", field: source}).encode(), models[0])

    assert is_taken(source)
    assert sum(is_taken(damaged_text(rng, source, ["::=", "root", "{2,1}", "\\U"])) for rng in rounds(80)) > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opening", "part", "closing"),
    [
        ("root ::= [", "a", "]"),
        ("root ::= ", '"a" ', ""),
        ("root ::= ", "<a", ""),
        ("a[", "stop ", ""),
        ("", "a[\n", ""),
    ],
)
def test_the_longest_grammar_is_read_in_linear_time(opening, part, closing):
    def seconds_for(length):
        started = time.thread_time()
        with contextlib.suppress(BadRequestError):
            texts.grammar(opening + part * (length // len(part)) + closing, "grammar")
        return time.thread_time() - started

    assert seconds_for(LONGEST_GRAMMAR) < 0.2 + 3 * 16 * seconds_for(LONGEST_GRAMMAR // 16)


@pytest.mark.slow
def test_schemas_of_answers_and_of_strict_tools(models):
    admitted = 0
    for rng in rounds(200):
        schema = damaged_tree(rng, samples.SCHEMA, keys=samples.KEYWORDS)
        tool = {"function": samples.FUNCTION | {"parameters": schema, "strict": rng.random() < 0.7}}
        answer = {"structured_outputs": {"json": schema, "disable_additional_properties": True}}
        fields = answer if rng.random() < 0.3 else {"tools": [tool], "tool_choice": "required"}
        admitted += is_admitted(chat, json.dumps({"messages": samples.ASK} | fields).encode(), rng.choice(models))
    assert admitted > 20


def test_batch_files():
    bodies = {"completions": samples.COMPLETION, "chat/completions": samples.CHAT, "embeddings": {"input": ["a", [1]]}}
    lines = [{"custom_id": url, "method": "POST", "url": f"/v1/{url}", "body": body} for url, body in bodies.items()]
    read = 0
    for rng in rounds(150):
        text = "\n".join(json.dumps(damaged_tree(rng, line, VALUES + UNUSUAL, KEYS)) for line in lines)
        file = damaged_bytes(rng, text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32-be"])))
        with survives(file):
            for _, line in numbered_lines(io.BufferedReader(io.BytesIO(file))):
                with survives(line, ApiError):
                    envelope = Envelope(line)
                    read += bool(envelope.custom_id().encode() and envelope.request())
    assert read > 20


def test_the_results_of_an_earlier_batch(tmp_path):
    first, second = (Line(number, result_id("model", b"%d" % number), str(number)) for number in (1, 2))
    file, resumed = b"%b\n%b\n" % (success(first, {"id": "a"}), failure(second, BadRequestError("n", "no"))), 0
    for rng in rounds(100):
        (path := tmp_path / "results").write_bytes(contents := damaged_bytes(rng, file))
        with survives(contents, StartupError), contextlib.closing(Ledger()) as ledger:
            for line in (first, second):
                ledger.add(line, b"", refused=False)
            with contextlib.closing(Results(str(path), ledger, tmp_path.stat())) as results:
                results.recall(with_errors=True)
                resumed += 1
    assert resumed > 3


def test_data_urls():
    for rng in rounds(300):
        url = damaged_text(rng, "data:image/png;base64,iVBORw0K%2BGgo_-AAA==", ["base64", "%", "%f"]).encode()
        with survives(url, UnreadableError):
            assert len(file_of(url)) <= len(url)
