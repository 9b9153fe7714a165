"""EAGLE-3 heads: one decoder layer that drafts from the residual stream of a few of its target's layers."""

from cypris_workers.speculation.eagle.head import EagleHead
from cypris_workers.speculation.eagle.kinds import is_eagle_head, refuse_other_heads
from cypris_workers.speculation.eagle.loader import HeadLoader

__all__ = ["EagleHead", "HeadLoader", "is_eagle_head", "refuse_other_heads"]
