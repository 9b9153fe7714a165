"""From a body's constraint to the tokens that it allows, without a model."""

import asyncio
import itertools
import json
import random
import re
import threading

import pytest
from msgspec.structs import replace

from cypris.errors import BadRequestError
from cypris.grammar import checker, json_schema, lark, texts, token
from cypris.offload import offload
from cypris.openai.intake import read_fields
from cypris.openai.requests import completion_request
from cypris.openai.schema import CompletionBody
from cypris.sandbox import Sandbox
from cypris.served_model import ServedModel
from cypris.text.detokenizer import detokenize
from cypris.text.prompt_builder import PromptBuilder
from cypris_proto.config import ModelConfig
from cypris_proto.engine_messages import Welcome
from cypris_proto.sampling import NEVER
from cypris_workers.checkpoint.repository import SMALL_FILES, Repository
from cypris_workers.checkpoint.text import read_text_interface
from cypris_workers.grammars.matchers import Matchers
from tests.support.gguf_files import write_gguf
from tests.support.grammars import COSTLY_TO_COMPILE, allowed_after, as_grammar
from tests.support.loaded import open_loader
from tests.support.models import SMOL, write_tiny_model

VOCAB, END = 49152, 2
PERSON = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
JSON_GBNF = r"""
# Rules may span lines.
root   ::= value
value  ::= ( array | string | "null" ) ws
array  ::= "[" ws (
    value ("," ws value)*  # Recursion.
  )? "]"
string ::= "\"" ( [^"\\] | "\\" ["\\n] )* "\""
ws     ::= | " " | "\n" [ \t]{0, 4}
"""


def text_of(source, vocab_size):
    repository = Repository(source)
    return read_text_interface(ModelConfig(model=source), repository, repository.fetch(SMALL_FILES), vocab_size)


@pytest.fixture(scope="module")
def text():
    return text_of(SMOL, VOCAB)


@pytest.fixture(scope="module")
def model(text):
    return ServedModel(Welcome(["smol"], SMOL, text, max_model_len=100, max_logprobs=20, seed=0))


@pytest.fixture(scope="module")
def matchers(text):
    return Matchers(text)


def lowered(model, /, **fields):
    return completion_request(read_fields(json.dumps({"prompt": "Hi"} | fields).encode(), CompletionBody)[0], model)


@pytest.fixture(scope="module")
def accepts(model, matchers):
    def accepts(output, **fields):
        grammar, tokens = lowered(model, **fields).sampling.grammar, model.prompts.from_text(output, add_bos=False)
        allowed = allowed_after(matchers, VOCAB, tokens, grammar)
        return isinstance(allowed, list) and END in allowed

    return accepts


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1]}', "[1]"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": PERSON}}}, '{"age": 1}', "{}"),
        ({"response_format": {"type": "json_object", "schema": PERSON}}, '{"age": 1}', "{}"),
        ({"response_format": {"type": "json_object"}, "guided_json": PERSON}, '{"age": 1}', "{}"),
        ({"response_format": {"type": "json_object"}, "guided_json": {"required": ["a"]}}, '{"a": 1}', "1"),
        ({"guided_json": json.dumps(PERSON), "guided_decoding_backend": "outlines"}, '{"age":1}', '{"age": 1.5}'),
        ({"json_schema": PERSON, "guided_json": PERSON, "grammar": ""}, '{"age": 1}', '{"age": 1} '),
        ({"guided_json": PERSON}, "{\n" + " " * 20 + '"age": 1\n}', "{\n" + " " * 21 + '"age": 1}'),
        ({"guided_json": PERSON | {"x-guidance": {"whitespace_flexible": True}}}, '{ "age": 1}', '{\n\n"age": 1}'),
        ({"guided_json": PERSON, "guided_whitespace_pattern": r"\s*"}, '{\n\n"age":1}', "{" + "\n" * 21 + '"age":1}'),
        ({"structured_outputs": {"json": PERSON, "disable_any_whitespace": True}}, '{"age":1}', '{"age": 1}'),
        ({"structured_outputs": {"json": PERSON, "whitespace_pattern": "[ ]?"}}, '{"age": 1}', '{\n"age": 1}'),
        (
            {"structured_outputs": {"json": {"items": PERSON}, "disable_additional_properties": True}},
            '[{"age": 1}]',
            '[{"age": 1, "more": 2}]',
        ),
        ({"guided_json": PERSON}, r'{"age": 1, "a\n": "x"}', r'{"age": 1, "\u0061ge": "x"}'),
        ({"guided_json": {"const": "\x1b"}}, r'"\u001b"', r'"\u001c"'),
        ({"guided_json": {"type": "array", "items": {"$ref": "#"}}}, "[[], [[]]]", "[[1]]"),
        ({"structured_outputs": {"json_object": True, "regex": None}}, "{}", "1"),
        ({"guided_regex": r"^\d+/\d+$"}, "1/2", "1/\u0662"),
        ({"structured_outputs": {"regex": 'a/ | "b"\n'}}, ' "b"\n', "a"),
        ({"guided_choice": ["", "é", 'é"\\\x7f', "<|im_end|"]}, 'é"\\\x7f', "éé"),
        ({"structured_outputs": {"choice": ["a", "ab"]}}, "a", "b"),
        ({"guided_grammar": '?start: "(" start ")" | NUMBER\n%import common.NUMBER'}, "((1.5))", "((1)"),
        ({"grammar": JSON_GBNF, "grammar_string": JSON_GBNF}, '["a b\\n", [null]]', '["a" "b"]'),
        ({"structured_outputs": {"grammar": 'root ::= "a" <|im_start|>'}}, "a<|im_start|>", "a"),
    ],
)
def test_each_spelling_constrains(accepts, fields, good, bad):
    assert accepts(good, **fields) and not accepts(bad, **fields)


@pytest.mark.parametrize(
    ("gbnf", "pattern"),
    [
        ('root ::= word "a"\nword ::= [ab]+', "[ab]+a"),
        (r'root ::= "\u0061"{2} . | [^\x61]', r"aa.|[^a]"),
        (r"root ::= [a\]-]{1,} ( | [\n] )", r"[a\]-]+\n?"),
        ('root ::= (a-b | a_b |)? "-"\na-b ::= "a"\na_b ::=\n  "b" "b"', "(a|bb)?-"),
    ],
)
def test_gbnf_without_recursion_is_its_regular_language(accepts, gbnf, pattern):
    for output in map("".join, itertools.chain(*(itertools.product("ab]-\n", repeat=length) for length in range(4)))):
        assert accepts(output, grammar=gbnf) == bool(re.fullmatch(pattern, output, re.DOTALL)), output


@pytest.mark.parametrize("empty", [None, "", {}, [], False, 0])
def test_empty_values_are_off(model, empty):
    names = "response_format structured_outputs guided_json guided_regex guided_choice guided_grammar json_schema"
    fields = dict.fromkeys([*names.split(), "grammar", "grammar_string", "guided_whitespace_pattern"], empty)
    assert lowered(model, **fields) == lowered(model, response_format={"type": "text"}) == lowered(model)
    assert not read_fields(json.dumps({"prompt": "Hi"} | fields).encode(), CompletionBody)[0].is_slow()


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_json": {"items": {"uniqueItems": True}}}, 'guided_json: these keywords are not supported: "uniqueI'),
        ({"json_schema": {"type": "string", "format": "isbn"}}, 'json_schema: the "format" isbn is not supported'),
        ({"guided_json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, 'use "anyOf"'),
        ({"guided_json": {"$ref": "other.json"}}, "must point into the schema itself"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"guided_json": json.dumps(nested(200))}, "guided_json: it is nested too deeply"),
        ({"guided_json": "{"}, "guided_json: it must be a JSON schema"),
        ({"guided_json": {"const": "a" * 2**20}}, "the limit is 1048576"),
        ({"guided_json": {"title": "a" * 2**15}, "n": 1024}, "times n are limited"),
        ({"guided_json": COSTLY_TO_COMPILE}, "guided_json: it is too costly: compiling it ran over the limit of "),
        ({"guided_json": PERSON, "guided_whitespace_pattern": "a"}, "guided_whitespace_pattern: "),
        ({"guided_json": PERSON, "guided_whitespace_pattern": "( *)*"}, "guided_whitespace_pattern: "),
        ({"guided_json": PERSON, "guided_regex": "a"}, "guided_regex: it conflicts with guided_json"),
        ({"guided_json": {"type": "array"}, "response_format": {"type": "json_object"}}, "conflicts"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "conflicts with structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag: "),
        ({"response_format": {"type": "yaml"}}, "response_format.type: "),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format.json_schema.schema: "),
        ({"guided_regex": "(?=a)"}, "look-around"),
        ({"guided_choice": [1]}, r"guided_choice\[0\]: "),
        ({"guided_grammar": "start: missing"}, 'guided_grammar: .*unknown name: "missing"'),
        ({"guided_grammar": "start: a\na[temperature=2]: /a/"}, "temperature= is not supported"),
        ({"guided_grammar": "start: <[49153]>"}, "too large"),
        ({"grammar": "root ::= other"}, "grammar: as GBNF, it has no rule 'other'"),
        ({"grammar": 'root ::= "a"\nb ::= "'}, "line 2 cannot be read"),
        ({"grammar": r'root ::= "\q"'}, "is no escape"),
        ({"grammar": r"root ::= [\uD800]"}, "is no character"),
        ({"guided_regex": "a", "use_beam_search": True, "n": 2}, "guided_regex: beam search"),
    ],
)
def test_faults_name_their_field_and_cause(model, fields, message):
    with pytest.raises(BadRequestError, match=message):
        lowered(model, **fields)


def test_a_fault_in_a_part_names_that_part(model):
    good, bad = json_schema(PERSON, "tools[0]"), json_schema({"not": {}}, "tools[1]")
    with pytest.raises(BadRequestError, match=r'tools\[1\]: .*"not"'):
        model.grammars.grammar(lark(f"start: {good} | {token(1)} {bad}", "tools", good, bad))


def test_verdicts_are_kept_and_bounded(text, monkeypatch):
    asked, grammars = [], checker.Checker(text)
    monkeypatch.setattr(checker, "KEPT_VERDICTS", 2)
    monkeypatch.setattr(Sandbox, "ask", lambda _, definition: asked.append(definition))
    for pattern in "abacab":
        grammars.grammar(texts.regex(pattern, "regex"))
    assert asked == [texts.regex(pattern, "regex").definition() for pattern in "abcb"]


@pytest.mark.parametrize("fields", [{"min_tokens": 9}, {"ignore_eos": True}, {"ban_eos_token": True}])
def test_the_end_is_held_off_only_while_the_grammar_can_go_on(model, matchers, fields):
    request = lowered(model, guided_regex="a{1,2}", **fields)
    sampling, (a,) = request.sampling, model.prompts.from_text("a", add_bos=False)
    assert not (request.ignore_eos or sampling.bans or sampling.banned_tokens)
    assert sampling.grammar.min_tokens == fields.get("min_tokens", NEVER)
    assert allowed_after(matchers, VOCAB, [a], sampling.grammar) == [a]
    assert allowed_after(matchers, VOCAB, [a]) == [END]


def test_any_end_token_that_is_not_banned_may_follow(text, matchers):
    model = ServedModel(Welcome(["smol"], SMOL, replace(text, end_tokens=[0, 1, END, VOCAB]), 100, 20, 0))
    sampling = lowered(
        model, guided_choice=[""], stop_token_ids=[7], custom_token_bans=[1], allowed_token_ids=[9]
    ).sampling
    assert allowed_after(matchers, VOCAB, [], sampling.grammar) == [0, END, 7]
    assert sampling.allowed_tokens == [0, END, 7, 9]


def test_text_never_matches_a_control_token(model, matchers):
    allowed = allowed_after(matchers, VOCAB, [], as_grammar(texts.regex("(?s:.+)", "regex"), [END]))
    assert len(allowed) > 48000 and not model.prompts.vocabulary.special.intersection(allowed)


def test_a_blank_grammar_is_off(model):
    assert lowered(model, grammar=" ", grammar_string="\n") == lowered(model)


def test_grammars_that_wait_for_a_compiler_leave_the_threads_to_other_requests(text, monkeypatch):
    grammars, compiled = checker.Checker(text), threading.Event()
    monkeypatch.setattr(Sandbox, "ask", lambda _, definition: "old" not in definition and not compiled.wait(60))

    def check(word):
        return offload(0, lambda: grammars.grammar(texts.regex(word, "regex")).name, is_slow=True)

    async def scenario():
        await check("old")
        new = asyncio.gather(*(check(f"new{number}") for number in range(50)))
        try:
            await asyncio.sleep(0)
            await asyncio.wait_for(check("old"), 30)
        finally:
            compiled.set()
        return await new

    assert asyncio.run(scenario()) == [texts.regex(f"new{number}", "regex").name for number in range(50)]


def check_random_walks(text):
    """The worker's tokens must spell, to the frontend, what the grammar asks for."""
    pattern, rng = "x( the| a|[é😀]|Then){6}", random.Random(0)
    matchers, vocabulary = Matchers(text), PromptBuilder(text).vocabulary
    for _ in range(20):
        allowed = allowed_after(matchers, text.vocab_size, [], as_grammar(texts.regex(pattern, "regex"), [0]))
        output = []
        while allowed != [0]:
            assert max(allowed) < text.vocab_size
            output.append(rng.choice(allowed))
            allowed = allowed_after(matchers, text.vocab_size, output[-1:])
        assert re.fullmatch(pattern, detokenize(vocabulary, output))


@pytest.mark.parametrize("padding", [-3, 32])
def test_tokenizers_that_are_wider_or_narrower_than_the_model(source, theirs, padding):
    check_random_walks(text_of(source, len(theirs) + padding))


def test_a_tokenizer_made_from_a_gguf_file(tmp_path):
    pieces = ["▁", "a", "t", "h", "e", "th", "▁a", "▁th", "▁the", "é"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    keys = {"model": "llama", "tokens": tokens, "scores": [-1.0] * len(tokens)}
    keys["token_type"] = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write_gguf(tmp_path / "model.gguf", write_tiny_model(tmp_path / "original"), metadata=metadata)
    check_random_walks(open_loader(path).text())
