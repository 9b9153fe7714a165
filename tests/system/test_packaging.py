"""Installed as users install it, with only its declared dependencies, Cypris serves from outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def source(tmp_path_factory, pytestconfig):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("source") / "cypris"
    shutil.copytree(pytestconfig.rootpath, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    subprocess.run([sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("venv")], check=True)
    yield folder / "bin"
    shutil.rmtree(folder)  # It holds torch.


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_serves_a_request(way, source, programs, tiny, tmp_path):
    requirement = f"git+file://{source}"
    if way == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    pip = [programs / "pip", "--quiet"]
    subprocess.run([*pip, "uninstall", "--yes", "cypris"], check=True)
    subprocess.run([*pip, "install", "--constraint", source / "constraints.txt", requirement], check=True)

    with Server("run", tiny, command=[programs / "cypris"], cwd=tmp_path, PYTHONPATH="") as server:
        assert server.chat("Hello", max_tokens=5, ignore_eos=True).usage.completion_tokens == 5
        assert [server.send(path)[0] for path in ("/", "/playground/main.js", "/playground/style.css")] == [200] * 3
    for name in ("tiles.json", "cpu/matmul.c", "cpu/vectors.h"):
        assert list(programs.parent.glob(f"lib/*/site-packages/cypris_kernels/{name}"))
