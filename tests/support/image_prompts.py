"""A frontend's side of a vision-language model, with no engine."""

import contextlib

import torch
from msgspec.structs import replace

from cypris.bodies.fields import SamplingBody
from cypris.bodies.lowering import lower
from cypris.calls.tools import ToolUse
from cypris.images.processors import open_processor
from cypris.served_model import ServedModel
from cypris_proto.engine_messages import Welcome
from tests.support.loaded import describe, open_loader


class Frontend(contextlib.AbstractContextManager):
    def __init__(self, folder, longest_span=2**20, template=None, **changes):
        """`changes` are to the image interface."""
        loader = open_loader(folder, dtype="float32")
        abilities, text = describe(loader).abilities, loader.text()
        abilities = replace(abilities, images=replace(abilities.images, **changes))
        if template:
            text = replace(text, tokenizer=replace(text.tokenizer, chat_template=template))
        self.model = ServedModel(Welcome(["m"], "m", text, 2**20, 5, 0, abilities=abilities, longest_span=longest_span))
        self.processor = open_processor(abilities.images)

    def __exit__(self, *_):
        self.model.close()

    def process(self, image, salt=""):
        return self.processor.process(image, salt)

    def chat(self, messages, open_ended=False):
        """Their image parts hold PIL's images."""
        turns = [message | {"content": self._content(message["content"])} for message in messages]
        style, variables = self.model.chat, {"add_generation_prompt": not open_ended}
        return style.build(turns, ToolUse(), variables, add_bos=style.adds_bos, open_ended=open_ended)

    def lower(self, messages):
        return lower(SamplingBody(), self.model, [self.chat(messages)], "messages", max_tokens=1)

    def text(self, text, images, **options):
        return self.model.prompts.from_text_and_images(text, list(map(self.process, images)), **options)

    def spell(self, prompt):
        """Each run of features shows as #."""
        pieces = [self.model.prompts.vocabulary[token] for token in prompt.tokens]
        for start, end in reversed([run for use in prompt.images for run in use.runs]):
            pieces[start:end] = [b"#"]
        return b"".join(pieces).decode()

    def _content(self, content):
        if isinstance(content, str):
            return content
        if all(part["type"] == "text" for part in content):
            return "\n".join(part["text"] for part in content)
        return [part | {"image": self.process(part["image"])} if "image" in part else part for part in content]


def tensor(array):
    return torch.frombuffer(bytearray(array.data), dtype=getattr(torch, array.dtype)).view(array.shape)
