"""The CPUs and GPUs that each replica requests from Ray."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sharpserve.cluster.config import ClusterConfig

NodeResources = Mapping[str, float]  # By Ray's resource names.


@dataclass(frozen=True)
class ReplicaResources:
    cpus: float
    gpus: int

    def compute_capacity(self, nodes: Sequence[NodeResources]) -> int:
        """The number of such replicas that fit on `nodes`."""
        amounts = {name: amount for name, amount in (("CPU", self.cpus), ("GPU", self.gpus)) if amount}
        return sum(
            min(int(round(node.get(name, 0) / amounts[name], 4)) for name in amounts) for node in nodes
        )


def choose_resources(config: ClusterConfig, device: str, nodes: Sequence[NodeResources]) -> ReplicaResources:
    gpus = config.replica_gpus
    if gpus is None:
        gpus = int(any(node.get("GPU") for node in nodes) if device == "auto" else device.startswith("cuda"))
    if config.replica_cpus or gpus:
        return ReplicaResources(config.replica_cpus or 1, gpus)
    for cpus in range(int(max(node.get("CPU", 0) for node in nodes)), 1, -1):
        if ReplicaResources(cpus, 0).compute_capacity(nodes) >= config.replica_limit:
            return ReplicaResources(cpus, 0)
    return ReplicaResources(1, 0)
