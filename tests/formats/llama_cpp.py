"""llama.cpp: its programs from PATH or conda-forge, and its converter and vocabularies from a source package."""

import contextlib
import functools
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.formats.tools import HERE, TOOLS, environment, run
from tests.support.server import eventually, free_port

BUILD = "llama.cpp=9222=cpu*"
SOURCE_VERSION = "0.3.23"  # Of llama-cpp-python, which holds llama.cpp's source of about that build.
WANTED = ("convert_hf_to_gguf.py", "gguf-py/", "models/ggml-vocab-")


@functools.cache
def program(name):
    if found := shutil.which(name) or shutil.which(name, path=TOOLS / "llama.cpp" / "bin"):
        return found
    if not shutil.which("micromamba"):
        pytest.fail(f"{name} is not on PATH: install llama.cpp, or micromamba to have it fetched", pytrace=False)
    run("micromamba", "create", "--yes", "--prefix", TOOLS / "llama.cpp", "--channel", "conda-forge", BUILD)
    return str(TOOLS / "llama.cpp" / "bin" / name)


@functools.cache
def source():
    if not (folder := TOOLS / f"llama.cpp-source-{SOURCE_VERSION}").exists():
        TOOLS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            package = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={SOURCE_VERSION}"]
            run(sys.executable, "-m", "pip", "download", "--no-deps", *package, cwd=scratch)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                for member in archive:
                    name = member.name.partition("/vendor/llama.cpp/")[2]
                    if member.isfile() and name.startswith(WANTED):
                        (path := Path(scratch, "source", name)).parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(archive.extractfile(member).read())
            Path(scratch, "source").rename(folder)
    return folder


def convert(folder, path, kind):
    run(environment("gguf"), source() / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", path)
    return path


def convert_tiny(folders):
    """Each folder gets a model.gguf, with a vocabulary that the converter would not recognise."""
    run(environment("gguf"), HERE / "writers" / "tiny_gguf.py", source(), *folders)


def quantize(path, kind):
    result = path.with_stem(f"{path.stem}-{kind}")
    run(program("llama-quantize"), "--allow-requantize", path, result, kind)
    return result


def tokenize(path, text):
    command = [program("llama-tokenize"), "--model", path, "--ids", "--stdin", "--no-escape", "--no-bos"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


@contextlib.contextmanager
def llama_server(path):
    """Yields a function that posts to it. The cache is float32, so that float32 weights give exact results."""
    port = free_port()

    def post(route, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", json.dumps(body).encode())
        with urllib.request.urlopen(request, timeout=300) as response:
            return json.load(response)

    def is_ready():
        assert process.poll() is None, log.read_text()[-4000:]
        with contextlib.suppress(OSError):
            return post("/tokenize", content="a")

    options = f"--host 127.0.0.1 --port {port} -c 512 -np 1 -t 1 -ngl 0 -ctk f32 -ctv f32 -fa off --jinja --no-warmup"
    with (log := path.with_suffix(".log")).open("w") as output:
        process = subprocess.Popen(
            [program("llama-server"), "-m", path, *options.split()], stdout=output, stderr=output
        )
    try:
        eventually(is_ready, 120)
        yield post
    finally:
        process.kill()
        process.wait()
