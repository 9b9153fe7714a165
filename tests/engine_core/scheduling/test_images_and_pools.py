"""Prompts with images, and prompts that pool, against a worker that checks every page and every feature it reads."""

import random

import pytest
from msgspec.structs import replace

from cypris_engine.admission import find_misuse
from cypris_engine.cache.policies import Policies
from cypris_proto.description import Abilities, Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.images import Image, ImageInterface, ImageUse
from cypris_proto.pooling import Pool, PoolingInterface
from cypris_proto.sampling import INVALID_TOKEN, Sampling
from tests.support.fake_worker import VOCAB, inputs_of, vector_of
from tests.support.scheduler_rig import Rig, alone, layer_groups
from tests.support.serving_rig import THEM, US, ServingRig, samples_of

INTERFACE = ImageInterface("fake", {}, {}, {}, "float32", most_features=12, most_images=3)
ENCODER = PoolingInterface("embed", 1, is_encoder=True, reads_last_token=False)
ROOMY = Sizes(max_model_len=64, rows=8, step_tokens=8, page_size=4, pages=200)


def rig_with(features, sizes=ROOMY, **options):
    """Its images are b"0", b"1" and so on."""
    rig = Rig(sizes, images=INTERFACE, **options)
    rig.held |= {b"%d" % number: Image(b"%d" % number, count, {}) for number, count in enumerate(features)}
    return rig


def add_random_request(rig, rng, sizes):
    """Few tokens and few images, so that prompts often begin alike."""
    prompt, images, spans = [1] * rng.choice([0, 3, 8]), [], []
    for image in rng.choices(list(rig.held.values()), k=rng.randint(0, 3)):
        start, gap = len(prompt), rng.choice([0, 0, 1]) * (image.features > 1)
        prompt += [0] * (image.features + gap)
        runs = [(start, start + 1), (start + 2, len(prompt))] if gap else [(start, len(prompt))]
        images.append(ImageUse(image.digest, runs))
        if len(prompt) - start <= sizes.step_tokens and rng.random() < 0.3:
            spans.append((start, len(prompt)))
    prompt += rng.choices(range(2), k=rng.randint(not prompt, 6))
    if len(prompt) <= sizes.step_tokens and rng.random() < 0.5:
        spans = [(0, len(prompt))]
    pool = Pool(rng.choice([0, len(prompt) - 1])) if rng.random() < 0.3 else None
    rig.add(prompt, 0 if pool else rng.randint(0, 64 - len(prompt)), images=images, whole_spans=spans, pool=pool)


@pytest.mark.parametrize("seed", range(10))
def test_any_traffic_gives_each_request_what_it_would_get_alone(seed):
    rng, preemptions, hits, dropped = random.Random(seed), 0, 0, 0
    for _ in range(20):
        windows, page_size, step_tokens = rng.choice([[None], [None, 5]]), rng.choice([1, 4]), rng.choice([1, 5, 30])
        pages = Policies(layer_groups(windows, 0), page_size, step_tokens, 0).most_pages(64) * rng.choice([1, 1, 10])
        stages = rng.choice([1, 1, 2])
        sizes = Sizes(64, rng.choice([1, 3, 8]), step_tokens, page_size, pages, rng.choice([0, pages]), stages)
        rig, aborted = rig_with([1, 4, 4, 12, 12, 12], sizes, windows=windows, depth=rng.randint(0, 3) + stages), set()
        for _ in range(60):
            if rng.random() < 0.3:
                add_random_request(rig, rng, sizes)
            if rng.random() < 0.05 and (live := [request for request in rig.requests if not request.finished]):
                aborted.add(victim := rng.choice(live))
                rig.scheduler.remove(victim, reusable=rng.random() < 0.5)
            rig.turn()
        rig.finish()

        for request in set(rig.requests) - aborted:
            if request.pool:
                (output,) = rig.outputs[request]
                assert output.vector == vector_of(inputs_of(request.tokens, request), request.pool)
            else:
                assert rig.tokens(request) == alone(request)[0]
        preemptions += rig.scheduler.preemptions
        hits += sum(request.cached_tokens for request in rig.requests if request.images)
        dropped += sum(len(step.dropped_images) for step in rig.steps)
    assert preemptions and hits and dropped


def serve(rig, digest, before=(1, 1, 1, 1, 1)):
    end = len(before) + rig.held[digest].features
    request = rig.add([*before, *[0] * (end - len(before)), 2], 1, images=[ImageUse(digest, [(len(before), end)])])
    rig.finish()
    return request.cached_tokens, rig.scheduler.image_features.encoded


def test_an_image_is_encoded_once_and_shares_pages_only_with_itself():
    rig = rig_with([12, 12])
    assert serve(rig, b"0") == (0, 1)
    assert serve(rig, b"0") == (16, 1)
    assert serve(rig, b"1") == (4, 2)
    assert serve(rig, b"0", before=[3]) == (0, 2)


def test_an_image_that_the_prefix_cache_covers_is_not_encoded_again():
    rig = rig_with([11, *[12] * 5])
    for digest in rig.held:
        serve(rig, digest)
    assert b"0" in [digest for step in rig.steps for digest in step.dropped_images]
    assert serve(rig, b"0") == (16, 6)


def test_the_images_of_a_failed_request_are_encoded_anew():
    rig = rig_with([2])
    request = rig.add([0, 0, 1], 1, images=[ImageUse(b"0", [(0, 2)])])
    rig.send()
    rig.under_way[0].tokens = [[INVALID_TOKEN]]
    rig.finish()
    assert "vision tower failed" in rig.outputs[request][0].error
    assert serve(rig, b"0") == (0, 2)


def test_short_prompts_do_not_starve_a_span_that_needs_the_whole_step():
    rig = Rig(ROOMY)
    long = rig.add([1] * 20, 1, whole_spans=[(8, 16)])
    for number in range(12):
        rig.add([number % VOCAB, 2], 1)
        rig.turn()
    assert long.finished


def test_a_vector_that_is_not_finite_is_an_error():
    rig = Rig(ROOMY)
    request = rig.add([1, 2], 0, pool=Pool(0))
    rig.send()
    rig.under_way[0].vectors[0] = b"\xff" * 4
    rig.finish()
    assert [(output.finish, output.vector) for output in rig.outputs[request]] == [("error", None)]


def test_a_frontend_uses_only_the_images_that_it_holds():
    rig, spec = ServingRig(abilities=Abilities(images=INTERFACE)), replace(WITH_IMAGE, id=0)
    rig.serving.intake.hold_image(US, HELD[b"0"])
    rig.serving.submit(US, spec)
    rig.serving.submit(THEM, replace(spec, id=1))
    rig.serving.intake.release_image(US, b"0")
    rig.serving.submit(US, replace(spec, id=2))
    rig.finish()
    rig.serving.intake.hold_image(US, HELD[b"0"])
    rig.serving.drop({US}, "abort")
    rig.serving.submit(US, replace(spec, id=3))
    assert [rig.end_of(number).finish for number in range(4)] == ["length", "error", "error", "error"]
    assert samples_of(rig.metrics)["images_encoded_total"].value == 1


HELD = {b"0": Image(b"0", 4, {}), b"large": Image(b"large", 13, {})}
WITH_IMAGE = TokenRequest(0, [0] * 16, 16, 1, Sampling(), images=[ImageUse(b"0", [(1, 3), (4, 6)])])
POOLED = TokenRequest(0, [0] * 4, 4, 0, Sampling(), whole_spans=[(0, 4)], pool=Pool(0, 2))


@pytest.mark.parametrize(
    ("good", "change", "cause"),
    [
        (WITH_IMAGE, {"images": [ImageUse(b"0", [(at, at + 4)]) for at in range(0, 16, 4)]}, "at most 3 images"),
        (WITH_IMAGE, {"images": [ImageUse(b"0", [(13, 17)])]}, "within the prompt"),
        (WITH_IMAGE, {"images": [ImageUse(b"0", [(0, 4)]), ImageUse(b"0", [(3, 7)])]}, "in order"),
        (WITH_IMAGE, {"images": [ImageUse(b"0", [])]}, "each of its features"),
        (WITH_IMAGE, {"images": [ImageUse(b"0", [(0, 5)])]}, "each of its features"),
        (WITH_IMAGE, {"images": [ImageUse(b"large", [(0, 13)])]}, "at most 12"),
        (WITH_IMAGE, {"images": [ImageUse(b"0", [(0, 4)], columns=5)]}, "grid"),
        (WITH_IMAGE, {"whole_spans": [(0, 4)]}, "within an image"),
        (POOLED, {"max_tokens": 1}, "no output"),
        (POOLED, {"pool": Pool(4)}, "within the prompt"),
        (POOLED, {"whole_spans": []}, "one whole span"),
    ],
)
def test_what_would_harm_a_worker_is_refused(good, change, cause):
    abilities = Abilities(pooling=ENCODER, images=INTERFACE)
    assert find_misuse(good, abilities, HELD) is None
    assert cause in find_misuse(replace(good, **change), abilities, HELD)
    assert find_misuse(good, Abilities(generates=False), HELD)
