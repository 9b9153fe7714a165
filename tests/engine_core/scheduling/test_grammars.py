"""The core lets a request run only when the worker has its grammar, and bounds what the worker keeps."""

import random

from cypris_engine.request import Request
from cypris_engine.scheduling.grammars import SPARE_GRAMMARS, Grammars
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import Grammar, Sampling
from cypris_proto.worker_messages import Prepared

ROWS = 4


def request(name):
    return Request(b"", TokenRequest(0, [0], 1, 1, Sampling(grammar=name and Grammar(name, "", [1]))))


def test_a_grammar_is_compiled_once_and_only_its_first_requests_wait():
    grammars, first, second = Grammars("text", ROWS), request("a"), request("a")
    assert grammars.enter(request(None)) and grammars.next_order() is None
    assert not grammars.enter(first)
    order = grammars.next_order()
    assert ([each.name for each in order.grammars], order.text) == (["a"], "text")
    assert not grammars.enter(second) and grammars.next_order() is None
    assert grammars.take(Prepared("a", None)) == [first, second]
    assert grammars.leave(first) and grammars.leave(second)
    assert grammars.enter(request("a")) and not grammars.enter(request("b"))
    assert grammars.next_order().text is None


def test_whatever_comes_and_goes_the_worker_has_what_runs_and_no_more_than_the_bound():
    rng, grammars = random.Random(0), Grammars("text", ROWS)
    held, running, compiling, kept, most = [], [], [], set(), 0
    for tick in range(20000):
        if tick < 8000 and rng.random() < 0.5:
            new = request(str(rng.randrange(600)))
            (running if grammars.enter(new) else held).append(new)
        for requests, chance, scheduled in ((running, 0.3, True), (held, 0.03, False)):
            if requests and rng.random() < chance:
                assert grammars.leave(requests.pop(rng.randrange(len(requests)))) == scheduled
        if order := grammars.next_order():
            kept -= set(order.forgotten)
            compiling += [grammar.name for grammar in order.grammars]
        if compiling and rng.random() < 0.6:
            name, fault = compiling.pop(0), "bad" if rng.random() < 0.1 else None
            for released in grammars.take(Prepared(name, fault)):
                held.remove(released)
                running += [] if fault else [released]
            kept |= set() if fault else {name}
        assert all(each.sampling.grammar.name in kept for each in running)
        most = max(most, len(kept))
    assert not held and not running and ROWS + SPARE_GRAMMARS < most <= ROWS + 2 * SPARE_GRAMMARS
