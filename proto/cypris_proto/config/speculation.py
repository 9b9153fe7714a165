"""What drafts tokens, and how many."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from cypris_proto.config.fields import Options, Positive, RankCount, Text, option
from cypris_proto.config.model import Quantization
from cypris_proto.errors import StartupError

MOST_DRAFTS = 16
NGRAM = "[ngram]"
NGRAM_NAMES = (NGRAM, "ngram")


class SpeculationConfig(Options, frozen=True, kw_only=True):
    """Speculative decoding"""

    speculative_model: Annotated[
        Text | None, option("A draft model, an EAGLE-3 head, or [ngram] to look drafts up in the context.")
    ] = None
    speculative_config: Annotated[
        dict[str, Any] | None, option("The same options as one JSON object, with vLLM's keys.", "-sc")
    ] = None
    speculative_method: Annotated[
        Literal["auto", "ngram", "draft_model", "eagle3"], option("auto reads it off --speculative-model.")
    ] = "auto"
    num_speculative_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_DRAFTS)], option("The most drafts for a request in one step.")
    ] = 5
    fixed_draft_length: Annotated[bool, option("Always draft that many, whether or not it pays.")] = False
    ngram_prompt_lookup_max: Annotated[
        Annotated[int, Meta(ge=1, le=64)], option("The longest run of last tokens that is looked up.")
    ] = 8
    ngram_prompt_lookup_min: Annotated[Annotated[int, Meta(ge=1, le=64)], option("The shortest.")] = 1
    speculative_revision: Annotated[Text | None, option("The draft's branch, tag or commit.")] = None
    speculative_model_quantization: Annotated[Quantization, option("As --quantization, for a draft model.")] = "none"
    speculative_draft_tensor_parallel_size: Annotated[
        RankCount, option("1 gives each rank a whole draft model; --tensor-parallel-size splits it.")
    ] = 1
    speculative_max_model_len: Annotated[
        Positive | None, option("Longer contexts get no drafts. Default: the draft's own length.")
    ] = None
    speculative_disable_by_batch_size: Annotated[
        Positive | None, option("Draft nothing while this many requests run.")
    ] = None

    def __post_init__(self) -> None:
        method, model = self.speculative_method, self.speculative_model
        if method == "ngram" and model and model not in NGRAM_NAMES:
            raise StartupError(f"--speculative-method ngram uses no model, but --speculative-model is {model[:200]!r}")
        if method not in ("auto", "ngram") and model in (None, *NGRAM_NAMES):
            raise StartupError(f"--speculative-method {method} needs a folder or a model id as --speculative-model")
        if self.ngram_prompt_lookup_min > self.ngram_prompt_lookup_max:
            raise StartupError(
                f"--ngram-prompt-lookup-min {self.ngram_prompt_lookup_min} is above "
                f"--ngram-prompt-lookup-max {self.ngram_prompt_lookup_max}"
            )

    @property
    def looks_up(self) -> bool:
        return self.speculative_method == "ngram" or self.speculative_model in NGRAM_NAMES

    @property
    def drafts(self) -> int:
        """0 without speculation."""
        return self.num_speculative_tokens if self.speculative_model or self.looks_up else 0
