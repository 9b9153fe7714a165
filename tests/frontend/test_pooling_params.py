"""`PoolingParams` against the routes' bodies."""

from cypris import PoolingParams
from cypris.bodies.fields import ModelBody
from cypris.embeddings.schema import EmbeddingSettings, ScoreSettings


def test_it_has_every_setting_of_the_routes():
    fields = {*EmbeddingSettings.__struct_fields__, *ScoreSettings.__struct_fields__}
    assert vars(PoolingParams()).keys() == fields - {*ModelBody.__struct_fields__, "user"}
