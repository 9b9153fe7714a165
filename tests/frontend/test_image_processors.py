"""Each family's tokens and arrays, against those of transformers' combined processor."""

import subprocess
import sys

import msgspec
import numpy as np
import pytest
import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from cypris.errors import BadRequestError
from cypris.images.processors import Processed, open_processor
from cypris.images.processors.arrays import pack
from tests.support.families.vision import FAMILIES
from tests.support.image_prompts import Frontend, tensor
from tests.support.loaded import open_loader
from tests.support.vlms import draw, user, write_tiny_vlm

QUICK = ("idefics3", "qwen2_5_vl", "fuyu")
SIZES = [(60, 40), (33, 90), (200, 31), (64, 64), (1, 1), (40, 3), (3, 40), (3, 3), (1, 4), (50, 1)]
QUOTED = "<image> <|image_pad|> <start_of_image><image_soft_token> <IMG_CONTEXT><img> |SPEAKER| <eoss> <|vision_end|>"


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def tiny(request, tmp_path_factory):
    return write_tiny_vlm(tmp_path_factory.mktemp("vlm"), request.param)


@pytest.fixture(scope="module")
def frontend(tiny):
    with Frontend(tiny.folder) as frontend:
        yield frontend


def check(prompt, inputs, feature_id):
    ids = inputs["input_ids"][0].tolist()
    assert prompt.tokens == ids
    held = [place for use in prompt.images for run in use.runs for place in range(*run)]
    assert held == [place for place, token in enumerate(ids) if token == feature_id]
    assert all(use.features == prompt.image_data[use.digest].features for use in prompt.images)


def feature_id(frontend):
    return frontend.model.prompts.tokenizer.token_to_id(frontend.processor.feature_token)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_an_image_gives_transformers_tokens_and_arrays(tiny, frontend, size):
    image, text = draw(*size), f"{tiny.family.placeholder}\nWhat is it?"
    prompt, inputs = frontend.text(text, [image]), tiny.inputs(text, [image])
    check(prompt, inputs, feature_id(frontend))
    ((use,), (sent,)) = prompt.images, prompt.image_data.values()
    shared = sent.arrays.keys() & inputs.keys()
    assert shared & {"pixel_values", "image_patches"}
    for name in shared:
        assert torch.equal(tensor(sent.arrays[name]), torch.atleast_2d(inputs[name]))  # Fuyu squeezes a lone patch.
    assert use.columns == (inputs["image_grid_thw"][0, 2] // 2 if "image_grid_thw" in inputs else 0)
    whole = {"gemma3": use.runs, "paligemma": [(0, len(prompt.tokens))]}
    assert prompt.whole_spans == whole.get(tiny.family.model_type, [])


def test_a_chat_gives_transformers_tokens(tiny, frontend):
    messages = [user(draw(), "Question: What is it? Answer:")]
    if tiny.family.template:
        reply = {"role": "assistant", "content": [{"type": "text", "text": "Shapes."}]}
        messages += [reply, user("And\n", draw(30, 70, 1), draw(), "\n\nthese?")]
    check(frontend.chat(messages), tiny.chat_inputs(messages), feature_id(frontend))


def test_a_chat_without_images_does_too(tiny, frontend):
    messages = [user("Question: Why? Answer:")]
    if tiny.family.model_type == "paligemma":  # transformers insists on an image.
        assert frontend.spell(frontend.chat(messages)) == "<bos>Question: Why? Answer:\n"
    else:
        check(frontend.chat(messages), tiny.chat_inputs(messages), feature_id(frontend))


def test_quoted_placeholders_stay_text(frontend):
    plain, quoting = (frontend.chat([user(draw(), text)]) for text in ("a", QUOTED))
    assert quoting.images == plain.images and QUOTED in frontend.spell(quoting)
    special = frontend.model.prompts.vocabulary.special
    assert [token for token in quoting.tokens if token in special] == [one for one in plain.tokens if one in special]
    assert not frontend.chat([user(QUOTED)]).images


def test_a_sliver_is_refused_at_once(frontend):
    with pytest.raises(BadRequestError, match=r"100000x1 pixels.*times as long"):
        frontend.process(draw(100000, 1))


def test_a_digest_follows_the_salt_and_the_content(frontend):
    processed = frontend.process(draw())
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(frontend.process(draw())), type=Processed) == processed
    others = [frontend.process(draw(), "tenant"), frontend.process(draw(seed=1)), frontend.process(draw(40, 60))]
    assert len({one.image.digest for one in (processed, *others)}) == 4


@pytest.mark.parametrize(("changes", "tiles"), [({}, 7), ({"crop_to_patches": False}, 1)])
def test_internvl_crops_unless_the_option_says_no(changes, tiles, tmp_path):
    images = open_loader(write_tiny_vlm(tmp_path, "internvl").folder, mm_processor_kwargs=changes).abilities.images
    assert open_processor(images).process(draw(600, 400), "").image.features == images.most_features == 4 * tiles


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_floats_are_rounded_as_torch_does(dtype):
    ties = np.array([0x3F808000, 0x3F818000, 0xBF808000, 0x3FFFFFFF, 0], np.uint32).view(np.float32)
    values = np.concatenate([ties, np.random.default_rng(0).normal(size=4091).astype(np.float32)]).reshape(64, 64).T
    packed = pack({"values": values}, 1, dtype, "").arrays["values"]
    assert torch.equal(tensor(packed), torch.from_numpy(values).to(getattr(torch, dtype)))


def test_a_text_model_imports_no_image_library():
    code = "import sys, cypris.served_model; print({'PIL', 'transformers', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_the_real_smolvlm_gets_transformers_tokens_and_pixels():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    theirs = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
        image_seq_len=64,
    )
    messages = [user(draw(640, 200), "What is this?")]
    with Frontend(name) as frontend:
        prompt, template = frontend.chat(messages), frontend.model.tokenizer_files.chat_template
        inputs = theirs.apply_chat_template(
            messages, template, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        check(prompt, inputs, feature_id(frontend))
    (sent,) = prompt.image_data.values()
    assert torch.equal(tensor(sent.arrays["pixel_values"]), inputs["pixel_values"])
