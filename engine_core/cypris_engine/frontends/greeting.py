"""What frontends are told of a model."""

import hashlib
import random

import msgspec
from msgspec.structs import replace

from cypris_engine.adapters.decrees import Decrees
from cypris_engine.start import Started
from cypris_proto.engine_messages import Welcome


class Greeter:
    def __init__(self, started: Started, decrees: Decrees) -> None:
        self._started, self._decrees, self._fingerprint = started, decrees, _fingerprint(started)
        seed, replica = started.launch.model.seed, started.launch.replica
        self._seeds = random.Random(f"{seed} {replica}" if replica and seed is not None else seed)

    def welcome(self) -> Welcome:
        started = self._started
        launch, sizes = started.launch, started.sizes
        return Welcome(
            model_names=started.names,
            model_source=launch.model.model,
            text=started.text,
            max_model_len=sizes.max_model_len,
            max_logprobs=started.max_logprobs,
            seed=self._seeds.getrandbits(63),
            adapters=list(started.adapters.served.values()),
            takes_adapters=launch.engine.adapters.has_slots,
            abilities=started.model.abilities,
            longest_span=sizes.step_tokens,
            fingerprint=self._fingerprint,
            decrees=list(self._decrees.by_name.values()),
            rows=sizes.rows,
            most_waiting=launch.engine.max_waiting_requests,
        )


def _fingerprint(started: Started) -> str:
    """Of what a frontend builds its requests from. A config.json may hold a path, or the weights' format."""
    abilities = started.model.abilities
    images = abilities.images and replace(abilities.images, config={})
    parts = started.names, started.text, abilities.generates, abilities.pooling, images
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="deterministic")).hexdigest()[:32]
