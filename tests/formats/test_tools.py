"""Checkpoints that each format's own tool wrote, against the logprobs that its own library computes from them."""

import functools
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers

from cypris_kernels.packed.layout import Packed
from cypris_proto.sampling import Sampling
from cypris_workers.layers.parameters import MatrixBank
from tests.formats.cases import SUITES
from tests.formats.sources import VOCAB, Source, source
from tests.support.forecast import outline
from tests.support.loaded import matrices
from tests.support.local_engine import LocalEngine
from tests.support.models import reference_logprobs
from tests.support.server import Server

pytestmark = [pytest.mark.formats, pytest.mark.timeout(1800)]  # The first test waits for all the tools.

CASES = {f"{suite}: {name}": (tool, case) for suite, (tool, cases) in SUITES.items() for name, case in cases.items()}
REAL = [name for name in CASES if name.endswith(": real")]
TOLERANCE = 1e-4  # Of any logprob, in float32.
ROUNDING = {"float16": 0.006, "bfloat16": 0.04}  # Twice the libraries' own RMS error in these types.
SCORED = Sampling(temperature=0, logprobs=VOCAB, prompt_logprobs=VOCAB)


@dataclass
class Checkpoint:
    folder: Path
    source: Source
    tokens: list  # The prompt, and the library's greedy tokens after it.
    exact: torch.Tensor  # See `serve` in writers/jobs.py.
    rounded: torch.Tensor | None = None


@pytest.fixture(scope="module")
def written(request, tmp_path_factory):
    """Runs the tools two at a time, for the cases that were selected. Returns a function from a name to its result."""
    selected = {item.callspec.params["name"] for item in request.session.items if item.path == request.path}
    scratch, jobs = tmp_path_factory.mktemp("formats"), defaultdict(list)
    folders = {name: scratch / str(index) for index, name in enumerate(CASES) if name in selected}
    for name, folder in folders.items():
        tool, case = CASES[name]
        jobs[tool].append(source(case.source, scratch).job(folder, case.settings))
    with ThreadPoolExecutor(2) as pool:
        runs = {tool: pool.submit(tool.write, own, tmp_path_factory.mktemp("tool")) for tool, own in jobs.items()}

    def checkpoint(name):
        (tool, case), folder = CASES[name], folders[name]
        runs[tool].result()
        return Checkpoint(folder, source(case.source, scratch), **torch.load(f"{folder}.reference"))

    yield checkpoint
    shutil.rmtree(scratch)  # It has gigabytes.


@functools.cache
def original(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def rms(errors):
    return errors.square().mean().sqrt().item()


@pytest.mark.parametrize("name", CASES)
def test_logprobs_match_the_library(name, written):
    checkpoint = written(name)
    engine, prompt = LocalEngine(checkpoint.folder, device="cpu", dtype="float32"), checkpoint.source.prompt
    (result,) = engine.generate([prompt], len(checkpoint.tokens) - len(prompt), SCORED)
    assert result.tokens == checkpoint.tokens
    assert result.errors_against(checkpoint.exact).abs().max() < TOLERANCE

    if not name.startswith("bin:"):  # The unquantized model would be far from passing.
        unquantized = reference_logprobs(original(checkpoint.source.folder), checkpoint.tokens)
        assert rms(result.errors_against(unquantized)) > 100 * TOLERANCE
    if checkpoint.rounded is not None:
        between_modes = result.errors_against(checkpoint.rounded) - result.errors_against(checkpoint.exact)
        assert rms(result.errors_against(checkpoint.rounded)) < rms(between_modes) + TOLERANCE
        assert rms(between_modes) < 0.25  # Rounding explains that much; a misread format is off by several times more.


@pytest.mark.parametrize("name", CASES)
def test_weights_stay_packed_and_run_in_the_models_own_type(name, written):
    checkpoint = written(name)
    engine = LocalEngine(checkpoint.folder, device="cpu")
    files = [path for path in checkpoint.folder.iterdir() if path.suffix in (".safetensors", ".bin")]
    resident = sum(weight.nbytes for weight in [*engine.model.parameters(), *matrices(engine.model)])
    assert resident < 1.15 * sum(path.stat().st_size for path in files)
    banks = [layer for layer in engine.model.modules() if isinstance(layer, MatrixBank)]
    assert all(isinstance(weight, Packed) for bank in banks for weight in bank.stack)
    if name not in REAL:  # Those go through the server.
        (result,) = engine.generate([checkpoint.tokens], 0, SCORED)
        assert rms(result.errors_against(checkpoint.exact)) < ROUNDING[engine.description.dtype]


@pytest.mark.parametrize("name", CASES)
def test_the_config_alone_tells_the_weights_bytes(name, written):
    folder = written(name).folder
    real, assumed = (outline(path).model.ranks[0].memory.weights for path in (folder, folder / "config.json"))
    assert assumed == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("name", REAL)
def test_the_server_needs_no_flags(name, written):
    checkpoint = written(name)
    with Server("run", checkpoint.folder) as server:
        reply = server.complete(checkpoint.tokens, max_tokens=1, echo=True, logprobs=0)
    ours = torch.tensor(reply.choices[0].logprobs.token_logprobs[1:-1])
    theirs = checkpoint.exact.gather(1, torch.tensor(checkpoint.tokens[1:])[:, None])[:, 0]
    assert rms(ours - theirs) < 0.2  # Thirty layers in bfloat16 explain half of that.
