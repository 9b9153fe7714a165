import random

import pytest
import torch

from cypris_kernels import ngram
from cypris_kernels.garbage import no_collections
from cypris_kernels.ngram import look_up_drafts_cpu, look_up_drafts_triton


def naive_drafts(known, count, shortest, longest):
    for length in range(longest, shortest - 1, -1):
        for start in reversed(range(len(known) - length)):
            if known[start : start + length] == known[-length:]:
                text = list(known)
                for offset in range(count):
                    text.append(text[start + length + offset])
                return text[len(known) :]
    return known[-1:] * count


def check(look_up, texts, counts, shortest, longest, room=16):
    """Rows are in another order than lines, in a table with a stride of its own and stale tokens after each text."""
    width = max(map(len, texts)) + room
    table = torch.randint(3, (len(texts) + 1, width + 3), dtype=torch.int32)
    lengths, rows = torch.zeros(len(table), dtype=torch.int32), range(len(texts), 0, -1)
    for row, text in zip(rows, texts, strict=True):
        table[row, : len(text)], lengths[row] = torch.tensor(text), len(text) - 1
    expected = table.clone()
    for row, text, count in zip(rows, texts, counts, strict=True):
        drafts = naive_drafts(text, count, shortest, longest)[: width - len(text)]
        expected[row, len(text) : len(text) + len(drafts)] = torch.tensor(drafts)

    lines = torch.tensor([[*rows, 0], [*counts, 0]], dtype=torch.int32)
    if look_up is look_up_drafts_cpu:
        table, lengths, lines = table.cpu(), lengths.cpu(), lines.cpu()
    look_up(table[:, :width], lengths, *lines, shortest, longest, max(counts))
    assert table.tolist() == expected.tolist()


@pytest.fixture(params=[look_up_drafts_cpu, look_up_drafts_triton])
def look_up(request):
    return request.param


def test_the_naive_loop_takes_the_longest_match_and_then_the_latest():
    assert naive_drafts([1, 2, 7, 1, 2, 8, 2, 9, 1, 2], 2, 1, 3) == [8, 2]
    assert naive_drafts([5, 1, 2, 1], 5, 1, 3) == [2, 1, 2, 1, 2]
    assert naive_drafts([5, 1, 2, 1], 2, 2, 3) == [1, 1]


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (1, 4), (3, 7)])
def test_drafts_follow_the_longest_match(look_up, shortest, longest):
    chance = random.Random(longest)
    texts = [[4], [4, 4], [0, 0, 0, 0], [1, 2, 3], [1, 2, 3, 1, 2, 3], [1, 2, 9, 3, 3, 1, 2]]
    texts += [chance.choices(range(words), k=chance.randint(5, 80)) for words in (2, 3, 5, 30) * 2]
    check(look_up, texts, [chance.randint(1, 5) for _ in texts[1:]] + [0], shortest, longest)


def test_a_long_match_early_in_a_row_beats_a_shorter_one_in_another_part(look_up, monkeypatch):
    monkeypatch.setattr(ngram, "PROGRAMS", 2)
    phrase, filler = list(range(100, 164)), random.Random(0).choices(range(50), k=480)
    check(look_up, [[*filler, *phrase, *filler, *phrase[1:], 77, *filler, *phrase]], [16], 2, 64)


def test_drafts_stop_at_the_end_of_the_row(look_up):
    check(look_up, [[1, 2, 3, 1], [1, 2, 1]], [4, 4], 1, 2, room=1)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_graph_follows_lengths_up_to_a_million():
    tokens = torch.randint(30, (2, 2**20 + 9), dtype=torch.int32)
    lengths, rows, counts = torch.tensor([[0, 0], [1, 0], [4, 3]], dtype=torch.int32)
    look_up_drafts_triton(tokens, lengths, rows, counts, 2, 8, 4)
    with no_collections(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        look_up_drafts_triton(tokens, lengths, rows, counts, 2, 8, 4)
    for length in (4000, 2**17, 2**20):
        lengths.fill_(length)
        look_up_drafts_cpu(expected := tokens.cpu(), lengths.cpu(), rows.cpu(), counts.cpu(), 2, 8, 4)
        graph.replay()
        assert torch.equal(tokens.cpu(), expected)
