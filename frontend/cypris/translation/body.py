"""The part of a body that needs no translation."""

import re
from typing import Any, ClassVar, TypeVar

from cypris.catalog import Catalog
from cypris.errors import BadRequestError
from cypris.generation.fields import ModelBody, SamplingBody
from cypris.http.body import decode_fields, parse
from cypris.http.replies import Json
from cypris.served_model import ServedModel

DEEPEST_BODY = 128

_SEVERAL_CHOICES = {"n", "best_of", "use_beam_search", "length_penalty", "early_stopping"}
SHARED_FIELDS = {*SamplingBody.__struct_fields__, "chat_template_kwargs"} - _SEVERAL_CHOICES


class TranslatedBody(ModelBody, kw_only=True):
    VENDORS_MODELS: ClassVar[re.Pattern[str]]
    REFUSED: ClassVar[dict[str, str]]  # Fields that must be off, each with the reason and the remedy.

    shared: Json  # The sent fields that mean what they do in a chat, such as the samplers.
    stream: bool = False

    def is_slow(self) -> bool:
        return True

    def served_model(self, catalog: Catalog) -> ServedModel:
        """Agents ask for their vendor's models unless told otherwise, and for side tasks even then."""
        stands_in = self.model and not catalog.knows(self.model) and self.VENDORS_MODELS.match(self.model)
        return catalog.model(None if stands_in else self.model)


Body = TypeVar("Body", bound=TranslatedBody)


def read_translated(raw: bytes, kind: type[Body]) -> tuple[Body, list[str]]:
    """The body, and the names of the fields that it ignores."""
    sent, own = decode_fields(raw), {*kind.__struct_fields__, *kind.REFUSED} - {"shared"}
    _check_depth(sent)
    for name, problem in kind.REFUSED.items():
        if sent.get(name):
            raise BadRequestError(name, problem)
    shared = {name: value for name, value in sent.items() if name in SHARED_FIELDS and name not in own}
    return parse(sent | {"shared": shared}, kind), [name for name in sent if name not in own and name not in shared]


def _check_depth(sent: Json) -> None:
    """Parts of it are walked, echoed and stored, all by recursion."""
    level: list[Any] = [sent]
    for _ in range(DEEPEST_BODY):
        inner = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return
    raise BadRequestError(None, f"the body is nested more than {DEEPEST_BODY} deep")
