"""MiniCPM-V and Phi-3-V, from messages to logits, on whatever device there is.

Their makers' code is not at hand here. So they are held to numbers recorded from it, and to transformers' modules.
"""

import functools
import random
import zlib

import PIL
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionConfig, Idefics2VisionTransformer
from transformers.models.minicpmv4_6.image_processing_pil_minicpmv4_6 import MiniCPMV4_6ImageProcessorPil

from cypris import LLM, SamplingParams
from cypris.images.processors import open_processor
from cypris.images.processors.minicpmv import Slicing
from cypris.text.prompt_builder import PromptBuilder
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.errors import StartupError
from cypris_proto.sampling import Sampling
from tests.support.loaded import open_loader
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.models import edit_json
from tests.support.own_code_vlms import PHI_TOWER, SIGLIP, TOKENS, clip, picture, prompt_for, write_checkpoint

slow = pytest.mark.slow
SIZES = replace(SMALL, max_model_len=4096, step_tokens=100, pages=300)
ONE = [(500, 330), "What is this?"]
THREE = ["Compare", (140, 140), (200, 610), "briefly.", (61, 47)]
# What the published code gave for these checkpoints and turns, in float32: the prompt's length, the CRC-32 of its list
# of tokens, and the logprobs of the likeliest next tokens. Phi-3-V's negative ids were written as <|image|>. For 4.5,
# the code was that of 4.0 around Qwen3, with the tower of MiniCPM-o 4.5.
RECORDED = [
    ("minicpm-2.5", ONE, 108, 3759094695, {37: -1.8443, 264: -2.3246, 171: -2.89}),
    ("minicpm-2.5-unbatched", THREE, 131, 666113700, {99: -2.5894, 37: -3.0055, 63: -3.3582}),
    ("minicpm-2.6", THREE, 138, 2987558870, {143: -1.1279, 37: -3.1185, 235: -3.1787}),
    ("minicpm-4.0", ONE, 110, 3189099725, {37: -2.3582, 99: -2.6355, 175: -3.2252}),
    ("minicpm-4.5", THREE, 138, 2987558870, {274: -2.6445, 47: -3.2516, 150: -3.4272}),
    ("phi-3-v", ONE, 779, 51673558, {173: -2.6128, 17: -2.9443, 9: -3.2827}),
    ("phi-3-v", THREE, 2168, 4155068923, {83: -2.5736, 178: -2.7502, 19: -2.8015}),
]
QUICK = (0, 2, 5)  # Of those.
RESIZING = 0 if int(PIL.__version__.partition(".")[0]) >= 13 else 0.03  # Earlier releases round pixels otherwise.


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives a version's folder, which must be left as it is. A card's convolutions are held to float32 meanwhile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield functools.cache(lambda name: write_checkpoint(tmp_path_factory.mktemp("own_code"), name))


def next_logprobs(engine, prompt):
    sampling = Sampling(temperature=0, logprobs=16)
    request = TokenRequest(0, prompt.tokens, len(prompt.tokens), 1, sampling, images=prompt.images)
    (result,) = engine.serve([request], prompt.image_data.values())
    return dict(zip(result.scores[0].top_ids, result.scores[0].top_logprobs, strict=True))


def assert_recorded(engine, folder, case, tolerance=1e-3):
    _, parts, length, checksum, expected = case
    prompt = prompt_for(open_loader(folder, dtype=engine.description.abilities.images.dtype), parts)
    assert (len(prompt.tokens), zlib.crc32(str(prompt.tokens).encode())) == (length, checksum)
    found = next_logprobs(engine, prompt)
    assert {token: found.get(token) for token in expected} == pytest.approx(expected, abs=tolerance + RESIZING)


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case[0], marks=() if n in QUICK else slow) for n, case in enumerate(RECORDED)]
)
def test_tokens_and_logits_are_those_of_the_published_code(case, tiny):
    assert_recorded(LocalEngine(folder := tiny(case[0]), SIZES, dtype="float32"), folder, case)


@slow
@pytest.mark.parametrize("case", [RECORDED[2], RECORDED[5]], ids=lambda case: case[0])
def test_in_float16_and_on_several_ranks(case, tiny):
    folder = tiny(case[0])
    assert_recorded(LocalEngine(folder, SIZES, dtype="float16"), folder, case, tolerance=0.1)
    assert_recorded(RanksEngine(folder, 2, stages=2, sizes=SIZES, dtype="float32"), folder, case)


def cut_and_encode(folder, size):
    """The arrays and our features, on the CPU, and a function that gives the checkpoint's tensors under a prefix."""
    loader, stored = open_loader(folder, dtype="float32"), load_file(folder / "model.safetensors")
    loader.tower.allocate()
    loader.tower.fill()
    cut = open_processor(loader.abilities.images).cut(picture(*size))
    arrays = {name: torch.tensor(array) for name, array in cut.arrays.items()}
    features = loader.tower.encode({name: array.to(loader.device) for name, array in arrays.items()}).cpu()
    assert len(features) == sum(piece for piece in cut.pieces if isinstance(piece, int))
    return arrays, features, lambda at: {key[len(at) :]: each for key, each in stored.items() if key.startswith(at)}


@torch.no_grad()
def test_minicpm_v_is_idefics2s_tower_and_one_cross_attention(tiny):
    """No side of these slices shares a factor with the 70 learned positions, so no rounding decides one."""
    arrays, features, under = cut_and_encode(tiny("minicpm-4.5"), (130, 225))
    assert [tuple(array.shape) for array in arrays.values()] == [(1, 3, 182, 112), (2, 3, 126, 154)]
    siglip, own = Idefics2VisionTransformer(Idefics2VisionConfig(**SIGLIP)).eval(), under("resampler.")
    siglip.load_state_dict(under("vpm."))
    (attention := torch.nn.MultiheadAttention(256, 2)).load_state_dict(under("resampler.attn."))

    def norm(name, lines):
        return functional.layer_norm(lines, (256,), own[f"ln_{name}.weight"], own[f"ln_{name}.bias"], 1e-6)

    def waves(place):
        angles = place / 10000 ** (torch.arange(64) / 64)
        return torch.cat([angles.sin(), angles.cos()])

    for view, ours in zip(arrays["slices"], features[6:].split(6), strict=True):
        values = norm("kv", siglip(view[None]).last_hidden_state[0] @ own["kv_proj.weight"].T)
        places = torch.stack([torch.cat([waves(column), waves(row)]) for row in range(9) for column in range(11)])
        summed, _ = attention(norm("q", own["query"]), values + places, values)
        torch.testing.assert_close(ours, norm("post", summed) @ own["proj"], atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_phi_3_v_is_clip_with_squares_of_patches_merged(tiny):
    arrays, features, under = cut_and_encode(tiny("phi-3-v"), (90, 400))
    canvas, own, tower = arrays["canvas"][None], under(PHI_TOWER), clip().eval()
    assert canvas.shape[2:] == (4 * 336, 336)
    tower.load_state_dict(under(f"{PHI_TOWER}img_processor.vision_model."))

    def rows_of(crop):
        patches = tower(crop, output_hidden_states=True).hidden_states[-2][0, 1:].view(24, 24, -1)
        for top in range(0, 24, 2):
            yield from (patches[top : top + 2, left : left + 2].flatten() for left in range(0, 24, 2))
            yield own["sub_GN"].flatten()

    lines = [line for crop in canvas.split(336, dim=2) for line in rows_of(crop)]
    lines += [own["glb_GN"].flatten(), *rows_of(functional.interpolate(canvas, (336, 336), mode="bicubic"))]
    inner = functional.gelu(functional.linear(torch.stack(lines), **under(f"{PHI_TOWER}img_projection.0.")))
    expected = functional.linear(inner, **under(f"{PHI_TOWER}img_projection.2."))
    torch.testing.assert_close(features, expected, atol=1e-3, rtol=1e-3)


def test_slices_are_chosen_as_by_transformers_own_minicpm_v():
    """Squares are left out: it breaks their ties the other way."""
    rng, theirs = random.Random(0), MiniCPMV4_6ImageProcessorPil()
    for width, height in (rng.sample(range(30, 2000), 2) for _ in range(300)):
        grid = theirs.get_sliced_grid((height, width), 9, 448)
        assert Slicing().grid(width, height) == (grid and tuple(grid[::-1]))


@pytest.mark.parametrize(
    ("name", "settings", "most", "largest"),
    [("minicpm-2.6", {"max_slice_nums": 2}, 18, (900, 500)), ("phi-3-v", {"num_crops": 16}, 2653, (20, 900))],
)
def test_the_largest_image_is_planned_for(name, settings, most, largest, tiny):
    images = open_loader(tiny(name), mm_processor_kwargs=settings).abilities.images
    assert open_processor(images).process(picture(*largest), "").image.features == images.most_features == most


@pytest.mark.parametrize(
    ("name", "raw", "parts"),
    [
        (
            "minicpm-2.6",
            "<|im_start|>user\n{}\nand\n{}<|im_end|>\n<|im_start|>assistant\n",
            ["(<image>./</image>)"] * 2,
        ),
        ("phi-3-v", "<|user|>\n{}\nand\n{}<|end|>\n<|assistant|>\n", ["<|image_1|>", "<|image_2|>"]),
    ],
    ids=["minicpm", "phi"],
)
def test_raw_prompts_have_the_published_placeholders(name, raw, parts, tiny):
    loader, sizes = open_loader(tiny(name)), [(60, 40), (200, 300)]
    builder = PromptBuilder(loader.text(), images=loader.abilities.images)
    images = [open_processor(loader.abilities.images).process(picture(*size), "") for size in sizes]
    prompt, chat = (
        builder.from_text_and_images(raw.format(*parts), images),
        prompt_for(loader, [sizes[0], "and", sizes[1]]),
    )
    assert (prompt.tokens, prompt.images) == (chat.tokens, chat.images)
    plain, quoting = (prompt_for(loader, [sizes[0], text]) for text in ("", parts[0] + "".join(TOKENS)))
    assert [token for token in quoting.tokens if token > 255] == [token for token in plain.tokens if token > 255]


@pytest.mark.parametrize(("name", "end"), [("minicpm-2.5", "<|eot_id|>"), ("phi-3-v", "<|end|>")])
def test_a_turn_ends_at_a_token_that_no_file_lists(name, end, tiny):
    assert 256 + TOKENS.index(end) in open_loader(tiny(name)).text().end_tokens


def test_phi_3_v_may_be_saved_with_its_embedding_under_two_names(tmp_path):
    stored = load_file(path := write_checkpoint(tmp_path, "phi-3-v") / "model.safetensors")
    save_file(stored | {f"{PHI_TOWER}wte.weight": stored["model.embed_tokens.weight"].clone()}, path)
    assert open_loader(tmp_path).abilities.images


def test_what_cannot_be_served_is_refused_with_the_reason(tiny, tmp_path):
    with pytest.raises(StartupError, match="max_slice_nums"):
        open_loader(tiny("minicpm-2.6"), mm_processor_kwargs={"max_slice_nums": 0})
    edit_json(write_checkpoint(tmp_path, "minicpm-2.6") / "config.json", version=...)
    with pytest.raises(StartupError, match=r"MiniCPM-V 2\.0 or older is not supported"):
        open_loader(tmp_path)
    edit_json(write_checkpoint(tmp_path, "phi-3-v") / "config.json", embd_layer={"hd_transform_order": "glb_sub"})
    with pytest.raises(StartupError, match="hd_transform_order"):
        open_loader(tmp_path)
    newest = transformers.MiniCPMV4_6Config(text_config={"model_type": "qwen3_5_text"})
    newest.architectures = ["MiniCPMV4_6ForConditionalGeneration"]
    newest.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="recurrent or convolutional layers"):
        open_loader(tmp_path)


@slow
def test_a_chat_through_the_engines_processes(tiny):
    name, (size, text), length, _, expected = RECORDED[3]
    content = [{"type": "image_pil", "image_pil": picture(*size)}, {"type": "text", "text": text}]
    with LLM(str(tiny(name)), device="cpu", dtype="float32", max_model_len=256) as llm:
        (reply,) = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=1))
    assert (len(reply.prompt_token_ids), list(reply.outputs[0].token_ids)) == (length, list(expected)[:1])
