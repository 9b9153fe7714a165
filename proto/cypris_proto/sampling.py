"""How a request picks its tokens, and the scores that come back."""

from enum import IntEnum

from msgspec import Struct

MAX_LOGIT_BIASES = 1024
MAX_BANS = 4096  # Over all of a request's `Ban`s: tokens,
MAX_BAN_CONTEXT = 8192  # and tokens of `after`.
MAX_MATCH = 128  # DRY counts a longer repeat as this long. It also bounds its allowed length, and the n-gram's size.
MAX_BEAM_SCORES = 256  # Alternatives that a beam search may ask for, whatever --max-logprobs is.
MAX_TEMPERATURE = 1000
MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY = 0.001, 1000
INVALID_TOKEN = -1  # Sampled in place of a token when the logits were not finite, or all tokens were banned.
NEVER = 2**31 - 1


class Stage(IntEnum):
    """The samplers whose order a request may choose, by Aphrodite's names and numbers."""

    TOP_P_TOP_K = 0
    TOP_A = 1
    MIN_P = 2
    TFS = 3
    TYPICAL_P = 4
    TEMPERATURE = 5
    PENALTIES = 6
    DRY = 7
    NO_REPEAT_NGRAM = 8
    TOP_NSIGMA = 9
    ETA_CUTOFF = 10
    EPSILON_CUTOFF = 11
    QUADRATIC = 12
    XTC = 13


DEFAULT_ORDER = tuple(map(Stage, (7, 6, 8, 5, 9, 0, 1, 2, 3, 10, 11, 4, 12, 13)))


class Ban(Struct, frozen=True, omit_defaults=True):
    """Tokens that cannot be picked at the output positions from `start` to before `end`, which count from 0."""

    tokens: list[int]
    start: int = 0
    end: int = NEVER
    after: list[int] = []  # If given, only where the output so far ends in these.


class Dry(Struct, frozen=True):
    multiplier: float
    base: float
    allowed_length: int
    reach: int  # How many of the last tokens are searched; 0 is all.
    breakers: list[int]


class DynamicTemperature(Struct, frozen=True):
    lowest: float
    highest: float
    exponent: float


class Mirostat(Struct, frozen=True):
    tau: float
    eta: float
    mu: float  # Before the next token: 2 * tau at first. Results report it, so that a request can be added again.


class Grammar(Struct, frozen=True, omit_defaults=True):
    """What the whole output must match."""

    name: str  # A digest of the definition.
    definition: str  # In llguidance's format. A frontend has compiled it within the limits.
    end_tokens: list[int]  # Allowed where it is complete. They must be among the request's stop tokens.
    min_tokens: int = 0  # Before so many, it ends only where nothing else can follow.
    text_key: str = ""  # An adapter's, whose tokenizer it is followed in. The core sets it, and joins it to the name.


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Settings in canonical form: frontends map each dialect's "off" values to these defaults.

    The grammar, biases and bans apply first, then the stages in `order`, then mirostat, and then the skewed draw.

    Temperature 0 takes the best token after the last stage, so XTC and typical sampling still count. It turns
    dynamic temperature, mirostat and skew off.
    """

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int = 0  # 63 bits. With the position and the token, it decides every random draw.
    logprobs: int | None = None  # Alternatives to report beside each sampled token.
    prompt_logprobs: int | None = None  # The same for each prompt token after the first.

    grammar: Grammar | None = None

    allowed_tokens: list[int] | None = None  # Any number.
    banned_tokens: list[int] = []  # Likewise.
    bans: list[Ban] = []
    order: tuple[Stage, ...] = DEFAULT_ORDER  # Each stage once.
    dry: Dry | None = None
    no_repeat_ngram_size: int = 0
    dynamic_temperature: DynamicTemperature | None = None  # It takes the place of `temperature`.
    nsigma: float = 0.0
    top_a: float = 0.0
    tfs: float = 1.0
    eta_cutoff: float = 0.0  # Both cut-offs are probabilities.
    epsilon_cutoff: float = 0.0
    typical_p: float = 1.0
    smoothing_factor: float = 0.0
    smoothing_curve: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat: Mirostat | None = None
    skew: float = 0.0

    def busy_stages(self) -> list[Stage]:
        """Those that are switched on, in order."""
        switches = {
            Stage.DRY: self.dry and self.dry.multiplier,
            Stage.PENALTIES: self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty,
            Stage.NO_REPEAT_NGRAM: self.no_repeat_ngram_size,
            Stage.TEMPERATURE: self.temperature and (self.temperature != 1 or self.dynamic_temperature),
            Stage.TOP_NSIGMA: self.nsigma,
            Stage.TOP_P_TOP_K: self.top_k or self.top_p < 1,
            Stage.TOP_A: self.top_a,
            Stage.MIN_P: self.min_p,
            Stage.TFS: self.tfs < 1,
            Stage.ETA_CUTOFF: self.eta_cutoff,
            Stage.EPSILON_CUTOFF: self.epsilon_cutoff,
            Stage.TYPICAL_P: self.typical_p < 1,
            Stage.QUADRATIC: self.smoothing_factor,
            Stage.XTC: self.xtc_probability,
        }
        return [stage for stage in self.order if switches[stage]]


class TokenScore(Struct, array_like=True, gc=False):
    """A token's log-probability under the model's raw logits, and the likeliest tokens at its position."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    rank: int = 0  # The token's own: 1, plus the number of likelier tokens.
