"""Each vision tower at a published model's widths and largest image, in the scratch that the plan gives it."""

import json

import pytest
import torch

from cypris_workers.runner.launching.graphs import reserve_scratch
from tests.support.loaded import open_loader
from tests.workers.test_towers import CLIP_L, GEMMA, GEMMA3, LLAMA, QWEN, SO400M

pytestmark = pytest.mark.gpu

MIB = 2**20
SMALL_TENSORS = 16 * MIB  # The allocator keeps them in blocks of their own.
TEXT = {"vocab_size": 1024, "num_hidden_layers": 1}
WIDE = TEXT | {"hidden_size": 4096, "intermediate_size": 4096, "num_attention_heads": 32}
TILES = {"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}
PHI = {"hd_transform_order": "sub_glb", "projection_cls": "mlp", "use_hd_transform": True}
CODES = {"IMGIMG" + "".join("ABCDEFGHIJ"[int(digit)] for digit in str(code)) + "Z": code + 4 for code in range(8192)}
# config.json, where transformers' defaults are not the published model's, and the processor's settings.
CONFIGS = {
    "idefics3": ({"text_config": LLAMA | WIDE, "vision_config": SO400M | {"image_size": 364}}, TILES),
    "llava": ({"text_config": LLAMA | TEXT, "vision_config": CLIP_L}, {}),
    "llava_next": ({"text_config": LLAMA | TEXT, "vision_config": CLIP_L}, {}),
    "paligemma": ({"text_config": GEMMA | TEXT, "vision_config": SO400M | {"image_size": 896}}, {}),
    "gemma3": ({"text_config": GEMMA3 | TEXT, "vision_config": SO400M | {"image_size": 896}}, {}),
    "qwen2_5_vl": (QWEN | TEXT, {"max_pixels": 12845056}),
    "qwen2_vl": (QWEN | TEXT | {"vision_config": {"hidden_size": 3584}}, {"max_pixels": 12845056}),
    "internvl": ({"text_config": WIDE | {"model_type": "qwen2"}}, {"max_patches": 12}),
    "blip-2": ({"text_config": TEXT | {"model_type": "opt", "hidden_size": 2560, "num_attention_heads": 32}}, {}),
    "fuyu": (WIDE, {}),
    "chameleon": (WIDE | {"vocab_size": 8200, "vocabulary_map": CODES | {"<image>": 3}}, {}),
    "minicpmv": (WIDE | {"version": 2.6, "vision_config": SO400M | {"image_size": 980}}, {"max_slice_nums": 9}),
    "phi3_v": (WIDE | {"embd_layer": PHI, "img_processor": {"name": "clip_vision_model"}}, {"num_crops": 16}),
}


def open_tower(folder, model_type):
    config, processor = CONFIGS[model_type]
    (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"do_resize": True}))
    return open_loader(folder, load_format="dummy", dtype="bfloat16").tower


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_largest_image_needs_no_more_than_was_reserved(model_type, tmp_path):
    tower = open_tower(tmp_path, model_type)
    tower.allocate()
    tower.fill()
    tower.warm_up()
    torch.cuda.empty_cache()
    reserve_scratch(tower.scratch_bytes)
    torch.cuda.reset_peak_memory_stats()
    held, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    features = tower.encode(tower.sample(tower.interface.most_features))
    print(f"MiB planned {tower.scratch_bytes // MIB}, used {(torch.cuda.max_memory_allocated() - held) // MIB}")
    assert len(features) > 0.9 * tower.interface.most_features and features.isfinite().all()
    assert torch.cuda.max_memory_reserved() <= reserved + SMALL_TENSORS
