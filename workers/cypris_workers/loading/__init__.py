"""From a checkpoint to a rank's device. `rank.py` opens all that a rank loads, and `shard.py` has a model's steps."""
