"""Opens a rank's share of a model without allocating it, and loads it once it is known to fit."""

import logging
from dataclasses import replace

import torch

from cypris_proto.config import EngineConfig, ModelConfig
from cypris_proto.description import Abilities, TextInterface
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.banks import Matched, form_of
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.cache_scales import read_cache_scales
from cypris_workers.checkpoint.gguf import Gguf
from cypris_workers.checkpoint.matching import Whole, match_weights
from cypris_workers.checkpoint.stored import Stored, type_name
from cypris_workers.checkpoint.weights import draw_tensors, load_tensors
from cypris_workers.device import choose_dtype
from cypris_workers.formats.hints import hint_of, log_hints, log_weights, quantize_plain
from cypris_workers.layers.costs import costs_of
from cypris_workers.layers.placement import Placement
from cypris_workers.layers.rotary import Rotary
from cypris_workers.layers.splitting import take_share
from cypris_workers.models.causal_lm import Model
from cypris_workers.models.config import DecoderConfig
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import share_of
from cypris_workers.pooling.family import PoolingFamily
from cypris_workers.pooling.purpose import choose_family
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.kv_store import CACHE_TYPES

LONGEST_ENCODED = 8192  # Unless --max-model-len asks for more: an encoder's prompt must fit into a step.
ENCODER_STEP = {"cuda": 8192, "cpu": 1024}  # Tokens. No stream waits for its steps, and its layers are narrow.

log = logging.getLogger(__name__)


class ModelLoader:
    """Touches no device before `allocate`, so that a rank can be described for a card that is not there."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: ModelConfig,
        engine: EngineConfig,
        peers: Peers,
        device: torch.device,
        title: str | None,
    ) -> None:
        """Only with a `title` does it log."""
        self.checkpoint, self.options, self._engine = checkpoint, options, engine
        self.peers, self.device, self._speaks = peers, device, bool(title)
        self.family = choose_family(checkpoint, options, engine, quietly=not self._speaks)
        config = self._with_room_for_prompts(self._reach_length(self.family.decoder(options)))
        self.whole = Whole.of(self.family, config)
        self._recipe, self.abilities = None, Abilities()
        if isinstance(self.family, PoolingFamily):
            self._recipe = self.family.recipe
            pooling = self._recipe.interface(self.config.hidden, self.family.sees_ahead)
            self.abilities = Abilities(self.config.generates, pooling)
        self.share = share_of(self.config, peers)
        whole = self._read_headers()
        self.dtype = choose_dtype(options, self._own_dtype(whole), self.config.narrowed_dtype, device)
        self._cache_scales = None
        if engine.kv_cache_dtype in CACHE_TYPES:
            self._cache_scales = read_cache_scales(whole, self.config, quietly=not self._speaks)

        self.tables = {
            name: whole[name] for name in (self.whole.model.embedding_name, self.whole.model.head_name) if name in whole
        }
        self.model = self.family.build(self.config, self.share.layers)
        self._weights = take_share(self.model, whole, self.share, peers)
        self.placement = Placement(self.model, self.model.trunk(), self.dtype, self._bytes_to_offload())
        self.weight_bytes = self.placement.device_bytes + self.placement.host_bytes
        if title:
            log_weights(title, self.model, self._weights, self.dtype)

    @property
    def config(self) -> DecoderConfig:
        return self.whole.config

    @property
    def setup(self) -> Setup:
        """It depends on the peers' links. Offloaded weights make a step wait for the bus, so no graph would help."""
        eager = self._engine.enforce_eager or self.placement.host_bytes or not self.peers.links.nccl
        return Setup(
            config=self.config,
            share=self.share,
            peers=self.peers,
            device=self.device,
            dtype=self.dtype,
            cache_dtype=CACHE_TYPES.get(self._engine.kv_cache_dtype, self.dtype),
            cache_scales=self._cache_scales,
            graphs=self.device.type == "cuda" and self.model.is_capturable and not eager,
            costs=costs_of(self.model, self.dtype),
            recipe=self._recipe,
        )

    def text(self) -> TextInterface:
        return self.checkpoint.text(self.options, self.config.vocab_size)

    def allocate(self) -> Model:
        """The model on its device. It can run, but computes noise until `fill` and then `finish` have returned."""
        self.placement.place(self.device)
        return self.model

    def fill(self) -> None:
        if self.options.load_format == "dummy":
            draw_tensors(self.model, self.options.seed or 0, self.peers.index)
        else:
            load_tensors(self.model, self._weights, self.device)

    def finish(self) -> None:
        self._weights = {}
        self.placement.finish()

    def _reach_length(self, config: DecoderConfig) -> DecoderConfig:
        length, trained = self._engine.max_model_len or 0, config.rotary.longest_length
        if length <= trained or type(config.rotary) is not Rotary or not config.rotary_size:
            return config
        if self.options.rope_scaling is not None:
            return config
        if self._speaks:
            log.warning(
                "--max-model-len %d is beyond the %d positions that the model was trained for, so YaRN stretches them "
                "by %.3g. That can cost some quality, on short texts too. --rope-scaling chooses another scaling.",
                *(length, trained, length / trained),
            )
        return replace(config, rotary=config.rotary.stretched(length))

    def _with_room_for_prompts(self, config: DecoderConfig) -> DecoderConfig:
        if not config.is_encoder:
            return config
        length = self._engine.max_model_len or min(config.rotary.default_length, LONGEST_ENCODED)
        return replace(config, least_step_tokens=max(length, ENCODER_STEP[self.device.type]))

    def _bytes_to_offload(self) -> float:
        if self.device.type == "cuda":
            return self._engine.cpu_offload_gb * 2**30
        if self._engine.cpu_offload_gb and self._speaks:
            log.warning("Ignoring --cpu-offload-gb: on a CPU, all weights are in host memory.")
        return 0

    def _read_headers(self) -> Matched:
        """The whole checkpoint's tensors, checked against the whole model. Empty if they are to be drawn."""
        hint, is_gguf = hint_of(self.options), isinstance(self.checkpoint, Gguf)
        settings = self.checkpoint.config.get("quantization_config") or {}
        if self.options.load_format == "dummy":
            if hint or settings:
                raise StartupError(
                    "--load-format dummy draws only unquantized weights: `cypris bench` writes random quantized ones"
                )
            return {}
        side_weights = self._recipe.side_weights if self._recipe else dict
        self.whole, weights = match_weights(self.checkpoint, self.family, self.whole, side_weights)
        tables = self.whole.model.embedding_name, self.whole.model.head_name
        weights |= quantize_plain({name: weights[name] for name in self.whole.matrices()}, hint, spared=tables)
        if self._speaks:
            log_hints(weights, hint, settings, is_gguf=is_gguf)
        return weights

    def _own_dtype(self, weights: Matched) -> str | None:
        """Quantizers often keep the config's float32 while they save 16 bits."""
        dtype, embedding = self.config.dtype, weights.get(self.whole.model.embedding_name)
        quantized = any(map(form_of, weights.values()))
        if dtype in (None, "float32") and isinstance(embedding, Stored) and quantized:
            dtype = type_name(embedding.dtype)
        return "bfloat16" if dtype == "float16" and self.config.overflows_float16 else dtype
