from functools import partial
from itertools import pairwise

import pytest
import torch

from cypris_kernels.garbage import no_collections
from cypris_kernels.linear import linear
from cypris_kernels.lora.gpu import add_low_rank_triton
from cypris_kernels.lora.reference import adapt_embeddings_reference, add_low_rank_reference, replace_logits_reference
from cypris_kernels.lora.slots import NO_TOKEN, Site
from cypris_kernels.lora.tables import adapt_embeddings_triton, replace_logits_triton
from tests.support.compare import assert_lines_close
from tests.support.lora import in_float32, random_slots, selection_of

SITES = {
    "three odd parts": (Site(1, 1100, (300, 50, 41)), False),
    "gated": (Site(1, 64, (272, 272)), True),
    "one part": (Site(1, 2048, (64,)), False),
}
RANKS = [(16, 16, 16, 16), (0, 48, 0, 16), (32, 0, 32, 0)]


def adapted(site, ranks, token_slots, dtype):
    sizes = [(site.inputs, outputs) for outputs in (8, *site.outputs)]
    slots = random_slots(sizes, [own[: len(sizes)] for own in ranks], dtype)
    x, out = (torch.randn(len(token_slots), width).to(dtype) for width in (site.inputs, sum(site.outputs)))
    return x, out, selection_of(slots, token_slots)


@pytest.mark.parametrize(("tokens", "slots"), [(1, 1), (17, 3), (256, 8), (257, 256), (2500, 4)])
def test_each_token_is_in_one_tile_of_its_slot(tokens, slots):
    slots = min(slots, 256 if torch.cuda.is_available() else 40)  # The interpreter takes its time for each.
    token_slots = torch.randint(slots + 1, (tokens,))
    tiles = selection_of(random_slots([(1, 1)], [(16,)] * slots, torch.float32), token_slots).tiles
    present = tiles.tokens != NO_TOKEN
    assert tiles.tokens[present].tolist() == token_slots.argsort(stable=True).tolist()
    assert torch.equal(tiles.slots[:, None].expand_as(present)[present], token_slots[tiles.tokens[present]].int())
    assert (present[:, :-1] >= present[:, 1:]).all() and (tiles.slots[~present[:, 0]] == slots).all()


@pytest.mark.parametrize("case", SITES)
@pytest.mark.parametrize(("tokens", "ranks"), [(1, RANKS[:1]), (40, RANKS), (260, RANKS)])
def test_products(case, tokens, ranks, half):
    site, gated = SITES[case]
    x, out, selection = adapted(site, ranks, torch.arange(tokens) ** 2 // 7 % (len(ranks) + 1), half)
    expected = add_low_rank_reference(out.float(), x.float(), site, in_float32(selection), gated)
    assert_lines_close(add_low_rank_triton(out.clone, x, site, selection, gated), expected)
    assert not selection.tiles.arrivals.any()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_token_that_overflows_harms_no_other(half):
    site, _ = SITES["one part"]
    x, out, selection = adapted(site, RANKS[:1], [0, 0, 1, 0], half)
    x[1:3] = torch.inf
    result = add_low_rank_triton(out.clone, x, site, selection, False)
    assert result.isfinite().all(1).tolist() == [True, False, True, True] and torch.equal(result[2], out[2])


def test_tables(half):
    """The slots have rows and a low rank, only rows, and only a low rank."""
    width, vocabulary, ids = 600, 70, torch.arange(70, dtype=torch.int32)[::3]
    sizes, ranks = [(width, 0), (width, 0), (vocabulary, width)], [(20, 19, 32), (2, 1, 0), (0, 0, 16)]
    slots = random_slots(sizes, ranks, half, extra=21)
    for slot, counts in enumerate(ranks):
        for table in range(2):
            slots.token_ids[slot, table, : counts[table]] = ids[table:][: counts[table]]
    selection = selection_of(slots, torch.arange(12) % 4)
    token_ids, hidden = torch.tensor([57] * 4 + [3] * 4 + [68] * 4).int(), torch.randn(12, width).to(half)

    ours, expected = hidden.clone(), hidden.float()
    adapt_embeddings_triton(ours, token_ids, vocabulary, selection)
    adapt_embeddings_reference(expected, token_ids, vocabulary, in_float32(selection))
    assert_lines_close(ours, expected)

    ours, expected = torch.ones(12, vocabulary, dtype=half), torch.ones(12, vocabulary)
    replace_logits_triton(ours, hidden, selection)
    replace_logits_reference(expected, hidden.float(), in_float32(selection))
    assert_lines_close(ours, expected)
    assert (expected != 1).sum(1).tolist() == [19, 1, 0, 0] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [1, 32, 2000])
@pytest.mark.unsanitized
def test_a_graph_of_layers_follows_the_slots_that_it_is_replayed_with(tokens, dtype, any_card):
    """Each product reads the result of the one before, so a launch that starts too early would show."""
    sites, sizes = [Site(0, 1024, (4096, 4096)), Site(2, 4096, (1024,))], [(1024, 4096), (1024, 4096), (4096, 1024)]
    slots = random_slots(sizes, [(16, 16, 16)] * 6 + [(64, 0, 32), (0, 16, 0)], dtype)
    weights = [(torch.randn(sum(site.outputs), site.inputs) / site.inputs**0.5).to(dtype) for site in sites]
    first, token_slots = torch.empty(tokens, 1024, dtype=dtype), torch.zeros(tokens, dtype=torch.int32)

    def run():
        selection, results = selection_of(slots, token_slots), [first]
        for site, weight in zip(sites * 2, weights * 2, strict=True):
            x = results[-1]
            results.append(add_low_rank_triton(partial(linear, x, weight), x, site, selection, not site.entry))
        return results

    run()
    with no_collections(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    for _ in range(5):
        first.normal_(0, 0.5), token_slots.random_(9), graph.replay()
        selection = in_float32(selection_of(slots, token_slots))
        for (x, out), site, weight in zip(pairwise(results), sites * 2, weights * 2, strict=True):
            base = linear(x, weight).float()
            assert_lines_close(out, add_low_rank_reference(base, x.float(), site, selection, not site.entry))
