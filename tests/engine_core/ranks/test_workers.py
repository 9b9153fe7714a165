"""Whom the core blames, in the orders of events that real processes cannot be made to produce on a CPU."""

import socket
from itertools import count

import pytest

from cypris_engine.ranks import workers as workers_module
from cypris_engine.ranks.node import WorkerError, poll
from cypris_engine.ranks.workers import Workers
from cypris_engine.start import describe_model
from cypris_proto.config import ParallelConfig
from cypris_proto.errors import StartupError
from cypris_proto.worker_messages import Failed, Opened, Report, Step, StepResult, Vitals, Whereabouts

ON_ITS_CARD = Whereabouts("synchronize", waiting=True)


class ScriptedNode:
    name = None

    def __init__(self, ranks):
        self.ranks, self.orders, self.whereabouts, self._reports = range(ranks), [], {}, []
        self.ticks = count(step=0)
        self._bell, self._rope = socket.socketpair()

    def say(self, rank, message):
        self._reports.append(Report(rank, message))
        self._rope.send(b"!")

    def sources(self):
        return [self._bell.fileno()]

    def read(self, ready):
        if self._bell.fileno() in ready:
            self._bell.recv(1)
            yield self._reports.pop(0)

    def send(self, message):
        self.orders.append(message)

    def inspect(self, inspection):
        for rank, whereabouts in self.whereabouts.items() if inspection.ask_workers else ():
            self.say(rank, whereabouts)
        return [Report(rank, Vitals(0, stopped=False, ticks=next(self.ticks))) for rank in self.ranks]


@pytest.fixture(autouse=True)
def short_inquests(monkeypatch):
    monkeypatch.setattr(workers_module, "INQUEST_SECONDS", 0.1)


def opened(cards, **sizes):
    node = ScriptedNode(len(cards))
    for rank, card in enumerate(cards):
        node.say(rank, Opened(card, "rendezvous"))
    return node, Workers(ParallelConfig(rank_timeout=0.1, **sizes), [node])


def stepping(width, stages=1):
    node, workers = opened([None] * width * stages, tensor_parallel_size=width, pipeline_parallel_size=stages)
    workers.gather(Opened, "while opening")
    workers.send(Step())
    return node, workers


def next_results(workers):
    return list(workers.results(poll(workers.sources(), workers.seconds_to_look())))


def last_words(workers):
    with pytest.raises(WorkerError) as raised:
        while True:
            next_results(workers)
    return str(raised.value)


@pytest.mark.parametrize(
    ("later", "words"),
    [(Failed("out of memory"), "rank 2: out of memory"), (Failed("reset too", bystander=True), "rank 0: reset")],
)
def test_a_bystanders_error_counts_only_if_no_rank_has_one_of_its_own(later, words):
    node, workers = stepping(3)
    node.say(0, Failed("reset", bystander=True))
    node.say(2, later)
    assert last_words(workers) == words


def test_ranks_that_wait_on_their_cards_have_a_deadline_and_are_not_blamed_for_another():
    node, workers = stepping(3)
    node.whereabouts = {0: ON_ITS_CARD, 1: Whereabouts("upload", waiting=False), 2: ON_ITS_CARD}
    assert last_words(workers).startswith("rank 1 stalled in a step: it is stuck in upload. ")


def test_if_all_wait_those_furthest_behind_are_named():
    node, workers = stepping(2, stages=2)
    node.whereabouts = dict.fromkeys(range(4), ON_ITS_CARD)
    for rank in (0, 1):
        node.say(rank, StepResult([]))
    assert last_words(workers).startswith("rank 2 and rank 3 stalled in a step: it waits for its device")


@pytest.mark.parametrize(("ticks", "worrying", "fatal"), [(0, 2, 10), (1, 5, 34)])
def test_a_lone_rank_stalls_and_is_given_up_later_while_it_computes(ticks, worrying, fatal):
    node, workers = stepping(1)
    node.ticks, node.whereabouts, stalls = count(step=ticks), {0: Whereabouts("forward", waiting=False)}, []
    assert workers.seconds_to_look() > 1000
    workers.set_deadline()
    with pytest.raises(WorkerError, match="stalled in a step: it is stuck in forward"):
        while True:
            assert not next_results(workers)
            stalls.append(workers.is_stalled)
    assert stalls == [look >= worrying for look in range(1, fatal)]


def test_an_answer_ends_a_stall():
    node, workers = stepping(1)
    workers.set_deadline()
    workers.send(Step())
    while not workers.is_stalled:
        next_results(workers)
    node.say(0, StepResult([]))
    assert next_results(workers) and not workers.is_stalled


def test_the_sampling_rank_delivers_and_a_laggard_limits_the_steps_under_way():
    node, workers = stepping(1, stages=2)
    while workers.has_room():
        node.say(1, StepResult([[7]]))
        assert next_results(workers) == [StepResult([[7]])]
        workers.send(Step())
    node.say(0, StepResult([[]]))
    assert (next_results(workers), workers.has_room()) == ([], True)


@pytest.mark.parametrize(("cards", "nccl"), [("abc", True), ("aba", False), ([None] * 3, False)])
def test_nccl_needs_a_card_for_each_rank(cards, nccl, caplog):
    node, workers = opened(cards, tensor_parallel_size=3)
    node.say(0, Failed("far enough"))
    with pytest.raises(WorkerError, match="far enough"):
        describe_model(workers)
    assert (node.orders[0].nccl, "share a card" in caplog.text) == (nccl, cards == "aba")


def test_ranks_with_and_without_a_card_are_refused():
    with pytest.raises(StartupError, match="rank 1 sees no GPU"):
        describe_model(opened(["a", None], tensor_parallel_size=2)[1])
