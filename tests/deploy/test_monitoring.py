"""Prometheus's files against promtool. test_cluster.py holds the queries against a real server."""

import pytest

from tests.deploy.tools import DEPLOY, alert_rules, run

pytestmark = pytest.mark.cluster


def test_promtool_takes_the_configuration_and_the_rules():
    assert f"{len(alert_rules())} rules found" in run(
        "promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml"
    )


def test_each_alert_fires_when_it_should():
    run("promtool", "test", "rules", cases := DEPLOY / "prometheus/alerts_test.yml")
    assert all(rule["alert"] in cases.read_text() for rule in alert_rules())
