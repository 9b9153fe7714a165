"""The one internal request and its one stream of events. Every API dialect translates to and from these."""

from cypris.generation.choice import Choice, Delta
from cypris.generation.request import Beams, GenerationRequest, check_choice_count
from cypris.generation.stream import Generation

__all__ = ["Beams", "Choice", "Delta", "Generation", "GenerationRequest", "check_choice_count"]
