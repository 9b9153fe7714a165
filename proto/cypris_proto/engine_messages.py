"""Messages between frontends and the engine core."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from cypris_proto.adapters import NO_ADAPTER, Adapter, AdapterKind, AdapterSource
from cypris_proto.config import EngineConfig, ModelConfig, ParallelConfig
from cypris_proto.description import Abilities, TextInterface
from cypris_proto.images import Image, ImageUse
from cypris_proto.pooling import Pool
from cypris_proto.sampling import Sampling, TokenScore

PROTOCOL_VERSION = 6
STATUS_SECONDS = 1.0  # The longest that a living engine is silent.
STOPPED = "the engine has stopped"  # What open requests are told, by whichever process notices.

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
    # It may have caused crashes. It gets steps of its own until it ends, or `tokens` has grown by so many.
    trial: int = 0
    marks: list[int] = []  # Digests of some of its prefixes, which `Status` passes on to all frontends.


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
    # "stop" is a success: the frontend found a stop string. "later" is no end: they will be submitted again.
    reason: Literal["abort", "stop", "later"]


class Ended(Struct, tag=True):
    """What the metrics note of a request's end. A frontend sends it for a series of requests that counts as one."""

    reason: EndReason
    prompt_len: int
    output_len: int
    seconds: float
    decode_seconds: float


class Asked(Struct, tag=True):
    """What the metrics note of a client's request, once for each of its prompts."""

    prompts: int
    n: int
    best_of: int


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


class Decree(Struct, frozen=True):
    """What an operator last did with an adapter's name, on any replica. The greater stamp wins."""

    stamp: int
    kind: AdapterKind
    name: str
    path: str | None  # None: it was unloaded.


class Adopt(Struct, tag=True):
    """Follow what was decreed elsewhere, or before a restart. It succeeds at once if the engine's own is as new."""

    decree: Decree


Change = LoadAdapter | UnloadAdapter | Adopt | LoadModel | UnloadModel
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
    """A frontend sends it back once it has applied all that came before. One that does not gets ever fewer `Status`."""

    number: int


class AdapterAdded(Struct, tag=True):
    """To all frontends. It replaces any other with its name."""

    adapter: Adapter


class AdapterRemoved(Struct, tag=True):
    id: int


class Decreed(Struct, tag=True):
    """To all frontends, once a load or unload has taken effect, and before its `AdminDone`."""

    decree: Decree


class Identity(Struct, tag=True):
    """The first answer to `Hello`. While the first model loads, only `Status` follows it."""

    name: str  # It outlasts restarts, and labels the metrics of replicas.
    life: str  # Eight hex digits, drawn when the core starts. Stored responses last as long.


class Status(Struct, tag=True):
    """To all frontends: every `STATUS_SECONDS`, with or without a model, and sooner while it changes."""

    running: int = 0
    waiting: int = 0
    submits: int = 0  # How many it has read from this frontend since `Hello`. Others are on their way, and not counted.
    stalled: bool = False  # The workers have long been silent.
    draining: bool = False  # It still takes requests, but is about to stop.
    marks: list[int] = []  # Of the requests that came since the last.


class OnTrial(Struct, tag=True):
    """Until its trial is over, this request runs alone. It is sent before the first of those steps."""

    id: int


class Restarting(Struct, tag=True):
    """Like `NoModel`, but the same model is coming back, so the dropped requests are to be submitted again.

    An `Echo` follows. Requests and holds that come before its return, or before the next `Welcome`, are ignored.
    """

    reason: str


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
    fingerprint: str = ""  # Equal for replicas of one model, and across restarts.
    decrees: list[Decree] = []
    rows: int = 256  # Requests that run at once.
    most_waiting: int = 2**31 - 1  # With so many in the queue, frontends take no more clients.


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
    """The engine has dropped this frontend and its requests, and is not about to come back."""

    reason: str


Query = MetricsQuery | KeyQuery | StorePut | StoreQuery | StoreDelete
Tally = Asked | Ended
ToEngine = Hello | Submit | HoldImage | ReleaseImage | Abort | Tally | KeyNote | KeyAbort | Admin | Echo | Query
News = Identity | Welcome | NoModel | Restarting | Status | AdapterAdded | AdapterRemoved | Decreed
ToFrontend = News | Outputs | OnTrial | Reply | Interrupt | AdminDone | Echo | Goodbye
