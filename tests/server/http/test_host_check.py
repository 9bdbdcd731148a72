"""A web page can't reach a local server through DNS rebinding."""

import pytest

from tests.support.api_client import (
    parse_error,
)


def get_status(client, host):
    return client.http.get("/v1/models", headers={"host": host, "authorization": "Bearer key"}).status_code


def test_a_loopback_server_without_a_key_accepts_only_local_names(scripted_client):
    for host in (
        "LocalHost:1",
        "localhost.",
        "a.localhost",
        "127.0.0.1",
        "[::1]:8000",
        "host.docker.internal:80",
    ):
        assert get_status(scripted_client, host) == 200
    for host in ("page.test", "localhost.page.test:80", "127.0.0.1.page.test", "localhost:1@page.test", ""):
        assert get_status(scripted_client, host) == 403
    for path in ("/", "/health", "/metrics"):
        error = parse_error(scripted_client.http.get(path, headers={"host": "page.test"}), 403)
        assert "--allowed-hosts" in error["message"]


@pytest.mark.parametrize(
    ("settings", "expected_statuses"),
    [
        ({"host": "localhost"}, [403, 403]),
        ({"allowed_hosts": "proxy.test, Sharpserve:80,"}, [200, 403]),
        ({"allowed_hosts": "*"}, [200, 200]),
        ({"api_key": "key", "allowed_hosts": "sharpserve"}, [200, 200]),
        ({"host": "0.0.0.0"}, [200, 200]),
        ({"host": "0.0.0.0", "allowed_hosts": "sharpserve,"}, [200, 403]),
    ],
)
def test_other_hosts_are_allowed_by_the_flag_a_key_or_a_public_address(
    start_server, settings, expected_statuses
):
    client = start_server(**settings)
    assert [get_status(client, host) for host in ("sharpserve:8000", "page.test")] == expected_statuses
