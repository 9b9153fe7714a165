"""Replicas' addresses, and their shares of the machine."""

import argparse
import os
import shlex
import socket

import pytest

from cypris.admin.model_file import read_upload
from cypris.cli.engine_options import read_replicas
from cypris.cli.flags import read_group
from cypris.cli.parsing import RUN_GROUPS, parse
from cypris.offline.arguments import read_arguments
from cypris.supervisor import shares
from cypris.supervisor.addresses import (
    default_name,
    from_this_machine,
    named_endpoints,
    remove_dead_socket,
    with_fixed_ports,
)
from cypris_proto.config import LinkConfig, ModelConfig, ParallelConfig
from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint

A, B = "tcp://a:1", "ipc:///b,c/e.sock"


def addresses(line):
    arguments = parse(argparse.ArgumentParser(), shlex.split(f"{line} --engine-key {'k' * 16}"), RUN_GROUPS)
    assert arguments.model == "m"
    endpoints = named_endpoints(read_group(arguments, LinkConfig), read_replicas(arguments).data_parallel_size)
    return [endpoint.address for endpoint in endpoints]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"--engine {B} m", [B]),
        (f"--engine {A} --engine={B} --engine {A} m", [A, B]),
        (f"m --engine '{A}, {B}' -dp 2", [A, B]),
        (f"""m --engine '["{A}", "{B}"]'""", [A, B]),
        (f"m --engine {A} -dp none", [A]),
        ("m --engine tcp://[::]:7 -dp 3.0", ["tcp://[::]:7", "tcp://[::]:8", "tcp://[::]:9"]),
        (f"m --engine {B} --data_parallel_size 2", [B, "ipc:///b,c/e-1.sock"]),
    ],
)
def test_the_spellings_of_addresses(line, expected):
    assert addresses(line) == expected


def test_addresses_from_a_file_and_from_the_environment(tmp_path, monkeypatch):
    for text, expected in [(f"engine: {A}", [A]), (f"engine:\n  - {A}\n  - {B}", [A, B])]:
        (file := tmp_path / "c.yaml").write_text(text)
        assert addresses(f"m --config {file}") == expected
    monkeypatch.setenv("CYPRIS_ENGINE", f"{B},{A}")
    assert addresses(f"m --config {file}") == [B, A]


@pytest.mark.parametrize(
    ("words", "cause"),
    [("tcp://a:65535 -dp 2", "port 65536"), ("tcp://a -dp 2", "not tcp://HOST:PORT"), (f"{A} -dp 999", "<= 256")],
)
def test_addresses_that_cannot_be_derived(words, cause):
    with pytest.raises(StartupError, match=cause):
        addresses(f"m --engine {words}")


def test_any_port_on_any_interface_becomes_one_that_can_be_named_and_reached():
    one, two = with_fixed_ports([Endpoint(address) for address in addresses("m --engine tcp://*:* -dp 2")])
    port = int(one.address.removeprefix("tcp://0.0.0.0:"))
    assert one != two and from_this_machine(one).address == f"tcp://127.0.0.1:{port}"
    assert default_name(one) == f"{socket.gethostname()}:{port}"


def test_only_a_socket_that_nobody_listens_on_is_removed(tmp_path):
    endpoint = Endpoint(f"ipc://{(path := tmp_path / 'e')}")
    with socket.create_server(str(path), family=socket.AF_UNIX):
        remove_dead_socket(endpoint)
        assert path.exists()
    remove_dead_socket(endpoint)
    path.write_text("The name is free, and this is no socket.")
    remove_dead_socket(endpoint)
    assert path.exists()


def test_llm_has_restarts_and_one_replica_and_an_upload_sets_neither():
    assert read_arguments({"model": "m", "data_parallel_size": 1, "max_restarts": 2})[-1] == 2
    with pytest.raises(ValueError, match="--data-parallel-size 2 is for a server"):
        read_arguments({"model": "m", "data_parallel_size": 2})
    with pytest.raises(TypeError, match="drain_timeout"):
        read_arguments({"model": "m", "drain_timeout": 1})
    note = read_upload("", b"model: m\ndata_parallel_size: 2\nmax_restarts: 1\nmax_waiting_requests: 1")[1]
    assert "Ignored data_parallel_size, max_restarts, max_waiting_requests" in note


@pytest.fixture
def divide(tmp_path, monkeypatch):
    """On a machine with no card, and with eight cores of two threads each."""
    for name in (*shares.CARD_VARIABLES, "ROCR_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("CPUS", "CGROUP", "AMD_NODES", "RENDER_NODES"):
        monkeypatch.setattr(shares, name, tmp_path)
    monkeypatch.setattr(shares, "_count_nvidia_cards", lambda: 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    for cpu in range(16):
        (topology := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")

    def divide(replicas, device="auto", **parallel):
        return shares.divide_machine(replicas, ModelConfig(model="m", device=device), ParallelConfig(**parallel))

    return divide


@pytest.mark.parametrize(
    ("variable", "listed", "expected"),
    [
        ("CUDA_VISIBLE_DEVICES", "7, 5,GPU-a,MIG-b,0", ("CUDA_VISIBLE_DEVICES", "7,5", "GPU-a,MIG-b")),
        ("HIP_VISIBLE_DEVICES", "4,5,6,7", ("HIP_VISIBLE_DEVICES", "4,5", "6,7")),
        ("ROCR_VISIBLE_DEVICES", "4,5,6,7", ("CUDA_VISIBLE_DEVICES", "0,1", "2,3")),
    ],
)
def test_replicas_divide_the_listed_cards(divide, monkeypatch, variable, listed, expected):
    monkeypatch.setenv(variable, listed)
    assert divide(2, tensor_parallel_size=2) == [({expected[0]: cards}, []) for cards in expected[1:]]
    assert divide(1, tensor_parallel_size=8) == [({}, [])]
    with pytest.raises(StartupError, match=r"--data-parallel-size 3 needs 6 GPUs .* [45]: "):
        divide(3, pipeline_parallel_size=2)


def test_only_the_amd_cards_that_may_be_opened_count(divide, tmp_path):
    for node, (simds, minor) in enumerate([(0, 0), (304, 128), (304, 129), (304, 130)]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(f"simd_count {simds}\ndrm_render_minor {minor}\n")
    for minor in (128, 130):
        (tmp_path / f"renderD{minor}").touch()
    with pytest.raises(StartupError, match="this machine has 2"):
        divide(3)


def test_replicas_divide_whole_cores_within_a_quota(divide, tmp_path, monkeypatch):
    def threads(*arguments, **parallel):
        return [int(share.variables["OMP_NUM_THREADS"]) for share in divide(*arguments, **parallel)]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1,0")
    assert [share.cores for share in divide(3)] == [[0, 8, 1, 9], [2, 10, 3, 11, 4, 12], [5, 13, 6, 14, 7, 15]]
    assert [share.cores for share in divide(16)] == [[core // 2, core // 2 + 8] for core in range(16)]
    assert (threads(3), threads(2, tensor_parallel_size=2)) == ([2, 3, 3], [2, 2])
    (tmp_path / "cpu.max").write_text("400000 100000\n")
    assert (threads(2), threads(5)) == ([2, 2], [1] * 5)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert threads(2) == [7, 7]


def test_replicas_that_cannot_be_placed(divide):
    with pytest.raises(StartupError, match="this machine has 0"):
        divide(2, "cuda")
    with pytest.raises(StartupError, match="does not work with --distributed-executor-backend ray"):
        divide(2, distributed_executor_backend="ray")
