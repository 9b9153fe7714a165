"""Each vision-language family against transformers, from messages to logits, on whatever device there is."""

import json

import pytest
from safetensors.torch import load_file, save_file

from cypris_proto.errors import StartupError
from tests.support.families.dense import YARN
from tests.support.families.vision import FAMILIES, MROPE
from tests.support.loaded import open_loader
from tests.support.models import edit_json
from tests.support.vision_rig import GREEDY, WIDE, VisionRig
from tests.support.vlms import VOCAB, draw, write_tiny_vlm
from tests.workers.test_dense_checkpoints import rename_tensors

slow = pytest.mark.slow
QUICK = ("idefics3", "llava_next", "paligemma", "gemma3", "qwen2_5_vl", "chameleon")
SECTIONS = {"mrope_section": MROPE["rope_scaling"]["mrope_section"]}


@pytest.mark.parametrize("family", [name if name in QUICK else pytest.param(name, marks=slow) for name in FAMILIES])
def test_logits_match_transformers(family, tiny_vlm):
    rig = VisionRig(tiny_vlm(family))
    rig.assert_matches()
    rig.assert_matches(sampling=GREEDY)  # From the caches of pages and of features.
    assert rig.engine.model.is_capturable
    (result,) = rig.serve([rig.case(WIDE, "What is it?")], 1, GREEDY)  # Or else the comparison would show nothing.
    assert rig.errors(rig.case(draw(*WIDE.size, seed=9), "What is it?"), result).max() > 0.1


@slow
@pytest.mark.parametrize(
    ("family", "text", "config"),
    [
        ("chameleon", {"swin_norm": True, "attention_bias": True}, {}),
        ("qwen2_vl", {}, {"rope_scaling": YARN | SECTIONS | {"rope_theta": 100.0}, "tie_word_embeddings": True}),
        ("llava", {"model_type": "granite", "embedding_multiplier": 2.0}, {"vision_feature_layer": [-3, -1]}),
        ("llava", {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}, {}),
    ],
    ids=["norms after the blocks", "yarn on three axes", "the fallback", "experts"],
)
def test_other_language_models(family, text, config, tmp_path):
    VisionRig(write_tiny_vlm(tmp_path, family, text, **config)).assert_matches()


@slow
@pytest.mark.parametrize("family", ["llava_next", "gemma3", "qwen2_5_vl", "internvl", "fuyu"])
def test_tensors_may_have_the_names_of_transformers_modules(family, tmp_path):
    """It saves them under older ones."""
    vlm, saved = write_tiny_vlm(tmp_path, family), load_file(path := tmp_path / "model.safetensors")
    save_file(own := {name: tensor.clone() for name, tensor in vlm.model.named_parameters()}, path)
    assert own.keys() != saved.keys()
    (rig := VisionRig(vlm)).assert_matches([rig.case(WIDE, "What is it?")])


@slow
@pytest.mark.parametrize("family", ["llava", "paligemma"])
def test_the_tower_has_a_longer_prefix_in_published_checkpoints(family, tmp_path):
    vlm, prefix = write_tiny_vlm(tmp_path, family), "vision_tower.vision_model."
    rename_tensors(tmp_path, lambda name: name.replace(prefix, "vision_tower.").replace("vision_tower.", prefix), {})
    (rig := VisionRig(vlm)).assert_matches([rig.case(WIDE, "What is it?")])


def flatten_config(folder):
    """As Qwen publishes it."""
    config = json.loads((path := folder / "config.json").read_text())
    text = {key: value for key, value in config.pop("text_config").items() if key != "rope_parameters"}
    path.write_text(json.dumps(text | config | MROPE))


@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("qwen2_vl", marks=slow)])
def test_qwens_flat_config(family, tmp_path):
    vlm = write_tiny_vlm(tmp_path, family)
    flatten_config(tmp_path)
    (rig := VisionRig(vlm)).assert_matches([rig.case(WIDE, "What is it?")])
    for sections, cause in [([2, 3, 4], "does not add up to 8"), ([4, 4], "not three counts")]:
        edit_json(tmp_path / "config.json", rope_scaling={"type": "mrope", "mrope_section": sections})
        with pytest.raises(StartupError, match=cause):
            open_loader(tmp_path)


@slow
def test_rope_options_keep_the_axes(tmp_path):
    vlm = write_tiny_vlm(tmp_path, "qwen2_vl", rope_scaling=YARN | SECTIONS | {"rope_theta": 100.0})
    flatten_config(tmp_path)
    rig = VisionRig(vlm, rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 128})
    rig.assert_matches([rig.case(WIDE, "What is it?")])


@slow
@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3", "idefics3"])
def test_the_language_model_alone(family, tiny_vlm):
    rig = VisionRig(tiny_vlm(family), language_model_only=True)
    rig.assert_matches([rig.case("A text that is long enough for two chunks, and for a window."), rig.case("Hi")])
    assert not rig.engine.description.abilities.images


def test_chameleon_writes_no_image(tiny_vlm):
    rig = VisionRig(vlm := tiny_vlm("chameleon"))
    (result,) = rig.serve([rig.case("Draw")], 1, GREEDY)
    codes = set(vlm.model.model.vocabulary_mapping.image_tokens)
    assert codes and set(result.scores[0].top_ids) == set(range(VOCAB)) - codes
