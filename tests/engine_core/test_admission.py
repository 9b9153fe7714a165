import pytest
from msgspec.structs import replace

from cypris_engine.admission import find_fault
from cypris_proto.description import Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import DEFAULT_ORDER, MAX_BAN_CONTEXT, MAX_BANS, Ban, Dry, Grammar, Mirostat, Sampling

SIZES = Sizes(max_model_len=10, rows=1, step_tokens=2, page_size=4, pages=3)
GOOD = TokenRequest(0, [0, 99, 5, 5], 4, 6, Sampling(top_k=100, logprobs=5), whole_spans=[(0, 2), (2, 4)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_tokens": 7}, "fit in 10 tokens"),
        ({"tokens": [], "prompt_len": 0}, "not be empty"),
        ({"prompt_len": 5, "max_tokens": 1}, "fit in 10 tokens"),
        ({"tokens": [0, 100, 5, 5]}, "between 0 and 99"),
        ({"sampling": Sampling(logit_bias={-1: 1.0})}, "between 0 and 99"),
        ({"sampling": Sampling(seed=-1)}, "seed"),
        ({"sampling": Sampling(prompt_logprobs=6)}, "logprobs"),
        ({"sampling": Sampling(allowed_tokens=[100])}, "between 0 and 99"),
        ({"sampling": Sampling(banned_tokens=[-1])}, "between 0 and 99"),
        ({"sampling": Sampling(bans=[Ban([1], after=[100])])}, "between 0 and 99"),
        ({"sampling": Sampling(dry=Dry(1, 2, 2, 0, [100]))}, "between 0 and 99"),
        ({"sampling": Sampling(bans=[Ban([1] * MAX_BANS), Ban([1])])}, "at most 4096 tokens"),
        ({"sampling": Sampling(bans=[Ban([1], after=[1] * (MAX_BAN_CONTEXT + 1))])}, "at most 8192 tokens"),
        ({"sampling": Sampling(bans=[Ban([1], end=-(2**40))])}, "positions"),
        ({"sampling": Sampling(order=DEFAULT_ORDER * 2)}, "each sampler once"),
        ({"sampling": Sampling(no_repeat_ngram_size=129)}, "between 0 and 128"),
        ({"sampling": Sampling(dry=Dry(1, 2, 2, -1, []))}, "negative"),
        ({"sampling": Sampling(mirostat=Mirostat(5, 0.1, float("nan")))}, "not finite"),
        ({"sampling": Sampling(grammar=Grammar("", "", [1]))}, "among the stop tokens"),
        ({"sampling": Sampling(grammar=Grammar("", "", [100])), "stop_tokens": [100]}, "between 0 and 99"),
        ({"whole_spans": [(0, 3)]}, "at most 2 tokens"),
        ({"whole_spans": [(0, 2), (1, 3)]}, "in order"),
    ],
)
def test_what_would_harm_a_worker_is_refused(change, cause):
    assert find_fault(GOOD, SIZES, 100, 5) is None
    assert cause in find_fault(replace(GOOD, **change), SIZES, 100, 5)
