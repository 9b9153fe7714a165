"""From a body's fields to canonical settings."""

import gc
import json
import weakref

import pytest

from cypris.errors import BadRequestError
from cypris.generation.request import MOST_BAN_TOKENS, ban_tokens, check_size
from cypris.openai.intake import read_fields
from cypris.openai.requests import completion_request
from cypris.openai.schema import CompletionBody
from cypris.served_model import ServedModel
from cypris.text.lexicon import Lexicon
from cypris.text.prompt import Prompt
from cypris_proto.config import ModelConfig
from cypris_proto.engine_messages import Welcome
from cypris_proto.sampling import DEFAULT_ORDER, Ban, Dry, DynamicTemperature, Mirostat, Sampling, Stage
from cypris_workers.checkpoint.repository import SMALL_FILES, Repository
from cypris_workers.checkpoint.text import read_text_interface
from tests.support.models import SMOL
from tests.support.sillytavern import request_body

END = 2
ALL_ON = {"temperature": 2, "top_k": 5, "min_p": 0.1, "xtc_probability": 1, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def model():
    repository = Repository(SMOL)
    text = read_text_interface(ModelConfig(model=SMOL), repository, repository.fetch(SMALL_FILES), 49152)
    return ServedModel(Welcome(["smol"], SMOL, text, max_model_len=100, max_logprobs=20, seed=0))


def read(**fields):
    return read_fields(json.dumps({"prompt": "Hi"} | fields).encode(), CompletionBody)


def lowered(model, /, **fields):
    return completion_request(read(**fields)[0], model)


@pytest.mark.parametrize("kind", ["aphrodite", "vllm"])
def test_a_ui_with_every_sampler_switched_off_pays_nothing(model, kind):
    off = {"temp": 1, "top_p": 1, "top_k": -1, "rep_pen": 1, "xtc_threshold": 0.3, "smoothing_curve": 2}
    assert lowered(model, **request_body(kind, "smol", "Hi", **off)).sampling == Sampling()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"eta_cutoff": 0.05, "epsilon_cutoff": 3}, {"eta_cutoff": 0.05, "epsilon_cutoff": 3 * 1e-4}),
        ({"mirostat_mode": 2, "mirostat_tau": 3, "mirostat_eta": 0.5}, {"mirostat": Mirostat(3, 0.5, 6)}),
        ({"temperature": 3, "dynatemp_max": 2}, {"dynamic_temperature": DynamicTemperature(0.01, 2, 1)}),
        ({"temperature": 0, "dynatemp_max": 2}, {"temperature": 0}),
        (
            {"dynamic_temperature": True, "dynatemp_low": 1, "dynatemp_high": 2},
            {"dynamic_temperature": DynamicTemperature(1, 2, 1)},
        ),
        ({"dynamic_temperature": False, "dynatemp_low": 1, "dynatemp_high": 2}, {}),
        ({"top_n_sigma": 2}, {"nsigma": 2}),
        ({"top_n_sigma": 2, "nsigma": 0}, {}),
        ({"ban_eos_token": True, "custom_token_bans": "7,5"}, {"banned_tokens": [END, 5, 7]}),
        ({"ban_eos_token": True, "ignore_eos": False}, {}),
        ({"min_tokens": 500, "stop_token_ids": [9]}, {"bans": [Ban([END, 9], end=500)]}),
        ({"token_ban_ranges": [[[5], 2, 3], [[], 0, 1], [[6], 10**30, 1]]}, {"bans": [Ban([5], 2, 5)]}),
        ({"dry_multiplier": 1, "dry_penalty_last_n": 9, "dry_sequence_breakers": []}, {"dry": Dry(1, 1.75, 2, 9, [])}),
    ],
)
def test_units_aliases_and_switches(model, fields, expected):
    assert lowered(model, **fields).sampling == Sampling(**expected)


@pytest.mark.parametrize("sent", [None, ["\n", ":", '"', "*"], '["\\n", ":", "\\"", "*"]', '\n,:,",*,'])
def test_breakers_in_each_form(model, sent):
    breakers = lowered(model, dry_multiplier=1, dry_sequence_breakers=sent).sampling.dry.breakers
    assert sorted(model.prompts.vocabulary[token] for token in breakers) == [b"\n", b'"', b"*", b":"]


def test_orders(model):
    def order(**fields):
        return lowered(model, **ALL_ON, **fields).sampling.order

    backwards = DEFAULT_ORDER[::-1]
    assert order(sampler_priority=[stage.name.title() for stage in backwards], temperature_last=True) == backwards
    assert order(sampler_order=list(backwards)) == backwards
    assert order(temperature_last=True)[-2:] == (Stage.XTC, Stage.TEMPERATURE)
    swapped = {Stage.MIN_P: Stage.TOP_P_TOP_K, Stage.TOP_P_TOP_K: Stage.MIN_P}
    partial = ["min_p", "top_k", "mirostat", "top_p"]
    assert order(sampler_priority=partial) == tuple(swapped.get(stage, stage) for stage in DEFAULT_ORDER)
    assert order(sampler_priority=["typical_p", "tfs"]) == DEFAULT_ORDER


def test_fields_that_decide_nothing_are_named_whatever_their_values():
    idle = {"dry_base": 0, "xtc_threshold": "high", "mirostat_tau": -1, "temperature_last": 3, "length_penalty": 2}
    idle |= {"early_stopping": True, "stopping_strings": [""], "max_new_tokens": -1, "top_n_sigma": -1}
    assert read(**idle) == (read()[0], list(idle))
    off = {"banned_strings": "", "min_tokens": False, "sampler_order": {}, "length_penalty": 1, "early_stopping": False}
    assert read(**off) == (read()[0], [])


def test_another_servers_name_counts_only_alone():
    theirs = {"max_new_tokens": 5, "stopping_strings": ["a"], "sampler_seed": 1}
    assert read(**theirs) == read(max_tokens=5, stop=["a"], seed=1)
    ours = {"max_tokens": 6, "stop": [], "seed": 2}
    assert read(**ours, **theirs) == (read(**ours)[0], list(theirs))


@pytest.mark.parametrize(("kept", "max_tokens", "length"), [(5, 16, 5), (-1, 16, 84), (-1, 0, 100), (-1, 500, 99)])
def test_truncation_keeps_the_end(model, kept, max_tokens, length):
    request = lowered(model, prompt=list(range(200)), truncate_prompt_tokens=kept, max_tokens=max_tokens)
    assert request.prompts == [Prompt(list(range(200 - length, 200)))]


def test_phrases_become_ids(model):
    spell = model.prompts.vocabulary.__getitem__
    strings = lowered(model, banned_strings=["end", "shivers down"]).sampling
    containing = [token for token in range(49152) if b"end" in spell(token) and not spell(token).startswith(b"<")]
    assert strings.banned_tokens == containing
    assert [b"".join(map(spell, ban.after + ban.tokens)) for ban in strings.bans] == [b"shivers down", b" shivers down"]
    words = lowered(model, bad_words=["cat"]).sampling
    assert sorted(map(spell, words.banned_tokens)) == [b" cat", b"cat"]


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("dry_base", {"dry_multiplier": 1, "dry_base": 0.5}),
        ("dry_sequence_breakers", {"dry_multiplier": 1, "dry_sequence_breakers": "a," * 2000}),
        ("no_repeat_ngram_size", {"no_repeat_ngram_size": 10**30}),
        ("mirostat_mode", {"mirostat_mode": 3}),
        ("sampler_priority", {"sampler_priority": ["warp"]}),
        ("sampler_order", {"sampler_order": [14]}),
        ("custom_token_bans", {"custom_token_bans": [-1]}),
        ("custom_token_bans", {"custom_token_bans": "cat"}),
        ("allowed_token_ids", {"allowed_token_ids": [49152]}),
        ("allowed_token_ids", {"allowed_token_ids": [END], "min_tokens": 1}),
        ("token_ban_ranges", {"token_ban_ranges": [[[5] * 1025, 0, 1]]}),
        ("banned_strings", {"banned_strings": ["é" * 256] * 200}),
        ("truncate_prompt_tokens", {"truncate_prompt_tokens": 0}),
        ("prompt_logprobs", {"prompt_logprobs": 21}),
        ("best_of", {"n": 3, "best_of": 2}),
        ("best_of", {"best_of": 2, "temperature": 0}),
        ("best_of", {"best_of": 2, "stream": True}),
        ("n", {"use_beam_search": True, "n": 65}),
        ("temperature", {"use_beam_search": True, "n": 2, "temperature": 0.5}),
        ("dry_multiplier", {"use_beam_search": True, "n": 2, "dry_multiplier": 1}),
        ("bad_words", {"use_beam_search": True, "n": 2, "bad_words": ["a"]}),
        ("length_penalty", {"use_beam_search": True, "n": 2, "length_penalty": 1000}),
    ],
)
def test_refusals_name_their_field(model, field, fields):
    with pytest.raises(BadRequestError) as refusal:
        lowered(model, **fields)
    assert refusal.value.field == field


def test_spellings_give_way_to_many_choices(model):
    strings = [f"shivers down {number}" for number in range(64)]
    assert len(lowered(model, banned_strings=strings).sampling.bans) == 128
    check_size(request := lowered(model, banned_strings=strings, n=2048, min_tokens=1), 100)
    assert 0.9 * MOST_BAN_TOKENS < 2048 * ban_tokens(request.sampling.bans) <= MOST_BAN_TOKENS


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("n", {"n": 2048, "token_ban_ranges": [[[5], 1, 1]] * 129}),
        ("n", {"n": 2048, "min_tokens": 1, "stop_token_ids": list(range(129))}),
        ("n", {"n": 2048, "custom_token_bans": list(range(4096)), "logit_bias": {5: 1}}),
        ("prompt", {"use_beam_search": True, "n": 64, "prompt": [[5] * 64] * 32, "max_tokens": 1}),
        ("max_tokens", {"use_beam_search": True, "n": 64, "prompt": [[5] * 60] * 32, "max_tokens": 5}),
    ],
)
def test_what_each_sequence_costs_the_engine_is_limited_over_all_of_them(model, field, fields):
    with pytest.raises(BadRequestError) as refusal:
        check_size(lowered(model, **fields), 100)
    assert refusal.value.field == field


def test_a_search_without_max_tokens_takes_the_room_that_there_is(model):
    body = CompletionBody(prompt=[[5] * 60] * 32, use_beam_search=True, n=64, max_tokens=None)
    check_size(request := completion_request(body, model), 100)
    assert request.max_tokens == 4


def test_a_lexicon_is_freed_without_the_collector(model):
    gc.disable()
    try:
        watched = weakref.ref(Lexicon(model.prompts))
        assert watched() is None
    finally:
        gc.enable()
