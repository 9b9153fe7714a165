"""Work on a request is synchronous, and reading its images is not. So it stops at them, and returns its rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from cypris.images.pictures import Picture
from cypris.served_model import ServedModel

Result = TypeVar("Result")
Later = TypeVar("Later")


@dataclass(frozen=True)
class NeedsImages(Generic[Result]):
    """The rest of a request's work, which needs its pictures. `ImageLoader.load` runs it."""

    model: ServedModel
    pictures: list[Picture]
    salt: str
    work: Callable[[], Result]

    def then(self, more: Callable[[Result], Later]) -> "NeedsImages[Later]":
        return NeedsImages(self.model, self.pictures, self.salt, lambda: more(self.work()))


def after_images(
    model: ServedModel, pictures: list[Picture], salt: str, work: Callable[[], Result]
) -> Result | NeedsImages[Result]:
    """Without pictures, the work runs at once."""
    return NeedsImages(model, pictures, salt, work) if pictures else work()
