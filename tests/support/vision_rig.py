"""From messages with images, through the frontend's prompts and a local engine, to transformers' logits."""

import weakref
from typing import NamedTuple

import pytest
import torch
from msgspec.structs import astuple, replace

from cypris.text.prompt import Prompt
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import Sampling
from tests.support.image_prompts import Frontend
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.vlms import VOCAB, draw, user

GREEDY = Sampling(temperature=0, logprobs=VOCAB)
SCORED = replace(GREEDY, prompt_logprobs=VOCAB)  # It never hits the prefix cache.
WIDE, TALL = draw(60, 40), draw(33, 70, seed=1)
TOLERANCE = 2e-3


class Case(NamedTuple):
    prompt: Prompt
    inputs: dict  # transformers'.


class VisionRig:
    def __init__(self, vlm, sizes=SMALL, ranks=None, **options):
        """`ranks` are the tensor-parallel ones and the stages."""
        if vlm.family.model_type == "paligemma":  # A step holds all of a prompt.
            sizes = replace(sizes, step_tokens=max(sizes.step_tokens, 96))
        self.vlm, options = vlm, {"dtype": "float32", "sizes": sizes} | options
        self.engine = RanksEngine(vlm.folder, *ranks, **options) if ranks else LocalEngine(vlm.folder, **options)
        images = self.engine.description.abilities.images
        self._frontend = Frontend(vlm.folder, dtype=images.dtype if images else "float32")
        weakref.finalize(self, self._frontend.model.close)

    def case(self, *parts):
        """A chat of strings and images."""
        if self.vlm.family.model_type == "blip-2":  # Our template would add this, and transformers has none.
            parts = [f"Question: {part}" if isinstance(part, str) else part for part in parts]
        prompt = self._frontend.chat(messages := [user(*parts)])
        if prompt.images:
            return Case(prompt, self.vlm.chat_inputs(messages))
        ids = torch.tensor([prompt.tokens])  # Not every processor of transformers takes a text alone.
        return Case(prompt, {"input_ids": ids} | ({"token_type_ids": 0 * ids} if prompt.whole_spans else {}))

    def mixed_cases(self):
        """More than an engine has rows."""
        several = self.vlm.family.takes_several
        between = ["Compare ", WIDE, " with ", TALL] if self.vlm.family.template else [WIDE, TALL]
        return [
            self.case("Hi"),
            self.case(*(between if several else [WIDE]), "What differs?"),
            self.case("No image here, but a text that takes more than one page."),
            self.case(TALL, "And this?"),
            self.case(*[draw(20, 24, seed=2)] * (1 + several), "Small?"),
        ]

    def serve(self, cases, count=8, sampling=SCORED, adapters=None):
        """It writes no placeholder, which transformers would take for a part of an image."""
        prompts = [case.prompt for case in cases]
        places = {each.tokens[use.start]: -100 for each in prompts for use in each.images}
        sampling = replace(sampling, logit_bias=places)
        specs = [
            TokenRequest(index, list(tokens), len(tokens), count, sampling, whole_spans=spans, images=uses)
            for index, (tokens, uses, spans, _) in enumerate(map(astuple, prompts))
        ]
        images = [image for each in prompts for image in each.image_data.values()]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.backends.cudnn, "allow_tf32", False)  # A card would round the towers' convolutions.
            return self.engine.serve(specs, images, adapters)

    def errors(self, case, result, vlm=None):
        """It also holds the prompt's tokens to transformers'."""
        assert not result.error
        return result.errors_against((vlm or self.vlm).logprobs(case.inputs, result.tokens)).abs()

    def assert_matches(self, cases=None, count=8, sampling=SCORED):
        cases = cases or self.mixed_cases()
        results = self.serve(cases, count, sampling)
        for place, (case, result) in enumerate(zip(cases, results, strict=True)):
            assert self.errors(case, result).max() < TOLERANCE, place
            assert len(result.scores) == count + (len(case.prompt.tokens) - 1) * (sampling.prompt_logprobs is not None)
        return results
