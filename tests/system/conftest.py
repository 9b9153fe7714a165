import pytest

from tests.support.models import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Its context is long enough that a request for all of it is still running when a test wants it to be."""
    write_tiny_model(folder := tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)
    return folder
