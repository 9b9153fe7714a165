"""What schemathesis loads into its own process. It steers requests past validation, and counts what became of them."""

import atexit
import json
import os
import random
from collections import Counter
from pathlib import Path

import schemathesis

ADAPTERS = os.environ["FUZZ_ADAPTERS"]
PATH_FIELDS = ("path", "local_path", "lora_path")

statuses = Counter()
stored_ids, last_bodies = [], {}
atexit.register(lambda: Path(os.environ["FUZZ_COUNTS"]).write_text(json.dumps(statuses)))


@schemathesis.hook
def map_case(context, case):
    """Of eighty drawn fields, some always conflict. So most bodies are the route's example, with a few of them."""
    rng = random.Random(repr((case.body, case.path_parameters)))
    is_covering = case.meta.phase.name == "coverage"
    if isinstance(case.body, dict) and (is_covering or rng.random() < 0.8):
        example = case.operation.definition.raw["requestBody"]["content"]["application/json"]["example"]
        names = _changed(case) if is_covering else rng.sample(sorted(case.body), min(len(case.body), rng.randint(1, 4)))
        case.body = example | {name: case.body[name] for name in names}
        if "max_tokens" in example or "input" in example:
            case.body.setdefault("stream", rng.random() < 0.3)
    if "response_id" in (case.path_parameters or {}) and stored_ids and rng.random() < 0.5:
        case.path_parameters["response_id"] = stored_ids[-1]
    return case


def _changed(case):
    """The coverage phase varies one field of a body at a time."""
    last, last_bodies[case.operation.label] = last_bodies.get(case.operation.label, {}), case.body
    return [name for name, value in case.body.items() if repr(last.get(name)) != repr(value)]


@schemathesis.hook
def before_call(context, case, kwargs):
    """An adapter is looked for only in the test's own folder."""
    if isinstance(body := case.body, dict):
        case.body = body | {name: f"{ADAPTERS}/{body[name].replace('..', '')}" for name in _paths_in(body)}


def _paths_in(body):
    return [name for name in PATH_FIELDS if isinstance(body.get(name), str) and not body[name].startswith(ADAPTERS)]


@schemathesis.hook
def after_call(context, case, response):
    statuses[f"{case.operation.label} {response.status_code}"] += 1
    if case.operation.label == "POST /v1/responses" and response.content.startswith(b'{"id":"resp_'):
        stored_ids.append(response.json()["id"])
