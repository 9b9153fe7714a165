"""What each kind of layer group keeps in the page pool. The KV cache and the memory plan both count with this."""

from cypris_proto.description import LayerGroup


class FullAttention:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size

    def first_needed(self, position: int) -> int:
        """The earliest position whose KV is read by the token at `position` or a later one."""
        return 0

    def most_pages(self, end: int, start: int = 0) -> int:
        """That a request holds at once, while it computes from position `start` to `end`."""
        return -(-end // self._page_size) - self.first_needed(start) // self._page_size


class SlidingWindow(FullAttention):
    def __init__(self, page_size: int, window: int, step_tokens: int) -> None:
        super().__init__(page_size)
        self._window = window
        # A step reads the window of its first token and writes its own, and the two may begin anywhere in a page.
        self._step_pages = -(-(window - 1 + step_tokens + page_size - 1) // page_size)

    def first_needed(self, position: int) -> int:
        return max(0, position - self._window + 1)

    def most_pages(self, end: int, start: int = 0) -> int:
        return min(super().most_pages(end, start), self._step_pages)


class Policies:
    """Recurrent state takes the same pages from a request's admission to its end, and every token overwrites them."""

    def __init__(self, groups: list[LayerGroup], page_size: int, step_tokens: int, state_pages: int) -> None:
        self.attention = [
            SlidingWindow(page_size, group.window, step_tokens) if group.window else FullAttention(page_size)
            for group in groups
            if not group.recurrent
        ]
        self.state_pages = state_pages
        self.slides = any(group.window for group in groups)
        # Recurrent layers keep no state of an earlier position.
        self.reuses_prefixes = not any(group.recurrent or group.transient for group in groups)

    def most_pages(self, end: int, start: int = 0) -> int:
        """In all groups together."""
        return self.state_pages + sum(policy.most_pages(end, start) for policy in self.attention)
