"""Messages between the engine core and its workers.

A worker sends `Described`, receives `Allocate`, sends `Ready`, and then answers each `Step` in order.
"""

from msgspec import Struct

from cypris_proto.description import ModelDescription, Sizes
from cypris_proto.sampling import Sampling, TokenScore


class NewRow(Struct):
    """A request takes over a row, replacing whatever was there."""

    row: int
    tokens: bytes  # Native int32.
    prompt_len: int
    computed: int  # Leading tokens whose KV is in the cache already.
    sampling: Sampling


class Step(Struct, tag=True):
    """Differences to the rows, then a token count for each row that runs. The last three lists are parallel."""

    new_rows: list[NewRow] = []
    new_pages: list[tuple[int, int, int, int]] = []  # layer group, row, index in its table, page
    rows: list[int] = []
    counts: list[int] = []
    samples: list[bool] = []  # Whether the count reaches the row's last token, so that the next is sampled.


class PromptScores(Struct):
    first: int  # The position of the token that scores[0] belongs to.
    scores: list[TokenScore]


class StepResult(Struct, tag=True):
    """Lists and keys follow the order of `Step.rows`."""

    tokens: list[list[int]]
    scores: dict[int, list[TokenScore]] = {}
    prompt_scores: dict[int, PromptScores] = {}


class Allocate(Struct, tag=True):
    sizes: Sizes


class Described(Struct, tag=True):
    description: ModelDescription


class Ready(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    """A worker's last message."""

    reason: str


ToWorker = Allocate | Step
FromWorker = Described | Ready | StepResult | Failed
