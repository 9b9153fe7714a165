"""Opening, planning and loading a vision tower. test_vision.py holds the models' logits to transformers'."""

import itertools
import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from cypris_proto.config import ParallelConfig
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.errors import StartupError
from cypris_proto.images import Array, Image, ImageUse
from cypris_proto.sampling import Sampling
from cypris_workers.parallel.peers import Peers
from tests.support import packers
from tests.support.adapters import write_lora
from tests.support.families.vision import FAMILIES, VISION
from tests.support.forecast import outline
from tests.support.loaded import describe, open_loader, same_weights, weights_of
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import edit_json, edit_tensors
from tests.support.vlms import draw, write_tiny_vlm

PIXELS = {"pixel_values": torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))}
PROJECTOR = "multi_modal_projector.linear_1"

CLIP_L = {"model_type": "clip_vision_model", "hidden_size": 1024, "image_size": 336, "intermediate_size": 4096}
CLIP_L |= {"num_attention_heads": 16, "num_hidden_layers": 24, "patch_size": 14}
SO400M = {"model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 14}
SO400M |= {"num_attention_heads": 16, "num_hidden_layers": 27, "vision_use_head": False}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 4096}
GEMMA = {"model_type": "gemma", "hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 18}
GEMMA |= {"num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size": 257216}
GEMMA3 = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
QWEN = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
QWEN |= {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 128000}
QWEN |= {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
QWEN |= {"vision_config": {"hidden_size": 1280, "in_chans": 3, "intermediate_size": 3420, "out_hidden_size": 3584}}
# As sparse as they are published. Then millions of parameters in the language model and the tower, and most features.
PUBLISHED = {
    "llava": ({"text_config": LLAMA | {"vocab_size": 32064}, "vision_config": CLIP_L}, 6739, 324, 576),
    "llava_next": ({"text_config": LLAMA | {"vocab_size": 32064}, "vision_config": CLIP_L}, 6739, 324, 2928),
    "paligemma": ({"text_config": GEMMA, "vision_config": SO400M}, 2509, 415, 256),
    "gemma3": ({"text_config": GEMMA3, "vision_config": SO400M | {"image_size": 896}}, 3880, 420, 256),
    "qwen2_5_vl": (QWEN, 7616, 677, 1280),
}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    vision = VISION | {"model_type": "clip_vision_model", "intermediate_size": 64}
    return write_tiny_vlm(tmp_path_factory.mktemp("llava"), "llava", vision_config=vision)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    vision = FAMILIES["qwen2_5_vl"].config["vision_config"] | {"intermediate_size": 44}  # Not a multiple of 8.
    return write_tiny_vlm(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl", vision_config=vision)


@pytest.fixture
def folder(llava, tmp_path):
    return shutil.copytree(llava.folder, tmp_path / "model")


def filled(folder, **options):
    loader = open_loader(folder, dtype="float32", **options)
    loader.allocate()
    loader.fill()
    loader.finish()
    return loader


def encode(loader, arrays=PIXELS):
    return loader.tower.encode({name: array.to(loader.device) for name, array in arrays.items()}).cpu()


def assert_close(features, expected):
    torch.testing.assert_close(features, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def their_features(vlm, arrays=PIXELS):
    return vlm.model.model.get_image_features(**arrays, return_dict=True).pooler_output[0]


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_a_published_config_alone_gives_a_plan(model_type, tmp_path):
    config, language, tower, features = PUBLISHED[model_type]
    (path := tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    model = outline(path).model
    assert round(model.parameters / 1e6) == language
    assert model.abilities.images.most_features == features
    assert 2e6 * tower < model.ranks[0].memory.buffers["vision tower"].fixed < 2e6 * tower + 2**30
    assert model.least_step_tokens == {"gemma3": 256, "paligemma": 1280}.get(model_type, 0)


@pytest.mark.parametrize(
    "spellings",
    [
        {"language_model.model.": "model.language_model.", "language_model.lm_head": "lm_head", "multi": "model.multi"}
        | {"vision_tower.vision_model.": "vision_tower.", "vision_tower.": "model.vision_tower."},
        {"vision_tower.vision_model.": "vision_tower.", "vision_tower.": "vision_tower.vision_model."},
    ],
)
def test_tensors_are_found_under_the_names_of_any_release(spellings, llava, folder):
    tensors = load_file(folder / "model.safetensors") | {"vision_tower.embeddings.position_ids": torch.arange(17)}
    for old, new in spellings.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    loader = filled(folder)
    assert same_weights(weights_of(loader.shard.model), weights_of(filled(llava.folder).shard.model))
    assert_close(encode(loader), their_features(llava))


@pytest.mark.parametrize(
    ("packer", "settings"),
    [
        (packers.gptq(), {"quant_method": "gptq", "bits": 4, "group_size": 32}),
        (packers.awq(), {"quant_method": "awq", "bits": 4, "group_size": 32}),
        (packers.eight_bits(torch.float8_e4m3fn), {"quant_method": "fp8"}),
        (packers.bitsandbytes(nested=True), {"quant_method": "bitsandbytes", "load_in_4bit": True}),
    ],
)
def test_a_quantized_tower_is_unpacked_beside_a_packed_language_model(packer, settings, folder, tmp_path):
    plain, packed = load_file(folder / "model.safetensors"), {}
    for name in [name for name in plain if name.endswith(("_proj.weight", "fc1.weight", f"{PROJECTOR}.weight"))]:
        parts, weight = packer(*plain[name].shape)
        plain[name] = weight.float()
        packed |= {name: None} | {name.replace("weight", suffix): part.contiguous() for suffix, part in parts.items()}
    edit_tensors(twin := shutil.copytree(folder, tmp_path / "twin"), plain)
    edit_tensors(folder, packed)
    edit_json(folder / "config.json", quantization_config=settings)
    ours, expected = filled(folder), filled(twin)
    torch.testing.assert_close(encode(ours), encode(expected), rtol=0.01, atol=0.01)
    torch.testing.assert_close(weights_of(ours.shard.model), weights_of(expected.shard.model), rtol=0.01, atol=1e-3)
    assert ours.shard.weight_bytes < expected.shard.weight_bytes


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{PROJECTOR}.bias": None}, f"lacks {PROJECTOR}.bias"),
        ({f"{PROJECTOR}.bias": torch.ones(3)}, r"has shape \[3\]"),
        ({"vision_tower.encoder.layers.9.mlp.fc1.weight": torch.ones(3)}, "does not account for: vision_tower.encoder"),
    ],
)
def test_a_damaged_tower_is_refused_from_its_headers_and_can_be_left_out(changes, words, folder):
    edit_tensors(folder, changes)
    with pytest.raises(StartupError, match=f"{words}.*--language-model-only"):
        open_loader(folder)
    assert open_loader(folder, language_model_only=True).tower is None


def without_tower(folder):
    names = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: None for name in names if "language_model" not in name})


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (without_tower, {}, "no tensors of its vision tower"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "no preprocessor_config.json"),
        (lambda folder: edit_json(folder / "config.json", vision_config={"model_type": "pixtral"}), {}, "pixtral"),
        (None, {"language_model_only": True}, "--language-model-only"),
        (None, {"limit_mm_per_prompt": {"image": {"count": 0}, "video": 1}}, "--limit-mm-per-prompt"),
    ],
)
def test_without_a_tower_text_is_served_and_the_reason_given(change, options, words, folder, caplog):
    if change:
        change(folder)
    with caplog.at_level(logging.INFO):
        description = describe(open_loader(folder, **options))
    assert description.abilities.images is None and words in description.abilities.why_no_images
    assert "vision tower" not in description.ranks[0].memory.buffers
    assert sum(words in message for message in caplog.messages) == bool(change)


def test_a_language_model_of_the_fallback_whose_head_lost_its_bias(tmp_path):
    vlm = write_tiny_vlm(tmp_path, "llava", text={"model_type": "phi"})
    inputs, result = ask(LocalEngine(tmp_path, dtype="float32"), vlm)
    assert result.errors_against(vlm.logprobs(inputs, result.tokens)).abs().max() < 2e-3


def test_a_language_model_with_an_encoder_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "blip-2", "text_config": {"model_type": "t5"}}))
    with pytest.raises(StartupError, match="is t5, which has an encoder"):
        open_loader(tmp_path)


def test_the_processor_has_the_template_and_the_text_config_has_end_tokens(llava, folder):
    edit_json(folder / "tokenizer_config.json", chat_template="only text")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"eos_token_id": [7, 9]})
    served = open_loader(folder).text()
    assert served.tokenizer.chat_template == llava.family.template and {7, 9} <= set(served.end_tokens)
    assert open_loader(folder, language_model_only=True).text().tokenizer.chat_template == "only text"


def test_settings_may_lie_within_the_processors(folder):
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    edit_json(folder / "processor_config.json", image_processor=settings)
    path.unlink()
    images = open_loader(folder, limit_mm_per_prompt={"image": 3}).abilities.images
    assert (images.image_processor, images.processor["patch_size"], images.most_images) == (settings, 8, 3)


def test_a_drawn_tower_is_the_same_on_each_rank_and_only_the_first_stage_has_one(folder):
    (folder / "model.safetensors").unlink()
    config = ParallelConfig(tensor_parallel_size=2, pipeline_parallel_size=2)
    ranks = [filled(folder, peers=Peers(config, rank), load_format="dummy") for rank in range(4)]
    one, other = (encode(rank) for rank in ranks if rank.peers.is_first)
    assert one.std() > 0 and torch.equal(one, other)
    assert all((rank.tower is not None) == rank.peers.is_first for rank in ranks)
    assert all(rank.abilities == ranks[0].abilities for rank in ranks)


def test_a_tower_has_the_ranks_threads_while_it_runs(llava, monkeypatch):
    threads, calls = [4], []
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    loader = filled(llava.folder, device="cpu")
    loader.tower._encoder.model.multi_modal_projector.register_forward_hook(lambda *_: calls.append(threads[-1]))
    torch.set_num_threads(1)
    encode(loader)
    assert (calls, threads[-1]) == ([4], 1)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 9), (4, 6), (7, 5)])
def test_qwen_in_parts_and_with_windows_of_every_size(rows, columns, qwen, monkeypatch):
    monkeypatch.setattr("cypris_workers.vision.encoders.qwen.PATCHES_AT_ONCE", 24)
    grid = torch.tensor([[1, 2 * rows, 2 * columns]])
    arrays = {"pixel_values": torch.randn(4 * rows * columns, 96), "image_grid_thw": grid}
    assert_close(encode(filled(qwen.folder), arrays), their_features(qwen, arrays))


@pytest.mark.parametrize(
    ("changes", "least", "most"),
    [
        ({"max_pixels": 64000}, 256, 64000),
        ({"min_pixels": 64000, "max_pixels": 64000}, 64000, 64000),
        ({"size": {"shortest_edge": 64, "longest_edge": 640}}, 64, 640),
    ],
)
def test_no_image_has_more_features_than_qwen_states(changes, least, most, qwen):
    images = open_loader(qwen.folder, mm_processor_kwargs=changes, max_model_len=4096).abilities.images
    assert images.image_processor["size"] == {"shortest_edge": least, "longest_edge": most}
    assert (images.image_processor["min_pixels"], images.image_processor["max_pixels"]) == (least, most)
    shapes = itertools.product(range(1, 400, 3), (1, 1.3, 7, 61, 199, 200))
    sides = [smart_resize(height, int(height * ratio), 8, least, most) for height, ratio in shapes]
    largest = max(height * width // 64 for height, width in sides)
    assert largest <= images.most_features < 1.3 * largest
    assert open_loader(qwen.folder, mm_processor_kwargs=changes, max_model_len=32).abilities.images.most_features == 32


def test_a_limit_on_pixels_may_be_beyond_any_size(qwen):
    loader = open_loader(qwen.folder, mm_processor_kwargs={"max_pixels": 10**10}, max_model_len=32)
    assert loader.abilities.images.image_processor["max_pixels"] == 10**10


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"max_pixel": 9}, "has max_pixel, which .* it has max_pixels"), ({"max_pixels": "many"}, "str.*max_pixels")],
)
def test_wrong_settings_for_the_processor_are_named(changes, words, qwen):
    with pytest.raises(StartupError, match=words):
        open_loader(qwen.folder, mm_processor_kwargs=changes)


def test_a_size_that_the_tower_fixes_cannot_be_changed(llava):
    own = open_loader(llava.folder).abilities.images.image_processor
    assert open_loader(llava.folder, mm_processor_kwargs={"size": own["size"]}).abilities.images.image_processor == own
    with pytest.raises(StartupError, match="changes crop_size, which this model's tower fixes"):
        open_loader(llava.folder, mm_processor_kwargs={"crop_size": {"height": 8, "width": 8}})


def ask(engine, vlm, adapter=None):
    inputs = vlm.inputs("abab<image>abab abab", [draw()])
    tokens, pixels = inputs["input_ids"][0].tolist(), inputs["pixel_values"]
    start = tokens.index(vlm.model.config.image_token_id)
    image = Image(b"one", 16, {"pixel_values": Array("float32", pixels.shape, memoryview(pixels.numpy().tobytes()))})
    uses, sampling = [ImageUse(b"one", [(start, start + 16)])], Sampling(temperature=0, logprobs=2)
    (result,) = engine.serve([TokenRequest(0, tokens, len(tokens), 8, sampling, images=uses)], [image], [adapter])
    return inputs, result


@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_drafts_change_nothing_and_a_draft_model_has_no_tower(drafter, llava, caplog):
    options = {"speculative_model": "[ngram]" if drafter == "ngram" else str(llava.folder), "num_speculative_tokens": 2}
    with caplog.at_level(logging.INFO):
        inputs, result = ask(LocalEngine(llava.folder, dtype="float32", **options), llava)
    assert result.errors_against(llava.logprobs(inputs, result.tokens)).abs().max() < 2e-3
    assert sum("Loading the vision tower" in message for message in caplog.messages) == 1


def test_an_adapter_for_the_language_model_sees_images_on_several_ranks(llava, tmp_path):
    engine = RanksEngine(llava.folder, 2, 2, dtype="float32", enable_lora=True)
    adapted = write_lora(tmp_path, llava.model, target_modules=r".*language_model.*\.(q|down)_proj")
    inputs, result = ask(engine, llava, engine.load_adapter(tmp_path))
    logits = adapted(input_ids=torch.tensor([result.tokens[:-1]]), pixel_values=inputs["pixel_values"]).logits[0]
    assert result.errors_against(logits.log_softmax(-1)).abs().max() < 2e-3
    assert result.errors_against(llava.logprobs(inputs, result.tokens)).abs().max() > 0.05
