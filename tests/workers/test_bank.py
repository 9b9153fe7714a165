"""Adapters against a model that has them merged into its weights. test_adapters.py compares with peft."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch

from cypris_proto.adapters import Adapter, AdapterDescription, AdapterSource
from cypris_proto.errors import StartupError
from cypris_proto.worker_messages import NewRow, Step
from cypris_workers.adapters.host_copy import PIECE_BYTES, HostCopy
from cypris_workers.adapters.targets import adaptable
from cypris_workers.adapters.weights import Lora, LowRank, SoftPrompt, TokenRows
from cypris_workers.layers.parameters import checkpoint_tensors
from tests.support.families import CASES
from tests.support.loaded import offload_on_a_cpu, open_loader
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.models import VOCAB, reference_logprobs, write_tiny_model
from tests.support.packers import eight_bits, write_quantized
from tests.support.pretended_card import pretended_card
from tests.workers.test_models import SCORED, random_prompts

ROOM = {"dtype": "float32", "enable_lora": True, "max_loras": 2, "max_lora_rank": 20, "lora_extra_vocab_size": 3}
PROMPT_ROOM = {"enable_prompt_adapter": True, "max_prompt_adapter_token": 6}
IN_THE_INTERPRETER = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")]


def low_rank(outputs, inputs, rank=20):
    return LowRank(torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank), 0.1)


def random_lora(folder, rank=20):
    whole = open_loader(folder).shard.whole
    return Lora({path: low_rank(*whole.shapes[f"{path}.weight"], rank) for path in adaptable(whole.model)}, VOCAB)


def keep(engine, number, weights):
    runners = engine.runners if isinstance(engine, RanksEngine) else [engine.runner]
    for runner in runners:
        runner.adapters.keep(number, weights)
    virtual = len(weights.embeddings) if isinstance(weights, SoftPrompt) else 0
    source = AdapterSource("soft prompt" if virtual else "lora", "adapter", "")
    return Adapter(number, source, AdapterDescription(str(number), 0, virtual))


def merge(lora, weights):
    for path, own in lora.layers.items():
        (weight := weights[f"{path}.weight"]).add_(own.scale * (own.up @ own.down).to(weight.device))


def scores_of(result):
    return torch.tensor([score.logprob for score in result.scores])


@pytest.mark.parametrize("family", ["jamba", "qwen2-moe"])
def test_layers_that_peft_cannot_adapt_or_that_ranks_sum_later(family, tmp_path):
    model_type, settings = CASES[family]
    write_tiny_model(tmp_path, model_type, **settings)
    lora, prompts = random_lora(tmp_path), random_prompts(30, 5)
    assert not [path for path in lora.layers if ".experts." in path]
    engine, plain = RanksEngine(tmp_path, 3, **ROOM), LocalEngine(tmp_path, dtype="float32")
    results = engine.generate(prompts, 4, SCORED, [keep(engine, 1, lora), None])

    (unadapted,) = plain.generate(prompts[1:], 4, SCORED)
    merge(lora, dict(checkpoint_tensors(plain.model)))
    (merged,) = plain.generate(prompts[:1], 4, SCORED)
    for result, expected in zip(results, (merged, unadapted), strict=True):
        assert result.tokens == expected.tokens and (scores_of(result) - scores_of(expected)).abs().max() < 2e-3


def test_offloaded_float8_weights(tmp_path, monkeypatch):
    reference = write_quantized(tmp_path, eight_bits(torch.float8_e4m3fn), {"quant_method": "fp8"})
    lora = random_lora(tmp_path)
    offload_on_a_cpu(monkeypatch, 2**30)
    engine = LocalEngine(tmp_path, **ROOM)
    assert engine.description.ranks[0].memory.offloaded
    results = engine.generate(random_prompts(60, 5), 4, SCORED, [keep(engine, 1, lora)] * 2)
    merge(lora, dict(reference.named_parameters()))
    for result in results:
        assert result.errors_against(reference_logprobs(reference, result.tokens)).abs().max() < 2e-3


@pytest.mark.parametrize("family", [pytest.param(each, marks=IN_THE_INTERPRETER) for each in ("gemma 2", "llama 3")])
def test_padded_and_replayable_steps_match_the_cpus(family, tmp_path):
    model_type, settings = CASES[family]
    hidden, runs = write_tiny_model(tmp_path, model_type, **settings).config.hidden_size, []
    rows = TokenRows(torch.tensor([7, VOCAB]), torch.randn(2, hidden))
    tables = Lora({}, VOCAB + 1, low_rank(hidden, VOCAB + 1), low_rank(VOCAB + 1, hidden), rows, rows)
    adapters = random_lora(tmp_path), tables, SoftPrompt(torch.randn(6, hidden))
    for place in (nullcontext, pretended_card):
        with place() as captured:
            engine = LocalEngine(tmp_path, **ROOM | PROMPT_ROOM)
            kept = [keep(engine, number, weights) for number, weights in enumerate(adapters, 1)]
            runs.append(engine.generate([[3] * 30, [VOCAB, 7, 9], [5], [6] * 20], 3, SCORED, [*kept, None]))
    assert {shape.has_runs for shape in captured if shape.adapted} == {False, True}
    for expected, result in zip(*runs, strict=True):
        assert result.tokens == expected.tokens and (scores_of(result) - scores_of(expected)).abs().max() < 1e-3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiny_model(folder := tmp_path_factory.mktemp("llama"))
    return folder


def test_only_steps_that_need_adapters_get_them(folder):
    engine = LocalEngine(folder, **ROOM | PROMPT_ROOM)
    keep(engine, 1, random_lora(folder)), keep(engine, 2, SoftPrompt(torch.ones(6, 64)))
    new = partial(NewRow, tokens=b"", prompt_len=9, sampling=SCORED)
    arrivals = [new(0, computed=0, adapter=1), new(1, computed=1, adapter=2, virtual_tokens=6), new(2, computed=0)]
    steps = [
        (Step(arrivals, rows=[2], counts=[9], installs=[(1, 0), (2, 0)]), False),
        (Step(rows=[2, 0], counts=[1, 9]), True),
        (Step(rows=[1], counts=[4]), True),
        (Step(rows=[1], counts=[1]), True),  # Its last virtual token.
        (Step(rows=[1, 2], counts=[3, 1]), False),
        (Step([new(0, computed=0)], rows=[0], counts=[9]), False),
    ]
    assert [engine.runner.adapters.take_in(step) for step, _ in steps] == [needed for _, needed in steps]


def test_a_slot_holds_the_largest_adapter_and_the_host_only_what_there_is(folder):
    bank = (engine := LocalEngine(folder, **ROOM | {"max_lora_rank": 32})).runner.adapters
    size, rows = VOCAB + 3, TokenRows(torch.arange(VOCAB, VOCAB + 3), torch.randn(3, 64))
    largest = Lora(random_lora(folder, 32).layers, size, low_rank(64, size, 32), low_rank(size, 64, 32), rows, rows)
    host_bytes = bank.keep(1, largest)
    assert 2 * host_bytes < bank.memory.size(0, SMALL.rows, 0) < 2.02 * host_bytes
    assert bank.keep(2, random_lora(folder, 3)) < host_bytes / 2
    (result,) = engine.generate([[size - 1, 5]], 2, SCORED, [keep(engine, 3, largest)])
    assert result.finish == "length"


@pytest.mark.parametrize("count", [0, 5, PIECE_BYTES + 3])
def test_a_host_copy_fills_the_start_of_its_target(count):
    target = torch.full(
        (PIECE_BYTES + 9,), -1, dtype=torch.int16, device="cuda" if torch.cuda.is_available() else "cpu"
    )
    (copy := HostCopy(values := torch.randint(999, (count,), dtype=torch.int16), target.device)).send_to(target)
    assert torch.equal(target[:count].cpu(), values) and (target[count:] == -1).all() and copy.nbytes == 2 * count


def test_what_is_beyond_a_limit_is_refused_with_its_flag(folder):
    loras, prompts = (open_loader(folder, **room).bank for room in (ROOM | {"dtype": "float16"}, PROMPT_ROOM))
    plain, rows = Lora({}, VOCAB), TokenRows(torch.arange(4), torch.ones(4, 64))
    for bank, weights, words in [
        (loras, random_lora(folder, 21), "rank 21, and --max-lora-rank is 20"),
        (loras, replace(plain, head_rows=rows), "4 tokens, and --lora-extra-vocab-size is 3"),
        (loras, replace(plain, head=replace(low_rank(VOCAB, 64), scale=1e6)), "not finite in float16"),
        (loras, SoftPrompt(torch.ones(1, 64)), "--enable-prompt-adapter"),
        (prompts, plain, "--enable-lora"),
        (prompts, SoftPrompt(torch.ones(7, 64)), "7 virtual tokens, and --max-prompt-adapter-token is 6"),
        (prompts, SoftPrompt(torch.ones(6, 32)), "32 wide, and the model's are 64"),
    ]:
        with pytest.raises(StartupError, match=words):
            bank.keep(1, weights)
