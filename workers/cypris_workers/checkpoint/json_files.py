"""Reads config.json and a checkpoint's other JSON files."""

import copy
import json
from pathlib import Path
from typing import Any

from cypris_proto.errors import StartupError
from cypris_proto.text_files import read_text

Json = dict[str, Any]

# Keys of a config that say how transformers is to run the model, and not what it is.
HABITS = {"auto_map", "quantization_config", "return_dict", "torchscript"}
HABITS |= {f"output_{what}" for what in ("attentions", "hidden_states", "router_logits")}


def parse_json(text: str) -> Any:
    """It takes NaN and Infinity, which transformers writes, but no lone surrogate, which nothing can encode."""
    contents = json.loads(text)
    if "\\ud" in text.lower():
        json.dumps(contents, ensure_ascii=False).encode()
    return contents


def read_json(path: Path, *, required: bool = True, most_bytes: int | None = None) -> Json:
    if not required and not path.exists():
        return {}
    try:
        contents = parse_json(read_text(path, most_bytes))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return contents


def architecture_in(raw: Json) -> str | None:
    names = raw.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def section(raw: Json, key: str) -> Json:
    if not isinstance(found := raw.get(key) or {}, dict):
        raise StartupError(f"the {key} of config.json is not a JSON object")
    return found


def without_habits(raw: Any) -> Any:
    """A deep copy, which also lacks the choice of an attention kernel in any spelling."""
    if not isinstance(raw, dict):
        return copy.deepcopy(raw)
    return {key: without_habits(value) for key, value in raw.items() if key not in HABITS and "attn_impl" not in key}
