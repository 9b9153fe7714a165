"""A request whose activations are not finite fails alone, and leaves nothing behind that harms another."""

import contextlib
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from cypris_kernels import cpu
from cypris_kernels.attention import work
from cypris_proto.sampling import Ban, Dry, DynamicTemperature, Mirostat, Sampling
from cypris_workers.sampling.sampler import Sampler
from tests.support.adapters import write_lora
from tests.support.eagle import write_head
from tests.support.families import CASES
from tests.support.local_engine import SMALL
from tests.support.models import write_tiny_model
from tests.support.packers import write_quantized
from tests.support.poisoned import BAD, GREEDY, Part, Twins, poison, sound, spoiled, spoiled_in_decode, text
from tests.support.pretended_card import pretended_card
from tests.workers.test_formats import CASES as FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # The interpreter computes with NumPy.
SLOW, ON_GPU = pytest.mark.slow, torch.cuda.is_available()
WITHOUT_A_CARD = pytest.mark.skipif(ON_GPU, reason="the other cases use the card")
HERE, PLAIN_TORCH, INTERPRETED = "this device", "plain torch", "interpreted"
EXACT, FLOAT8 = {"dtype": "float32"}, {"dtype": "float16", "kv_cache_dtype": "fp8"}
PREFIX, OTHER_PREFIX = text(34), text(35)  # Two whole pages, and the start of a third.

MODELS = {
    "dense": ("llama 3", EXACT),
    "infinite": ("llama 3", {"dtype": "float16", "value": torch.inf}),
    "float8 cache": ("llama 3", FLOAT8),
    "windows": ("gemma 2", EXACT),
    "experts and sinks": ("gpt-oss", EXACT),
    "latent": ("deepseek v3", EXACT),
    "latent in float8": ("deepseek v2 lite", FLOAT8),
    "recurrent": ("jamba", EXACT),
    "through transformers": ("olmoe: experts", EXACT),
}
SAMPLINGS = [
    Sampling(seed=1),
    Sampling(seed=2, top_k=5, top_p=0.8, repetition_penalty=1.2, frequency_penalty=0.3),
    Sampling(seed=3, top_p=0.7, min_p=0.05, logprobs=3),
    Sampling(seed=4, allowed_tokens=[5, 6, 7], bans=[Ban([5], after=[6])], no_repeat_ngram_size=3),
    Sampling(seed=5, dry=Dry(0.5, 1.5, 2, 0, []), dynamic_temperature=DynamicTemperature(0.5, 1.5, 1)),
    Sampling(seed=6, top_k=9, nsigma=1.5, top_a=0.1, eta_cutoff=0.001, epsilon_cutoff=0.001),
    Sampling(seed=7, tfs=0.9, smoothing_factor=0.3),
    Sampling(temperature=0, typical_p=0.8, xtc_probability=1),
    Sampling(seed=8, mirostat=Mirostat(3, 0.1, 6)),
    Sampling(seed=9, skew=0.5),
]


def cases(names, plain_torch=(), interpreted=()):
    return [
        *((name, HERE) for name in names),
        *(pytest.param(name, PLAIN_TORCH, marks=WITHOUT_A_CARD) for name in plain_torch),
        *(pytest.param(name, INTERPRETED, marks=[WITHOUT_A_CARD, SLOW]) for name in interpreted),
    ]


@pytest.fixture(autouse=True)
def kernels(request):
    name = getattr(request, "param", HERE)
    others = {PLAIN_TORCH: lambda: mock.patch.object(cpu, "takes", lambda tensor: False), INTERPRETED: pretended_card}
    with others.get(name, contextlib.nullcontext)():
        yield name


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def twins_of(folder, name="dense", sizes=SMALL, **more):
    family, options = MODELS[name]
    model_type, settings = CASES[family]
    if options is FLOAT8:  # BAD's choice of experts changes the others' rounding, which only float32 makes negligible.
        settings = settings | {"first_k_dense_replace": 2}
    write_tiny_model(folder, model_type, **settings | {"tie_word_embeddings": False})
    return Twins(folder, sizes, **options | more)


def play_briefly(twins, adapted=False):
    """BAD shares a tile of attention with sound pages, which others read in that very step. Nobody sees its NaN."""
    twins.play(
        spoiled(PREFIX, text(3), finish=None, adapted=adapted),
        sound(PREFIX + text(2), max_tokens=2, adapted=adapted),
        sound(text(3), max_tokens=2),
    )


def play_every_stage(twins):
    reuses = twins.engine.scheduler.cache._policies.reuses_prefixes
    *_, sharer, _, _ = twins.play(
        sound(text(3), max_tokens=12),
        spoiled(PREFIX, text(2)),
        sound(PREFIX + text(4)),
        spoiled(text(60), text(70)),  # In a middle chunk.
        spoiled_in_decode(text(13)),
    )
    twins.play(spoiled(OTHER_PREFIX, text(28), finish=None))
    heir, *_ = twins.play(
        sound(OTHER_PREFIX + text(5), max_tokens=20),
        *(sound(text(length), max_tokens=20) for length in (1, 2, 17)),  # On the others' rows and pages.
        spoiled(OTHER_PREFIX, text(28)),  # It finds the pages of the one that left.
    )
    assert sharer.cached_tokens == heir.cached_tokens == 32 * reuses


@pytest.mark.parametrize(
    ("name", "kernels"),
    cases(MODELS, ["dense", "latent"], ["infinite", "float8 cache", "experts and sinks", "latent", "recurrent"]),
    indirect=["kernels"],
)
def test_it_fails_alone(name, kernels, folder):
    (play_briefly if kernels == INTERPRETED else play_every_stage)(twins_of(folder, name))


@pytest.mark.parametrize(
    ("name", "kernels"), cases(["w8a8", "fp8, fbgemm", "gptq, act-order"], interpreted=["w8a8"]), indirect=["kernels"]
)
def test_quantized_weights_and_activations(name, kernels, folder):
    write_quantized(folder, *FORMATS[name])
    (play_briefly if kernels == INTERPRETED else play_every_stage)(Twins(folder, SMALL))


@pytest.mark.parametrize(("name", "kernels"), cases(["dense"], interpreted=["dense"]), indirect=["kernels"])
def test_requests_of_one_adapter(name, folder, tmp_path):
    write_lora(tmp_path / "lora", write_tiny_model(tmp_path / "base"))
    play_briefly(twins_of(folder, name, lora=tmp_path / "lora", enable_lora=True), adapted=True)


@pytest.mark.parametrize(("name", "kernels"), cases(["dense", "latent"], interpreted=["dense"]), indirect=["kernels"])
def test_single_tokens_that_read_a_prefix_together(name, folder, monkeypatch):
    monkeypatch.setattr(work, "LEAST_SAVING", 1)
    twins, prefix = twins_of(folder, name, replace(SMALL, max_model_len=288, step_tokens=272)), text(257)
    twins.play(spoiled_in_decode(prefix), sound([*prefix, 5]), sound([*prefix, 6]))


@pytest.mark.parametrize(("name", "kernels"), cases(["dense"], interpreted=["dense"]), indirect=["kernels"])
def test_every_sampler_fails_and_leaves_its_row_clean(name, kernels, folder, monkeypatch):
    def sample_as_on_a_card(*arguments, sample=Sampler.sample):
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            sample(*arguments)

    if kernels == INTERPRETED:
        monkeypatch.setattr(Sampler, "sample", sample_as_on_a_card)
    twins = twins_of(folder, name, replace(SMALL, rows=len(SAMPLINGS)))
    tokens = 1 if kernels == INTERPRETED else 5
    pairs = [(Part([BAD], each, tokens, "error"), sound([7], each, tokens)) for each in SAMPLINGS]
    twins.play(*(part for pair in pairs for part in pair))


def test_one_that_is_preempted_before_its_nan_is_seen(folder):
    """The first needs its second page while the step that spoils the other is still under way."""
    twins = twins_of(folder, sizes=replace(SMALL, max_model_len=64, step_tokens=64, pages=4))
    twins.play(sound(text(16), max_tokens=8), spoiled(PREFIX, text(5)), sound(PREFIX + text(3)))
    assert twins.engine.scheduler.preemptions


def test_pages_that_come_back_from_the_swap_space(folder):
    twins = twins_of(folder, sizes=replace(SMALL, max_model_len=96, step_tokens=64, pages=6, host_pages=12))
    twins.play(spoiled(PREFIX, text(20), finish=None))
    twins.play(sound(text(90)))
    heir, again = twins.play(sound(PREFIX + text(3)), spoiled(PREFIX, text(20)))
    assert (heir.cached_tokens, again.cached_tokens) == (32, 48)
    (third,) = twins.play(spoiled(PREFIX, text(20)))
    assert not third.cached_tokens


@pytest.mark.parametrize("kind", ["ngram", "sound draft model", "poisoned draft model", "eagle3"])
def test_drafts(kind, folder, tmp_path):
    write_tiny_model(drafter := tmp_path / "drafter")
    if kind == "eagle3":
        drafter = write_head(drafter, tmp_path / "head")
    drafter = "[ngram]" if kind == "ngram" else poison(drafter) if kind.startswith("poisoned") else drafter
    twins = twins_of(folder, speculative_model=str(drafter), fixed_draft_length=True, num_speculative_tokens=3)
    play_every_stage(twins)
    # A drafter knows biases but not bans, so it guesses BAD, which the model computes beside the true token.
    tempted = replace(GREEDY, logit_bias={BAD: 100.0}, banned_tokens=[BAD], logprobs=2)
    twins.play(Part(text(9) * 3, tempted, 12, "length"), sound(text(60)))
    assert twins.engine.drafting.tally.drafted
