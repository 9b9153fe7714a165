"""The routes for models that pool, against an engine that the test plays."""

import asyncio
import base64
import contextlib
import itertools
import json
import math
import string
from array import array

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from cypris.embeddings import run
from cypris.embeddings.request import PoolingRequest, Texts
from cypris.embeddings.tokenizing import Tokenizing
from cypris.http.app import build_app
from cypris.served_model import ServedModel
from cypris_proto import engine_messages as messages
from cypris_proto.config import HttpConfig
from cypris_proto.description import Abilities, TextInterface, TokenizerFiles
from cypris_proto.pooling import PoolingInterface
from tests.support.scripted_engine import frontend

CLS, SEP, LONGEST = 1, 2, 12
FRAMES = {
    "bert": processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS)),
    "roberta": processors.RobertaProcessing(("[SEP]", SEP), ("[CLS]", CLS)),
    "decoder": processors.TemplateProcessing("$A [SEP]", "$A $B:1 [SEP]:1", [("[SEP]", SEP)]),
    "bare": processors.ByteLevel(),
}


def make_tokenizer(frame="bert"):
    words = ["[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.post_processor = pre_tokenizers.WhitespaceSplit(), FRAMES[frame]
    tokenizer.add_special_tokens(words[:3])
    return tokenizer


def welcome(frame="bert", **settings):
    text = TextInterface(29, TokenizerFiles(make_tokenizer(frame).to_str().encode(), {}, None, None), [], {})
    usual = {"task": "embed", "width": 3, "is_encoder": True, "reads_last_token": False, "longest": LONGEST}
    abilities = Abilities(generates=False, pooling=PoolingInterface(**usual | settings))
    return messages.Welcome(
        model_names=["m"],
        model_source="m",
        text=text,
        max_model_len=64,
        max_logprobs=0,
        seed=0,
        abilities=abilities,
        longest_span=16,
    )


def letters(count):
    return " ".join(string.ascii_lowercase[:count])


def prompts(greeting, texts, queries=None, name=None, **settings):
    sides = Texts("input", texts, name), queries and Texts("query", queries, name)
    tokenizing = Tokenizing(ServedModel(greeting), PoolingRequest(*sides, **settings), *sides)
    return [prompt for batch in tokenizing.batches() for prompt in batch.tokenize()]


def answer(rig, request, width=3):
    vector = array("f", [request.tokens[1], len(request.tokens), 1][:width])
    rig.send(messages.Outputs([messages.Output(request.id, [], finish="stop", vector=vector.tobytes())]))


def call(greeting, path, body):
    """The engine's vector is the first text's first token, the prompt's length and 1."""

    async def play():
        async with frontend(greeting) as rig:
            rig.play = lambda request: answer(rig, request, greeting.abilities.pooling.width)
            return await rig.call(path, body)

    return asyncio.run(play())


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("frame", FRAMES)
def test_texts_and_pairs_are_framed_and_cut_as_the_library_does(frame, side):
    library, texts = make_tokenizer(frame), [letters(count) for count in range(1, 17)]
    library.enable_truncation(LONGEST, direction=side)
    ours = prompts(welcome(frame), texts, truncation_side=side)
    assert [prompt.tokens for prompt in ours] == [each.ids for each in library.encode_batch(texts)]
    pairs = list(itertools.product(texts, ["", *texts]))
    ours = prompts(welcome(frame), [b for _, b in pairs], [a for a, _ in pairs], truncation_side=side)
    for pair, prompt, theirs in zip(pairs, ours, library.encode_batch(pairs), strict=True):
        second = prompt.pool.second_segment or LONGEST
        types = [int(place >= second) for place in range(len(prompt.tokens))]
        assert (prompt.tokens, types) == (theirs.ids, theirs.type_ids), pair
        assert prompt.is_cut == (theirs.special_tokens_mask.count(0) < len(" ".join(pair).split()))


def test_the_checkpoint_says_which_end_is_cut_unless_the_request_does():
    greeting = welcome(truncation_side="left", longest=3)
    assert prompts(greeting, ["a b"])[0].tokens == [CLS, 4, SEP]
    assert prompts(greeting, ["a b"], truncation_side="right")[0].tokens == [CLS, 3, SEP]


def test_a_decoders_classifier_does_not_read_the_padding_token_at_the_end():
    greeting = welcome("decoder", task="score", reads_last_token=True, unread_end=SEP)
    (pair,) = prompts(greeting, ["b [SEP]"], ["[SEP] a"])
    assert (pair.tokens, pair.pool.first, pair.is_cut) == ([SEP, 3, 4], 2, False)


def test_the_checkpoints_prompts_and_lower_casing():
    named = {"prompts": {"query": "q ", "passage": "p p "}, "default_prompt": "passage"}
    greeting = welcome(**named, pools_prompt=False, lower_case=True)
    (usual,), (query,), (document,) = (
        prompts(greeting, ["A [SEP]"], name=name) for name in (None, "query", "document")
    )
    assert (usual.tokens, usual.pool.first) == ([CLS, 18, 18, 3, SEP, SEP], 3)
    assert (query.tokens, query.pool.first) == ([CLS, 19, 3, SEP, SEP], 2)
    assert (document.tokens, document.pool.first) == ([CLS, 3, SEP, SEP], 0)
    (pair,) = prompts(welcome(**named, reads_last_token=True), ["b"], ["a"])
    assert (pair.tokens, pair.pool.first) == ([CLS, 18, 18, 3, SEP, 4, SEP], 6)


def test_embeddings_in_every_shape():
    def vectors(given, **fields):
        return [each["embedding"] for each in call(greeting, "/v1/embeddings", {"input": given, **fields})[1]["data"]]

    greeting = welcome(normalized=True)
    assert vectors("b") == vectors([CLS, 4, SEP]) == [[4, 3, 1]]
    assert vectors(["b", [CLS, 5], "", letters(20)]) == [[4, 3, 1], [5, 2, 1], [SEP, 2, 1], [3, LONGEST, 1]]
    assert vectors("b", dimensions=2) == [pytest.approx([0.8, 0.6])]
    assert base64.b64decode(vectors("b", encoding_format="base64")[0]) == array("f", [4, 3, 1]).tobytes()
    assert vectors([[7] * 20, letters(9)], truncate_prompt_tokens=5, add_special_tokens=False) == [[7, 5, 1], [4, 5, 1]]


def test_scores_are_a_cross_encoders_or_else_cosines():
    crossed = welcome(task="score", width=1, activation="sigmoid")
    status, reply = call(crossed, "/score", {"text_1": ["a", "b"], "text_2": ["c", "d"]})
    assert [each["score"] for each in reply["data"]] == pytest.approx([1 / (1 + math.exp(-x)) for x in (3, 4)])
    assert (status, reply["usage"]["total_tokens"]) == (200, 10)
    raw = call(crossed, "/v1/score", {"queries": "a", "documents": "b", "use_activation": False})[1]
    assert raw["data"] == [{"object": "score", "index": 0, "score": 3}]
    body = {"query": "a", "documents": ["z", {"text": "a"}, "b"], "top_n": 2}
    assert call(welcome(), "/v2/rerank", body)[1]["results"] == [
        {"index": 1, "relevance_score": pytest.approx(1), "document": {"text": "a"}},
        {"index": 2, "relevance_score": pytest.approx(22 / math.sqrt(19 * 26)), "document": {"text": "b"}},
    ]


@pytest.mark.parametrize(
    ("settings", "path", "body", "cause"),
    [
        ({}, "/v1/embeddings", {"input": []}, "input: it holds 0 inputs"),
        ({}, "/v1/embeddings", {"input": [""] * 20000}, "from 1 to 16384"),
        ({}, "/v1/embeddings", {"input": ["a", 1]}, "not both"),
        ({}, "/v1/embeddings", {"input": ["a", []]}, "input[1]: it has no tokens"),
        ({}, "/v1/embeddings", {"input": [[1], [29]]}, "input[1]: token 29 is outside"),
        ({}, "/v1/embeddings", {"input": [1] * 13}, "input[0]: its 13 tokens are more"),
        ({}, "/v1/embeddings", {"input": ["a", letters(11)], "truncate": False}, "input[1]: its 13 tokens are more"),
        ({}, "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "leave no room"),
        ({}, "/v1/embeddings", {"input": "a", "dimensions": 4}, "dimensions: this model's embeddings have 3"),
        ({}, "/v1/embeddings", {"input": "a", "prompt_name": "x"}, "use query or document"),
        ({}, "/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ({"normalized": True}, "/v1/embeddings", {"input": "a", "normalize": False}, "--pooler-config"),
        ({"task": "score"}, "/v1/embeddings", {"input": "a"}, "/v1/rerank"),
        ({"task": "score"}, "/rerank", {"query": "a", "documents": ["b"]}, "3 labels"),
        ({}, "/score", {"text_1": ["a", "b"], "text_2": "c"}, "text_1: there are 2 for 1"),
        ({}, "/score", {"text_1": "a"}, "documents: send either it or text_2"),
    ],
)
def test_a_refusal_names_its_cause(settings, path, body, cause):
    status, reply = call(welcome(**settings), path, body)
    assert status == 400 and cause in reply["error"]["message"]


def test_a_model_that_only_generates_says_so():
    (greeting := welcome()).abilities = Abilities()
    for path, body in [("/v1/embeddings", {"input": "a"}), ("/rerank", {"query": "a", "documents": ["b"]})]:
        status, reply = call(greeting, path, body)
        assert status == 400 and "/v1/completions" in reply["error"]["message"]


@contextlib.asynccontextmanager
async def big_batch():
    """Its client leaves when told. The engine answers nothing by itself."""
    async with frontend(welcome()) as rig:
        rig.play, incoming, sent = lambda request: None, asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": json.dumps({"input": ["a b"] * 1000}).encode()})
        scope = {"type": "http", "method": "POST", "path": "/v1/embeddings", "root_path": "", "query_string": b""}
        app = build_app(rig.client, HttpConfig())
        task = asyncio.create_task(app(scope | {"headers": []}, incoming.get, sent.put))
        opened = [await rig.submitted.get() for _ in range(run.OPEN_STEPS * 16 // 4)]
        yield rig, opened, incoming, sent
        await task


def test_a_big_batch_holds_a_few_steps_at_the_engine_and_leaving_aborts_them():
    async def play():
        async with big_batch() as (rig, opened, incoming, _):
            small = asyncio.create_task(rig.call("/v1/embeddings", {"input": "z"}))
            request = await rig.submitted.get()
            assert request.tokens == [CLS, 28, SEP]
            assert request.whole_spans == [(0, 3)]
            answer(rig, request)
            assert (await small)[0] == 200
            answer(rig, opened.pop(0))
            opened.append(await rig.submitted.get())
            aborted = asyncio.Queue()
            rig.client.abort = lambda ids, reason: aborted.put_nowait(ids)
            incoming.put_nowait({"type": "http.disconnect"})
            assert await aborted.get() == [request.id for request in opened]
            assert rig.submitted.empty()

    asyncio.run(play())


@pytest.mark.parametrize("status", [500, 503])
def test_a_failure_of_one_input_or_an_unloading_ends_the_batch(status):
    async def play():
        async with big_batch() as (rig, opened, _, sent):
            failed = messages.Outputs([messages.Output(opened[3].id, [], finish="error", error="not finite")])
            rig.send(failed if status == 500 else messages.NoModel("the model was unloaded"))
            assert (await sent.get())["status"] == status

    asyncio.run(play())
