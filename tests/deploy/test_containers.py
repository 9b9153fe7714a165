"""The Dockerfile, the compose file and the manifests, against their own tools and against Cypris."""

import argparse
import json
import os
import re
import tomllib
from typing import NamedTuple
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml

from cypris import __version__
from cypris.cli import serve
from cypris.cli.main import COMMANDS
from cypris.cli.parsing import run_flags
from cypris.http.app import PUBLIC_PATHS, build_app
from cypris.supervisor import probing
from cypris.supervisor.services import Deployment
from cypris_proto.process import STOP_SECONDS
from tests.deploy.tools import DEPLOY, ROOT, program, run

pytestmark = pytest.mark.cluster
DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
IMAGE, KEY = f"cypris:{__version__}", "k" * 32
IMAGE_VARIABLES = dict(word.split("=") for word in re.search(r"^ENV (.*)", DOCKERFILE, re.MULTILINE)[1].split())
EXIT_SECONDS = 2 * STOP_SECONDS
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


class Pod(NamedTuple):
    labels: dict
    spec: dict


@pytest.fixture
def cypris(monkeypatch):
    """Runs the command up to where it would start or call something. Returns the deployment, or the addresses."""
    reached = []

    def examine(endpoints, **_):
        reached.append([endpoint.address for endpoint in endpoints])
        return [probing.Finding(True, "")] * len(endpoints)

    def command(words, variables):
        ours = {name: value for name, value in (IMAGE_VARIABLES | variables).items() if name.startswith("CYPRIS_")}
        assert ours.keys() <= {name for flag in run_flags() for name in flag.variables}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", ours)
            patch.setattr(serve, "configure_logging", lambda *_: None)
            patch.setattr(Deployment, "run", lambda self: reached.append(self))
            patch.setattr(probing, "examine", examine)
            COMMANDS[words[0]][1](argparse.ArgumentParser(allow_abbrev=False), words[1:])
        return reached.pop()

    return command


def link_of(deployment):
    assert deployment.link.engine_key == KEY
    (address,) = map(urlsplit, deployment.link.addresses)
    return address.hostname, address.port


def assert_probes_itself(cypris, words, variables, engine):
    assert words[0] == "cypris" and cypris(words[1:], variables) == [f"tcp://127.0.0.1:{link_of(engine)[1]}"]


def test_the_image_is_built_from_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    files = {"LICENSE", "constraints.txt", "pyproject.toml", project["project"]["readme"]}
    assert kept == files | {package.split("/")[0] for package in packages}
    assert re.search(r"'\.\[(\w+)\]'", DOCKERFILE)[1] in project["project"]["optional-dependencies"]


def test_compose(cypris, tmp_path):
    given = {"CYPRIS_ENGINE_KEY": KEY, "GRAFANA_PASSWORD": "p", "MODEL": "m", "HOME": str(tmp_path)}
    given["DOCKER_HOST"] = f"unix://{tmp_path}/none"
    words = [program("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
    services = json.loads(run(*words, env=given))["services"]
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+", service["image"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(os.path.exists(each["source"]) for each in service.get("volumes", ()) if each["type"] == "bind")

    engine, frontend = (cypris(services[n]["command"], services[n]["environment"]) for n in ("engine", "frontend"))
    for name, deployment in (("engine", engine), ("frontend", frontend)):
        assert services[name]["image"] == IMAGE
        assert int(services[name]["stop_grace_period"][:-1]) > deployment.service.drain_timeout + EXIT_SECONDS
    assert (link_of(engine), link_of(frontend)) == (("0.0.0.0", 5555), ("engine", 5555))
    assert_probes_itself(
        cypris, services["engine"]["healthcheck"]["test"][1:], services["engine"]["environment"], engine
    )

    assert frontend.http.host == "0.0.0.0" and not frontend.http.api_keys
    assert f"server frontend:{frontend.http.port} " in (DEPLOY / "nginx/frontends.conf").read_text()
    (balancer,) = (port["target"] for port in services["nginx"]["ports"])
    assert f"listen {balancer} " in (DEPLOY / "nginx/listen.conf").read_text()
    assert yaml.safe_load((DEPLOY / "prometheus/targets.yml").read_text()) == [{"targets": [f"nginx:{balancer}"]}]


@pytest.fixture(scope="module", params=["statefulset", "kuberay"])
def manifests(request):
    return list(yaml.safe_load_all(run(program("kustomize"), "build", DEPLOY / "kubernetes" / request.param)))


def pods_of(manifests):
    for manifest in manifests:
        spec = manifest["spec"]
        groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]] if manifest["kind"] == "RayCluster" else [spec]
        for template in (group["template"] for group in groups if "template" in group):
            yield Pod(template.get("metadata", {}).get("labels", {}), template["spec"])


def test_manifests_fit_the_schemas(manifests):
    """Those of a RayCluster's pods, but not its own."""
    pods = [{"apiVersion": "v1", "kind": "Pod", "spec": pod.spec} for pod in pods_of(manifests)]
    for manifest in [each for each in manifests if each["kind"] != "RayCluster"] + pods:
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    for pod in pods_of(manifests):
        assert pod.spec["enableServiceLinks"] is False
        assert {container["image"] for container in pod.spec["containers"]} == {f"registry.example.com/{IMAGE}"}


def behind(manifests, name):
    """The pod and the container that a Service leads to, and the port on either side."""
    (service,) = (each["spec"] for each in manifests if (each["kind"], each["metadata"]["name"]) == ("Service", name))
    (pod,) = (pod for pod in pods_of(manifests) if service["selector"].items() <= pod.labels.items())
    (container,) = (each for each in pod.spec["containers"] if "args" in each)
    (port,) = service["ports"]
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    return pod, container, port["port"], ports[port["targetPort"]]


def variables_of(container):
    return {each["name"]: each.get("value", KEY) for each in container["env"]}


def stop_delay(container):
    return int(container["lifecycle"]["preStop"]["exec"]["command"][1]) if "lifecycle" in container else 0


def test_frontends_in_kubernetes(manifests, cypris):
    pod, container, _, port = behind(manifests, "cypris")
    frontend = cypris(container["args"], variables_of(container))
    assert behind(manifests, "cypris-admin") == behind(manifests, "cypris")
    assert (frontend.http.host, frontend.http.port, frontend.http.api_keys) == ("0.0.0.0", port, (KEY,))
    assert link_of(frontend) == ("cypris-engines", behind(manifests, "cypris-engines")[3])
    needed = stop_delay(container) + frontend.service.drain_timeout + EXIT_SECONDS
    assert pod.spec["terminationGracePeriodSeconds"] > needed
    routes = {getattr(route, "path", None) for route in build_app(None, frontend.http).routes}
    assert {container[probe]["httpGet"]["path"] for probe in PROBES} <= routes & PUBLIC_PATHS


def test_engines_in_kubernetes(manifests, cypris):
    pod, container, _, port = behind(manifests, "cypris-engines")
    engine = cypris(container["args"], variables_of(container))
    assert link_of(engine) == ("0.0.0.0", port)
    for probe in PROBES:
        assert_probes_itself(cypris, container[probe]["exec"]["command"], variables_of(container), engine)

    needed = engine.service.drain_timeout + EXIT_SECONDS
    others = [(pod, each) for pod in pods_of(manifests) for each in pod.spec["containers"] if "args" not in each]
    assert pod.spec["terminationGracePeriodSeconds"] > needed
    assert all(its.spec["terminationGracePeriodSeconds"] > stop_delay(each) > needed for its, each in others)

    groups = [group for each in manifests for group in each["spec"].get("workerGroupSpecs", ())]
    holders = [each for group in groups for each in group["template"]["spec"]["containers"] * group["replicas"]]
    assert (
        sum(each["resources"]["limits"]["nvidia.com/gpu"] for each in holders or [container]) == engine.engine[2].ranks
    )
