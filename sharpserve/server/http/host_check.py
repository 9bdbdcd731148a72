"""Rejects unknown Host headers, with which a web page could reach a local server through DNS rebinding."""

import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sharpserve.server.config import ServerConfig
from sharpserve.server.errors import ApiError
from sharpserve.server.http.responses import build_error_response

# Public DNS can't serve these. Containers reach their host by the last two.
_LOCAL_NAMES = frozenset({"localhost", "host.docker.internal", "host.containers.internal"})
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(?::\d*)?")


def get_allowed_hosts(config: ServerConfig) -> frozenset[str] | None:
    """None if any name is allowed. A page has no API key, and a public server's names are unknown."""
    listed_names = {_parse_host(entry.strip()) for entry in (config.allowed_hosts or "").split(",")} - {""}
    if config.api_key or "*" in listed_names or not (listed_names or _is_loopback(config.host)):
        return None
    return _LOCAL_NAMES | listed_names | {_parse_host(config.host)}


class HostCheckMiddleware:
    def __init__(self, app: ASGIApp, allowed_hosts: frozenset[str]) -> None:
        self._app = app
        self._allowed_hosts = allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A browser always sends the header.
        name = _parse_host(Headers(scope=scope).get("host", "localhost"))
        if name in self._allowed_hosts or name.endswith(".localhost") or _is_ip_address(name):
            await self._app(scope, receive, send)
            return
        message = (
            f"The Host header names {name[:200]!r}, which isn't an allowed host. "
            "Add the name to --allowed-hosts, or set --api-key."
        )
        await build_error_response(ApiError(403, message, code="host_not_allowed"))(scope, receive, send)


def _parse_host(authority: str) -> str:
    """The name without its port, in canonical form."""
    match = _HOST_AND_PORT.fullmatch(authority)
    return (match[1] if match else authority).lower().removesuffix(".")


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _is_loopback(host: str) -> bool:
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in socket.getaddrinfo(host, None))
