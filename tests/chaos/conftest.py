import pytest

from tests.chaos.load import CASES, ask
from tests.support.models import write_tiny_model
from tests.support.server import Server


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The words that name it. In float32, a token's logits hardly depend on the step that computes them."""
    write_tiny_model(folder := tmp_path_factory.mktemp("chaos"), max_position_embeddings=32768)
    return folder, "--dtype", "float32", "--cpu-kvcache-space", 0.1


@pytest.fixture(scope="session")
def expected(model):
    with Server("run", *model) as server:
        return {name: ask(server, name) for name in CASES}
