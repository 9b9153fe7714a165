import importlib
import math

import pytest
import torch
import transformers

from cypris_kernels import card, cpu
from cypris_kernels.experts import (
    Clamp,
    Experts,
    Projection,
    Router,
    Routing,
    mix_chosen_experts,
    mix_experts,
    scratch_bytes,
    sorting,
)
from cypris_kernels.experts.gpu import mix_chosen, mix_experts_triton
from cypris_kernels.experts.products import prepare
from cypris_kernels.experts.reference import mix_chosen_reference, mix_experts_reference, route_reference
from cypris_kernels.experts.routing import Choice, route_triton
from cypris_kernels.experts.tiles import HOPPER_SHAPES, Tile, hopper_shape
from cypris_kernels.experts.vector import multiply_pairs
from cypris_kernels.garbage import no_collections
from cypris_kernels.linear import linear_reference
from cypris_kernels.linear.epilogue import arrivals_on
from cypris_kernels.packed.reference import packed_linear_reference
from tests.support.compare import TOLERANCE, assert_lines_close
from tests.support.compile_for import CARDS
from tests.support.experts import ROUTINGS, random_experts, random_router
from tests.support.packed import FORMS, MXFP4, hopper_only, name_of

ON_GPU = torch.cuda.is_available()
GPTQ, FLOAT8 = {"bits": 4, "shift": "zeros"}, {"bits": 8, "kind": "float8"}
KINDS = {
    "plain": {},
    "gpt-oss": {"forms": (MXFP4, MXFP4), "clamp": Clamp(1.5, 1.702), "with_bias": True},
    "act-order": {"forms": (GPTQ, GPTQ, GPTQ), "own_orders": True},
    "mixed": {"forms": (FLOAT8, None, {"bits": 6, "stepped": True}), "clamp": Clamp(1.5, 1.702), "with_bias": True},
}
# transformers' module, and its config beside the sizes.
BLOCKS = {
    "mixtral": ("MixtralSparseMoeBlock", {}),
    "qwen2_moe": ("Qwen2MoeSparseMoeBlock", {"norm_topk_prob": False, "shared_expert_intermediate_size": 8}),
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", {"norm_topk_prob": True}),
    "gpt_oss": ("GptOssMLP", {}),
    "jamba": ("JambaSparseMoeBlock", {}),
    "deepseek_v2": ("DeepseekV2Moe", {"topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("DeepseekV3MoE", {"norm_topk_prob": True}),
}


def assert_mixed_alike(actual, x, router, experts, addend=None):
    """Each line's relative error. There are two products, and roundings between them."""
    expected = mix_experts_reference(x.float(), router, experts, addend)
    assert actual.dtype == x.dtype
    assert ((actual - expected).norm(dim=1) < 2 * TOLERANCE[x.dtype] * expected.norm(dim=1)).all()


def check_height(height, tokens, experts, dtype, chosen=3):
    """One expert gets every token, and so several tiles."""
    x, addend = torch.randn(2, tokens, experts.hidden).to(dtype)
    bias = torch.eye(experts.count)[1] * 4
    router = Router(Routing(chosen, "sigmoid"), torch.randn(experts.count, experts.hidden) / experts.hidden**0.5, bias)
    picked, weights = route_reference(x, router)
    actual = mix_chosen(x, Choice(picked.int().contiguous(), weights), experts, addend, height)
    assert_mixed_alike(actual, x, router, experts, addend)


def their_block(family):
    (count, routing), (name, settings) = ROUTINGS[family], BLOCKS[family]
    config = transformers.AutoConfig.for_model(family, experts_implementation="eager")
    sizes = {"hidden_size": 24, "intermediate_size": 10, "moe_intermediate_size": 10}
    counts = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], count)
    groups = {"n_group": routing.groups, "topk_group": routing.kept_groups, "routed_scaling_factor": routing.factor}
    config.update(sizes | counts | groups | settings | {"num_experts_per_tok": routing.chosen})
    block = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    for tensor in block.state_dict().values():
        tensor.normal_(std=1.0 if family == "gpt_oss" else 0.3)  # Large enough to be clamped.
    return block.eval()


@pytest.mark.parametrize("family", ROUTINGS)
@torch.no_grad()
def test_the_reference_agrees_with_transformers(family):
    block, x, (count, routing) = their_block(family), torch.randn(40, 24), ROUTINGS[family]
    gate, theirs, addend = getattr(block, "gate", None) or block.router, block.experts, None
    router = Router(routing, gate.weight, getattr(gate, "bias", None), getattr(gate, "e_score_correction_bias", None))
    if family == "gpt_oss":  # Transposed, and gate and up alternate.
        gate_up = theirs.gate_up_proj.unflatten(2, (-1, 2)).permute(0, 3, 2, 1).flatten(0, 2)
        bias = theirs.gate_up_proj_bias.unflatten(1, (-1, 2)).mT.flatten()
        down = Projection(theirs.down_proj.mT.flatten(0, 1), theirs.down_proj_bias.flatten())
        experts = Experts(count, (Projection(gate_up, bias),), down, Clamp(theirs.limit, theirs.alpha))
    else:
        gate_up, down = Projection(theirs.gate_up_proj.flatten(0, 1)), Projection(theirs.down_proj.flatten(0, 1))
        experts = Experts(count, (gate_up,), down)
    if family == "qwen2_moe":
        addend = block.shared_expert(x) * block.shared_expert_gate(x).sigmoid()
    elif "deepseek" in family:
        addend = block.shared_experts(x)
    expected = block(x[None])[0].view_as(x)
    torch.testing.assert_close(mix_experts_reference(x, router, experts, addend), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "tokens"), [*((family, 21) for family in ROUTINGS), ("gpt_oss", 1), ("deepseek_v2", 2), ("jamba", 530)]
)
def test_routing(family, tokens, half):
    router, x = random_router(family, 300, half), torch.randn(tokens, 300).to(half)
    (chosen, weights), choice = route_reference(x, router), route_triton(x, router)
    assert torch.equal(choice.experts.long(), chosen)
    torch.testing.assert_close(choice.weights, weights, rtol=1e-3, atol=0)
    assert not arrivals_on(x.device).any()


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2", "deepseek_v3"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_ties_and_garbage_are_routed_to_distinct_experts(family, half):
    router, x = random_router(family, 32, half), torch.randn(6, 32).to(half)
    x[0], x[1], x[2], x[3, 0], x[4] = 0, math.nan, -math.nan, math.inf, x[4] * 1e4
    chosen = route_triton(x, router).experts
    assert torch.equal(chosen[[0, 5]].long(), route_reference(x[[0, 5]], router)[0])
    assert all(len(set(line) & set(range(len(router.weight)))) == len(line) for line in chosen.tolist())


@pytest.mark.parametrize(("tokens", "height"), [(1, 16), (17, 16), (150, 16), (150, 64)])
def test_sorting_puts_each_pair_in_one_tile_of_its_expert(tokens, height, monkeypatch):
    monkeypatch.setattr(sorting, "SORTED_AT_ONCE", 64)
    chosen = (torch.rand(tokens, 7) * torch.tensor([1, 9, 1, 0, 1, 1, 2])).topk(3).indices.int()
    groups, found = sorting.sort_into_tiles(chosen, 7, height), {}
    for expert, start, left in groups.tiles[: groups.used.item()].tolist():
        assert left > 0
        found.setdefault(expert, []).extend(range(start, start + min(left, height)))
    assert found == {expert: groups.lines[chosen == expert].tolist() for expert in chosen.unique().tolist()}
    assert torch.equal(groups.lines.flatten().argsort(), chosen.flatten().argsort(stable=True))
    assert (groups.tokens[groups.lines] == torch.arange(tokens)[:, None]).all()
    assert not arrivals_on(chosen.device).any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("height", "tokens"), [(1, 2), (16, 19), pytest.param(64, 70, marks=pytest.mark.gpu)])
def test_products(kind, height, tokens, half, any_card):
    """No size is a multiple of a tile's. The interpreter is slow, and has fewer blocks."""
    hidden, width = (140, 70) if height > 1 or ON_GPU else (6, 3)
    check_height(height, tokens, random_experts(4, hidden, width, half, **KINDS[kind]), half)


@hopper_only
@pytest.mark.parametrize("kind", ["gpt-oss", "act-order", "mixed"])
@pytest.mark.parametrize("height", HOPPER_SHAPES)
def test_hoppers_programs_each_take_many_blocks(kind, height, half):
    """A row's last turn and its half's last block are short."""
    experts = random_experts(4, 704, 320, half, **KINDS[kind])
    assert hopper_shape(experts, experts.down, height, 2)
    check_height(height, 50 * height + 3, experts, half)


@hopper_only
@pytest.mark.parametrize(("index", "form"), list(enumerate(FORMS)), ids=[name_of(form) for form in FORMS])
def test_every_layout_on_hopper(index, form):
    """The down projection has one turn."""
    dtype, group = (torch.float16, torch.bfloat16)[index % 2], [16, 32, 128, 384][index // 2 % 4]
    check_height(16, 40, random_experts(4, 384, 128, dtype, (form, form), group=group), dtype)


@pytest.mark.parametrize("form", FORMS, ids=name_of)
def test_hoppers_ring_has_a_stage_to_fill_while_it_reads_another(form, monkeypatch):
    """With one stage, the two would wait for each other for ever."""
    monkeypatch.setattr(card, "current", lambda: CARDS["sm_90"][1])
    experts = random_experts(1, 128, 128, torch.float16, (form, form))
    shapes = [hopper_shape(experts, experts.down, height, 2) for height in HOPPER_SHAPES]
    assert all(shape.stages >= 2 for shape in shapes) if shapes[0] else "table" in form["kind"]


@pytest.mark.parametrize(("height", "tokens", "hidden"), [(1, 1, 12), (16, 5, 40), (64, 70, 72), (128, 150, 72)])
def test_plain_experts_in_float32_and_in_tiles_with_tails(height, tokens, hidden, half, any_card):
    dtype = half if height > 16 else torch.float32
    check_height(height, tokens, random_experts(4, hidden, 6, dtype, with_bias=True), dtype)


@pytest.mark.parametrize("form", FORMS, ids=name_of)
def test_every_layout_without_sorting(form, half):
    """A row takes two turns. Its last group is short, as is the second turn."""
    chosen, group = torch.ones(1, 1, dtype=torch.int32), 16 if form.get("shift") == "zeros" else 64
    experts, x = random_experts(2, 96, 4, half, (form, None), group=group), torch.randn(1, 96).to(half)
    out = x.new_empty(1, 4)
    multiply_pairs(out, *prepare(x, experts, experts.gate_up[0], chosen), chosen, Tile(1, 4, 64, 1))
    assert_lines_close(out, packed_linear_reference(x.float(), experts.gate_up[0].weight[8:], None, True))


@pytest.mark.parametrize("hidden", [200, 140, 75])
def test_plain_rows_of_several_turns_without_sorting(hidden, half):
    experts, x = random_experts(2, hidden, 3, half), torch.randn(1, hidden).to(half)
    chosen, out = torch.ones(1, 1, dtype=torch.int32), x.new_empty(1, 3)
    multiply_pairs(out, *prepare(x, experts, experts.gate_up[0], chosen), chosen, Tile(1, 2, 64, 1))
    assert_lines_close(out, linear_reference(x.float(), experts.gate_up[0].weight[6:].float(), None, True))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_with_nan_harms_no_other_token(tokens, half, any_card):
    router, experts = random_router("jamba", 16, half), random_experts(16, 16, 8, half)
    x = torch.cat([torch.randn(tokens, 16), torch.full((1, 16), math.nan)]).to(half)
    assert_mixed_alike(mix_experts_triton(x, router, experts)[:-1], x[:-1], router, experts)


@pytest.mark.parametrize("height", [1, 16])
def test_a_models_own_router_may_repeat_an_expert(height):
    """LongCat's does, with a weight of 0."""
    experts, x = random_experts(4, 8, 4, torch.float32), torch.randn(3, 8)
    choice = Choice(torch.tensor([[2, 0, 2], [1, 1, 1], [3, 0, 1]], dtype=torch.int32), torch.rand(3, 3))
    actual = mix_chosen(x, choice, experts, None, height)
    assert_lines_close(actual, mix_chosen_reference(x, *choice, experts, None))


@pytest.mark.parametrize("tokens", [1, 9])
def test_an_expert_out_of_range_counts_for_nothing(tokens):
    experts, x, weights = random_experts(4, 8, 4, torch.float32), torch.randn(tokens, 8), torch.rand(tokens, 3)
    chosen = torch.tensor([[2, 4, -1]] * tokens, dtype=torch.int32)
    expected = mix_chosen_reference(x, chosen[:, :1], weights[:, :1], experts, None)
    assert_lines_close(mix_chosen_experts(x, chosen, weights, experts), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_path(kind, dtype):
    with torch.device("cpu"):
        router, experts = random_router("mixtral", 140, dtype), random_experts(8, 140, 70, dtype, **KINDS[kind])
        for tokens in (1, 3, 600):
            x, addend = torch.randn(2, tokens, 140).to(dtype)
            assert cpu.takes(x)
            assert_mixed_alike(mix_experts(x, router, experts, addend), x, router, experts, addend)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.unsanitized
def test_whatever_is_chosen_for_a_size_replays_alike_within_its_scratch(kind, half, any_card):
    router, experts = random_router("gpt_oss", 2048, half), random_experts(32, 2048, 768, half, **KINDS[kind])
    for tokens in (1, 2, 8, 32, 256, 2048):
        x, graph = torch.randn(tokens, 2048).to(half), torch.cuda.CUDAGraph()
        mix_experts(x, router, experts)
        with no_collections(), torch.cuda.graph(graph):
            replayed = mix_experts(x, router, experts)
        x.normal_()
        torch.cuda.reset_peak_memory_stats()
        before, out = torch.cuda.memory_stats()["requested_bytes.all.current"], mix_experts(x, router, experts)
        held = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        assert held <= tokens * scratch_bytes(router.routing, 32, 2048, 768, 2)
        for _ in range(5):
            graph.replay()
            assert torch.equal(replayed, out)
        # Where two experts all but tie, the order of a sum decides.
        clear = (route_triton(x, router).experts == route_reference(x, router)[0]).all(1)
        assert clear.float().mean() > 0.99
        assert_mixed_alike(out[clear], x[clear], router, experts)
