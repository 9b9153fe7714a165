"""The special tokens that a tokenizer puts around a text or a pair, and how much of each text fits between them.

The library's own truncation is a setting that all requests would share, and it does not tell what it cut.
"""

from typing import NamedTuple

from tokenizers import Tokenizer


class Frame(NamedTuple):
    before: list[int]
    between: list[int]
    after: list[int]
    second_segment: int | None  # Where token type 1 begins, counted from the first text's end.

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


def find_frame(tokenizer: Tokenizer, *, pair: bool, special: bool) -> Frame:
    """Reads it off a sample, whatever the kind of post-processor."""
    sample = tokenizer.encode("a", "b" if pair else None, add_special_tokens=special)
    ids = sample.ids
    own = [place for place, is_added in enumerate(sample.special_tokens_mask) if not is_added]
    count = len(tokenizer.encode("a", add_special_tokens=False))
    first_end, end = own[count - 1] + 1, own[-1] + 1
    second_segment = sample.type_ids.index(1) - first_end if pair and 1 in sample.type_ids[first_end:] else None
    return Frame(ids[: own[0]], ids[first_end : own[count] if pair else end], ids[end:], second_segment)


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each of two texts keeps. The longer is cut first, and gets the odd one."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
