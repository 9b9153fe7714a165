"""Images beside the engine's other features, held to transformers' logits."""

import copy
import dataclasses

import pytest
from msgspec.structs import replace

from tests.support.adapters import write_lora
from tests.support.loaded import weights_of
from tests.support.local_engine import SMALL
from tests.support.vision_rig import GREEDY, SCORED, TALL, TOLERANCE, WIDE, VisionRig
from tests.support.vlms import draw

slow = pytest.mark.slow
QUESTION = "Say what this shows, in as many words as it takes."


def families(quick, *others):
    return pytest.mark.parametrize("family", [quick, *(pytest.param(name, marks=slow) for name in others)])


@families("qwen2_vl", "idefics3", "fuyu", "gemma3")
def test_chunks_end_inside_images(family, tiny_vlm):
    """But never inside Gemma's, whose 16 tokens see one another."""
    VisionRig(tiny_vlm(family), replace(SMALL, step_tokens=19 if family == "gemma3" else 7)).assert_matches(count=3)


@families("gemma3", "qwen2_vl", "llava_next", "blip2")
def test_only_the_same_image_hits_the_prefix_cache(family, tiny_vlm):
    rig = VisionRig(tiny_vlm(family))

    def cached(*parts):
        (result,) = rig.assert_matches([rig.case(*parts)], 3, GREEDY)
        return result.cached_tokens

    (use,) = rig.case(WIDE, QUESTION).prompt.images
    assert cached(WIDE, QUESTION) == 0
    assert cached(WIDE, QUESTION + " Please.") > use.end
    assert cached(draw(*WIDE.size, seed=7), QUESTION) <= use.start
    cached(WIDE, "Briefly.")  # The hit ends near the image, or within it.


def test_prompts_that_are_read_whole_share_no_beginning(tiny_vlm):
    """In PaliGemma, an image's keys depend on the question after it."""
    rig = VisionRig(tiny_vlm("paligemma"))
    for parts in [(WIDE, QUESTION), (WIDE, QUESTION[:-9]), (WIDE, QUESTION + " Now."), (QUESTION,), (QUESTION + "!",)]:
        (result,) = rig.assert_matches([rig.case(*parts)], 20, GREEDY)
        assert not result.cached_tokens
    rig.assert_matches([rig.case(WIDE, QUESTION)], 20, GREEDY)


@pytest.mark.parametrize("host_pages", [0, pytest.param(40, marks=slow)])
@families("qwen2_vl", "gemma3", "paligemma")
def test_preempted_requests_come_back_with_their_images(family, host_pages, tiny_vlm):
    rig = VisionRig(tiny_vlm(family), replace(SMALL, max_model_len=128, pages=18, host_pages=host_pages))
    rig.assert_matches([rig.case(draw(40, 30, seed), "What?") for seed in range(5)], 56)
    assert rig.engine.scheduler.preemptions


@slow
def test_more_images_than_a_rank_keeps(tiny_vlm):
    rig = VisionRig(tiny_vlm("qwen2_vl"))
    cases = [rig.case(draw(60, 40, seed), "and", draw(30, 50, seed % 3)) for seed in range(12)]
    room = rig.engine.description.abilities.images.feature_room(SMALL.step_tokens)
    assert sum(case.prompt.images[0].features for case in cases) > room
    rig.assert_matches(cases + cases[:2], 2)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen2_5_vl", (2, 2)),
        *(pytest.param(name, (3, 2), marks=slow) for name in ("gemma3", "paligemma", "chameleon")),
        pytest.param("blip2", (2, 1), marks=slow),
    ],
    ids=str,
)
def test_ranks_and_stages(family, ranks, tiny_vlm):
    VisionRig(tiny_vlm(family), ranks=ranks).assert_matches(count=3)


@families("qwen2_vl", "gemma3", "paligemma")
def test_drafts_follow_images(family, tiny_vlm):
    rig = VisionRig(tiny_vlm(family), speculative_model="[ngram]", num_speculative_tokens=3, fixed_draft_length=True)
    rig.assert_matches(count=24, sampling=replace(GREEDY, temperature=9, seed=1, allowed_tokens=[65, 66]))
    assert 0 < rig.engine.drafting.tally.accepted < rig.engine.drafting.tally.drafted


@families("qwen2_vl", "llava", "blip2")
def test_a_lora_of_the_language_model(family, tiny_vlm, tmp_path):
    vlm, layers = tiny_vlm(family), r".*language_model.*\.(q_proj|v_proj|down_proj|fc2)"
    merged = write_lora(tmp_path, vlm.model, target_modules=layers, task_type=None).merge_and_unload()
    rig = VisionRig(vlm, enable_lora=True)
    case = rig.case(WIDE, QUESTION)
    adapted, plain = rig.serve([case, case], adapters=[rig.engine.load_adapter(tmp_path), None])
    assert rig.errors(case, adapted, dataclasses.replace(vlm, model=merged)).max() < TOLERANCE
    assert rig.errors(case, plain).max() < TOLERANCE < 0.1 < rig.errors(case, adapted).max()


@slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((name, {"kv_cache_dtype": "fp8"}) for name in ("qwen2_vl", "gemma3")),
        *((name, {"dtype": "bfloat16"}) for name in ("idefics3", "paligemma", "qwen2_5_vl", "internvl", "fuyu")),
        *((name, {"dtype": "float16"}) for name in ("llava_next", "blip2")),
    ],
    ids=str,
)
def test_narrow_types_cost_far_less_than_the_image_is_worth(family, options, tiny_vlm):
    rig = VisionRig(tiny_vlm(family), **options)
    (result,) = rig.serve([case := rig.case(WIDE, "What?")])
    other = rig.errors(rig.case(draw(*WIDE.size, seed=7), "What?"), result).mean()
    assert 1e-4 < rig.errors(case, result).mean() < other / 3


@slow
def test_quantizing_while_loading_leaves_the_tower_as_it_is(tiny_vlm):
    rig = VisionRig(vlm := tiny_vlm("llava"), quantization="fp8", graphs=False)
    rounded = copy.deepcopy(vlm.model)
    for name, weight in weights_of(rig.engine.model).items():
        rounded.get_parameter(name.replace("model.", "model.language_model.")).copy_(weight)
    (result,) = rig.serve([case := rig.case(WIDE, QUESTION)])
    assert rig.errors(case, result, dataclasses.replace(vlm, model=rounded)).max() < TOLERANCE
    assert rig.errors(case, result).max() > 10 * TOLERANCE


@pytest.mark.parametrize("ranks", [None, pytest.param((2, 2), marks=slow)], ids=str)
@families("gemma3", "qwen2_vl")
def test_an_image_that_the_tower_fails_on_ends_only_its_request(family, ranks, tiny_vlm, caplog):
    rig = VisionRig(tiny_vlm(family), replace(SMALL, pages=32), ranks)
    cases = [rig.case(TALL, "Fine?"), rig.case(draw(seed=3), "Broken?"), rig.case("Text?")]
    ((digest, image),) = (data := cases[1].prompt.image_data).items()
    pixels = image.arrays["pixel_values"]
    data[digest] = replace(
        image, arrays=image.arrays | {"pixel_values": replace(pixels, shape=(len(pixels.data) // 4,))}
    )
    for sampling in (SCORED, GREEDY):
        results = rig.serve(cases, sampling=sampling)
        assert results[1].error and results[1].tokens == cases[1].prompt.tokens
        assert all(rig.errors(cases[index], results[index]).max() < TOLERANCE for index in (0, 2))
    assert "The vision tower failed" in caplog.text
    rig.assert_matches()  # They inherit pages that held NaN.
