"""The part of a body that needs no translation."""

import re
from typing import ClassVar, TypeVar

from cypris.bodies.decoding import Json, decode_fields, parse
from cypris.bodies.fields import ModelBody, SamplingBody
from cypris.catalog import Catalog
from cypris.errors import BadRequestError
from cypris.served_model import ServedModel

_SEVERAL_CHOICES = {"n", "best_of", "use_beam_search", "length_penalty", "early_stopping"}
SHARED_FIELDS = {*SamplingBody.__struct_fields__, "chat_template_kwargs"} - _SEVERAL_CHOICES


class TranslatedBody(ModelBody, kw_only=True):
    VENDORS_MODELS: ClassVar[re.Pattern[str]]
    REFUSED: ClassVar[dict[str, str]]  # Fields that must be off, each with the reason and the remedy.

    shared: Json  # The sent fields that mean what they do in a chat, such as the samplers.
    stream: bool = False

    def is_slow(self) -> bool:
        return True  # As a chat is.

    def served_model(self, catalog: Catalog) -> ServedModel:
        """Agents ask for their vendor's models unless told otherwise, and for side tasks even then."""
        stands_in = self.model and not catalog.knows(self.model) and self.VENDORS_MODELS.match(self.model)
        return catalog.model(None if stands_in else self.model)


Body = TypeVar("Body", bound=TranslatedBody)


def read_translated(raw: bytes, kind: type[Body]) -> tuple[Body, list[str]]:
    """The body, and the names of the fields that it ignores."""
    sent, own = decode_fields(raw), {*kind.__struct_fields__, *kind.REFUSED} - {"shared"}
    for name, problem in kind.REFUSED.items():
        if sent.get(name):
            raise BadRequestError(name, problem)
    shared = {name: value for name, value in sent.items() if name in SHARED_FIELDS and name not in own}
    return parse(sent | {"shared": shared}, kind), [name for name in sent if name not in own and name not in shared]
