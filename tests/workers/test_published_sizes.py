"""Plans for real models, from their configs alone."""

import json

import pytest

from tests.support.families.published import MODELS
from tests.support.forecast import outline


@pytest.mark.parametrize("name", MODELS)
def test_the_plan_has_the_count_and_the_context(name, tmp_path):
    parameters, context, keys = MODELS[name]
    (path := tmp_path / "config.json").write_text(json.dumps(keys))
    model = outline(path).model
    assert (model.parameters, model.default_length) == (parameters, context)
