"""How many steps the core keeps under way.

One runs while the next waits at the worker. That is too few for a fast model: a result's way to the core and the
next step's way back cross three threads, and can take longer than the step that covers for them.

In a pipeline up to one step runs in each stage, and together they count as one. Those behind them start at the pace of
the results, so the time between two results is what each adds to the queue, whether the pipeline is full or not.
"""

FEWEST_STEPS, MOST_STEPS = 2, 4
QUEUED_SECONDS = 0.004  # Work to have waiting behind the running step. A new request waits behind it too.
SMOOTHING = 0.25


class Lookahead:
    def __init__(self, step_tokens: int) -> None:
        self._few_tokens = step_tokens // 2
        self._step_seconds = QUEUED_SECONDS
        self._running_since: float | None = None

    def record_result(self, now: float, more_under_way: bool) -> None:
        if self._running_since is not None:
            seconds = min(now - self._running_since, 2 * QUEUED_SECONDS)  # One long prompt is soon forgotten.
            self._step_seconds += SMOOTHING * (seconds - self._step_seconds)
        self._running_since = now if more_under_way else None

    def wants_step(self, steps: int, tokens: int) -> bool:
        """Given the steps and the tokens under way. Many tokens take long, however quick the last steps were."""
        thin = (steps - 1) * self._step_seconds < QUEUED_SECONDS and tokens < self._few_tokens
        return steps < FEWEST_STEPS or (thin and steps < MOST_STEPS)
