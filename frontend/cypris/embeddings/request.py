"""What a client asks of a model that pools, in no dialect's words, and the limits on its size."""

from dataclasses import dataclass

from cypris.errors import BadRequestError
from cypris.served_model import ServedModel
from cypris_proto.pooling import PoolingInterface, Side

MOST_INPUTS = 2**14
MOST_VALUES = 2**24  # Over all of a request's vectors.

Text = str | list[int]  # Token ids go to the model as they are.


@dataclass(frozen=True)
class Texts:
    field: str  # What errors call them.
    items: list[Text]
    prompt_name: str | None = None  # Without one, the checkpoint's default prompt applies.
    most_tokens: int | None = None  # Of each, special tokens aside.


@dataclass(frozen=True)
class PoolingRequest:
    """Without queries, an embedding of each text. With one for all texts or one for each, a score of each."""

    texts: Texts
    queries: Texts | None = None
    add_special_tokens: bool = True
    truncate: bool | None = None  # None cuts text, and refuses token ids.
    longest: int | None = None  # Tokens, if fewer are wanted than the model takes.
    truncation_side: Side | None = None  # None follows the checkpoint.
    dimensions: int | None = None
    normalize: bool | None = None  # None follows the checkpoint.
    use_activation: bool = True
    cache_salt: str = ""


def longest_input(model: ServedModel) -> int:
    if not (pooling := model.abilities.pooling):
        return model.max_model_len
    longest = min(model.max_model_len, pooling.longest or model.max_model_len)
    return min(longest, model.longest_span) if pooling.is_encoder else longest


def check_request(request: PoolingRequest, model: ServedModel) -> PoolingInterface:
    """Returns how the model pools."""
    pooling, texts, queries = model.abilities.pooling, request.texts, request.queries
    if not pooling:
        serves = "this model generates text (/v1/completions, /v1/chat/completions), and gives no embeddings or scores"
        raise BadRequestError("model", f"{serves}; with --task embed it would pool its states instead")
    if pooling.task == "score" and not queries:
        raise BadRequestError("model", "this model gives no embeddings: it scores pairs (/v1/rerank, /v1/score)")
    if queries and len(queries.items) not in (1, len(texts.items)):
        problem = f"there are {len(queries.items)} for {len(texts.items)} in {texts.field}: give one, or one for each"
        raise BadRequestError(queries.field, problem)
    if (request.dimensions or 0) > pooling.width:
        raise BadRequestError("dimensions", f"this model's embeddings have {pooling.width}")
    if request.normalize is False and pooling.normalized:
        raise BadRequestError("normalize", """this model normalizes, unless --pooler-config '{"normalize": false}'""")
    return pooling


def check_count(request: PoolingRequest, pooling: PoolingInterface) -> None:
    """For a request whose reply is one message."""
    texts, most = request.texts, min(MOST_INPUTS, MOST_VALUES // pooling.width)
    if not 0 < len(texts.items) <= most:
        raise BadRequestError(texts.field, f"it holds {len(texts.items)} inputs, and must hold from 1 to {most}")
