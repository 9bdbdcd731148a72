"""`--engine-process`: its default, and the lifecycle of the child process."""

import signal
from contextlib import closing

import psutil
import pytest
import torch

from sharpserve.engine.config import EngineConfig
from sharpserve.server.config import ServerConfig
from sharpserve.server.launch import needs_engine_process
from tests.support.api_client import TOOLS, ApiClient
from tests.support.server_process import start_server_process, wait_until

FLAGS = ("--engine-process", "--no-kernels", "--kv-cache-tokens", "2048")


@pytest.mark.parametrize(
    ("settings", "device", "has_cuda", "expected"),
    [
        ({}, "auto", True, True),
        ({}, "auto", False, False),
        ({}, "cuda:1", True, True),
        ({}, "cpu", True, False),
        ({"engine_process": False}, "cuda", True, False),
        ({"engine_process": True}, "cpu", False, True),
        ({"replicas": 2}, "cuda", True, False),
    ],
)
def test_the_default_is_a_process_only_on_cuda(monkeypatch, settings, device, has_cuda, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    assert needs_engine_process(ServerConfig(**settings), EngineConfig(device=device)) is expected


def test_signals_to_both_processes_drain_the_server(tiny_model):
    with (
        start_server_process(tiny_model, *FLAGS) as server,
        closing(ApiClient(server.url, tiny_model)) as client,
    ):
        (child,) = psutil.Process(server.process.pid).children()
        assert "Loaded" in server.log  # The child's log line.
        assert client.create_chat(tools=TOOLS, tool_choice="required").choices[0].message.tool_calls
        options = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
        stream = client.sdk.completions.create(model=tiny_model, prompt="a", stream=True, **options)
        next(stream)
        child.send_signal(signal.SIGINT)
        child.send_signal(signal.SIGTERM)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert not child.is_running()
        assert "Traceback" not in server.log
        assert "ERROR" not in server.log


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_child_exits_when_the_server_is_killed(tiny_model):
    with start_server_process(tiny_model, *FLAGS) as server:
        (child,) = psutil.Process(server.process.pid).children()
        server.process.kill()
        assert wait_until(lambda: has_exited(child))
