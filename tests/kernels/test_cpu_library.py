"""Building and caching the C kernels, their threads, and doing without them."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cypris_kernels import cpu
from cypris_kernels.cpu import cores
from cypris_kernels.linear import linear
from cypris_proto.sampling import Sampling
from tests.support.local_engine import LocalEngine
from tests.support.models import SMOL

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
build = cpu.library.__wrapped__  # Without its cache.


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A stand-in that compiles at once, and an empty cache."""
    monkeypatch.setattr(cpu, "FOLDER", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    (path := tmp_path / "kernels.c").write_text("int start_threads(int threads) { return 1; }")
    return path


@needs_compiler
def test_a_build_is_kept_until_the_source_changes(source, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: build(), range(3)))
    assert len(list(source.parent.glob("cache/cypris/*"))) == 1
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert build().start_threads(1) == 1
    source.write_text("int start_threads(int threads) { return 2; }")
    assert build().start_threads(1) == 2


@needs_compiler
def test_a_damaged_build_is_replaced(source):
    build()
    (cached,) = source.parent.glob("cache/cypris/*")
    cached.unlink()
    cached.write_text("damaged")
    assert build() and cached.read_bytes().startswith(b"\x7fELF")


@needs_compiler
def test_a_cache_that_cannot_be_written(source):
    (source.parent / "cache").write_text("a file")
    assert build().start_threads(1) == 1


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-cc", "no-such-cc"), pytest.param("cc", "too old", marks=needs_compiler)]
)
def test_a_failure_is_one_line(compiler, reason, source, monkeypatch, caplog):
    source.write_text('#error "too old"')
    monkeypatch.setenv("CC", compiler)
    assert build() is None
    assert len(caplog.text.splitlines()) == 1 and reason in caplog.text


@needs_compiler
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.1)])
def test_a_real_model_scores_alike_with_the_kernels_and_without(dtype, tolerance, monkeypatch):
    def logprobs():
        sampling = Sampling(temperature=0, logprobs=0, prompt_logprobs=0)
        results = engine.generate([[504, 3575, 282, 4649, 314, 7042, 30, 378], [1, 4093, 198]], 2, sampling)
        return [score.logprob for result in results for score in result.scores]

    with torch.device("cpu"):
        engine = LocalEngine(SMOL, device="cpu", dtype=dtype)
        assert cpu.library()
        with_kernels = logprobs()
        monkeypatch.setattr(cpu, "library", lambda: None)
        assert logprobs() == pytest.approx(with_kernels, abs=tolerance)


@needs_compiler
def test_idle_threads_sleep():
    linear(torch.ones(4, 256, device="cpu"), torch.ones(2000, 256, device="cpu"))
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 12),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("2:cpu,cpuacct:/pod", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("2:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_threads_stay_within_the_affinity_and_the_quota(memberships, files, expected, tmp_path, monkeypatch):
    for name, text in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(12)))
    assert cores.usable_cores() == expected
