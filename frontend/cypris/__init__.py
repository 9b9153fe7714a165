"""Cypris, an LLM inference server. This package is its command, its HTTP frontend and its `LLM` class."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineError",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PromptAdapterRequest",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "__version__",
]

if TYPE_CHECKING:
    from cypris.offline.adapters import LoRARequest, PromptAdapterRequest
    from cypris.offline.engine import EngineError
    from cypris.offline.llm import LLM
    from cypris.offline.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, Logprob, RequestOutput
    from cypris.offline.params import BeamSearchParams, GuidedDecodingParams, SamplingParams, StructuredOutputsParams
    from cypris.offline.pooling import (
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingParams,
        ScoringOutput,
        ScoringRequestOutput,
    )
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, since every command and process of ours imports this package."""
        if name in __all__:
            for module in ("outputs", "engine", "adapters", "params", "pooling", "llm"):
                if found := getattr(importlib.import_module(f"cypris.offline.{module}"), name, None):
                    return found
        raise AttributeError(f"module 'cypris' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
