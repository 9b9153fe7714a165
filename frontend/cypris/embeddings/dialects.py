"""From a body's bytes to a run and its reply: OpenAI's embeddings, Jina's and Cohere's reranking, vLLM's scores."""

import base64
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from cypris.bodies.decoding import Json, decode_fields, parse
from cypris.bodies.fields import split_texts
from cypris.embeddings.request import check_count
from cypris.embeddings.run import PoolingRun
from cypris.embeddings.schema import EmbeddingBody, RerankBody, ScoreBody, text_of
from cypris.embeddings.vectors import embedding, scores
from cypris.engine_client import EngineClient
from cypris.errors import BadRequestError
from cypris.offload import Result, offload
from cypris.served_model import ServedModel

Body = EmbeddingBody | RerankBody | ScoreBody

BODIES: dict[str, type[Body]] = {
    **dict.fromkeys(("/v1/embeddings", "/embeddings"), EmbeddingBody),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
    **dict.fromkeys(("/v1/score", "/score"), ScoreBody),
}


@dataclass(frozen=True)
class Order:
    id: str
    name: str  # Of the model.
    run: PoolingRun
    results: Callable[[PoolingRun], Json]

    async def word(self, encode: Callable[[Json], Result]) -> Result:
        """Once it has run."""
        run = self.run
        usage: Json = {"prompt_tokens": run.prompt_tokens, "total_tokens": run.prompt_tokens}
        usage |= {"prompt_tokens_details": {"cached_tokens": run.cached_tokens}, "truncated_inputs": run.truncated}
        head = {"id": self.id, "object": "list", "created": int(time.time()), "model": self.name}
        size = len(run.vectors) * (4 * run.pooling.width + 64)
        return await offload(size, lambda: encode(head | self.results(run) | {"usage": usage}))


def read_fields(raw: bytes, kind: type[Body]) -> tuple[Body, list[str]]:
    """The body, and the names of the fields that it ignores."""
    fields = decode_fields(raw)
    return parse(fields, kind), [name for name in fields if name not in kind.__struct_fields__]


def prepare(body: Body, engine: EngineClient, model: ServedModel) -> Order:
    if isinstance(body, EmbeddingBody):
        prefix, request = "embd", body.embed("input", split_texts(body.input, "input"))
        results: Callable[[PoolingRun], Json] = partial(_embedded, body.encoding_format == "base64")
    elif isinstance(body, RerankBody):
        if (pooling := model.abilities.pooling) and pooling.task == "score" and pooling.width > 1:
            raise BadRequestError("model", f"this model has {pooling.width} labels, and so no one order: use /v1/score")
        request = body.score(model, ("query", "documents"), [text_of(body.query)], list(map(text_of, body.documents)))
        prefix, results = "rerank", partial(_ranked, body)
    else:
        (first, queries), (second, texts) = body.side("queries", "text_1"), body.side("documents", "text_2")
        prefix, request, results = "score", body.score(model, (first, second), queries, texts), _scored
    run = PoolingRun(engine, model, request)
    check_count(request, run.pooling)
    return Order(f"{prefix}-{secrets.token_hex(16)}", model.reply_name(body.model), run, results)


def _embedded(as_base64: bool, run: PoolingRun) -> Json:
    """Numbers are encoded row by row, since the encoder holds the GIL."""
    data = []
    for index in range(len(run.vectors)):
        values = embedding(run, index)
        row = base64.b64encode(values).decode() if as_base64 else msgspec.Raw(msgspec.json.encode(values.tolist()))
        data.append({"object": "embedding", "index": index, "embedding": row})
    return {"data": data}


def _scored(run: PoolingRun) -> Json:
    return {"data": [{"object": "score", "index": index, "score": score} for index, score in enumerate(scores(run))]}


def _ranked(body: RerankBody, run: PoolingRun) -> Json:
    results: list[Json] = [{"index": index, "relevance_score": score} for index, score in enumerate(scores(run))]
    results = sorted(results, key=lambda result: -result["relevance_score"])[: body.top_n or None]
    for result in results if body.return_documents else ():
        result["document"] = {"text": text_of(body.documents[result["index"]])}
    return {"results": results, "meta": {"tokens": {"input_tokens": run.prompt_tokens}}}
