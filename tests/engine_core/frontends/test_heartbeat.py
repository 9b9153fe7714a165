"""How often frontends hear from the core."""

import pytest

from cypris_engine.frontends.heartbeat import MOST_UNREAD, SOONEST_SECONDS, Condition, Heartbeat
from cypris_proto.engine_messages import STATUS_SECONDS, Echo, Status, TokenRequest
from cypris_proto.sampling import Sampling
from tests.support.serving_rig import THEM, US, Listeners


def heard_by(frontends, frontend):
    return [message for each, message in frontends.heard if each == frontend]


def test_news_comes_soon_and_no_news_seldom():
    heartbeat = Heartbeat(frontends := Listeners())
    assert heartbeat.beat(Condition(), 0) == STATUS_SECONDS
    heartbeat.count_submit(US, TokenRequest(0, [1], 1, 1, Sampling(), marks=[7, 8, 7]))
    assert heartbeat.beat(Condition(1), 0.01) == pytest.approx(SOONEST_SECONDS - 0.01)
    for now in (0.1, 0.2, 1.0, 1.2):
        heartbeat.beat(Condition(1), now)
    assert heard_by(frontends, US) == [Status(), Status(1, submits=1, marks=[7, 8]), Status(1, submits=1)]
    assert heard_by(frontends, THEM) == [Status(), Status(1, marks=[7, 8]), Status(1)]


def test_little_queues_up_for_a_stopped_frontend_and_it_hears_again_once_it_answers():
    heartbeat, beats = Heartbeat(frontends := Listeners()), 16 * MOST_UNREAD
    frontends.hanging.add(THEM)
    for second in range(beats):
        heartbeat.beat(Condition(), second)
    assert (len(heard_by(frontends, US)), len(heard_by(frontends, THEM))) == (beats, MOST_UNREAD + 4)
    frontends.take_echo(THEM, Echo(0))
    heartbeat.beat(Condition(5), beats)
    assert heard_by(frontends, THEM)[-1] == Status(5)
