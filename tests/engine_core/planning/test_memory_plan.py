import logging
import random

import msgspec
import pytest
from msgspec.structs import replace

from cypris_engine.planning.memory_plan import make_plan, plan_sizes
from cypris_proto.byte_sizes import GIB, MIB
from cypris_proto.config import EngineConfig, ParallelConfig
from cypris_proto.description import (
    Abilities,
    Buffer,
    Device,
    LayerGroup,
    MemoryNeeds,
    ModelDescription,
    RankDescription,
)
from cypris_proto.errors import StartupError
from cypris_proto.images import ImageInterface

# An 8B model on a card of 24 GiB. A token of KV takes 128 KiB, so each GiB holds 8192. A page takes 8 MiB, and the
# runtime leaves room for page 0, so that the counts are round.
NEEDS = MemoryNeeds(14 * GIB, GIB, {"runtime": Buffer(fixed=GIB - 8 * MIB)}, per_cached_token=2**17)
CARD = Device("cuda", "a card", "first", 24 * GIB, 23 * GIB)
HOST = Device("cpu", "the CPU", "machine", 64 * GIB, 40 * GIB)


def rank(device=CARD, host=HOST, **needs):
    return RankDescription("a part", device, host, replace(NEEDS, **needs))


def describe(*ranks, length=131072, dtype="bfloat16", groups=1):
    return ModelDescription("Llama", dtype, length, 131072, [LayerGroup(None)] * groups, list(ranks or [rank()]), 32, 8)


def plan(*ranks, length=131072, **options):
    engine = EngineConfig(**{"gpu_memory_utilization": 0.75} | options)
    return plan_sizes(engine, ParallelConfig(tensor_parallel_size=len(ranks) or 1), describe(*ranks, length=length))


def test_with_no_length_given_the_longest_that_fits_is_served(caplog):
    caplog.set_level(logging.INFO)
    assert (plan().max_model_len, plan().pages) == (16384, 256)
    assert "The context is 16384 tokens, the longest that fits" in caplog.text
    rows = [line.split() for line in caplog.text.splitlines()]
    for row in ("weights 14.00", "runtime 0.99", "CUDA context 1.00", "KV cache (16,384 tokens) 2.01", "total 18.00"):
        assert row.split() in rows
    assert plan(length=4096).max_model_len == 4096


def test_the_whole_card_counts_the_context_once():
    assert plan(gpu_memory_utilization=1.0).max_model_len == 8 * 8192


def test_a_second_server_gets_its_share_or_what_is_left(caplog):
    caplog.set_level(logging.INFO)
    second = rank(replace(CARD, free_bytes=11 * GIB), weights=4 * GIB)
    assert plan(second, gpu_memory_utilization=0.375).max_model_len == 3 * 8192
    assert "Other programs" not in caplog.text
    assert plan(second, gpu_memory_utilization=0.9).max_model_len == 6 * 8192
    assert "Other programs hold 12.00 GiB" in caplog.text


def test_a_toy_model_gets_no_more_pages_than_the_kernels_can_index():
    assert plan(rank(per_cached_token=1)).pages * 64 == 2**25


def test_an_encoder_gets_the_pages_of_its_steps_and_no_prompt_longer_than_one():
    def planned(**options):
        return make_plan(EngineConfig(**options), ParallelConfig(), model)

    small = rank(weights=GIB, per_cached_token=2**10)
    model = replace(describe(small, length=512), layer_groups=[LayerGroup(transient=True)], least_step_tokens=8192)
    assert (planned().max_model_len, planned().kv_pages) == (512, 4 * 8192 // 64 + 256)
    assert planned(max_num_seqs=3).kv_pages == 3 * 512 // 64
    assert "recurrent" not in str(planned(swap_space=1))
    short = planned(max_num_batched_tokens=100)
    assert short.max_model_len == 100 and "The model's own is 512" in short.notes[-1] and not short.warnings
    with pytest.raises(StartupError, match="reads a whole prompt in one step"):
        planned(max_num_batched_tokens=100, max_model_len=200)


def test_leaving_out_the_tower_is_offered_if_that_is_enough():
    images = Abilities(images=ImageInterface("llava", {}, {}, {}, "float16", 576, 1))
    for tower, weights, is_offered in [(9, 14, True), (1, 22, False)]:
        heavy = rank(weights=weights * GIB, buffers={"vision tower": Buffer(tower * GIB)})
        model = replace(describe(heavy, length=4096), abilities=images)
        assert (["--language-model-only"] in make_plan(EngineConfig(), ParallelConfig(), model).remedies) == is_offered


def test_the_tightest_rank_decides():
    heavy, wide = rank(weights=15 * GIB), rank(replace(CARD, identity="second"), per_cached_token=2**19)
    assert plan(heavy).pages == 128
    assert plan(heavy, wide).pages == 63


def test_ranks_on_one_card_divide_it_by_their_needs(caplog):
    caplog.set_level(logging.INFO)
    small, large = rank(weights=2 * GIB), rank(replace(CARD, free_bytes=20 * GIB), weights=10 * GIB)
    assert plan(small, large).max_model_len == 8192
    assert "Ranks 0-1 share a card, and divide 18.00 GiB" in caplog.text
    assert plan(small, large, gpu_memory_utilization=1.0).max_model_len == 3 * 8192


@pytest.mark.parametrize("device", [CARD, HOST])
def test_a_size_for_the_cache_replaces_the_share(device):
    assert plan(rank(device), kv_cache_memory="6GiB", gpu_memory_utilization=0.1).max_model_len == 6 * 8192
    with pytest.raises(StartupError, match=r"--kv-cache-memory 30GiB does not fit(.|\n)*--kv-cache-memory \d+MiB"):
        plan(rank(device), kv_cache_memory="30GiB")


def test_ranks_on_a_cpu_divide_its_cache():
    half = rank(HOST, weights=7 * GIB, per_cached_token=2**16)
    assert plan(rank(HOST)).max_model_len == plan(half, half).max_model_len == 4 * 8192


def test_swap_space_is_cut_to_what_the_host_can_spare(caplog):
    first, second = rank(offloaded=5 * GIB), rank(replace(CARD, identity="second"), offloaded=5 * GIB)
    assert plan(first, second, swap_space=4).host_pages == 4 * 128
    assert "--swap-space" not in caplog.text
    assert plan(first, second, swap_space=500).host_pages == 12 * 128
    assert "each rank gets 12.00 GiB" in caplog.text


def test_offloaded_weights_must_fit_their_host():
    first, second = rank(offloaded=25 * GIB), rank(replace(CARD, identity="second"), offloaded=25 * GIB)
    with pytest.raises(StartupError, match=r"puts 50\.00 GiB into the memory of machine"):
        plan(first, second, cpu_offload_gb=25)
    assert plan(first, replace(second, host=replace(HOST, identity="another")), cpu_offload_gb=25).pages == 256


def test_a_length_that_does_not_fit_is_refused_with_the_values_that_do():
    buffers = NEEDS.buffers | {"logits": Buffer(per_row=4 * MIB), "activations": Buffer(per_step_token=MIB // 2)}
    model = rank(weights=12 * GIB, buffers=buffers, offloadable=10 * GIB, staging=GIB // 4)
    with pytest.raises(StartupError, match="--max-model-len 20480 does not fit") as refusal:
        plan(model, max_model_len=20480)
    assert [line.strip() for line in str(refusal.value).splitlines()[-8:]] == [
        "--max-model-len 16384",
        "--cpu-offload-gb 0.8",
        "--max-num-seqs 128",
        "--max-num-batched-tokens 1024",
        "--kv-cache-dtype fp8",
        "--gpu-memory-utilization 0.78",
        "--kv-cache-memory 2560MiB",
        "As an estimate, --tensor-parallel-size 2 should fit, on 2 cards like this.",
    ]


def test_more_cards_are_estimated_by_whole_kv_heads():
    """The cache is 16 GiB on one card. Three would do if 8 KV heads split evenly, but one gets 3 of them."""
    engine, model = EngineConfig(max_model_len=131072, gpu_memory_utilization=0.32), describe(rank(weights=0))
    assert make_plan(engine, ParallelConfig(), model).estimated_tensor_parallel_size == 4
    assert make_plan(engine, ParallelConfig(), replace(model, heads=3)).estimated_tensor_parallel_size is None


def test_a_stage_with_room_suggests_another_split():
    stages = describe(rank(weights=20 * GIB), rank(replace(CARD, identity="second"), weights=4 * GIB))
    with pytest.raises(StartupError, match=r"on 4 cards like this\.\n.*--pipeline-layers"):
        plan_sizes(EngineConfig(), ParallelConfig(pipeline_parallel_size=2), stages)


def test_large_slots_for_adapters_are_named_where_room_is_short(caplog):
    caplog.set_level(logging.INFO)
    plan(rank(buffers={"adapters": Buffer(GIB)}), length=4096)
    assert "--max-loras" not in caplog.text
    with pytest.raises(StartupError, match=r"slots take 30\.00 GiB, which --max-loras"):
        plan(rank(buffers={"adapters": Buffer(30 * GIB)}))


def test_a_large_drafter_is_named_where_room_is_short():
    with pytest.raises(StartupError, match=r"The drafter takes 30\.00 GiB"):
        plan(rank(buffers={"drafter": Buffer(30 * GIB)}))


def test_flags_are_combined_where_no_single_one_keeps_the_length():
    engine = EngineConfig(max_model_len=100000, gpu_memory_utilization=0.75)
    assert make_plan(engine, ParallelConfig(), describe()).remedies == [
        ["--max-model-len", "16384"],
        ["--kv-cache-dtype", "fp8", "--gpu-memory-utilization", "0.93"],
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpu_memory_utilization": 0.5}, r"the model does not fit(.|\n)*4096 tokens.*\n.*utilization 0.69"),
        ({"max_model_len": 131073}, "beyond the 131072 positions"),
        ({"num_gpu_blocks_override": 257}, r"override 257 does not fit(.|\n)*--num-gpu-blocks-override 256"),
        ({"kv_cache_memory": "1GiB", "max_model_len": 9000}, "--kv-cache-memory 1GiB holds 8,192 tokens"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(StartupError, match=cause):
        plan(**options)


def test_a_single_user_takes_one_row_and_one_context():
    sizes = plan(single_user_mode=True, max_model_len=1000)
    assert (sizes.rows, sizes.pages) == (1, 16)


def gemma_3_27b(**options):
    """10 full layers and 52 with a window of 1024, in groups of 5. A layer keeps 8 KiB for each token."""
    groups = [LayerGroup(1024)] * 11 + [LayerGroup()] * 2
    model = replace(describe(rank(weights=4 * GIB, per_cached_token=5 * 2**13)), layer_groups=groups)
    return make_plan(EngineConfig(**options), ParallelConfig(), model)


def test_a_window_costs_a_window_and_a_step():
    one = gemma_3_27b(single_user_mode=True)
    assert (one.fits, one.max_model_len, one.kv_tokens) == (True, 131072, 131072)
    assert one.kv_pages == 2 * 2048 + 11 * ((1024 + 2048) // 64 + 1)
    assert "a context of 131072 tokens takes 11.32 GiB" in one.notes[0] and "it holds 22,784 tokens" in one.notes[0]
    short = gemma_3_27b(max_model_len=1024, num_gpu_blocks_override=1300)
    assert (short.kv_tokens, short.notes) == (6400, [])


def test_a_refusal_names_the_context_that_the_windowed_cache_does_hold():
    refused = gemma_3_27b(max_model_len=131072, kv_cache_memory="10GiB")
    assert "holds 113,792 tokens" in refused.problem and ["--max-model-len", "113792"] in refused.remedies
    assert gemma_3_27b(max_model_len=120000, kv_cache_memory="10GiB").remedies[1][0] == "--max-num-batched-tokens"


def test_recurrent_state_takes_the_neediest_ranks_pages_and_turns_the_prefix_cache_off(caplog):
    caplog.set_level(logging.INFO)
    ranks = rank(state=17 * MIB), rank(replace(CARD, identity="second"), per_cached_token=2**16, state=17 * MIB)
    model = replace(describe(*ranks), layer_groups=[LayerGroup(), LayerGroup(recurrent=True)])
    engine = EngineConfig(gpu_memory_utilization=0.75, swap_space=4)
    sizes = plan_sizes(engine, ParallelConfig(tensor_parallel_size=2), model)
    assert (sizes.pages, sizes.state_pages, sizes.max_model_len, sizes.host_pages) == (256, 5, 251 * 64, 0)
    for text in ("40.0 MiB of recurrent state", "Prefix caching is off", "Ignoring --swap-space"):
        assert text in caplog.text


class Machine:
    """Random ranks that describe themselves under any flags, as workers do, and a count of what they then take."""

    def __init__(self, draw):
        self.width, self.stages = draw.choice([(1, 1), (1, 1), (2, 1), (3, 1), (2, 2)])
        self.dtype, self.groups = draw.choice(["float16", "float32"]), draw.choice([1, 1, 3])
        host = replace(HOST, free_bytes=draw.randint(2, 60) * GIB)
        cards = [replace(CARD, identity=str(n), free_bytes=draw.randint(12, 23) * GIB) for n in range(4)]
        cards = draw.choice([cards, cards, cards[:1] * 4, [host] * 4])
        self.ranks = [
            (rank(card, host, buffers=self.buffers(draw)), self.matrices(draw))
            for card in cards[: self.width * self.stages]
        ]
        self.elements = draw.choice([2**12, 5 * 2**12, 2**16])

    @staticmethod
    def buffers(draw):
        tops = (GIB, MIB // 2, 4 * MIB, 4 * MIB, 1024, 8)
        return {"buffers": Buffer(*(draw.randrange(top) for top in tops))}

    @staticmethod
    def matrices(draw):
        return sorted(draw.randint(20, 200) * MIB for _ in range(draw.randint(10, 160)))

    def describe(self, engine):
        element = 1 if engine.kv_cache_dtype != "auto" else {"float16": 2, "float32": 4}[self.dtype]
        ranks = []
        for described, matrices in self.ranks:
            on_card, staging, offloaded, slot = described.device.kind == "cuda", 2 * max(matrices), 0, 0
            for size in matrices:
                if on_card and offloaded < engine.cpu_offload_gb * GIB:
                    offloaded, slot = offloaded + size, size
            weights = GIB + sum(matrices) - offloaded + 2 * slot
            needs = MemoryNeeds(
                weights, GIB // 2 * on_card, described.memory.buffers, self.elements * element, offloaded
            )
            ranks.append(replace(described, memory=replace(needs, offloadable=sum(matrices), staging=staging)))
        return describe(*ranks, dtype=self.dtype, groups=self.groups)

    def plan(self, engine):
        parallel = ParallelConfig(tensor_parallel_size=self.width, pipeline_parallel_size=self.stages)
        return make_plan(engine, parallel, self.describe(engine))

    def check(self, engine, plan):
        length, rows, tokens = plan.max_model_len, plan.max_num_seqs, plan.max_num_batched_tokens
        assert plan.kv_pages // self.groups * plan.block_size >= length
        ranks, on_host = self.describe(engine).ranks, 0
        for device in {described.device for described in ranks}:
            taken = contexts = 0
            for needs in (described.memory for described in ranks if described.device == device):
                counts = (1, tokens, rows, min(rows, tokens), length, rows * length)
                sizes = msgspec.structs.astuple(needs.buffers["buffers"])
                page = plan.block_size * needs.per_cached_token
                taken += needs.weights + sum(map(int.__mul__, counts, sizes)) + (plan.kv_pages + 1) * page
                contexts += needs.context
                on_host += needs.offloaded + plan.swap_pages * page
            assert taken <= device.free_bytes
            if device.kind == "cpu":
                on_host += taken
            elif not engine.kv_cache_memory:
                assert taken + contexts <= engine.gpu_memory_utilization * device.total_bytes
        assert on_host <= ranks[0].host.free_bytes


OPTIONS = {
    "max_model_len": [None, 3000, 20000, 60000, 131072],
    "gpu_memory_utilization": [0.3, 0.6, 0.875, 1.0],
    "kv_cache_memory": [None, None, None, "300MiB", "9GiB"],
    "kv_cache_dtype": ["auto", "auto", "fp8_e5m2"],
    "cpu_offload_gb": [0, 0, 0, 1.5, 12],
    "swap_space": [0, 4, 100],
    "num_gpu_blocks_override": [None] * 6 + [100, 3000],
    "single_user_mode": [False] * 5 + [True],
    "max_num_batched_tokens": [None, 100, 8192],
}


def test_every_plan_and_every_offered_value_really_fits():
    draw, offered = random.Random(0), set()
    for _ in range(500):
        machine, options = Machine(draw), {field: draw.choice(values) for field, values in OPTIONS.items()}
        engine = EngineConfig(**options)
        first = machine.plan(engine)
        if first.fits:
            machine.check(engine, first)
        for words in first.remedies:
            changes = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
            changed = msgspec.convert(options | changes, EngineConfig, strict=False)
            second = machine.plan(changed)
            assert second.fits and second.max_model_len >= (changed.max_model_len or first.wanted_model_len), words
            machine.check(changed, second)
            if list(changes) == ["max_model_len"]:
                assert not machine.plan(replace(engine, max_model_len=changed.max_model_len + 1)).fits
            offered.add(words[0] if len(changes) == 1 else "several")
    assert len(offered) == 9
