"""`sharpserve serve --replicas` on real Ray clusters. Run it with `make test-ray`."""

import ipaddress
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import openai
import psutil
import pytest
import torch

from sharpserve.cluster.service import REPLICA_FAILED_MESSAGE
from sharpserve.decoding.methods.iti import PROBE_ACCURACY_KEY, TRUTH_SHIFTS_KEY
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.profiles.store import save_profile
from sharpserve.engine.startup import load_profile
from tests.deploy.ray_cluster import create_ray_environment, find_descendants, start_two_nodes
from tests.support.api_client import CHAT, COMPLETIONS, GENERAL_METHODS, TOOLS, ApiClient, build_user_messages
from tests.support.server_process import is_idle, start_server_process, sum_metric, wait_until
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.ray

BATCH_SIZE = 8
ENGINE_FLAGS = ("--no-kernels", "--max-num-seqs", str(BATCH_SIZE), "--kv-cache-tokens", "65536")
REPLICA_TITLE = "ServeReplica"
LONG_OUTPUT = {"max_tokens": 16000, "ignore_eos": True}
SECRET = "the heron sleeps at noon"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    return save_tiny_model("llama", directory, use_real_tokenizer=True, max_position_embeddings=16384)


@pytest.fixture(scope="module")
def profile_directory(model, tmp_path_factory):
    """A directory whose profile has ITI tensors, which a replica can't measure itself."""
    directory = tmp_path_factory.mktemp("profiles")
    config = EngineConfig(model=model, profile_dir=str(directory), kernels=False)
    profile = load_profile(config)
    profile.tensors.update(
        {PROBE_ACCURACY_KEY: torch.rand(4, 4), TRUTH_SHIFTS_KEY: 0.01 * torch.randn(4, 4, 64)}
    )
    save_profile(profile, directory, overwrite=True)
    return directory


@contextmanager
def start_api(model, *flags, env=None):
    with (
        start_server_process(model, *ENGINE_FLAGS, *flags, env=env) as server,
        closing(ApiClient(server.url, model, server=server)) as api,
    ):
        try:
            yield api
        finally:
            print(server.log)  # pytest shows it if something failed.


def count_live_replicas(api):
    return sum_metric(api.read_metrics(), "replicas")


def open_long_stream(api, prompt):
    """Returns after the first chunk. The stream lasts longer than any test."""
    stream = api.sdk.completions.create(
        model=api.model, prompt=prompt, max_tokens=16000, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    return stream


def count_unroutable_attempts():
    """The number of attempts to reach an address outside this network namespace."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


@pytest.fixture(scope="class")
def cluster():
    with create_ray_environment() as env, start_two_nodes(env) as (owner, address):
        yield owner, env, ("--ray-address", address)


@pytest.fixture(scope="class")
def api(model, profile_directory, cluster, tmp_path_factory):
    _, env, address = cluster
    profiles = shutil.copytree(profile_directory, tmp_path_factory.mktemp("api") / "profiles")
    with start_api(model, "--replicas", "2", "--profile-dir", profiles, *address, env=env) as api:
        shutil.rmtree(profiles)  # New replicas can now get the profile only from the API's process.
        yield api


class TestOnTwoNodes:
    def test_each_node_has_a_replica(self, api, cluster):
        raylets = [replica.parent() for replica in find_descendants(cluster[0], REPLICA_TITLE)]
        assert [raylet.name() for raylet in raylets] == ["raylet", "raylet"]
        assert raylets[0] != raylets[1]
        assert count_live_replicas(api) == 2
        assert sum_metric(api.read_metrics(), "kv_pages_capacity") == 2 * 65536 / 32

    def test_outputs_match_a_server_without_ray(self, api, model, profile_directory):
        schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
        cases = [
            *({"decoding": method} for method in (*GENERAL_METHODS, "iti")),
            {"temperature": 1, "seed": 3, "n": 3},
            {"response_format": schema},
            {"tools": TOOLS, "tool_choice": "required", "max_tokens": 60, "parallel_tool_calls": False},
            {"tools": TOOLS},
        ]

        def get_outputs(server, case):
            response = server.create_chat(**{"max_tokens": 8, "temperature": 0} | case)
            return [
                (choice.message.content, [call.function for call in choice.message.tool_calls or []])
                for choice in response.choices
            ]

        def get_scores(server):
            body = {"prompt": "One two three", "max_tokens": 2, "temperature": 0, "confidence": True}
            [choice] = server.post_json(COMPLETIONS, echo=True, logprobs=2, **body)["choices"]
            return [*choice["logprobs"]["token_logprobs"][1:], math.log(choice["confidence"]["score"])]

        with start_api(model, "--profile-dir", profile_directory) as local_api:
            for case in cases:
                assert get_outputs(api, case) == get_outputs(local_api, case), case
            actual, expected = (get_scores(server) for server in (api, local_api))
        assert actual == pytest.approx(expected, abs=1e-4)
        assert json.loads(get_outputs(api, {"response_format": schema})[0][0]) in ("yes", "no")

    def test_each_turn_reaches_the_replica_that_holds_its_conversation(self, api):
        system = {"role": "system", "content": "Answer every question with great care. " * 20}

        def run_conversation(topic):
            messages, previous_length = [system], 0
            for turn in range(4):
                messages += build_user_messages(f"{topic} is the topic, and this is question {turn}.")
                response = api.create_chat(messages=messages, max_tokens=4, decoding="plain")
                assert response.usage.prompt_tokens_details.cached_tokens >= previous_length - 1
                previous_length = response.usage.prompt_tokens
                messages.append({"role": "assistant", "content": "Quite so."})

        # A full batch on one replica routes the next request to the other. Both cache the system prompt.
        body = {"messages": [system, *build_user_messages("Hello")], "decoding": "plain"}
        with api.send_without_reading(CHAT, **body, **LONG_OUTPUT, n=BATCH_SIZE):
            wait_until(lambda: sum_metric(api.read_metrics(), "requests_running") == BATCH_SIZE)
            api.create_chat(**body, max_tokens=1)
        wait_until(lambda: is_idle(api.url))
        for topic in range(8):
            run_conversation(topic)

    def test_an_overloaded_replica_is_skipped(self, api):
        prompt = "A prompt that one replica holds. " * 10

        def count_cached_tokens():
            return api.create_completion(prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens

        assert (count_cached_tokens() > 0, count_cached_tokens() > 0) == (False, True)
        with ExitStack() as streams:
            for _ in range(3):
                streams.enter_context(open_long_stream(api, prompt))
            assert count_cached_tokens() == 0

    def test_choices_beyond_the_capacity_are_queued_and_counted(self, api):
        wait_until(lambda: is_idle(api.url))
        before = api.read_metrics()
        response = api.create_completion("Count", n=5 * BATCH_SIZE, max_tokens=5, ignore_eos=True)
        after = api.read_metrics()
        assert response.usage.completion_tokens == 25 * BATCH_SIZE
        assert (
            sum_metric(after, "generated_tokens_total") - sum_metric(before, "generated_tokens_total")
            == 25 * BATCH_SIZE
        )

    def test_messages_too_large_for_a_call_pass_through_rays_object_store(self, api):
        for _ in range(3):
            response = api.post_json(COMPLETIONS, prompt=[700] * 600, echo=True, logprobs=20, max_tokens=1)
            assert len(response["choices"][0]["logprobs"]["top_logprobs"]) == 601

    def test_a_stored_response_is_continued_on_either_replica(self, api):
        first = api.create_response("Hello", max_output_tokens=16)
        for salt in "abcdefgh":  # A new salt shares no prefix, so the replica is random.
            second = api.create_response(
                "More", previous_response_id=first.id, max_output_tokens=16, cache_salt=salt
            )
            assert second.usage.input_tokens > first.usage.input_tokens
        assert api.http.get(f"/v1/responses/{first.id}").json()["id"] == first.id

    def test_a_disconnect_frees_the_replica_and_the_queue(self, api):
        with api.send_without_reading(COMPLETIONS, prompt=[SECRET] * 3, n=BATCH_SIZE, **LONG_OUTPUT):
            wait_until(lambda: sum_metric(api.read_metrics(), "requests_running") == 2 * BATCH_SIZE)
            assert sum_metric(api.read_metrics(), "requests_waiting") == BATCH_SIZE
            assert sum_metric(api.read_metrics(), "kv_pages_used") > 0
        wait_until(lambda: is_idle(api.url), timeout=10)  # The replicas themselves report `kv_pages_used`.

    def test_a_killed_replica_fails_only_its_own_requests_and_restarts(self, api, cluster):
        failures, stop_reading = [], threading.Event()

        def read_stream(stream):
            with stream:
                try:
                    next(chunk for chunk in stream if stop_reading.is_set())
                except openai.APIError as error:
                    failures.append(error.body)

        streams = [open_long_stream(api, f"{index} {SECRET}") for index in range(6)]
        with ThreadPoolExecutor(6) as pool:
            readers = [pool.submit(read_stream, stream) for stream in streams]
            try:
                find_descendants(cluster[0], REPLICA_TITLE)[0].kill()
                responses = [api.create_completion(f"Meanwhile {index}", max_tokens=2) for index in range(6)]
                wait_until(lambda: len(failures) >= 3 and count_live_replicas(api) == 1)
            finally:
                stop_reading.set()
        assert [reader.exception() for reader in readers] == [None] * 6
        failure = {
            "message": REPLICA_FAILED_MESSAGE,
            "type": "server_error",
            "param": None,
            "code": "engine_error",
        }
        assert failures == [failure] * 3
        assert all(response.usage.completion_tokens for response in responses)

        wait_until(lambda: count_live_replicas(api) == 2, timeout=120)
        # Each prompt's choices fill one replica.
        response = api.create_completion(
            ["Hello"] * 2, decoding="iti", n=BATCH_SIZE, max_tokens=4, temperature=0
        )
        assert len({choice.text for choice in response.choices}) == 1

    def test_the_server_returns_503_while_no_replica_is_up(self, api, cluster):
        for replica in find_descendants(cluster[0], REPLICA_TITLE):
            replica.kill()
        wait_until(lambda: api.http.get("/health").status_code == 503)
        assert api.post(CHAT, messages=build_user_messages("Hello")).status_code == 503
        wait_until(lambda: api.http.get("/health").status_code == 200, timeout=120)
        assert api.create_chat(max_tokens=1).usage.completion_tokens == 1

    def test_no_log_has_a_prompt(self, api, cluster):
        api.create_chat(SECRET, max_tokens=1)
        logs = [path for path in Path(cluster[1]["RAY_TMPDIR"]).rglob("*") if path.is_file()]
        content = b"".join(path.read_bytes() for path in [*logs, api.server.log_file])
        assert b"KV cache" in content  # The replicas' own lines are among them.
        assert SECRET.encode() not in content
        assert str(api.tokenize_text(f" {SECRET}")[1:])[1:-1].encode() not in content

    def test_the_server_survives_a_node_failure(self, api, cluster):
        wait_until(lambda: count_live_replicas(api) == 2, timeout=120)
        raylets = [replica.parent() for replica in find_descendants(cluster[0], REPLICA_TITLE)]
        second = max(raylets, key=psutil.Process.create_time)
        for process in (*find_descendants(second), second):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        response = api.create_completion(["Go on"] * 2, n=BATCH_SIZE, max_tokens=2, ignore_eos=True)
        assert response.usage.completion_tokens == 4 * BATCH_SIZE
        wait_until(lambda: count_live_replicas(api) == 1, timeout=120)

    def test_replicas_exit_when_the_server_is_killed(self, api, cluster):
        assert find_descendants(cluster[0], REPLICA_TITLE)
        api.server.process.kill()
        wait_until(lambda: not find_descendants(cluster[0], REPLICA_TITLE), timeout=120)

    def test_a_replica_that_cannot_start_is_a_one_line_error(self, model, cluster):
        _, env, address = cluster
        line = get_startup_error(model, "--replicas", "1", "--max-model-len", "99999", *address, env=env)
        assert line.startswith("error: --max-model-len can be at most 16384")


def get_startup_error(*arguments, env):
    command = [sys.executable, "-m", "sharpserve", "serve", "--port", "0", "--log-level", "error", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env, check=False)
    assert result.returncode == 1, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


@pytest.fixture
def default_environment():
    """Without the variables that isolate Ray, since the server must set them itself."""
    with create_ray_environment() as env:
        preserved_names = ("RAY_TMPDIR", "RAY_USAGE_STATS_ENABLED")
        yield {
            name: value
            for name, value in env.items()
            if name in preserved_names or not name.startswith("RAY_")
        }


def test_a_local_ray_is_isolated_scales_up_and_stops_with_the_server(model, default_environment):
    flags = ("--replicas", "1", "--max-replicas", "2", "--replica-cpus", "0.5", "--drain-seconds", "0")
    with start_api(model, *flags, env=default_environment) as api:
        server = api.server.process
        assert count_live_replicas(api) == 1
        with api.send_without_reading(COMPLETIONS, prompt=["Hi"] * 16, **LONG_OUTPUT):
            wait_until(lambda: count_live_replicas(api) == 2, timeout=180)
            wait_until(lambda: sum_metric(api.read_metrics(), "requests_running") == 16)

        hosts = [
            connection.laddr.ip
            for connection in psutil.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        addresses = [ipaddress.ip_address(host.removeprefix("::ffff:")) for host in hosts]
        assert len(addresses) > 5
        assert all(address.is_loopback for address in addresses), hosts
        assert not find_descendants(server, "dashboard.py")
        assert count_unroutable_attempts() == 0

        child_processes, stream = find_descendants(server), open_long_stream(api, "Hello")
        os.kill(server.pid, signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.wait(60) == 0
        assert "Traceback" not in api.server.log
        wait_until(lambda: not any(map(psutil.Process.is_running, child_processes)))


def test_an_address_without_a_cluster_is_a_one_line_error(model):
    with create_ray_environment() as env, socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        line = get_startup_error(
            model, "--replicas", "1", "--ray-address", f"127.0.0.1:{unused_socket.getsockname()[1]}", env=env
        )
    assert "Check --ray-address" in line


def test_more_replicas_than_the_local_capacity_is_a_one_line_error(model, default_environment):
    line = get_startup_error(model, "--replicas", "1", "--replica-gpus", "99", env=default_environment)
    assert line.startswith("error: Ray has capacity for 0 replicas")
