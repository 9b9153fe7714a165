"""What adapters change at the end of a step."""

import pytest
import torch

from cypris_proto.sampling import Dry, Sampling
from cypris_workers.sampling.scores import LOWEST_LOGPROB
from tests.support.outputs_rig import PADDING_LINES, SIZES, OutputsRig, tokens_of

VOCAB = 12


@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 50}, {"no_repeat_ngram_size": 1}, {"dry": Dry(50, 2, 1, 0, [])}], ids=str
)
def test_a_soft_prompts_placeholders_are_no_repeats(settings):
    rig, greedy = OutputsRig(VOCAB), [Sampling(temperature=0, **settings)]
    rig.by_token[:, 0] = 30
    assert tokens_of(rig.generate([[5, 0, 0, 5]], greedy, 1, virtual_tokens=3)[0]) == [0]
    assert tokens_of(rig.generate([[5, 0, 0, 5]], greedy, 1)[0]) != [0]


def test_tokens_that_a_row_lacks_are_no_alternatives():
    rig = OutputsRig(VOCAB)
    rig.by_token[:, 3:], rig.by_token[:, 0] = -torch.inf, -1e6
    rig.add([[1, 0, 2]], [Sampling(logprobs=5, prompt_logprobs=5)], computed=0)
    result = rig.step({0: []}, read=3)
    scores = result.prompt_scores[0].scores + result.scores[0]
    assert [(sorted(score.top_ids), score.top_logprobs[2:]) for score in scores] == [([0, 1, 2], [LOWEST_LOGPROB])] * 3
    assert (scores[0].logprob, scores[0].rank) == (LOWEST_LOGPROB, 3)


@pytest.mark.parametrize("adapter", [0, 7])
def test_the_head_gets_the_rows_only_with_an_adapter(adapter):
    rig = OutputsRig(VOCAB)
    rig.add([[1, 2, 3]] * 2, [Sampling(), Sampling(prompt_logprobs=0)], computed=0, adapter=adapter)
    rig.step({1: [], 0: []}, read=3, adapted=bool(adapter))
    assert rig.adapted_rows == ([[1, 0] + [SIZES.rows] * PADDING_LINES, [1, 1]] if adapter else [None, None])
