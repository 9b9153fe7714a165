"""Which servers to start, so that the table's pairs meet."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product

from tests.pairs.table import (
    FEATURES,
    IMAGES,
    MODELS,
    MOE,
    PAIRS,
    PP,
    RESTRICTIONS,
    TP,
    VARIANTS,
    WINDOW,
    Feature,
    Model,
    Variant,
    refusal_of,
)

OF_THE_MODEL = {MOE, IMAGES}
WORKING = [pair for pair in PAIRS if not refusal_of(pair)]


@dataclass(frozen=True)
class Setup:
    """A server, and the request that it gets."""

    model: Model
    variants: tuple[Variant, ...]

    def __getitem__(self, feature):
        """Its variant, or None."""
        return next((variant for variant in self.variants if variant.feature is feature), None)

    def __str__(self):
        return ", ".join(each.name for each in (self.model, *self.variants))

    @cached_property
    def features(self):
        return {*self.model.features, *(variant.feature for variant in self.variants)}

    @cached_property
    def pairs(self):
        return [pair for pair in PAIRS if self.features.issuperset(pair)]

    @cached_property
    def is_restricted(self):
        everything = {self.model, *self.variants, *self.features}
        return any(everything.issuperset(each.sides) for each in RESTRICTIONS)


def variants_of(feature):
    return [variant for variant in VARIANTS if variant.feature is feature]


def alone(*sides):
    """With these features, variants or model, and no other feature."""
    features = [side for side in sides if isinstance(side, Feature)]
    models = [side for side in sides if isinstance(side, Model)]
    models += [model for model in MODELS if set(model.features) == OF_THE_MODEL.intersection(features)]
    variants = [side for side in sides if isinstance(side, Variant)]
    variants += [variants_of(feature)[0] for feature in features if feature not in OF_THE_MODEL]
    return Setup(models[0], tuple(variants))


def each_pair_alone():
    return [alone(*pair) for pair in WORKING]


def covering():
    """Few servers, in which every working pair meets, and every variant and every model with images runs."""
    models = [model for model in MODELS if IMAGES in model.features]
    return _cover(models, lambda setup: {*setup.pairs, setup.model, *setup.variants})


def covering_on_one_rank():
    """Ranks that share a card run without graphs, so it takes these to try the pairs inside graphs."""
    return [
        Setup(setup.model, tuple(variant for variant in setup.variants if variant.feature not in (TP, PP)))
        for setup in covering()
    ]


def each_pair_of_variants():
    """Every variant meets every other one and every model, unless a restriction parts them."""
    return _cover(MODELS, lambda setup: set(combinations((setup.model, *setup.variants), 2)))


SUITES = {
    "covering": covering,
    "one-rank": covering_on_one_rank,
    "alone": each_pair_alone,
    "variants": each_pair_of_variants,
}


def _cover(models, achievements_of):
    """Greedily. Of servers that add equally much, the one whose variants have run least wins."""
    candidates = {setup: achievements_of(setup) for model in models for setup in _fullest(model)}
    missing, chosen, runs = set().union(*candidates.values()), [], Counter()

    def gain(setup):
        return len(candidates[setup] & missing), -sum(runs[variant] for variant in setup.variants)

    while missing:
        best = max(candidates, key=gain)
        chosen.append(best)
        missing -= candidates[best]
        runs.update(best.variants)
    return chosen


def _fullest(model):
    """The setups of the model that have as many features as go together."""
    optional = [each for each in FEATURES if each not in OF_THE_MODEL and (each is not WINDOW or model.window)]
    choices = product(*([*variants_of(feature), None] for feature in optional))
    setups = [Setup(model, tuple(filter(None, choice))) for choice in choices]
    allowed = [setup for setup in setups if not setup.is_restricted]
    most = max(len(setup.features) for setup in allowed)
    return [setup for setup in allowed if len(setup.features) == most]
