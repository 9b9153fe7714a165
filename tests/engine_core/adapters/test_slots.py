"""Who gets an adapter slot, and when."""

import random

import pytest

from cypris_engine.adapters.slots import AdapterSlots
from cypris_engine.request import Request
from cypris_proto.adapters import Adapter, AdapterDescription, AdapterSource
from cypris_proto.config import AdapterConfig
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import Sampling
from cypris_proto.worker_messages import Step


def request(adapter_id, kind="lora"):
    adapter = Adapter(adapter_id, AdapterSource(kind, "", ""), AdapterDescription("", 0)) if adapter_id else None
    return Request(b"", TokenRequest(0, [0], 1, 1, Sampling()), adapter)


def slots_for(loras):
    return AdapterSlots(AdapterConfig(enable_lora=True, max_loras=loras, enable_prompt_adapter=True))


def admit(slots, waiting, rows=100):
    admitted, step = [], Step()
    while len(admitted) < rows and (first := next(slots.admissible(waiting), None)):
        slots.take(first, step)
        waiting.remove(first)
        admitted.append(first)
    return admitted, step.installs


def test_the_slot_that_has_been_idle_longest_is_filled_and_each_kind_has_its_own():
    slots = slots_for(3)
    (one, two, three, _), installs = admit(slots, [request(1), request(2), request(3), request(4, "soft prompt")])
    assert installs == [(1, 0), (2, 1), (3, 2), (4, 0)]
    for each in (two, three, one):
        slots.give_back(each)
    assert admit(slots, [request(2), request(5), request(1)])[1] == [(5, 2)]


def test_a_request_without_a_slot_holds_up_only_later_ones_of_the_quietest_slot():
    slots = slots_for(2)
    admit(slots, [request(1), request(1), request(2)])
    waiting = [request(2), request(3), request(2), request(1), request(0), request(4, "soft prompt")]
    assert list(slots.admissible(waiting)) == [waiting[0], *waiting[3:]]


def test_adapters_that_alternate_on_one_slot_are_served_in_batches():
    slots, waiting = slots_for(1), [request(1 + index % 3) for index in range(30)]
    for adapter_id in (1, 2, 3):
        batch, installs = admit(slots, waiting)
        assert (len(batch), installs) == (10, [(adapter_id, 0)])
        for each in batch:
            slots.give_back(each)


@pytest.mark.parametrize("seed", range(10))
def test_a_rare_adapter_gets_its_turn_among_resident_ones_that_never_rest(seed):
    rng = random.Random(seed)
    count, longest = rng.choice([1, 2, 4, 8]), 12
    slots, waiting, ends, rare = slots_for(count), [], {}, {}
    for tick in range(600):
        waiting += [request(adapter_id) for adapter_id in range(count + 1)]
        if tick % 60 == 20:
            waiting.append(new := request(100 + tick))
            rare[new] = tick
        ends |= {each: tick + rng.randint(3, longest) for each in admit(slots, waiting, rows=1000)[0]}
        assert all(each.adapter for each in waiting)
        assert len({each.adapter.id for each in ends if each.adapter}) <= count
        assert all(tick - since <= 2 * longest for each, since in rare.items() if each in waiting)
        for each in [each for each, end in ends.items() if end == tick]:
            slots.give_back(each)
            del ends[each]
