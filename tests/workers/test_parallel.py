"""Shares of a model, and ranks that take turns in one process. tests/system has them as processes."""

import random
import threading
from itertools import product
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cypris_proto.config import ModelConfig, ParallelConfig
from cypris_proto.errors import StartupError
from cypris_proto.sampling import Sampling
from cypris_proto.worker_messages import Step
from cypris_workers.models.families import read_family
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import share_of
from cypris_workers.runner.pipeline import Pipeline
from cypris_workers.whereabouts import find_main_thread
from tests.support.loaded import describe, open_loader
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.models import VOCAB, reference_logprobs, write_tiny_model
from tests.support.packers import gptq, write_quantized
from tests.support.server import eventually

SCORED = Sampling(temperature=0, logprobs=VOCAB, prompt_logprobs=VOCAB)
WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
MODELS = {
    "biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "head norms, odd sizes": (
        "qwen3",
        {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 16, "intermediate_size": 101},
    ),
    "two kinds of layer": ("qwen2", WINDOWS | {"num_attention_heads": 8}),
}


def shares(heads, kv_heads, width, stages=1, layers=None, mlp_width=11008):
    sizes = {"hidden_size": 64, "head_dim": 64, "intermediate_size": mlp_width, "num_hidden_layers": 7}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": 32003}
    config = read_family({"model_type": "llama", **sizes}).decoder(ModelConfig(model="m"))
    parallel = ParallelConfig(tensor_parallel_size=width, pipeline_parallel_size=stages, pipeline_layers=layers)
    return [share_of(config, Peers(parallel, rank)) for rank in range(parallel.ranks)]


def joined(ranges):
    assert all(ranges)
    return [index for each in ranges for index in each]


def test_every_rank_count_up_to_the_heads_covers_the_model_once():
    for kv_heads, group, mlp_width in product((1, 2, 3, 8), (1, 4, 7), (100, 11008, 29568)):
        heads = kv_heads * group
        for width in range(1, min(heads, 12) + 1):
            own = shares(heads, kv_heads, width, mlp_width=mlp_width)
            assert joined([share.heads for share in own]) == list(range(heads))
            assert joined([share.part_of(mlp_width) for share in own]) == list(range(mlp_width))
            assert joined(own[0].vocabularies) == list(range(32003))
            for share in own:
                assert {head // group for head in share.heads} == set(share.kv_heads)
                assert len(share.heads) % len(share.kv_heads) == 0
                assert mlp_width == 100 or (
                    len(share.part_of(mlp_width)) < 1.12 * mlp_width / width
                    and share.part_of(mlp_width).start % 128 == 0
                )


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ((5,), "has 4 attention heads. The sizes that work are 1 to 4"),
        ((1, 8), "7 layers. The sizes that work are 1 to 7"),
        ((1, 2, "3,3"), "add up to the model's 7 layers, such as 4,3"),
    ],
)
def test_where_no_split_exists_those_that_do_are_named(layout, cause):
    with pytest.raises(StartupError, match=cause):
        shares(4, 2, *layout)


@pytest.mark.parametrize("layout", [(2, 1), (3, 1), (4, 1), (1, 2), (1, 3, "1,1,2"), (2, 2, "3,1")], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_logits_match_transformers(model, layout, tmp_path):
    """Six requests take turns in four rows, with too few pages for all."""
    reference = write_tiny_model(tmp_path, MODELS[model][0], num_hidden_layers=4, **MODELS[model][1])
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=length) for length in (70, 1, 30, 15, 45, 31)]
    engine = RanksEngine(tmp_path, *layout, sizes=replace(SMALL, pages=32 if "kinds" in model else 8), dtype="float32")
    for result in engine.generate(prompts, 6, SCORED):
        assert result.finish == "length"
        assert result.errors_against(reference_logprobs(reference, result.tokens)).abs().max() < 1e-3


def test_ranks_draw_the_tokens_that_one_does(tmp_path):
    write_tiny_model(tmp_path)
    prompts = [[5, 6, 7]] * 5
    samplings = [Sampling(seed=seed, top_k=50, frequency_penalty=0.5, logit_bias={9: 2.0}) for seed in range(5)]
    alone, *others = (
        [result.tokens for result in engine.generate(prompts, 20, samplings)]
        for engine in (
            LocalEngine(tmp_path, dtype="float32"),
            *(RanksEngine(tmp_path, 2, stages, dtype="float32") for stages in (1, 2)),
        )
    )
    assert others == [alone, alone] and len(set(map(tuple, alone))) == 5


def test_ranks_divide_the_memory_of_an_act_order_checkpoint(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_key_value_heads": 4, "num_hidden_layers": 1}
    write_quantized(tmp_path, gptq(4, 128, order="shared"), {"quant_method": "gptq", "desc_act": True}, shape)
    whole = describe(open_loader(tmp_path)).ranks[0].memory
    for rank in range(4):
        own = describe(open_loader(tmp_path, Peers(ParallelConfig(tensor_parallel_size=4), rank))).ranks[0].memory
        assert own.weights < 1.2 * whole.weights / 4 and own.per_cached_token == whole.per_cached_token / 4


def test_a_rank_that_waits_for_its_last_step_to_be_fed_back_is_not_stuck_in_its_own_code():
    """Over NCCL it waits there for as long as another rank's stall holds that step up."""
    fed, seen = threading.Event(), []

    def look():
        try:
            seen.append(eventually(lambda: (found := find_main_thread()).place.startswith("await_feeding") and found))
        finally:
            fed.set()

    threading.Thread(target=look).start()
    Pipeline.await_feeding(SimpleNamespace(_feeding={0: fed}), Step(rows=[0]))
    assert [found.waiting for found in seen] == [True]
