"""A prompt as the model reads it: its tokens, the places of its images, and the spans that see ahead."""

from msgspec import Struct

from cypris_proto.images import Image, ImageUse

Span = tuple[int, int]  # [start, end)


class Prompt(Struct, frozen=True):
    tokens: list[int]
    images: list[ImageUse] = []  # In order.
    whole_spans: list[Span] = []
    image_data: dict[bytes, Image] = {}  # By digest.

    def last(self, count: int) -> "Prompt":
        """At most so many tokens of its end. An image that would be cut goes whole."""
        cut = max(len(self.tokens) - count, 0)
        cut = max([cut, *(use.end for use in self.images if use.start < cut)])
        uses = [use.moved(-cut) for use in self.images if use.start >= cut]
        spans = [(max(start - cut, 0), end - cut) for start, end in self.whole_spans if end > cut]
        return Prompt(self.tokens[cut:], uses, spans, {use.digest: self.image_data[use.digest] for use in uses})

    def without(self, start: int, end: int) -> "Prompt":
        """Less those tokens, which lie after the last image."""
        spans = [(first, max(min(last, start), last - (end - start))) for first, last in self.whole_spans]
        return Prompt(self.tokens[:start] + self.tokens[end:], self.images, spans, self.image_data)
