"""Real MiniLM checkpoints, through the real processes, give what sentence-transformers does."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse
from sentence_transformers import CrossEncoder, SentenceTransformer

from cypris import LLM, PoolingParams
from cypris.bench.embeddings import QUERY, mixed_texts
from tests.support.server import Server, Service, eventually

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LONG = "The river runs past the mill, and on to the old town. " * 60
TEXTS = [
    *mixed_texts(8),
    "",
    "  Padded, \t in CAPITALS\r\n",
    "Naïve café, 東京 🙂 \u200b",
    "title [SEP] abstract",
    LONG,
]
KEY = {"authorization": "Bearer none"}


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def vectors(reply):
    return [each.embedding for each in reply.data]


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(EMBEDDER, device="cpu")


@pytest.fixture(scope="module")
def expected(reference):
    return reference.encode(TEXTS, batch_size=1)


@pytest.fixture(scope="module")
def server():
    with Server("run", EMBEDDER, "--api-keys", "none") as server:
        yield server
        assert "Traceback" not in server.log


def test_embeddings_match(server, reference, expected):
    raw = server.client.embeddings.with_raw_response.create(model=EMBEDDER, input=TEXTS, extra_body={"odd": 1})
    assert_close(vectors(reply := raw.parse()), expected)  # The client asks for base64.
    tokens = reference.tokenizer(TEXTS, truncation=True)["input_ids"]
    assert reply.usage.prompt_tokens == sum(map(len, tokens))
    assert (raw.headers["x-cypris-truncated-inputs"], raw.headers["x-cypris-ignored-fields"]) == ("1", "odd")
    eventually(lambda: f"{raw.headers['x-request-id']} finished: {len(TEXTS)} inputs" in server.log)
    cut = server.client.embeddings.create(model=EMBEDDER, input=tokens[:3], encoding_format="float", dimensions=64)
    assert_close(vectors(cut), reference.encode(TEXTS[:3], truncate_dim=64, normalize_embeddings=True))


def test_an_embedding_model_ranks_by_cosine(server, expected):
    reply = server.send("/v1/rerank", {"query": TEXTS[0], "documents": TEXTS[:5]}, KEY)[2]
    cosines = expected[:5] @ expected[0]
    assert [result["index"] for result in reply["results"]] == np.argsort(-cosines).tolist()
    assert_close([result["relevance_score"] for result in reply["results"]], sorted(cosines, reverse=True))


def test_what_the_server_refuses(server):
    assert {server.send(path, {})[0] for path in ("/v1/embeddings", "/rerank", "/v2/rerank", "/score")} == {401}
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="another", input="a")
    with pytest.raises(openai.BadRequestError, match="maximum context length of 256"):
        server.client.embeddings.create(model=EMBEDDER, input=LONG, extra_body={"truncate": False})
    for generate in (server.complete, server.chat):
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            generate("Hello")
    assert server.client.models.list().data[0].max_model_len == 256
    assert server.send("/playground/model", headers=KEY)[2]["can_generate"] is False


@pytest.mark.slow
def test_small_requests_pass_a_big_one_whose_client_then_leaves(server, expected):
    body = json.dumps({"input": [LONG] * 4000}).encode()
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as big:
        big.sendall(b"POST /v1/embeddings HTTP/1.1\r\nx-api-key: none\r\ncontent-length: %d\r\n\r\n" % len(body) + body)
        eventually(lambda: server.metric("num_requests_running"))
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda text: server.client.embeddings.create(model=EMBEDDER, input=text), TEXTS[:4])
            assert_close([vectors(reply)[0] for reply in replies], expected[:4])
        assert "4000 inputs" not in server.log
    eventually(lambda: "cut short: 4000 inputs" in server.log)
    eventually(lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == 0)


@pytest.mark.slow
@pytest.mark.parametrize("command", [("chat", "-q", "Hello"), ("complete", "-q", "Hello"), ("bench",)])
def test_clients_that_generate_are_told_what_the_model_serves(server, command):
    with Service(*command, "--url", server.url, "--api-key", "none") as client:
        assert client.process.wait(60) == 1
        assert "/v1/embeddings" in client.log and "Traceback" not in client.log


def test_a_cross_encoders_scores_match():
    pairs = [*((QUERY, text) for text in TEXTS), (LONG, TEXTS[1]), (LONG[:2000], LONG), ("", "")]
    with Server("run", RANKER) as server:
        expected = CrossEncoder(RANKER, device="cpu").predict(pairs, batch_size=1)
        queries, documents = zip(*pairs, strict=True)
        reply = server.client.post("/score", body={"text_1": queries, "text_2": documents}, cast_to=object)
        assert_close([each["score"] for each in reply["data"]], expected)
        assert reply["usage"]["truncated_inputs"] == 3
        results = server.send("/v2/rerank", {"query": QUERY, "documents": TEXTS[:6], "top_n": 3})[2]["results"]
        assert [result["document"]["text"] for result in results] == [TEXTS[i] for i in np.argsort(-expected[:6])[:3]]
        assert_close([result["relevance_score"] for result in results], sorted(expected[:6], reverse=True)[:3])
        with pytest.raises(openai.BadRequestError, match="/v1/rerank"):
            server.client.embeddings.create(model=RANKER, input="a")


@pytest.mark.slow
def test_llm_embeds_and_scores(reference, expected):
    with LLM(EMBEDDER, device="cpu", runner="pooling") as llm:
        results = llm.embed(TEXTS)
        assert_close([result.outputs.embedding for result in results], expected)
        assert [result.truncated for result in results] == [text is LONG for text in TEXTS]
        (cut,) = llm.encode({"prompt_token_ids": results[0].prompt_token_ids}, PoolingParams(dimensions=8))
        assert_close(cut.outputs.embedding, reference.encode(TEXTS[0], truncate_dim=8, normalize_embeddings=True))
        assert_close([result.outputs.score for result in llm.score(TEXTS[0], TEXTS)], expected @ expected[0])
        assert llm.embed([]) == []
        for prompts, cause in [(["a", LONG], r"prompts\[1\]: its 842 tokens"), (["a", "\ud800"], r"prompts\[1\]")]:
            with pytest.raises(ValueError, match=cause):
                llm.embed(prompts, truncate=False)
        with pytest.raises(ValueError, match="embed"):
            llm.generate("Hello")


@pytest.mark.slow
def test_a_batch_file_takes_embeddings_and_scores(expected, tmp_path):
    requests = [
        *(("/v1/embeddings", {"input": text}) for text in TEXTS),
        ("/v1/score", {"text_1": TEXTS[0], "text_2": TEXTS[1]}),
        ("/v1/rerank", {"query": TEXTS[0], "documents": TEXTS[:2]}),
        ("/v1/embeddings", {"input": LONG, "truncate": False}),
        ("/v1/completions", {"prompt": "a"}),
    ]
    lines = [json.dumps({"custom_id": str(n), "url": url, "body": body}) for n, (url, body) in enumerate(requests)]
    (tmp_path / "in").write_text("\n".join(lines))
    with Service("run-batch", EMBEDDER, "-i", "in", "-o", "out", cwd=tmp_path) as service:
        assert service.process.wait(120) == 0
    written = (tmp_path / "out").read_text().splitlines()
    *embedded, scored, ranked, long, completion = (json.loads(line)["response"]["body"] for line in written)
    assert_close([vectors(CreateEmbeddingResponse(**body))[0] for body in embedded], expected)
    assert_close([scored["data"][0]["score"], ranked["results"][1]["relevance_score"]], [expected[0] @ expected[1]] * 2)
    assert long["error"]["code"] == "context_length_exceeded" and "/v1/embeddings" in completion["error"]["message"]


@pytest.mark.slow
def test_a_decoder_may_both_generate_and_embed(tiny):
    with LLM(
        tiny, device="cpu", max_model_len=256, max_num_batched_tokens=32, pooler_config={"normalize": True}
    ) as llm:
        first, again = (llm.embed(TEXTS[0][:150])[0] for _ in range(2))
        assert len(first.prompt_token_ids) > 32 and again.num_cached_tokens > first.num_cached_tokens == 0
        assert_close(first.outputs.embedding, again.outputs.embedding)
        assert_close(np.linalg.norm(first.outputs.embedding), 1)
        assert llm.generate("Hello")[0].outputs[0].token_ids
