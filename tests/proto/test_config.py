import msgspec

from cypris_proto.config import EngineConfig


def test_only_the_engine_options_that_are_set_travel():
    """An engine refuses options that it does not know, and frontends may be upgraded before it."""
    assert msgspec.json.encode(EngineConfig(max_num_seqs=4)) == b'{"max_num_seqs":4}'
    sent = EngineConfig(deterministic=True)
    assert msgspec.json.decode(msgspec.json.encode(sent), type=EngineConfig) == sent
