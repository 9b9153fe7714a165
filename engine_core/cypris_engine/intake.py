"""Makes the scheduler's request of what a frontend submits: with its adapter and images, and only if it is sound."""

import os
from collections import defaultdict
from collections.abc import Container

from msgspec.structs import replace

from cypris_engine.admission import find_fault, find_misuse
from cypris_engine.request import Request
from cypris_engine.scheduling.grammars import for_adapter
from cypris_engine.start import Started
from cypris_proto.adapters import Adapter
from cypris_proto.engine_messages import Output, TokenRequest
from cypris_proto.images import Image
from cypris_proto.sampling import MAX_BEAM_SCORES

ADAPTER_GONE = "the adapter was unloaded or replaced before this request reached the engine"


class Intake:
    def __init__(self, started: Started) -> None:
        self._started = started
        self._images: defaultdict[bytes, dict[bytes, Image]] = defaultdict(dict)  # By frontend and digest.

    def hold_image(self, frontend: bytes, image: Image) -> None:
        self._images[frontend][image.digest] = image

    def release_image(self, frontend: bytes, digest: bytes) -> None:
        self._images[frontend].pop(digest, None)

    def release_images_of(self, frontends: Container[bytes]) -> None:
        for frontend in [frontend for frontend in self._images if frontend in frontends]:
            del self._images[frontend]

    def take(self, frontend: bytes, spec: TokenRequest) -> Request | Output:
        """The request, or the output that fails it."""
        adapter, images = self._started.adapters.usable.get(spec.adapter), self._images.get(frontend, {})
        if spec.adapter and not adapter:
            return Output(spec.id, [], finish="error", error=ADAPTER_GONE, refused=True)
        if fault := self._fault(spec, adapter) or find_misuse(spec, self._started.model.abilities, images):
            return Output(spec.id, [], finish="error", error=fault)
        if not self._started.launch.engine.enable_prefix_caching:  # The parts of a series still share their pages.
            spec.cache_salt = f"{frontend.hex()} {spec.series}" if spec.part else os.urandom(16).hex()
        if grammar := spec.sampling.grammar:
            spec.sampling = replace(spec.sampling, grammar=for_adapter(grammar, adapter))
        return Request(frontend, spec, adapter, images)

    def _fault(self, spec: TokenRequest, adapter: Adapter | None) -> str | None:
        started = self._started
        vocab_size = ((adapter and adapter.description.text) or started.text).vocab_size
        most_scores = min(max(started.max_logprobs, MAX_BEAM_SCORES if spec.part else 0), vocab_size)
        virtual_tokens = adapter.description.virtual_tokens if adapter else 0
        return find_fault(spec, started.sizes, vocab_size, most_scores, virtual_tokens)
