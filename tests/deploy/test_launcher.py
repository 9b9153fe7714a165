"""The parts of `make cluster` that need no cluster."""

import signal
import subprocess
import sys

import pytest

from deploy.cluster.control import stop
from deploy.cluster.plan import find_programs, share_out
from deploy.cluster.processes import Process
from deploy.cluster.state import ClusterError, Service


@pytest.mark.parametrize(
    ("words", "for_engine", "for_frontends"),
    [
        ("m --api-keys a b --max-model-len -1", "m --max-model-len -1", "--api-keys a b"),
        ("m --root_path=/x -tp 2 --log-format json", "m -tp 2 --log-format json", "--root_path=/x --log-format json"),
        ("m --no-allow-credentials --no-enable-lora", "m --no-enable-lora", "--no-allow-credentials"),
        ("m --config c.yaml --engine-name e", "m --config c.yaml --engine-name e", "--config c.yaml"),
    ],
)
def test_each_flag_goes_to_those_that_take_it(words, for_engine, for_frontends):
    assert share_out(words.split()) == (for_engine.split(), for_frontends.split())


def test_a_missing_package_is_named():
    with pytest.raises(ClusterError, match=r"apt-get install no-such-balancer$"):
        find_programs("sh", "no-such-balancer")


def test_a_process_that_only_has_the_recorded_id_is_left_alone():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        real = Process.of(child.pid)
        stop([Service("engine", [], processes=[real._replace(birth=real.birth + "0")])], 0)
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.1)
        stop([Service("engine", [], processes=[real])], 0)
        assert child.poll() == -signal.SIGTERM
