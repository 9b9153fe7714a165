"""The graphs that a card captures are those that its steps ask for, and those that the memory plan counts."""

import pytest

from cypris_kernels import invariance
from cypris_kernels.attention.work import WorkPlanner
from cypris_proto.sampling import Sampling
from cypris_workers.runner.inputs.step_inputs import ForwardShape
from cypris_workers.runner.launching.buckets import Buckets
from cypris_workers.runner.launching.graphs import Graphs
from cypris_workers.runner.memory import captured_launches
from tests.support.adapters import write_lora
from tests.support.loaded import open_loader
from tests.support.local_engine import SMALL, LocalEngine
from tests.support.models import write_tiny_model

OPTIONS = {"device": "cpu", "max_num_seqs": SMALL.rows, "max_num_batched_tokens": SMALL.step_tokens}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiny_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(autouse=True)
def restore_the_mode():
    yield
    invariance.require(False)


def forward_shapes(engine):
    return [shape for _, shape in engine.runner.every_shape() if isinstance(shape, ForwardShape)]


@pytest.mark.parametrize("deterministic", [False, True])
def test_steps_ask_only_for_shapes_that_have_a_graph(deterministic, folder, tmp_path, monkeypatch):
    """One without a graph would still run, but slowly, and might compile."""
    write_lora(tmp_path, folder)
    engine = LocalEngine(folder, **OPTIONS, deterministic=deterministic, enable_lora=True, speculative_model="[ngram]")
    asked, lora = set(), engine.load_adapter(tmp_path)
    monkeypatch.setattr(Buckets, "pad", lambda buckets, size, device: buckets.fit(size))
    monkeypatch.setattr(Graphs, "run", lambda graphs, function, shape: (asked.add((function, shape)), function(shape)))
    for adapters in ([None] * 3, [None, lora, None]):
        engine.generate([[5] * 60, [6, 7], [8]], 4, [Sampling(), Sampling(top_a=0.1), Sampling()], adapters)
    assert asked <= set(engine.runner.every_shape())
    modes = {shape.adapted for _, shape in asked if isinstance(shape, ForwardShape)}
    assert modes == {shape.adapted for shape in forward_shapes(engine)} == {True, deterministic}


@pytest.mark.parametrize(
    ("deterministic", "slots", "variants"),
    [(False, "enable_lora", 4), (True, "enable_lora", 1), (True, "enable_prompt_adapter", 2)],
)
def test_the_plan_counts_each_forward_graph(deterministic, slots, variants, folder):
    """A size may have variants with and without shared prefixes, and each with and without adapters."""
    options = OPTIONS | {"deterministic": deterministic, slots: True}
    shapes, loader = forward_shapes(LocalEngine(folder, **options)), open_loader(folder, **options)
    assert len(shapes) == variants * len({(shape.tokens, shape.has_runs) for shape in shapes})

    rank = loader.shard.setup, loader.shard.placement, loader.engine
    plain = captured_launches(*rank)
    graphs = captured_launches(*rank, more=1) - plain
    assert graphs == sum(shape.adapted for shape in shapes)
    of_adapters = graphs * sum(kind.costs.launches for kind in loader.bank._kinds)
    assert plain + loader.bank.needs(*rank).launches == plain * len(shapes) // graphs + of_adapters


def test_single_tokens_are_planned_for_the_graph_that_runs_them(folder, monkeypatch):
    """Beside runs, they take another tile."""
    engine, planned, shapes = LocalEngine(folder, **OPTIONS), [], []

    def plan_singles(*arguments, beside_runs, plan=WorkPlanner.plan_singles):
        planned.append(beside_runs)
        return plan(*arguments, beside_runs=beside_runs)

    monkeypatch.setattr(WorkPlanner, "plan_singles", plan_singles)
    monkeypatch.setattr(Graphs, "run", lambda graphs, function, shape: (shapes.append(shape), function(shape)))
    engine.generate([[8], [5] * 60], 4, Sampling())
    assert planned == [shape.has_runs for shape in shapes if isinstance(shape, ForwardShape)]
    assert set(planned) == {False, True}
