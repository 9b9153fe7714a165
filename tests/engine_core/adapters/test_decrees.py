"""Replicas that hear of the same changes to adapters, in any order, end up alike."""

import random
import time

import pytest

from cypris_engine.adapters import decrees as decrees_module
from cypris_proto.engine_messages import Adopt, Decree, Decreed, UnloadAdapter
from cypris_proto.worker_messages import ReadAdapter
from tests.support.serving_rig import THEM, ServingRig


def decrees_of(rig):
    return rig.serving.greeter.welcome().decrees


def paths_of(rig):
    return {name: adapter.source.path for name, adapter in rig.registry.served.items()}


@pytest.mark.parametrize("seed", range(20))
def test_the_newest_decree_on_each_name_wins(seed):
    rng, rig, asked = random.Random(seed), ServingRig(seed=seed), []
    kinds = ["lora", "soft prompt"]
    decrees = [Decree(n, rng.choice(kinds), rng.choice("abc"), rng.choice([None, f"path {n}"])) for n in range(12)]
    for decree in rng.sample(decrees * 3, 36):
        asked.append(rig.ask(Adopt(decree)))
        for _ in range(rng.choice([0, 0, 3])):
            rig.turn()
    rig.finish()
    newest = {decree.name: decree for decree in decrees}
    assert set(decrees_of(rig)) == set(newest.values())
    assert paths_of(rig) == {name: decree.path for name, decree in newest.items() if decree.path}
    assert [rig.done(each).fault for each in asked] == [None] * 36
    told = [each.decree for frontend, each in rig.frontends.heard if frontend == THEM and isinstance(each, Decreed)]
    assert {decree.name: decree for decree in told} == newest and len(set(told)) == len(told)


def test_those_who_adopt_at_once_share_one_read_and_its_fault():
    rig = ServingRig()
    asked = [rig.ask(Adopt(Decree(1, "lora", "a", "broken"))) for _ in range(3)]
    rig.finish()
    assert all("it has no weights" in rig.done(each).fault for each in asked)
    assert len(rig.ranks.sent(ReadAdapter)) == 1 and not decrees_of(rig)


def test_an_operators_change_beats_what_came_from_a_clock_that_is_ahead():
    rig, tomorrow = ServingRig(), time.time_ns() + 10**14
    rig.ask_to_load("a", "ours")
    adopting = rig.ask(Adopt(Decree(tomorrow, "lora", "a", "theirs")))
    rig.finish()
    assert decrees_of(rig) == [Decree(tomorrow + 1, "lora", "a", "ours")] and not rig.done(adopting).fault
    rig.ask(UnloadAdapter("lora", "a"))
    assert decrees_of(rig) == [Decree(tomorrow + 2, "lora", "a", None)] and not paths_of(rig)


def test_only_the_newest_unloads_are_kept(monkeypatch):
    monkeypatch.setattr(decrees_module, "MOST_UNLOADS", 2)
    rig = ServingRig()
    for stamp, path in ((1, "weights"), (4, None), (2, None), (5, None), (3, None)):
        rig.ask(Adopt(Decree(stamp, "lora", f"name {stamp}", path)))
        rig.finish()
    assert sorted(decree.stamp for decree in decrees_of(rig)) == [1, 4, 5]
