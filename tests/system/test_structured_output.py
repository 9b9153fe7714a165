"""Constraints through the real processes, with jsonschema and Python's own parsers as the judges."""

import contextlib
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from cypris import LLM, GuidedDecodingParams, SamplingParams, StructuredOutputsParams
from cypris.bench.workloads import WORKLOADS, scripts
from cypris_workers.random_checkpoint.tokenizer import make_tokens
from tests.support.grammars import COSTLY_TO_FOLLOW
from tests.support.models import SMOL, VOCAB
from tests.support.server import CYPRIS, Server, assert_nothing_is_left, eventually
from tests.support.sillytavern import generate, request_body

TOKENS = make_tokens(VOCAB)
PHONE = r"\d{3}-\d{4}"
BLANKS = {TOKENS.index(blank): 100 for blank in "ĠĊĉ"}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


PET = Pet.model_json_schema()


@pytest.fixture(scope="module")
def server(tiny):
    with Server("run", tiny, "--dtype", "float32") as started:
        yield started
        tree = started.tree()
        started.press_control_c()
        assert_nothing_is_left(started, tree)


def one(server, **fields):
    return server.complete("Hello", **{"max_tokens": 300, "seed": 0} | fields).choices[0]


def test_the_sdk_parses_a_reply_whole_and_streamed(server):
    asked = {"model": server.model, "messages": [{"role": "user", "content": "A pet"}], "seed": 0}
    whole = server.client.chat.completions.parse(**asked, response_format=Pet).choices[0]
    assert isinstance(whole.message.parsed, Pet) and whole.finish_reason == "stop"
    with server.client.chat.completions.stream(**asked, response_format=Pet) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.message.parsed


def test_a_model_that_favours_blanks_still_finishes(server):
    choice = one(server, guided_json=PET, logit_bias=BLANKS)
    assert Pet.model_validate_json(choice.text) and choice.finish_reason == "stop"
    assert 0 < max(map(len, re.findall(r"\s+", choice.text))) <= 21


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3},
        {"n": 2, "best_of": 4},
        {"min_tokens": 50},
        {"ignore_eos": True},
        {"logit_bias": {1: 100, TOKENS.index("a"): 100}},
        {"logit_bias": {1: -100}},
        {"prompt_logprobs": 1, "logprobs": 2},
        {"allowed_token_ids": [TOKENS.index(each) for each in "12-a"]},
        {"mirostat_mode": 2, "mirostat_tau": 3, "xtc_probability": 1, "dry_multiplier": 1, "top_k": 2},
    ],
)
def test_other_settings_leave_the_output_whole(server, fields):
    choices = server.complete(["Hello", "Bye"], guided_regex=PHONE, seed=0, **fields).choices
    assert len(choices) == 2 * fields.get("n", 1)
    assert all(re.fullmatch(PHONE, choice.text) and choice.finish_reason == "stop" for choice in choices)


def test_min_tokens_holds_off_an_end_that_the_grammar_allows(server):
    assert len(one(server, guided_regex="a+", logit_bias={1: 100}, min_tokens=5).text) == 5


def test_a_ban_on_repeats_gives_way_where_the_grammar_leaves_nothing_else(server):
    assert one(server, guided_choice=["aaa"], no_repeat_ngram_size=1).text == "aaa"


def test_limits_and_stops_cut_the_output_and_say_so(server):
    cut = one(server, guided_choice=["abc-def"], max_tokens=2)
    assert (cut.text, cut.finish_reason) == ("ab", "length")
    for fields, reason in [({"stop": "-d"}, "-d"), ({"stop_token_ids": [TOKENS.index("-")]}, TOKENS.index("-"))]:
        cut = one(server, guided_choice=["abc-def"], **fields)
        assert (cut.text, cut.finish_reason, cut.stop_reason) == ("abc", "stop", reason)


def test_a_banned_phrase_is_avoided_within_the_grammar_or_else_refused(server):
    favoured = {"logit_bias": {TOKENS.index("a"): 100, TOKENS.index("Ġaaaa"): 50, TOKENS.index("b"): 25}}
    text = one(server, guided_regex="( aaaa){2}[ab]{3}-", banned_strings=["aaaaa"], **favoured).text
    assert text == " aaaa aaaabaa-"
    for phrase in ("bc", "aab"):
        with pytest.raises(openai.BadRequestError, match="grammar"):
            one(server, guided_choice=[" aaaabc"], banned_strings=[phrase])


@pytest.mark.parametrize("stream", [False, True])
def test_a_phrase_that_the_frontend_finds_unavoidable_fails_the_request(server, stream):
    """There are more words than retries, so the refusal comes when the choice has no request open."""
    words = list(range(258, 298))
    spelled = [server.send("/detokenize", {"tokens": [258, word]})[2]["prompt"] for word in words]
    fields = {"allowed_token_ids": words, "logit_bias": {258: 100}, "bad_words": spelled}
    with pytest.raises(openai.APIError, match="the grammar leaves no way around"):
        list(server.complete("Hi", guided_regex="( [a-z]{4}){3}", stream=stream, **fields))


def test_a_grammar_that_is_costly_to_follow_is_the_requests_own_fault(server):
    with pytest.raises(openai.BadRequestError, match="too costly to follow"):
        one(server, guided_grammar=COSTLY_TO_FOLLOW)
    assert one(server, guided_choice=["fine"]).text == "fine"


@contextlib.contextmanager
def stopped(server, module):
    """A stopped process stands for one that takes long."""
    with contextlib.ExitStack() as stack:
        for process in server.running(module):
            process.suspend()
            stack.callback(process.resume)
        yield


def test_nobody_waits_for_the_frontend_to_compile_anothers_grammar(server):
    one(server, guided_choice=["old"])
    with ThreadPoolExecutor() as background, stopped(server, "cypris.grammar.checking_process"):
        new = [background.submit(one, server, guided_choice=[word]) for word in ("new", "newer")]
        assert one(server, guided_choice=["old"]).text == "old"
        assert next(as_completed(new)).result().text in ("new", "newer")  # The other has the stopped process.
    assert [each.result().text for each in new] == ["new", "newer"]


def test_no_step_waits_for_the_worker_to_compile_a_grammar(server):
    one(server, guided_choice=["old"])
    one(server, max_tokens=1)  # After this, no surplus step of the last request is under way.
    with stopped(server, "cypris_workers.grammars"):
        kept, left = (server.complete("Hi", guided_choice=[word], stream=True) for word in ("kept", "left"))
        assert one(server, ignore_eos=True, max_tokens=50).finish_reason == "length"
        eventually(lambda: server.metric("num_requests_waiting") == 2)
        left.close()
    assert "".join(chunk.choices[0].text for chunk in kept) == "kept"


def test_kobold_and_sillytavern_send_gbnf(server):
    gbnf = 'root ::= ("yes" | "no") "."'
    status, _, reply = server.send("/api/v1/generate", {"prompt": "Hello", "grammar": gbnf})
    assert (status, reply["results"][0]["text"] in ("yes.", "no.")) == (200, True)
    body = request_body("aphrodite", server.model, "Hello", stream=True) | {"guided_grammar": gbnf, "grammar": gbnf}
    assert generate(server, body)[0] in (["yes."], ["no."])


def test_the_benchmarks_schema_keeps_a_random_model_writing(server):
    body = scripts(WORKLOADS["chat-schema"], [server.model], "seed")[0][0]
    _, _, reply = server.send("/v1/completions", body | {"prompt": [5], "stream": False, "max_tokens": 448})
    assert reply["usage"]["completion_tokens"] == 448 and '"active"' in reply["choices"][0]["text"]


def test_the_llm_class_takes_every_spelling(tiny):
    def params(**fields):
        return SamplingParams(max_tokens=300, seed=0, **fields)

    with LLM(tiny, device="cpu") as llm:
        spellings = [
            params(structured_outputs=StructuredOutputsParams(json=Pet)),
            params(guided_decoding=GuidedDecodingParams(json=PET, backend="outlines")),
            params(guided_json=json.dumps(PET), guided_regex=""),
        ]
        results = llm.generate(["Hello"] * 3, spellings) + llm.chat([{"role": "user", "content": "Hi"}], spellings[0])
        results += llm.generate("Hello", params(), guided_options_request={"guided_json": Pet})
        assert all(Pet.model_validate_json(result.outputs[0].text) for result in results)
        with pytest.raises(ValueError, match=r'prompt 0: guided_json: .*"not"'):
            llm.generate("Hello", params(guided_json={"not": {}}))


@pytest.mark.slow
def test_a_batch_has_constraints_and_a_bad_one_fails_alone(tiny, tmp_path):
    bodies = [{"prompt": "Hello", "guided_regex": pattern} for pattern in ("(", PHONE)]
    lines = [{"custom_id": str(at), "url": "/v1/completions", "body": body} for at, body in enumerate(bodies)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    subprocess.run([*CYPRIS, "run-batch", tiny, "-i", "in", "-o", "out", "--device", "cpu"], cwd=tmp_path, timeout=300)
    bad, good = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert "guided_regex" in bad["error"]["message"]
    assert re.fullmatch(PHONE, good["response"]["body"]["choices"][0]["text"])


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD, SMALL = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": -9, "maximum": 99}
SCHEMAS = [
    PET,
    record(name=WORD, alive={"type": "boolean"}),
    record(inner=record(x=SMALL), nothing={"type": "null"}),
    {"type": "object", "properties": {"a": SMALL, "b": WORD}, "required": ["b"], "additionalProperties": False},
    {"type": "object", "patternProperties": {"^[a-c]$": SMALL}, "additionalProperties": False, "maxProperties": 2},
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    {"type": "integer", "exclusiveMinimum": 100, "maximum": 999, "multipleOf": 7},
    {"type": "number", "minimum": -2, "exclusiveMaximum": 2, "multipleOf": 0.25},
    {"type": ["string", "null"], "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "pattern": '^[é😀"\\\\]{3}$'},
    {"type": "string", "format": "date", "pattern": "^2024"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["a\nb", 1.5, None, {"k": [True]}]},
    record(version={"const": "<|im_end|>"}),
    {"anyOf": [SMALL, record(word=WORD)]},
    {"oneOf": [record(kind={"const": "a"}, n=SMALL), record(kind={"const": "b"}, s=WORD)]},
    {"allOf": [SMALL, {"minimum": 50}]},
    record(first={"$ref": "#/$defs/count"}, second={"$ref": "#/$defs/count"}) | {"$defs": {"count": SMALL}},
]


@pytest.mark.slow
def test_200_samples_of_a_real_model_all_validate():
    asking = [{"role": "system", "content": "Reply in JSON."}]

    def sample(schema):
        shape = {"type": "json_schema", "json_schema": {"name": "value", "schema": schema}}
        return server.chat(asking, response_format=shape, n=10, seed=0, temperature=1, max_tokens=450).choices

    with Server("run", SMOL, "--dtype", "float32", "--max-model-len", 512) as server, ThreadPoolExecutor(3) as users:
        samples = list(users.map(sample, SCHEMAS))
    assert sum(map(len, samples)) == 200
    for schema, choices in zip(SCHEMAS, samples, strict=True):
        for choice in choices:
            assert choice.finish_reason == "stop"
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())
    assert len({choice.message.content for choices in samples for choice in choices}) > 100
