"""The OpenAPI document is valid, and keeps up with the routes and their bodies."""

import json
import subprocess
import sys

import jsonschema
import pytest
from openapi_spec_validator import validate

from cypris.http.app import PUBLIC_PATHS, build_app
from cypris.http.openapi.document import build_document, routes_of
from cypris.http.openapi.operations import GROUPS
from cypris_proto.config import HttpConfig


@pytest.fixture(scope="module")
def app():
    return build_app(None, HttpConfig())


@pytest.fixture(scope="module")
def document(app):
    return json.loads(json.dumps(build_document(app, PUBLIC_PATHS)))


def operations_in(document):
    return {(method.upper(), path): one for path, item in document["paths"].items() for method, one in item.items()}


def faults_of(document, path, body):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    return [error.json_path for error in validator.iter_errors(body)]


def test_it_is_valid(document):
    validate(document)


def test_it_has_every_route_and_no_other(app, document):
    described = {tuple(key.split()) for group in GROUPS.values() for key in group.operations}
    assert operations_in(document).keys() == set(routes_of(app)) == described
    assert ("POST", "/v1/lora/load") in described


def test_only_the_public_routes_need_no_key(document):
    assert {path for (_, path), one in operations_in(document).items() if not one["security"]} == set(PUBLIC_PATHS)


def test_each_example_fits_its_schema(document):
    for (method, path), operation in operations_in(document).items():
        if method == "POST" and not path.endswith("/cancel"):
            assert not faults_of(document, path, operation["requestBody"]["content"]["application/json"]["example"])


@pytest.mark.parametrize(
    ("path", "body", "faults"),
    [
        ("/v1/completions", {"prompt": "a", "top_p": 2}, ["$.top_p"]),
        ("/v1/chat/completions", {"messages": [{"content": "a"}]}, ["$.messages[0]"]),
        ("/v1/messages", {"messages": [{"role": "user"}], "xtc_probability": 2}, ["$.xtc_probability"]),
        ("/v1/responses", {"dry_base": 0}, ["$.dry_base"]),
        ("/api/v1/generate", {"prompt": "a", "rep_pen": "high"}, ["$.rep_pen"]),
    ],
)
def test_each_dialect_has_the_samplers_by_its_own_names(document, path, body, faults):
    assert faults_of(document, path, body) == faults


@pytest.mark.slow
def test_the_start_does_not_wait_for_it():
    code = "import sys; from cypris.http.app import *; build_app(None, HttpConfig()); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if name.startswith("cypris.http.openapi")] == ["cypris.http.openapi"]
