"""Serves a decoder that has no wiring file, by running transformers' own model with our layers in it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.sources import Source
from cypris_workers.layers.rotary import Rotary, parse_rotary
from cypris_workers.models.config import DecoderConfig, check_heads
from cypris_workers.models.fallback.model import PREFIX, AdaptedModel
from cypris_workers.models.fallback.names import Names
from cypris_workers.models.fallback.probe import Probe
from cypris_workers.models.fallback.skeleton import Blueprint, UnservableError
from cypris_workers.models.model import Model
from cypris_workers.remarks import remarks

EXTENDING = ("linear", "dynamic", "yarn")  # The kinds of RoPE that reach beyond max_position_embeddings.


@dataclass(frozen=True, kw_only=True)
class AdaptedConfig(DecoderConfig):
    """The model turns its own heads, by tables of its own."""

    table_bytes: int

    @property
    def angle_bytes(self) -> int:
        return self.table_bytes


class Fallback:
    def __init__(self, raw: dict[str, Any], name: str | None) -> None:
        self._name, self._dtype = name or raw.get("model_type"), raw.get("dtype") or raw.get("torch_dtype")
        with self._refusing():
            self._blueprint = Blueprint(raw, name)

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        with self._refusing():
            rotary = _apply_rope_options(self._blueprint.text, options)
            self._anatomy = anatomy = Probe(self._blueprint, rotary.longest_length).examine()
            whole = self._blueprint.build()
            self._names = Names(whole, anatomy.joint.unused, self._blueprint.scalars)
        check_heads(*anatomy.heads)
        self._announce()
        return AdaptedConfig(
            architecture=self._blueprint.name,
            vocab_size=anatomy.vocab_size,
            hidden=anatomy.hidden,
            mlp_width=anatomy.heads.query,  # The least. The model states its own needs.
            heads=anatomy.heads.query,
            kv_heads=anatomy.heads.kv,
            head_size=anatomy.heads.size,
            windows=anatomy.windows,
            rotary=rotary,
            rotary_size=0,
            table_bytes=anatomy.angle_bytes,
            head_norm=True,  # The keys may not be cached as their projection gives them.
            tied_head=anatomy.is_tied,
            dtype=self._dtype,
            overflows_float16=bool(whole._keep_in_fp32_modules),
        )

    def build(self, config: DecoderConfig, held: range) -> Model:
        if len(held) < len(config.windows):
            raise StartupError(
                f"{self._name} has no native family, and the fallback cannot cut it into stages: "
                "use --tensor-parallel-size in place of --pipeline-parallel-size"
            )
        return AdaptedModel(self._blueprint.build(), self._anatomy, tied_head=config.tied_head)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        return self._names.source(name.removeprefix(PREFIX), shape, stored)

    def ignores(self, name: str) -> bool:
        return self._names.ignores(name)

    def _announce(self) -> None:
        served = "the text model" if self._blueprint.is_multimodal else "the model"
        remarks.info("%s has no native family, so the fallback runs %s of transformers.", self._name, served)
        if not self._anatomy.is_capturable:
            remarks.warning(
                "%s exchanges values with the host in each step, so it runs without CUDA graphs.", self._name
            )

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except StartupError:
            raise
        except Exception as error:  # A config can make transformers raise anything.
            failure = f"transformers fails on it with {type(error).__name__}: {' '.join(str(error).split())[:300]}"
            reason = error if isinstance(error, UnservableError) else failure
            raise StartupError(f"the architecture {self._name} is not supported: {reason}") from error


def _apply_rope_options(text: Any, options: ModelConfig) -> Rotary:
    """Changes transformers' config. Of the result, only the lengths count."""
    if not (trained := getattr(text, "max_position_embeddings", None)) or trained < 16:
        raise UnservableError("its config has no max_position_embeddings of 16 or more")
    own = getattr(text, "rope_parameters", None) or {}
    if options.rope_scaling is not None or options.rope_theta:
        if "rope_theta" not in own or hasattr(text, "layer_rope_theta"):
            raise StartupError("--rope-scaling and --rope-theta need a model with one rope_theta for all its layers")
        own = text.rope_parameters = _overridden(own, trained, options)
    if own.get("rope_type") in EXTENDING:
        return parse_rotary(own, trained, 0, options)
    return Rotary(rope_theta=1, max_position_embeddings=trained)


def _overridden(own: dict[str, Any], trained: int, options: ModelConfig) -> dict[str, Any]:
    if (scaling := options.rope_scaling) is not None:
        rotary = parse_rotary(own, trained, 2 * len(scaling.get("short_factor") or ()), options)
        kept = {key: own[key] for key in own.keys() & {"partial_rotary_factor", "mrope_section", "mrope_interleaved"}}
        own = kept | {key: value for key, value in msgspec.to_builtins(rotary).items() if value is not None}
        del own["max_position_embeddings"]
    return own | {"rope_theta": options.rope_theta or own["rope_theta"]}
