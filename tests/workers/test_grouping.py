"""Layer groups, for the real models' numbers of layers."""

from types import SimpleNamespace

import pytest

from cypris_proto.config import ParallelConfig
from cypris_proto.description import LayerGroup
from cypris_workers.models.config import Recurrence
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import stage_layers
from cypris_workers.runner.state.layer_groups import group_layers


def groupings(windows, stages, recurrent=None):
    recurrence = recurrent and Recurrence(recurrent, 8192, 16, 4)
    config = SimpleNamespace(windows=windows, recurrence=recurrence, is_encoder=False)
    layers = stage_layers(len(windows), Peers(ParallelConfig(pipeline_parallel_size=stages), 0))
    return [group_layers(config, layers, stage) for stage in range(stages)]


def every(period, layers):
    return [1024 if (layer + 1) % period else None for layer in range(layers)]


MODELS = {
    "llama": ([None] * 32, 1),
    "mistral": ([4096] * 32, 1),
    "gemma 2 27b": (every(2, 46), 2),
    "gpt-oss 120b": (every(2, 36), 2),
    "gemma 3 1b": (every(6, 26), 7),
    "gemma 3 4b": (every(6, 34), 7),
    "gemma 3 12b": (every(6, 48), 6),
    "gemma 3 27b": (every(6, 62), 13),
    "one more with a window": (every(2, 25), 2),
}


@pytest.mark.parametrize("model", MODELS)
def test_few_groups_pad_each_kind_of_layer_by_less_than_a_tenth(model):
    windows, count = MODELS[model]
    assert len(groupings(windows, 1)[0].groups) == count
    for stages in (1, 2, 3, 4, 8):
        parts = groupings(windows, stages)
        groups, depth = parts[0].groups, max(part.depth for part in parts)
        assert all(part.groups == groups for part in parts)
        held = [[(n, g.window) for g, own in zip(groups, part.attending, strict=True) for n in own] for part in parts]
        assert sorted(pair for own in held for pair in own) == list(enumerate(windows))
        for window in set(windows):
            most = max(sum(kind == window for _, kind in own) for own in held)
            assert groups.count(LayerGroup(window)) * depth < 1.1 * most


def test_a_stage_without_attention_has_pages_for_its_state():
    first, second, *_ = groupings([None] * 32, 8, [layer for layer in range(32) if layer % 8 != 4])
    assert first.groups == second.groups == [LayerGroup(), LayerGroup(recurrent=True)]
    assert (first.attending, first.recurrent, first.depth) == ([[]], [0, 1, 2, 3], 1)
    assert (second.attending, second.recurrent, second.shares_prefixes) == ([[4]], [5, 6, 7], False)
