import functools

import pytest


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """Gives a family's model, which must be left as it is."""
    from tests.support.vlms import write_tiny_vlm

    return functools.cache(lambda name: write_tiny_vlm(tmp_path_factory.mktemp(name), name))
