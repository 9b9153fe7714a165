"""Writes docs/features.md from the table. Usage: python -m tests.pairs.page"""

from pathlib import Path

from tests.pairs.servers import WORKING, covering, each_pair_of_variants, variants_of
from tests.pairs.table import FEATURES, MODELS, PAIRS, RESTRICTIONS, Feature, Variant, refusal_of
from tests.pairs.tolerances import TOLERANCES

PAGE = Path(__file__).parents[2] / "docs" / "features.md"
TEXT = """\
<!-- Written by `make features-page`, from tests/pairs/table.py and page.py. -->
# Features together

Of the {pairs} pairs of these features, {working} work. What does not go together is named at the start, with both of
its sides. TP and PP are [tensor and pipeline parallelism](parallelism.md), and MoE is a mixture of experts.

{matrix}

## Restrictions

{restrictions}

A GGUF file has no vision tower, so a request with an image gets 400. A draft model runs without the FP8 cache,
the adapter and the image, which can cost acceptance, but does not change the output.

## What is checked

`cypris run` serves a tiny random model, and streams a greedy reply to a request that uses all of the server's features.
The prompt takes several steps. The request runs twice: beside one with no adapter, image or grammar, and then alone.
Recovery interrupts the second.

The tokens and the five highest logprobs of all three replies are held to transformers' and `peft`'s, which get the
dequantized weights, and round keys and values as the cache does. Each feature must also show in the second reply:

{features}

"Far" means that such a server would fail even with twice the tolerance:

{tolerances}

Rounding may tip a choice of expert, or of a greedy token. So two streams may part, but only at a near tie.

## Running the tests

```
.venv/bin/pytest tests/pairs
```

| `PAIRS` | Servers | What they have |
|---|--:|---|
| `covering`, the default | {covering} | Many features each, and among them every working pair and variant |
| `one-rank` | {covering} | The same without TP and PP, so that one card runs them in CUDA graphs |
| `alone` | {working} | Only the two features of a pair |
| `variants` | {variants} | Every variant with every other one, and with every model |

`make test-slow` runs the default. Servers use float32 on a CPU, and float16 on a CUDA card if there is one;
`PAIRS_DTYPE` chooses the type. Ranks share the card if they must.
With `-n 4 --dist loadgroup`, four servers run side by side.

{hardware}
"""
HARDWARE = """All four suites have run on a CPU, `covering` on an H100 and an H200, and `one-rank` on an H200.
None has run on several GPUs or real weights."""


def render():
    return TEXT.format(
        pairs=len(PAIRS),
        working=len(WORKING),
        matrix=_matrix(),
        restrictions=_table(("This", "With", "At the start", "Why, and what to do"), map(_restriction, RESTRICTIONS)),
        features=_table(("Feature", "Variants", "Evidence"), map(_feature, FEATURES)),
        tolerances=_tolerances(),
        covering=len(covering()),
        variants=len(each_pair_of_variants()),
        hardware=HARDWARE,
    )


def _matrix():
    """Its lower triangle."""
    rows = [[f"**{row.name}**", *(_cell(row, column) for column in FEATURES[:-1])] for row in FEATURES[1:]]
    return _table(("", *(column.name for column in FEATURES[:-1])), rows)


def _cell(row, column):
    if FEATURES.index(column) >= FEATURES.index(row):
        return ""
    if refusal_of((row, column)):
        return "[**No**](#restrictions)"
    sides = [map(_features_of, each.sides) for each in RESTRICTIONS]
    is_limited = any((row in one and column in other) or (row in other and column in one) for one, other in sides)
    return "[Mostly](#restrictions)" if is_limited else "Yes"


def _features_of(side):
    if isinstance(side, Feature):
        return (side,)
    return (side.feature,) if isinstance(side, Variant) else side.features


def _restriction(restriction):
    return *map(_name_of, restriction.sides), "A warning" if restriction.starts else "Refused", restriction.reason


def _name_of(side):
    return side.name if isinstance(side, Feature) else f"{_features_of(side)[0].name}: {side.name}"


def _feature(feature):
    variants = variants_of(feature) or [model for model in MODELS if feature in model.features]
    return feature.name, "; ".join(variant.name for variant in variants), feature.evidence


def _tolerances():
    def words(tolerance):
        share = f", for {1 - tolerance.outliers:.0%} of the tokens" if tolerance.outliers else ""
        return f"{tolerance.error:g}{share}"

    rows = [(dtype, *map(words, both)) for dtype, both in TOLERANCES.items()]
    return _table(("Type", "Logprobs agree within", "With the FP8 cache"), rows)


def _table(head, rows):
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *rest])


if __name__ == "__main__":
    PAGE.write_text(render())
