"""A suspect runs alone, whatever else there is, and nobody's tokens change."""

import random

import pytest
from msgspec.structs import replace

from cypris_engine.cache.policies import Policies
from cypris_engine.scheduling.trials import RECESS_STEPS, Trials
from cypris_proto.description import DrafterDescription, Sizes
from cypris_proto.engine_messages import OnTrial
from cypris_proto.images import Image, ImageInterface, ImageUse
from cypris_proto.pooling import Pool
from cypris_proto.sampling import Grammar
from cypris_proto.worker_messages import Step
from tests.support.drafting_rig import DraftingRig
from tests.support.fake_worker import VOCAB, inputs_of, vector_of
from tests.support.scheduler_rig import Rig, alone, layer_groups
from tests.support.serving_rig import ROOMY, US, ServingRig

IMAGES = ImageInterface("fake", {}, {}, {}, "float32", most_features=4, most_images=1)


class Watched:
    """Takes the scheduler's place in a rig, and checks each step as a frontend would judge a crash in it."""

    def __init__(self, rig):
        self._rig, self._scheduler, self.accused = rig, rig.scheduler, []
        trials = Trials(rig.scheduler, self._announce)
        self.add, self.remove, self._schedule = trials.add, trials.remove, trials.schedule

    def __getattr__(self, name):
        return getattr(self._scheduler, name)

    def schedule(self):
        if step := self._schedule():
            requests = [request for request in self.running if request.row in step.rows]
            if suspects := list(filter(is_suspect, self.accused + requests)):
                assert set(suspects) == set(requests) == {self.accused[-1]}
        return step

    def _announce(self, request):
        assert not self._rig.under_way and not any(map(is_suspect, self.accused))
        self.accused.append(request)


def is_suspect(request):
    return not request.finished and len(request.tokens) < request.cleared_at


def random_rig(rng):
    windows, step_tokens = rng.choice([[None], [6], [None, 5]]), rng.choice([4, 16, 100])
    rows, spare = rng.choice([1, 3, 8]), rng.choice([1, 1, 2, 10])
    if rng.random() < 0.3:
        sizes = Sizes(64, rows, step_tokens, 4, 16 * len(windows) * spare)
        options = {"num_speculative_tokens": 3, "fixed_draft_length": True, "depth": rng.randint(1, 4)}
        return DraftingRig(sizes, DrafterDescription("draft_model", 0.1), lambda _: 0.6, windows=windows, **options)
    state_pages, stages = rng.choice([0, 0, 2]), rng.choice([1, 1, 3])
    pages = spare * Policies(layer_groups(windows, state_pages), 4, step_tokens, state_pages).most_pages(64)
    sizes = Sizes(64, rows, step_tokens, 4, pages, rng.choice([0, pages]), stages, state_pages)
    rig = Rig(sizes, windows, depth=rng.randint(0, 3) + stages, images=IMAGES)
    rig.held[b"image"] = Image(b"image", 4, {})
    return rig


def add_random_request(rig, rng):
    prompt = [0] * rng.choice([4, 20]) + rng.choices(range(VOCAB), k=rng.randint(1, 20))
    images = [ImageUse(b"image", [(0, 4)])] if rig.held and rng.random() < 0.3 else []
    pool = Pool(0) if rig.held and rng.random() < 0.2 else None
    most = 0 if pool else rng.randint(0, 64 - len(prompt))
    rig.add(prompt, most, images=images, pool=pool, stop_tokens=rng.choice([[], [3]]), trial=rng.choice([0, 0, 1, 6]))


@pytest.mark.parametrize("seed", range(10))
def test_in_any_traffic_each_suspect_is_tried_once_and_alone(seed):
    rng = random.Random(seed)
    for _ in range(12):
        rig, aborted = random_rig(rng), set()
        rig.scheduler = Watched(rig)
        for _ in range(80):
            if rng.random() < 0.2:
                add_random_request(rig, rng)
            if rng.random() < 0.04 and (
                live := [each for each in rig.requests if not (each.finished or each in aborted)]
            ):
                aborted.add(victim := rng.choice(live))
                rig.scheduler.remove(victim)
            rig.turn()
        rig.finish()

        ended = [request for request in rig.requests if request not in aborted]
        suspects = [request for request in ended if request.cleared_at > request.prompt_len]
        assert [request for request in rig.scheduler.accused if request not in aborted] == suspects
        for request in ended:
            if request.pool:
                assert rig.outputs[request][0].vector == vector_of(inputs_of(request.tokens, request), request.pool)
            else:
                assert (rig.tokens(request), rig.outputs[request][-1].finish) == alone(request)


def test_others_keep_their_pages_and_go_on_between_trials():
    rig = Rig(ROOMY)
    rig.scheduler = Watched(rig)
    bystander = rig.add([1], 60)
    rig.turn()
    suspects = [rig.add([token], 2, trial=4) for token in (2, 3)]
    while not suspects[1].finished:
        rig.turn()
    assert len(rig.tokens(bystander)) == 2 + RECESS_STEPS and not rig.scheduler.preemptions


def test_a_suspect_gets_its_grammar_and_anothers_slot_and_is_announced_before_its_step():
    rig = ServingRig(replace(ROOMY, rows=2), max_loras=1)
    one, two = rig.load("one", "1"), rig.load("two", "2")
    bystander = rig.submit(one, max_tokens=50)
    rig.turn()
    suspect = rig.submit(two, trial=2, grammar=Grammar("name", "", [1]))
    rig.serving.abort(US, rig.submit(None, trial=2), "abort")
    while (US, OnTrial(suspect)) not in rig.frontends.heard:
        rig.turn()
    first = next(step for step in reversed(rig.ranks.sent(Step)) if step.new_rows)
    assert [new.adapter for new in first.new_rows] == [two.id] and rig.serving.life().ended_on_trial
    assert not rig.tokens(suspect) and not rig.end_of(bystander)
    rig.finish()
    assert rig.tokens(suspect) and len(rig.tokens(bystander)) == 50 and not rig.serving.life().ended_on_trial
