"""Messages between frontends and the engine core."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from cypris_proto.adapters import NO_ADAPTER, Adapter, AdapterKind, AdapterSource
from cypris_proto.config import EngineConfig, ModelConfig, ParallelConfig
from cypris_proto.description import Abilities, TextInterface
from cypris_proto.images import Image, ImageUse
from cypris_proto.pooling import Pool
from cypris_proto.sampling import Sampling, TokenScore

PROTOCOL_VERSION = 5

FinishReason = Literal["stop", "length", "error"]
EndReason = Literal[FinishReason, "abort"]

MOST_NOTE_BYTES = 2**16
Key = Annotated[bytes, Meta(max_length=32)]  # A digest of a client's API key and of its name for something.
StoredPart = Literal["answer", "labelled answer", "history"]  # The history is every question and answer so far, joined.


class TokenRequest(Struct, omit_defaults=True):
    """One sequence to continue. Tokens past `prompt_len` are output that an earlier attempt produced."""

    id: int  # Unique within its frontend's connection.
    tokens: list[int]
    prompt_len: int
    max_tokens: int
    sampling: Sampling
    stop_tokens: list[int] = []
    cache_salt: str = ""  # Only requests with equal salts share pages.
    # Sorted [start, end) ranges whose tokens see one another, so that no chunk or cache hit splits them.
    whole_spans: list[tuple[int, int]] = []
    images: list[ImageUse] = []  # In order. Its frontend holds each.
    pool: Pool | None = None  # The prompt is to give a vector, and `max_tokens` is 0.
    part: Literal["first", "later"] | None = None  # Of a series, such as a beam search, which `Ended` closes.
    series: int = 0  # Which one. Unique within its frontend's connection.
    adapter: int = NO_ADAPTER  # A soft prompt's virtual tokens are not among `tokens`, but do use up context.


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step added to one request."""

    id: int
    tokens: list[int]
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
    finish: FinishReason | None = None
    scores: list[TokenScore] | None = None
    prompt_scores: list[TokenScore] | None = None  # The next ones, in order, from the second prompt token on.
    error: str | None = None
    mirostat_mus: list[float] | None = None  # After each token.
    refused: bool = False  # The error is the request's own fault.
    vector: bytes | None = None  # Native float32, with the finish "stop".


class Hello(Struct, tag=True):
    """Opens a connection. This and `Goodbye` keep their shape in every protocol version."""

    version: int


class Submit(Struct, tag=True):
    """One to a message, so that the core can plan steps between the many choices of one call."""

    request: TokenRequest


class HoldImage(Struct, tag=True):
    """This frontend's later requests may use it, until it is released, or the frontend or the model is gone."""

    image: Image


class ReleaseImage(Struct, tag=True):
    """Requests that have it keep it."""

    digest: bytes


class Abort(Struct, tag=True):
    ids: list[int]
    reason: Literal["abort", "stop"]  # "stop" is a success: the frontend found a stop string.


class Ended(Struct, tag=True):
    """What the metrics note of a request's end. A frontend sends it for a series of requests that counts as one."""

    reason: EndReason
    prompt_len: int
    output_len: int
    seconds: float
    decode_seconds: float


class MetricsQuery(Struct, tag=True):
    pass


class KeyNote(Struct, tag=True):
    """How far a named generation has come. It replaces the last note with its id."""

    key: Key
    id: int  # Unique within its frontend's connection.
    text: Annotated[bytes, Meta(max_length=MOST_NOTE_BYTES)]
    finished: bool


class KeyQuery(Struct, tag=True):
    key: Key


class KeyAbort(Struct, tag=True):
    key: Key


class StorePut(Struct, tag=True):
    """Keeps one turn of a conversation."""

    key: Key
    after: Key  # The turn before it, if it is not empty.
    label: bytes
    question: bytes
    answer: bytes


class StoreQuery(Struct, tag=True):
    key: Key
    part: StoredPart


class StoreDelete(Struct, tag=True):
    key: Key


class LoadAdapter(Struct, tag=True):
    source: AdapterSource
    replace: bool = False  # Whether it may take the name of one that is loaded.


class UnloadAdapter(Struct, tag=True):
    """Requests that have it run to their end."""

    kind: AdapterKind
    name: str


class LoadModel(Struct, tag=True):
    model: ModelConfig
    engine: EngineConfig
    parallel: ParallelConfig


class UnloadModel(Struct, tag=True):
    pass


Change = LoadAdapter | UnloadAdapter | LoadModel | UnloadModel
Cause = Literal["request", "not found", "busy"]


class Admin(Struct, tag=True):
    id: int  # Unique within its frontend's connection.
    change: Change


class AdminDone(Struct, tag=True):
    """Whenever that is, and after all frontends have applied what it changed, or were too slow to."""

    id: int
    fault: str | None = None
    cause: Cause = "request"  # Of the fault.


class Echo(Struct, tag=True):
    """A frontend sends it back once it has applied all that came before."""

    number: int


class AdapterAdded(Struct, tag=True):
    """To all frontends. It replaces any other with its name."""

    adapter: Adapter


class AdapterRemoved(Struct, tag=True):
    id: int


class NoModel(Struct, tag=True):
    """To all frontends, and in place of a `Welcome`. Their requests are dropped, but the connection stays."""

    reason: str


class Welcome(Struct, tag=True):
    """Answers `Hello`, and goes to all frontends when a model has been loaded."""

    model_names: list[str]
    model_source: str
    text: TextInterface
    max_model_len: int
    max_logprobs: int
    seed: int  # This frontend draws from it for requests that bring no seed.
    adapters: list[Adapter] = []
    takes_adapters: bool = False  # Whether it has room for any.
    abilities: Abilities = Abilities()
    longest_span: int = 2**31 - 1  # Of a request's whole spans: the tokens of one step.


class Outputs(Struct, tag=True):
    """One step's tokens for all of one frontend's requests."""

    outputs: list[Output]


class Reply(Struct, tag=True):
    """Answers a `Query`, in their order. It is empty if what that names is not there."""

    content: bytes


class Interrupt(Struct, tag=True):
    """Some frontend was asked to abort the generation whose notes have this id."""

    id: int


class Goodbye(Struct, tag=True):
    """The engine has dropped this frontend and its requests."""

    reason: str


Query = MetricsQuery | KeyQuery | StorePut | StoreQuery | StoreDelete
ToEngine = Hello | Submit | HoldImage | ReleaseImage | Abort | Ended | KeyNote | KeyAbort | Admin | Echo | Query
News = Welcome | NoModel | AdapterAdded | AdapterRemoved
ToFrontend = News | Outputs | Reply | Interrupt | AdminDone | Echo | Goodbye
