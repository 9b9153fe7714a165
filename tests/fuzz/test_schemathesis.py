"""schemathesis draws valid and invalid requests from the OpenAPI document, and sends them to a real server.

FUZZ_SEED and FUZZ_SCALE give other runs and longer ones. From a scale of 10, each field's bounds are tried too.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.fuzz.mutation import SCALE, SEED
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.models import write_tiny_model
from tests.support.poolers import write_modules, write_pooler
from tests.support.scripted import TEMPLATE
from tests.support.server import Server, is_alive

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600 * SCALE)]

KEY = {"authorization": "Bearer admin"}
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
POOLING = "/(embeddings|rerank|score)$"
SWITCHING = "^/v1/model/"  # It would leave no model to test. The upload's parser has a test of its own.
GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/v1/generate")


def serve(folder, *flags):
    """It can reach no hub, and fetches no image."""
    flags = ("--api-keys", "user", "--admin-key", "admin", "--max-model-len", 192, "--max-num-seqs", 16, *flags)
    return Server("run", folder / "model", *flags, cwd=folder, HF_HUB_OFFLINE="1")


@contextlib.contextmanager
def unharmed(server):
    processes = [one for name in ("cypris.http", "cypris_engine", "cypris_workers") for one in server.running(name)]
    yield
    assert len(processes) == 3 and all(map(is_alive, processes))
    assert "Traceback" not in server.log and server.send("/health")[0] == 200


def run_schemathesis(server, folder, examples, *selection):
    """Returns how often each route gave each status."""
    phases = "fuzzing,coverage" if SCALE >= 10 else "fuzzing"
    options = {"checks": CHECKS, "mode": "all", "phases": phases, "seed": SEED, "max-examples": examples * SCALE}
    options |= {"header": "authorization: Bearer admin", "request-timeout": 120, "suppress-health-check": "all"}
    words = [f"--{name}={value}" for name, value in options.items()]
    variables = {
        "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py")),
        "FUZZ_ADAPTERS": str(folder),
        "FUZZ_COUNTS": str(counts := folder / "counts.json"),
    }
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--no-shrink"]
    run = subprocess.run([*command, *words, *selection], cwd=folder, env=os.environ | variables, check=False)
    assert run.returncode == 0
    return Counter(json.loads(counts.read_text()))


def share_served(statuses, paths):
    sent = sum(count for key, count in statuses.items() if key.split()[1] in paths)
    return sum(statuses[f"POST {path} 200"] for path in paths) / sent


def send_the_examples(server, wanted):
    """They come in the document's order, in which an adapter is loaded before it is unloaded."""
    for path, methods in server.send("/openapi.json", headers=KEY)[2]["paths"].items():
        for method, operation in methods.items():
            if "requestBody" in operation and wanted(path, operation["tags"][0]):
                example = operation["requestBody"]["content"]["application/json"]["example"]
                status, _, reply = server.send(path, example, KEY, method.upper())
                assert status == 200, (path, reply)


def test_no_request_harms_a_server_that_generates(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    write_lora(tmp_path / "poet", model)
    (tmp_path / "sql").symlink_to("poet")
    write_soft_prompt(tmp_path / "wry", model)
    flags = ("--chat-template", TEMPLATE, "--enable-lora", "--enable-prompt-adapter")
    with serve(tmp_path, *flags) as server, unharmed(server):
        assert server.send("/openapi.json")[0] == 401
        send_the_examples(server, lambda path, tag: tag != "Embeddings" and path != "/v1/model/load")
        statuses = run_schemathesis(server, tmp_path, 12, f"--exclude-path-regex={SWITCHING}|/latest/|{POOLING}")
        assert share_served(statuses, GENERATING) > 0.25
        assert server.send("/v1/completions", {"prompt": "Still"}, KEY)[0] == 200


def test_no_request_harms_a_server_that_embeds(tmp_path):
    write_pooler(tmp_path / "model")
    write_modules(tmp_path / "model", "Pooling", "Normalize")
    with serve(tmp_path) as server:
        assert server.send("/v1/model/unload", None, KEY, "DELETE")[0] == 200
        send_the_examples(server, lambda path, _: path == "/v1/model/load")
        with unharmed(server):
            send_the_examples(server, lambda _, tag: tag == "Embeddings")
            statuses = run_schemathesis(server, tmp_path, 20, f"--include-path-regex=^/v1{POOLING}")
    assert share_served(statuses, ["/v1/embeddings", "/v1/rerank", "/v1/score"]) > 0.2
