"""Each kind of drafter through the real scheduler and runner. Seeded output is that of plain decoding."""

import functools
import random

import pytest
import torch
from msgspec.structs import replace
from tokenizers import Tokenizer, models

from cypris_proto.errors import StartupError
from cypris_proto.sampling import Ban, Dry, Mirostat, Sampling
from tests.support.adapters import write_lora_with_tokens, write_soft_prompt
from tests.support.eagle import ReferenceHead, write_head
from tests.support.loaded import describe, open_loader
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.models import VOCAB, reference_logprobs, write_tiny_model

GREEDY = Sampling(temperature=0, logprobs=2)
SAMPLINGS = [
    GREEDY,
    Sampling(seed=1, top_k=20, logprobs=1, prompt_logprobs=1),
    Sampling(seed=2, temperature=0.7, repetition_penalty=1.3, frequency_penalty=0.4, logprobs=0),
    Sampling(seed=3, allowed_tokens=[5, 6, 7], dry=Dry(0.5, 1.5, 2, 0, []), bans=[Ban([5], after=[6])], logprobs=0),
    Sampling(seed=4, mirostat=Mirostat(3, 0.1, 6), logprobs=0),
    Sampling(seed=5, logit_bias={8: 30, 9: 30}, logprobs=0),
]
PROMPTS = [random.Random(length).choices(range(2, VOCAB), k=length) for length in (1, 70, 17, 5, 30, 16)]
EXACT = {"dtype": "float32"}
FIXED = EXACT | {"fixed_draft_length": True, "num_speculative_tokens": 3}
WINDOWS = {
    "llama": {},
    "gemma2": {"sliding_window": 20, "head_dim": 16},
    "mistral": {"sliding_window": 20},
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    @functools.cache
    def written(family="llama"):
        folder = tmp_path_factory.mktemp(family)
        return folder, write_tiny_model(folder, family, **WINDOWS[family])

    return written


def drafter_for(kind, folder, model, place):
    """Options for one whose drafts are sometimes right."""
    if kind == "ngram":
        return {"speculative_model": "[ngram]"}
    if kind == "eagle3":
        return {"speculative_model": str(write_head(folder, place, draft_vocab_size=200))}
    blurred = write_tiny_model(place, model.config.model_type, **WINDOWS[model.config.model_type])
    for parameter in blurred.parameters():
        parameter += 0.01 * torch.randn_like(parameter)
    blurred.resize_token_embeddings(VOCAB - 8)
    blurred.save_pretrained(place)
    return {"speculative_model": str(place)}


def assert_same(results, plain):
    for result, expected in zip(results, plain, strict=True):
        assert (result.tokens, result.finish) == (expected.tokens, expected.finish)
        logprobs = [[score.logprob for score in each.scores] for each in (result, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=2e-2)
        assert result.mus == pytest.approx(expected.mus, abs=2e-2)


@pytest.mark.parametrize(
    "family", ["gemma2", *(pytest.param(each, marks=pytest.mark.slow) for each in ("llama", "mistral"))]
)
@pytest.mark.parametrize("kind", ["ngram", "draft_model", "eagle3"])
def test_output_is_that_of_plain_decoding(kind, family, target, tmp_path):
    """With so few pages that requests are preempted, and come back from the swap space."""
    folder, model = target(family)
    sizes = replace(SMALL, max_model_len=112, pages=12 if family != "gemma2" else 20, host_pages=40)
    plain = LocalEngine(folder, **EXACT).generate(PROMPTS, 40, SAMPLINGS, stop_tokens=[11])
    engine = LocalEngine(folder, sizes, **FIXED, **drafter_for(kind, folder, model, tmp_path))
    assert_same(engine.generate(PROMPTS, 40, SAMPLINGS, stop_tokens=[11]), plain)
    assert 0 < engine.drafting.tally.accepted < engine.drafting.tally.drafted


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_model_accepts_all_its_own_drafts(family, target):
    """So the drafter's cache, positions, noise and penalties are right, also after a prefix hit and a late start."""
    folder, _ = target(family)
    engine = LocalEngine(folder, **FIXED, speculative_model=str(folder))
    first = engine.generate(PROMPTS[:3], 30, SAMPLINGS[:3])
    second = engine.generate([result.tokens for result in first], 30, GREEDY)
    assert all(result.cached_tokens for result in second)
    assert engine.drafting.tally.accepted == engine.drafting.tally.drafted > 100


def test_a_drafter_reads_no_page_that_was_given_back(target):
    """After a prefix hit their entries are page 0, where a card's padding leaves anything."""
    folder, _ = target("mistral")
    engine = LocalEngine(folder, **FIXED, speculative_model=str(folder))
    prompt = PROMPTS[1][:65]
    engine.generate([prompt], 1, GREEDY)
    memory = engine.runner.kv_stores[1].memory
    with torch.inference_mode():
        memory[:, :, 0] = torch.nan
    (result,) = engine.generate([prompt], 20, GREEDY)
    assert result.cached_tokens and engine.drafting.tally.drafted and not memory[:, :, 1:].isnan().any()


def test_a_heads_logits_in_the_engine_are_those_of_the_reference(target, tmp_path, monkeypatch):
    folder, model = target()
    prompt, head = PROMPTS[1], write_head(folder, tmp_path, draft_vocab_size=300)
    (plain,) = LocalEngine(folder, **EXACT).generate([prompt], 40, GREEDY)
    ReferenceHead(head, model).learn([plain.tokens])
    engine, reference = (
        LocalEngine(folder, graphs=False, **FIXED, speculative_model=str(head)),
        ReferenceHead(head, model),
    )
    outputs, lengths, seen = engine.runner.sampling._outputs, engine.runner.rows.lengths.device, []

    def guess(logits, rows, ahead, guess=outputs.guess):
        seen.append((int(lengths[rows[0]]) + 1, int(ahead[0]), logits[0].cpu().clone()))
        guess(logits, rows, ahead)

    monkeypatch.setattr(outputs, "guess", guess)
    assert_same(engine.generate([prompt], 40, GREEDY), [plain])
    for known, ahead, logits in seen:
        expected = reference.draft_logits(plain.tokens[:known], ahead + 1)[-1]
        torch.testing.assert_close(logits, expected, atol=5e-2, rtol=1e-2)
    assert {ahead for _, ahead, _ in seen} == {0, 1, 2} and engine.drafting.tally.accepted > 15


@pytest.mark.parametrize(("kind", "split"), [("ngram", 1), ("draft_model", 1), ("draft_model", 2), ("eagle3", 1)])
def test_ranks_agree_on_drafts(kind, split, target, tmp_path):
    folder, model = target()
    options = drafter_for(kind, folder, model, tmp_path) | {"speculative_draft_tensor_parallel_size": split}
    engine = RanksEngine(folder, 2, device="cpu", **FIXED, **options)
    plain = LocalEngine(folder, device="cpu", **EXACT).generate(PROMPTS[2:], 16, SAMPLINGS[2:])
    assert_same(engine.generate(PROMPTS[2:], 16, SAMPLINGS[2:]), plain)
    assert engine.drafting.tally.accepted


@pytest.mark.parametrize("kind", ["ngram", "draft_model", "eagle3"])
def test_adapters_requests_get_drafts(kind, target, tmp_path):
    folder, model = target()
    write_lora_with_tokens(tmp_path / "lora", folder)
    write_soft_prompt(tmp_path / "soft", folder)
    samplings = [Sampling(seed=1, logit_bias={VOCAB + 1: 6}, logprobs=0), SAMPLINGS[5], GREEDY]
    results = []
    for options in (EXACT, FIXED | drafter_for(kind, folder, model, tmp_path / "drafter")):
        engine = LocalEngine(folder, enable_lora=True, enable_prompt_adapter=True, **options)
        adapters = [engine.load_adapter(tmp_path / "lora"), engine.load_adapter(tmp_path / "soft", "soft prompt"), None]
        results.append(engine.generate(PROMPTS[2:5], 24, samplings, adapters))
    assert_same(*results)
    assert VOCAB + 1 in results[0][0].tokens and engine.drafting.tally.accepted


@pytest.mark.slow
def test_sampled_sequences_follow_the_models_distribution(target, tmp_path):
    """Against transformers' exact probabilities of all 81 sequences, by a chi-squared test."""
    folder, model = target()
    tokens, prompt, draws = [20, 21, 22], PROMPTS[3], 1500
    write_tiny_model(tmp_path, num_hidden_layers=1)
    engine = LocalEngine(folder, replace(SMALL, rows=32, step_tokens=256), **FIXED, speculative_model=str(tmp_path))
    bias = dict.fromkeys(tokens, 100.0)
    samplings = [Sampling(seed=seed, temperature=2, logit_bias=bias) for seed in range(draws)]
    results = engine.generate([prompt] * draws, 4, samplings)

    statistic = 0
    for picks in torch.cartesian_prod(*[torch.arange(3)] * 4).tolist():
        sequence = prompt + [tokens[pick] for pick in picks]
        chances = (reference_logprobs(model, sequence)[-4:, tokens] / 2).softmax(1)
        expected = draws * float(chances[range(4), picks].prod())
        statistic += (sum(result.tokens == sequence for result in results) - expected) ** 2 / expected
    assert statistic < 125  # With 80 degrees of freedom, one in a thousand is above.
    assert 0.3 < engine.drafting.tally.accepted / engine.drafting.tally.drafted < 0.8


@pytest.mark.parametrize(("family", "shares"), [("llama", True), ("mistral", False)])
def test_only_a_drafter_without_windows_reads_prefixes_together(family, shares, target):
    """That kernel does not compile with a window, so a card could not start."""
    engine = LocalEngine(target()[0], **EXACT, speculative_model=str(target(family)[0]))
    shapes = [shape for _, shape in engine.runner.drafting.every_shape() if isinstance(shape, tuple)]
    assert any(shape.has_prefixes for shape in shapes) == shares


def test_the_plan_counts_the_drafters_weights_and_cache(target):
    folder, _ = target()
    plain, drafted = (describe(open_loader(folder, speculative_model=own)) for own in (None, str(folder)))
    (before,), (after,) = ([rank.memory for rank in each.ranks] for each in (plain, drafted))
    assert after.per_cached_token == 2 * before.per_cached_token
    assert after.buffers["drafter"].fixed == before.weights and drafted.drafter.relative_size == 1


def test_unfit_drafters_are_refused_by_name(target, tmp_path):
    folder, _ = target()
    write_tiny_model(other := tmp_path / "other")
    Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, "w0")).save(
        str(other / "tokenizer.json")
    )
    write_tiny_model(jamba := tmp_path / "jamba", "jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1)
    for model, options, words in [
        (folder, {"speculative_model": str(other)}, "--speculative-model .*other: it has another tokenizer"),
        (folder, {"speculative_model": str(jamba)}, "--speculative-model .*jamba: its recurrent layers"),
        (jamba, {"speculative_model": "[ngram]"}, "does not work with JambaForCausalLM"),
        (folder, {"speculative_model": str(folder), "speculative_method": "eagle3"}, "a whole model, but the method"),
        (folder, {"speculative_model": str(tmp_path / "missing")}, "--speculative-model .*missing: "),
    ]:
        with pytest.raises(StartupError, match=words):
            open_loader(model, **options).text()
