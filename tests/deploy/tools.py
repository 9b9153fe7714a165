"""The programs that check deploy/, and what its files ask of Prometheus."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def run(*words, **options):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@functools.cache
def program(name):
    """From PATH, or else from conda-forge."""
    prefix = ROOT / ".tools" / name
    if found := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], str(prefix / "bin")])):
        return found
    if not shutil.which("micromamba"):
        pytest.fail(f"{name} is not on PATH: install it, or micromamba to have it fetched", pytrace=False)
    run("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", name)
    return str(prefix / "bin" / name)


def dashboard():
    return json.loads((DEPLOY / "grafana/cypris.json").read_text())


def dashboard_targets():
    """Each query as Grafana sends it, with its legend."""
    return [
        (target["expr"].replace("$__rate_interval", "5m").replace("$model", ".*"), target["legendFormat"])
        for panel in dashboard()["panels"]
        for target in panel["targets"]
    ]


def alert_rules():
    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]
