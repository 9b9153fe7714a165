"""The ways in which checkpoints hold a layer's experts: one by one, stacked, or stacked with alternating rows."""

import re
from collections.abc import Collection

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.sources import Source, has_layer, transposed

EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
EXPERTS_TENSOR = re.compile(r"(.+\.experts)\.(gate_proj|up_proj|down_proj)\.(weight|bias)")
PLAIN_OR_MXFP4 = re.compile(r".+\.(gate_up|down)_proj(_bias|_blocks|_scales)?")


def of_experts(
    name: str, shape: tuple[int, ...], stored: Collection[str], parts: tuple[str, str, str] = EXPERT_PARTS
) -> Source:
    """For any tensor of a model with a `Mixture`, once the name of the block around `experts` is the checkpoint's.

    `parts` are what the family calls an expert's gate, up and down projections, where it does not stack them.
    """
    if not (match := EXPERTS_TENSOR.fullmatch(name)):
        return Source(name, shape)
    (block, part, kind), (count, rows, *inputs) = match.groups(), shape
    if f"{block}.down_proj" not in stored:
        own = part if has_layer(stored, f"{block}.0.down_proj") else parts[EXPERT_PARTS.index(part)]
        return Source(f"{block}.{{}}.{own}.{kind}", shape[1:], experts=count)
    if part == "down_proj":
        return Source(f"{block}.down_proj", shape)
    half = slice(rows) if part == "gate_proj" else slice(rows, None)
    return Source(f"{block}.gate_up_proj", (count, 2 * rows, *inputs), rows=half)


def of_alternating_experts(name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
    """As `of_experts`, for gpt-oss's stacks, in which gate and up rows alternate. Plain ones are transposed."""
    if not (match := EXPERTS_TENSOR.fullmatch(name)):
        return Source(name, shape)
    (block, part, kind), (count, rows, *inputs) = match.groups(), shape
    if others := [key for key in stored if key.startswith(f"{block}.") and not PLAIN_OR_MXFP4.fullmatch(key)]:
        raise StartupError(
            f"the checkpoint has {min(others)}, but gpt-oss's experts load only as MXFP4 or unquantized: "
            "use OpenAI's own checkpoint"
        )
    suffix = "_bias" if kind == "bias" else ""
    if part == "down_proj":
        source = Source(f"{block}.down_proj{suffix}", shape)
    else:
        own = slice(0 if part == "gate_proj" else 1, None, 2)
        source = Source(f"{block}.gate_up_proj{suffix}", (count, 2 * rows, *inputs), rows=own)
    return transposed(source) if kind == "weight" and source.name in stored else source
