import pytest
from msgspec.structs import replace

from cypris_engine.admission import find_fault
from cypris_proto.description import Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import Sampling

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
        ({"whole_spans": [(0, 3)]}, "at most 2 tokens"),
        ({"whole_spans": [(0, 2), (1, 3)]}, "in order"),
    ],
)
def test_what_would_harm_a_worker_is_refused(change, cause):
    assert find_fault(GOOD, SIZES, 100, 5) is None
    assert cause in find_fault(replace(GOOD, **change), SIZES, 100, 5)
