"""The scheduler in front of several stages, whose timing is simulated on top of the fake worker."""

import random
from collections import deque

import pytest
from msgspec.structs import replace

from cypris_engine.scheduling.lookahead import Lookahead
from cypris_proto.description import Sizes
from tests.support.fake_worker import VOCAB
from tests.support.scheduler_rig import Rig, alone

ROOMY = Sizes(max_model_len=1024, rows=64, step_tokens=64, page_size=16, pages=1000)
STAGE_TIME, WAY_BACK = 10, 1  # Milliseconds: for a step in a stage, and from a result to the next step's arrival.
each_depth = pytest.mark.parametrize("stages", [2, 3, 4])


class Simulation(Rig):
    """The core's loop. A step enters the first stage once the tokens that it needs have left the last."""

    def __init__(self, stages, *, aware=True, sizes=ROOMY):
        super().__init__(replace(sizes, stages=stages if aware else 1))
        self._lookahead, self._stages, self._aware = Lookahead(sizes.step_tokens), stages, aware
        self._now, self._sampled_at, self._ends = 0, {}, deque()
        self.starts = []

    def turn(self):
        while self._wants_step() and (step := self.send()):
            self._time(step)
        if not self.under_way:
            return False
        self._now = self._ends.popleft() + WAY_BACK
        self.receive()
        self._lookahead.record_result(self._now / 1000, more_under_way=bool(self.under_way))
        return True

    def utilisation(self, first=0, last=None):
        """The share of time that a stage is busy, from one step to another. It is the same for all stages."""
        starts = self.starts[first:last]
        return (len(starts) - 1) * STAGE_TIME / (starts[-1] - starts[0])

    def _wants_step(self):
        if self._aware:
            return self._lookahead.wants_step(self.scheduler.steps_under_way, self.scheduler.tokens_under_way)
        return len(self.under_way) <= self._stages  # As deep a queue, so that only the grouping differs.

    def _time(self, step):
        self._sampled_at.update((new.row, 0) for new in step.new_rows)
        free_at = self.starts[-1] + STAGE_TIME if self.starts else 0
        self.starts.append(max(self._now, free_at, *(self._sampled_at[row] for row in step.rows)))
        self._ends.append(self.starts[-1] + self._stages * STAGE_TIME)
        self._sampled_at.update(
            (row, self._ends[-1]) for row, samples in zip(step.rows, step.samples, strict=True) if samples
        )


def serve_clients(simulation, clients, turns=300):
    """Each client sends its next request when the last has ended. Returns the utilisation while they do."""
    rng = random.Random(0)
    for _ in range(turns):
        for _ in range(clients - sum(not request.finished for request in simulation.requests)):
            simulation.add(rng.choices(range(VOCAB), k=rng.randint(1, 40)), rng.randint(5, 60))
        simulation.turn()
    simulation.finish()
    assert all(simulation.tokens(request) == alone(request)[0] for request in simulation.requests)
    return simulation.utilisation(last=turns)


@each_depth
def test_with_enough_requests_the_stages_are_busy(stages):
    assert serve_clients(Simulation(stages), clients=16) > 0.98
    assert serve_clients(Simulation(stages, aware=False), clients=16, turns=50) < 1.1 / stages


@each_depth
@pytest.mark.parametrize("count", [1, 2, 3, 4, 9, 14])
def test_requests_that_arrive_together_form_even_groups_and_never_lose_a_turn(stages, count):
    simulation = Simulation(stages)
    for index in range(count):
        simulation.add([index], 30)
    simulation.finish()
    groups = min(stages, count)
    for first in range(3 * stages, 20):
        steps = simulation.steps[first : first + groups]
        assert sorted(row for step in steps for row in step.rows) == list(range(count))
        assert all(count // groups <= len(step.rows) <= -(-count // groups) for step in steps)
        assert simulation.starts[first + groups] - simulation.starts[first] == stages * STAGE_TIME


@each_depth
def test_the_groups_even_out_after_one_has_left(stages):
    simulation = Simulation(stages)
    requests = [simulation.add([index], 40) for index in range(stages * stages)]
    for _ in range(5 * stages):
        simulation.turn()
    for request in [request for request in requests if request.row in simulation.steps[-1].rows]:
        simulation.scheduler.remove(request)
    settled = len(simulation.steps) + 2 * stages
    simulation.finish()
    assert {len(step.rows) for step in simulation.steps[settled : settled + 20]} == {stages - 1}
    assert simulation.utilisation(settled, settled + 20) == 1


@each_depth
def test_chunks_of_a_prompt_follow_one_another_and_a_stream_keeps_its_pace(stages):
    simulation = Simulation(stages)
    stream, _ = simulation.add([1], 50), simulation.add([2] * 1000, 1)
    while len(simulation.steps) < 15:
        simulation.turn()
    assert simulation.utilisation() == 1
    assert [stream.row in step.rows for step in simulation.steps] == [index % stages == 0 for index in range(15)]


@each_depth
@pytest.mark.parametrize("count", [1, 2, 16])
def test_one_step_waits_behind_those_that_run(stages, count):
    simulation = Simulation(stages)
    for index in range(count):
        simulation.add([index], 50)
    for _ in range(30):
        simulation.turn()
    assert len(simulation.under_way) + 1 == min(stages, count) + 1  # A turn ends by taking a result.


@each_depth
def test_the_oldest_finishes_first_when_pages_are_short(stages):
    simulation = Simulation(stages, sizes=replace(ROOMY, page_size=4, pages=16))
    requests = [simulation.add([index], 63) for index in range(8)]
    while not any(request.finished for request in requests):
        assert simulation.turn()
    assert requests[0].finished and simulation.scheduler.preemptions
    simulation.finish()
    assert all(simulation.tokens(request) == alone(request)[0] for request in requests)
