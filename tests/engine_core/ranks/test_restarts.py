"""What counts as a crash loop."""

from itertools import chain, islice, repeat, takewhile

import pytest

from cypris_engine.ranks.restarts import QUIET_SECONDS, USEFUL_STEPS, Life, Restarts

SHORT = Life(steps=2, seconds=3)
POISONED = [Life(), Life(), Life(ended_on_trial=True)]


def restarts_of(lives, most=5):
    return len(list(takewhile(Restarts(most).may_follow, islice(lives, 100))))


@pytest.mark.parametrize("life", [Life(), SHORT])
def test_workers_that_keep_dying_soon_are_given_up(life):
    assert restarts_of(repeat(life)) == 5


@pytest.mark.parametrize("life", [Life(steps=USEFUL_STEPS), Life(steps=1, successes=1), Life(seconds=QUIET_SECONDS)])
def test_a_life_of_some_use_starts_the_count_anew(life):
    assert restarts_of(chain.from_iterable(repeat([life, *[SHORT] * 4]))) == 100


def test_a_few_poisonous_requests_are_survived_but_not_workers_that_all_requests_kill():
    assert restarts_of(POISONED * 10) == 30
    assert restarts_of(chain.from_iterable(repeat(POISONED))) == 35


@pytest.mark.parametrize("life", [Life(), Life(steps=1000), Life(ended_on_trial=True)])
def test_with_no_restarts_the_first_loss_is_the_end(life):
    assert restarts_of([life], most=0) == 0
