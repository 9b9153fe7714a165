import pytest

from cypris_engine.scheduling.lookahead import Lookahead


def depth(lookahead, tokens=1):
    return next(steps for steps in range(100) if not lookahead.wants_step(steps, tokens))


def after_steps_of(seconds):
    lookahead = Lookahead(step_tokens=2048)
    for step in range(30):
        lookahead.record_result(step * seconds, more_under_way=True)
    return lookahead


@pytest.mark.parametrize(("seconds", "steps"), [(0.06, 2), (0.005, 2), (0.003, 3), (0.001, 4), (0, 4)])
def test_quicker_steps_are_queued_deeper(seconds, steps):
    assert depth(after_steps_of(seconds)) == steps


def test_nothing_extra_is_queued_behind_a_long_prompt():
    assert depth(after_steps_of(0.001), tokens=2048) == 2


def test_time_spent_idle_is_not_a_step():
    lookahead = after_steps_of(0.001)
    for now in (0.03, 10, 20, 30):
        lookahead.record_result(now, more_under_way=False)
    assert depth(lookahead) == 4
