"""What clients see of a request whose logits are NaN."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import write_tiny_model
from tests.support.poisoned import BAD, poison, text
from tests.support.server import Server

pytestmark = pytest.mark.cluster
PREFIX = text(70)
GREEDY = {"temperature": 0, "max_tokens": 200, "ignore_eos": True, "logit_bias": {BAD: -100}}


def test_it_fails_alone_and_is_counted(tmp_path):
    write_tiny_model(tmp_path)
    with Server("run", poison(tmp_path), "--dtype", "float32") as server, ThreadPoolExecutor() as pool:

        def continued(number, **fields):
            return server.complete(PREFIX + text(3, number), **GREEDY | fields).choices[0].text

        expected = [continued(number, cache_salt="undisturbed") for number in range(4)]
        neighbours = pool.map(continued, range(3))
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.complete([*PREFIX, BAD, 5])
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.complete(PREFIX, stream=True, logit_bias={BAD: 100}, ignore_eos=True, logprobs=1))
        assert [*neighbours, continued(3)] == expected
        assert server.metric("request_success_total", finished_reason="error") == 2
        assert server.send("/health")[0] == 200 and "Traceback" not in server.log
