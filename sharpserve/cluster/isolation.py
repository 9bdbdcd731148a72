"""Restricts a locally started Ray to loopback. Any client that can reach Ray can run code through it.

Two of these steps replace private functions, since Ray has no setting for them. `make test-ray` checks
their effect.
"""

import ipaddress
import os
import secrets
from typing import Any


def isolate_local_ray() -> None:
    """Call it before Ray is imported, which is when Ray reads these variables."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this makes loopback the node's address.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",  # Excludes this machine's other users.
    )
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))

    from ray._private.node import Node

    # With the dashboard and reporting both off, this server still starts, and probes for cloud metadata.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def isolate_replica() -> None:
    """Once built, a replica opens a gRPC port on every interface, even if its node is on loopback."""
    import ray
    from ray.serve._private import replica

    module: Any = replica
    add_port = module.add_port_to_grpc_server
    host = ipaddress.ip_address(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
    if host.is_loopback:
        address = f"[{host}]:0" if host.version == 6 else f"{host}:0"
        module.add_port_to_grpc_server = lambda server, _: add_port(server, address)
