"""The real SmolVLM-256M, through the official clients, `LLM` and a batch file, against transformers' greedy text."""

import json
import subprocess

import anthropic
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from cypris import LLM, SamplingParams
from tests.support.image_files import chat_parts, message_blocks, response_parts
from tests.support.server import CYPRIS, Server
from tests.support.vlms import user

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SETTINGS = {"do_image_splitting": False}  # One tile, in place of up to 17.
OPTIONS = {"device": "cpu", "dtype": "float32", "max_model_len": 4096, "mm_processor_kwargs": json.dumps(SETTINGS)}
FLAGS = [f"--{name}={value}" for name, value in OPTIONS.items()]
TOKENS = 12


def shape(kind, colour):
    image = Image.new("RGB", (320, 240), "white")
    getattr(ImageDraw.Draw(image), kind)((80, 40, 240, 200), fill=colour)
    return image


CIRCLE, SQUARE = shape("ellipse", "red"), shape("rectangle", "blue")
ASK = "What shape and colour is this?"
QUESTIONS = [(CIRCLE, ASK), (SQUARE, ASK), ("First", CIRCLE, "then", SQUARE, "Describe both images.")]


@pytest.fixture(scope="module")
def expected():
    """For each question: the prompt's text and tokens, and the answer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    settings = transformers.Idefics3Processor.get_processor_dict(MODEL)[0]
    pixels = Idefics3ImageProcessorPil.from_pretrained(MODEL, **SETTINGS)
    processor = transformers.Idefics3Processor(pixels, tokenizer, settings["image_seq_len"], settings["chat_template"])
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)

    def answer(parts):
        text = processor.apply_chat_template([user(*parts)], add_generation_prompt=True)
        inputs = processor(text=text, images=[part for part in parts if not isinstance(part, str)], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        made = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, len(prompt) :]
        return text, prompt, tokenizer.decode(made, skip_special_tokens=True)

    answers = list(map(answer, QUESTIONS))
    assert "circle" in answers[0][2].lower() and "square" in answers[1][2].lower()
    return answers


def test_the_three_routes_and_the_caches(expected):
    with Server("run", MODEL, *FLAGS) as server, anthropic.Anthropic(base_url=server.url, api_key="none") as claude:

        def chat(parts, **fields):
            turns = [{"role": "user", "content": chat_parts(*parts)}]
            reply = server.chat(turns, max_tokens=TOKENS, temperature=0, **fields)
            return reply.choices[0].message.content, reply.usage.prompt_tokens, reply.usage.prompt_tokens_details

        for encoded, parts, (_, prompt, answer) in zip((1, 2, 2), QUESTIONS, expected, strict=True):
            text, length, details = chat(parts)
            assert (text, length, details.cached_tokens) == (answer, len(prompt), 0)
            asked, greedy = {"model": MODEL, "max_tokens": TOKENS}, {"temperature": 0}
            turns = [{"role": "user", "content": message_blocks(*parts)}]
            message = claude.messages.create(**asked, messages=turns, extra_body=greedy)
            assert message.content[0].text == answer and message.usage.cache_read_input_tokens > 64 - 16
            assert claude.messages.count_tokens(model=MODEL, messages=turns).input_tokens == len(prompt)
            turns = [{"role": "user", "content": response_parts(*parts)}]
            response = server.client.responses.create(model=MODEL, input=turns, max_output_tokens=TOKENS, **greedy)
            assert response.output_text == answer
            assert server.metric("images_encoded_total") == encoded

        more = server.client.responses.create(
            model=MODEL, input="Again.", previous_response_id=response.id, max_output_tokens=1
        )
        assert more.usage.input_tokens_details.cached_tokens > length - 16
        text, _, details = chat(QUESTIONS[0], cache_salt="another tenant")
        assert (text, details.cached_tokens, server.metric("images_encoded_total")) == (expected[0][2], 0, 3)
        assert "Traceback" not in server.log and "base64" not in server.log


def test_llm(expected, tmp_path):
    greedy, (text, prompt, answer) = SamplingParams(temperature=0, max_tokens=TOKENS), expected[2]
    SQUARE.save(file := tmp_path / "square.png")
    conversations = [
        [{"role": "user", "content": [{"type": "image_pil", "image_pil": CIRCLE}, ASK]}],
        [{"role": "user", "content": chat_parts(*QUESTIONS[1])}],
        [user(*QUESTIONS[2])],
    ]
    with LLM(MODEL, **OPTIONS) as llm:
        results = llm.chat(conversations, greedy)
        assert [(each.prompt_token_ids, each.outputs[0].text) for each in results] == [each[1:] for each in expected]
        for images in ([CIRCLE, Image.open(file)], [np.asarray(CIRCLE), file]):
            (result,) = llm.generate({"prompt": text, "multi_modal_data": {"image": images}}, greedy)
            assert (result.prompt_token_ids, result.outputs[0].text) == (prompt, answer) and result.num_cached_tokens
        with pytest.raises(ValueError, match=r"prompt 1: multi_modal_data.image\[0\]: it is not an intact image"):
            llm.generate(["Hi", {"prompt": "<image>", "multi_modal_data": {"image": b"nonsense"}}], greedy)


def test_a_batch_file(expected, tmp_path):
    with (tmp_path / "in").open("w") as file:
        for index, parts in enumerate([(b"nonsense", ASK), QUESTIONS[0]]):
            body = {"messages": [{"role": "user", "content": chat_parts(*parts)}], "temperature": 0}
            line = {"custom_id": str(index), "url": "/v1/chat/completions", "body": body | {"max_tokens": TOKENS}}
            print(json.dumps(line), file=file)
    subprocess.run([*CYPRIS, "run-batch", MODEL, "-i", "in", "-o", "out", *FLAGS], cwd=tmp_path, check=True)
    bad, good = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert "messages[0].content[0]: it is not an intact image" in bad["error"]["message"]
    assert good["response"]["body"]["choices"][0]["message"]["content"] == expected[0][2]
