"""A Ray cluster of two nodes on loopback. It prints its address, and runs until its stdin is closed."""

import sys

from sharpserve.cluster.isolation import isolate_local_ray

if __name__ == "__main__":
    isolate_local_ray()
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
