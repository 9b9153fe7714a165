import re

import pytest
from msgspec.structs import replace

from cypris_engine.memory_plan import GIB, plan_sizes
from cypris_proto.config import EngineConfig
from cypris_proto.description import Device, LayerGroup, MemoryNeeds, ModelDescription
from cypris_proto.errors import StartupError

# An 8B model on a card of 24 GiB. A token of KV takes 128 KiB, so each GiB holds 8192.
NEEDS = MemoryNeeds(15 * GIB, GIB, 0, 0, 0, 0, per_cached_token=2**17)
CARD = Device("cuda", "a card", 24 * GIB, 23 * GIB)
MODEL = ModelDescription("Llama", "bfloat16", 131072, 131072, [LayerGroup(None)], None, CARD, NEEDS)


def plan(model=MODEL, **options):
    return plan_sizes(EngineConfig(**{"gpu_memory_utilization": 0.75} | options), model)


def test_with_no_length_given_the_longest_that_fits_is_served(caplog):
    assert (plan().max_model_len, plan().pages) == (16384, 256)
    assert "The context is 16384 tokens" in caplog.text
    assert plan(replace(MODEL, default_length=4096)).max_model_len == 4096


def test_only_memory_that_is_free_is_planned_for():
    assert plan(gpu_memory_utilization=1.0).max_model_len == 7 * 8192


def test_a_length_that_does_not_fit_is_refused_with_the_longest_that_does():
    model = replace(MODEL, memory=replace(NEEDS, per_position=512, per_row_position=5, per_row=10**6))
    with pytest.raises(StartupError, match=r"weights 15\.00 GiB.*--gpu-memory-utilization") as refusal:
        plan(model, max_model_len=100000)
    offered = int(re.search(r"use --max-model-len (\d+)", str(refusal.value))[1])
    assert plan(model, max_model_len=offered).max_model_len == offered
    with pytest.raises(StartupError):
        plan(model, max_model_len=offered + 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpu_memory_utilization": 0.5}, "the model does not fit"),
        ({"max_model_len": 131073}, "beyond the 131072 positions"),
        ({"num_gpu_blocks_override": 257}, "--num-gpu-blocks-override"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(StartupError, match=cause):
        plan(**options)


def test_a_single_user_takes_one_row_and_one_context():
    sizes = plan(single_user_mode=True, max_model_len=1000)
    assert (sizes.rows, sizes.pages) == (1, 16)
