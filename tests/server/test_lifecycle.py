"""Starting and stopping: the command line, start-up errors, and the drain."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import openai
import pytest
from typer.testing import CliRunner

from sharpserve import cli
from sharpserve.engine.config import EngineConfig
from sharpserve.server import launch
from sharpserve.server.config import ServerConfig
from tests.support.api_client import COMPLETIONS, ApiClient, parse_error
from tests.support.server_process import start_server_process, wait_until


@pytest.fixture
def parse_arguments(monkeypatch):
    """The settings that `sharpserve serve` would start with."""
    launches = []
    monkeypatch.setattr(launch, "launch_server", lambda *configs: launches.append(configs))

    def parse(*arguments, **env):
        result = CliRunner().invoke(cli.app, ["serve", *arguments], env=env)
        assert result.exit_code == 0, result.output
        return launches[-1]

    return parse


def test_the_defaults_are_loopback_with_no_cors_and_no_remote_code(parse_arguments):
    server, engine = parse_arguments()
    assert (server, engine) == (ServerConfig(), EngineConfig())
    assert (server.host, server.allowed_origins, engine.trust_remote_code) == ("127.0.0.1", None, False)


def test_a_flag_overrides_its_environment_variable(parse_arguments):
    env = {"SHARPSERVE_PORT": "1", "SHARPSERVE_API_KEY": "key", "SHARPSERVE_MODEL": "org/name"}
    server, engine = parse_arguments("--port", "2", "--dtype", "float32", "--no-kernels", **env)
    assert (server.port, server.api_key) == (2, "key")
    assert (engine.model, engine.dtype, engine.kernels) == ("org/name", "float32", False)


@pytest.mark.slow
def test_help_does_not_import_torch():
    code = "import sys, sharpserve.cli; assert not {'torch', 'fastapi'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def run_failing_server(*arguments):
    command = [sys.executable, "-m", "sharpserve", "serve", "--log-level", "error", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.slow
def test_a_port_in_use_is_a_one_line_error():
    with launch.create_listener("127.0.0.1", 0) as listener:
        port = str(listener.getsockname()[1])
        assert run_failing_server("--port", port).startswith(f"error: Port {port} is in use.")


@pytest.mark.slow
@pytest.mark.parametrize("flag", [("--port", "70000"), ("--api-key", ""), ("--max-num-seqs", "0")])
def test_an_invalid_value_is_a_one_line_error_that_names_the_flag(flag):
    assert run_failing_server(*flag).startswith(f"error: {flag[0]}: ")


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--engine-process", "--no-engine-process"])
def test_a_model_that_cannot_be_loaded_is_a_one_line_error(tmp_path, flag):
    assert str(tmp_path) in run_failing_server(str(tmp_path), "--port", "0", flag)


def test_a_drain_rejects_new_requests_and_lets_running_requests_finish(start_server):
    client = start_server(drain_seconds=60)
    client.engine.paused = True
    stream = client.sdk.completions.create(model="scripted", prompt="a", stream=True)
    client.server.request_shutdown()
    assert parse_error(client.post(COMPLETIONS, prompt="a"), 503)["code"] == "draining"
    parse_error(client.http.get("/health"), 503)
    client.engine.resume()
    assert "".join(chunk.choices[0].text for chunk in stream) == client.engine.script


def test_a_request_that_outlasts_the_drain_gets_an_error_event(start_server):
    client = start_server()
    client.engine.paused = True
    stream = client.sdk.completions.create(model="scripted", prompt="a", stream=True)
    client.server.request_shutdown()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert client.engine.aborted_requests == client.engine.requests


def test_sigterm_mid_stream_drains_and_a_second_signal_ends_it(tiny_model):
    env = os.environ | {"SHARPSERVE_DRAIN_SECONDS": "600", "SHARPSERVE_MAX_NUM_SEQS": "1"}
    with (
        start_server_process(tiny_model, env=env) as server,
        closing(ApiClient(server.url, tiny_model)) as client,
    ):
        long_request = {"prompt": ["a"] * 8, "n": 128, "extra_body": {"ignore_eos": True}}
        stream = client.sdk.completions.create(model=tiny_model, stream=True, **long_request)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: client.http.get("/health").status_code == 503)
        parse_error(client.post(COMPLETIONS, prompt="a"), 503)
        assert any(chunk.choices[0].finish_reason for chunk in stream)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_the_status_is_503_while_the_model_loads(scripted_client):
    assert scripted_client.http.head("/health").status_code == 200
    scripted_client.engine.state = "loading"
    assert parse_error(scripted_client.http.get("/health"), 503)["code"] == "loading"
    assert scripted_client.post(COMPLETIONS, prompt="a").headers["retry-after"]
    assert scripted_client.http.get("/metrics").status_code == 200


@pytest.mark.parametrize(
    ("value", "expected_port"), [("tcp://10.0.0.7:81", 8000), ("udp://[::1]:81", 8000), ("81", 81)]
)
def test_the_variables_of_a_kubernetes_service_are_not_settings(monkeypatch, value, expected_port):
    configs = []
    monkeypatch.setattr(launch, "launch_server", lambda config, _: configs.append(config))
    monkeypatch.setenv("SHARPSERVE_PORT", value)
    monkeypatch.setenv("SHARPSERVE_SERVICE_HOST", "10.0.0.7")
    monkeypatch.setenv("SHARPSERVE_PORT_81_TCP", "tcp://10.0.0.7:81")
    assert CliRunner().invoke(cli.app, ["serve"]).exit_code == 0
    assert (configs[0].host, configs[0].port) == ("127.0.0.1", expected_port)
