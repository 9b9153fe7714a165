"""Messages between the engine core and its workers.

A worker answers its launch with `Opened`, `Connect` with `Described`, `Allocate` with `Loaded`, `WarmUp` with
`Ready`, and then each `Step` with a `StepResult`, in order. It answers other orders with `Noted`, at once.
"""

from msgspec import Struct

from cypris_proto.adapters import NO_ADAPTER, AdapterDescription, AdapterSource
from cypris_proto.config import AdapterConfig, ParallelConfig
from cypris_proto.description import ModelDescription, Sizes, TextInterface
from cypris_proto.images import Image, ImageUse
from cypris_proto.pooling import Pool
from cypris_proto.sampling import Grammar, Sampling, TokenScore

MATCHERS_LOST = "the process that follows grammars has ended; send the request again"  # No fault of the grammar's.


class NewRow(Struct):
    """A request takes over a row, replacing whatever was there."""

    row: int
    tokens: bytes  # Native int32.
    prompt_len: int
    computed: int  # Leading tokens whose KV is in the cache already.
    sampling: Sampling
    adapter: int = NO_ADAPTER  # It is in a slot, once this step's installs are made.
    virtual_tokens: int = 0  # Leading tokens that only hold the places of a soft prompt.
    # As in its request, but with positions that count the virtual tokens.
    whole_spans: list[tuple[int, int]] = []
    images: list[ImageUse] = []
    pool: Pool | None = None  # It never samples. The step that computes its last token gives its vector.


class Step(Struct, tag=True, omit_defaults=True):
    """Differences to the rows, then a token count for each row that runs. Rows, counts and samples are parallel."""

    new_rows: list[NewRow] = []
    new_pages: list[tuple[int, int, int, int]] = []  # layer group, row, index in its table, page
    rows: list[int] = []
    counts: list[int] = []
    samples: list[bool] = []  # Whether the count reaches the row's last token, so that the next is sampled.
    # Before the step runs, a page is copied to one slot of the swap space, and then filled from another. Either
    # slot may be 0, for none. Entries apply in no order: none has the page of another, or a slot that another writes.
    swaps: list[tuple[int, int, int]] = []  # page, slot to write, slot to read
    # Before the step runs, these adapters replace what is in those slots. Each kind numbers its own from 0.
    installs: list[tuple[int, int]] = []  # adapter, slot
    # Before the step runs, the features of the former go, and those of the latter are computed. All then fit.
    dropped_images: list[bytes] = []
    new_images: list[Image] = []
    # With speculation, parallel to the rows: the least that each has computed before this step.
    least_lengths: list[int] = []
    drafts: list[int] = []  # Likewise, if any row has some: how many of its count's last tokens the rank is to guess.
    # Before that, a drafter with a cache computes `count` tokens, from `behind` before the end of the known ones.
    catch_up: list[tuple[int, int, int]] = []  # row, behind, count


class PromptScores(Struct):
    first: int  # The position of the token that scores[0] belongs to.
    scores: list[TokenScore]


class StepResult(Struct, tag=True):
    """Lists and keys follow the order of `Step.rows`."""

    tokens: list[list[int]]
    scores: dict[int, list[TokenScore]] = {}
    prompt_scores: dict[int, PromptScores] = {}
    mirostat_mus: dict[int, list[float]] = {}  # After each token.
    faults: dict[int, str] = {}  # Why a row with a grammar has INVALID_TOKEN.
    vectors: dict[int, bytes] = {}  # Native float32.


class Prepare(Struct, tag=True):
    """The sampling rank compiles these beside its steps, and keeps each until it is told to forget it."""

    grammars: list[Grammar]
    forgotten: list[str]
    text: TextInterface | None  # The first time.
    adapter_texts: dict[str, TextInterface] = {}  # By key, before the first grammar that names it.
    forgotten_texts: list[str] = []


class ReadAdapter(Struct, tag=True):
    """Every rank reads it beside its steps, and keeps its share in host memory until it is told to drop it."""

    id: int
    source: AdapterSource


class DropAdapter(Struct, tag=True):
    """No later step has a row with it. It may have failed to load, or still be loading."""

    id: int


class AdapterRead(Struct, tag=True):
    """From every rank, whenever it is done. It answers no order."""

    id: int
    description: AdapterDescription | None
    fault: str | None = None  # In its place.


class Noted(Struct, tag=True):
    pass


class Prepared(Struct, tag=True):
    """For each grammar, whenever it is done. It answers no order."""

    name: str
    fault: str | None


Address = str | tuple[str, int]  # A file's path, or a host and a port.


class Opened(Struct, tag=True):
    """The checkpoint is at hand, and this rank's share of it exists."""

    card: str | None  # Its identity; None is the CPU.
    rendezvous: Address | None  # From the first of several ranks.


class Connect(Struct, tag=True):
    rendezvous: Address | None
    nccl: bool


class Described(Struct, tag=True):
    description: ModelDescription
    text: TextInterface | None  # From the first rank.
    adapters: AdapterConfig | None = None  # With the limits that the named ones have decided.


class Allocate(Struct, tag=True):
    sizes: Sizes


class Loaded(Struct, tag=True):
    pass


class WarmUp(Struct, tag=True):
    pass


class Ready(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    """A worker's last message."""

    reason: str
    bystander: bool = False  # An exchange failed, so another rank probably has the real reason.


class Inspect(Struct, tag=True):
    """Asks a node for each rank's `Vitals`, and perhaps each worker for its `Whereabouts`."""

    ask_workers: bool


class Vitals(Struct, tag=True):
    work: int  # Changes while the process reads, writes or takes memory.
    stopped: bool
    ticks: int = 0  # Of CPU time.


class Whereabouts(Struct, tag=True):
    place: str
    waiting: bool  # For an order, a peer or its card.


ToWorker = Connect | Allocate | WarmUp | Step | Prepare | ReadAdapter | DropAdapter
Answer = Opened | Described | Loaded | Ready | StepResult | Noted
FromWorker = Answer | Prepared | AdapterRead | Failed | Whereabouts


class Report(Struct, tag=True):
    rank: int
    message: FromWorker | Vitals


def most_unanswered(parallel: ParallelConfig) -> int:
    """Orders that a rank may be behind. Its queue has a slot for each, and a socket's buffer holds their notices."""
    return min(parallel.pipeline_parallel_size + 7, 128)
