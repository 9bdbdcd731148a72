"""The flags for Ray, and the resources that each replica requests."""

import pytest
from typer.testing import CliRunner

from sharpserve import cli
from sharpserve.cluster.config import ClusterConfig
from sharpserve.cluster.resources import ReplicaResources, choose_resources
from sharpserve.server import launch

CPU_NODES = [{"CPU": 16}, {"CPU": 6}, {}]
GPU_NODES = [{"CPU": 4}, {"CPU": 32, "GPU": 4}]


@pytest.mark.parametrize(
    ("settings", "device", "nodes", "expected", "capacity"),
    [
        ({"replicas": 1}, "auto", CPU_NODES, ReplicaResources(16, 0), 1),
        ({"replicas": 3}, "auto", CPU_NODES, ReplicaResources(6, 0), 3),
        ({"replicas": 1, "max_replicas": 4}, "auto", CPU_NODES, ReplicaResources(5, 0), 4),
        ({"replicas": 30}, "auto", CPU_NODES, ReplicaResources(1, 0), 22),
        ({"replicas": 2, "replica_cpus": 0.1}, "auto", [{"CPU": 3}], ReplicaResources(0.1, 0), 30),
        ({"replicas": 2}, "cuda", CPU_NODES, ReplicaResources(1, 1), 0),
        ({"replicas": 2}, "auto", GPU_NODES, ReplicaResources(1, 1), 4),
        ({"replicas": 2, "replica_gpus": 2}, "auto", GPU_NODES, ReplicaResources(1, 2), 2),
        ({"replicas": 2}, "cpu", GPU_NODES, ReplicaResources(16, 0), 2),
    ],
)
def test_replica_resources_and_cluster_capacity(settings, device, nodes, expected, capacity):
    assert choose_resources(ClusterConfig(**settings), device, nodes) == expected
    assert expected.compute_capacity(nodes) == capacity


def get_startup_error(flags):
    result = CliRunner().invoke(cli.app, ["serve", "--port", "0", *flags.split()])
    assert result.exit_code == 1
    return result.output


@pytest.mark.parametrize(
    ("flags", "expected_prefix"),
    [
        ("--replicas 0", "--replicas: "),
        ("--replicas 0 --max-replicas 2", "--replicas: "),
        ("--ray-address auto", "--ray-address: It needs --replicas."),
        ("--max-replicas 2", "--max-replicas: It needs --replicas."),
        ("--replicas 3 --max-replicas 2", "--max-replicas: It must be at least --replicas."),
        ("--replicas 1 --ray-address ray://127.0.0.1:1", "--ray-address: Ray Client can't stream."),
        ("--replicas 1 --ray-address local", "--ray-address: It must be HOST:PORT, or auto."),
        ("--replicas 1 --replica-cpus 1.5", "--replica-cpus: Above 1"),
    ],
)
def test_the_error_names_an_invalid_flag(monkeypatch, flags, expected_prefix):
    monkeypatch.setattr(launch, "launch_server", lambda *configs: None)  # Ray must never start here.
    assert get_startup_error(flags).startswith(f"error: {expected_prefix}")


def test_the_error_names_the_missing_ray_extra(monkeypatch):
    monkeypatch.setattr(launch, "find_spec", lambda name: None)
    monkeypatch.setattr(launch, "configure_logging", lambda level: None)
    monkeypatch.setattr(launch, "_build_server_state", None)
    assert get_startup_error("--replicas 2").startswith("error: --replicas needs the ray extra")
