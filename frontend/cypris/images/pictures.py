"""A request's images, before and while they are in the form that the model takes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cypris.errors import BadRequestError
from cypris.images.processors import Processed

DETAILS = (None, "auto", "low", "high", "original")


@dataclass(eq=False)
class Picture:
    """It stands among the parts of a message, where no client's JSON can forge one."""

    where: str  # What errors call it.
    source: Any = field(repr=False)  # A URL or a file's bytes. From `LLM`, also a path, a PIL image or an array.
    is_small: bool = False  # The client asks for low detail.
    _processed: Processed | None = field(default=None, repr=False)

    @classmethod
    def at(cls, url: object, where: str, detail: object = None) -> "Picture":
        if not isinstance(url, str) or not url[:16].lower().startswith(("data:", "http://", "https://")):
            raise BadRequestError(where, "an image needs a data URL (data:image/png;base64,...), or an http(s) URL")
        if detail not in DETAILS:
            raise BadRequestError(where, "an image's detail must be auto, low, high or original")
        return cls(where, url, detail == "low")

    @classmethod
    def of_base64(cls, data: str, where: str) -> "Picture":
        return cls(where, data if data.startswith("data:") else f"data:;base64,{data}")

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, str) and self.source[:4].lower() == "http"

    @property
    def processed(self) -> Processed:
        """Only for the work that `ImageLoader.load` runs, so that nothing keeps megabytes unnoticed."""
        assert self._processed
        return self._processed

    def become(self, processed: Processed | None) -> None:
        self.source, self._processed = None, processed


Content = str | list[str | Picture]  # A list only if it has a picture.


def joined(contents: Iterable[Content | Picture], separator: str) -> Content:
    """The separator goes between neighbouring texts."""
    pieces: list[str | Picture] = []
    texts: list[str] = []
    for content in contents:
        for piece in content if isinstance(content, list) else [content]:
            if isinstance(piece, str):
                texts.append(piece)
            else:
                pieces += [separator.join(texts), piece]
                texts = []
    last = separator.join(texts)
    return list(filter(None, [*pieces, last])) if pieces else last
