"""Checks of the Docker files that need no Docker engine. Run it with `make test-docker`."""

import configparser
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from transformers import AutoConfig

from benchmarks.random_model import build_random_detector
from sharpserve.confidence.answer_scores import Detector
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.profiles.store import save_profile
from sharpserve.engine.startup import load_profile
from sharpserve.server.config import ServerConfig
from tests.support.api_client import COMPLETIONS, ApiClient
from tests.support.grounding import build_grounding_tensors
from tests.support.server_process import start_server_process, wait_until
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.docker

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
DOCKER = ROOT / "docker"
DASHBOARD = json.loads((DOCKER / "grafana/dashboards/sharpserve.json").read_text())
KEY = "a-key-for-this-test"


def read_yaml(name):
    return yaml.safe_load((DOCKER / name).read_text())


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def start_process(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("tiny"), use_real_tokenizer=True)


@pytest.fixture
def profile_directory(model, tmp_path_factory):
    """Its profile has a detector, which `min_confidence` requires."""
    directory = tmp_path_factory.mktemp("profiles")
    profile = load_profile(EngineConfig(model=model, profile_dir=str(directory), kernels=False))
    config = AutoConfig.from_pretrained(model)
    layer_count = len(Detector(config.num_hidden_layers, {}).layers)
    profile.tensors.update(build_random_detector(config.hidden_size, layer_count))
    profile.tensors.update(build_grounding_tensors(config.num_hidden_layers, config.hidden_size))
    save_profile(profile, directory, overwrite=True)
    return directory


@pytest.mark.skipif(not shutil.which("hadolint"), reason="hadolint isn't installed")
def test_hadolint_has_no_warning():
    subprocess.run(["hadolint", "--failure-threshold", "warning", ROOT / "Dockerfile"], check=True)


def load_compose_config(*files, **variables):
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    command = [*program, "--env-file", os.devnull, *(f"--file={file}" for file in files), "config"]
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.home())} | variables
    return yaml.safe_load(subprocess.check_output(command, cwd=ROOT, env=env))


@pytest.mark.parametrize(("target", "override_files"), [("cpu", []), ("cuda", ["docker-compose.gpu.yml"])])
def test_compose_runs_each_target_safely(target, override_files):
    services = load_compose_config("docker-compose.yml", *override_files)["services"]
    server = services["sharpserve"]
    assert server["build"]["target"] == target
    assert ("nvidia" in str(server.get("deploy"))) == (target == "cuda")
    hosts = [port["host_ip"] for service in services.values() for port in service["ports"]]
    assert hosts == ["127.0.0.1"] * 3
    assert int(server["stop_grace_period"].removesuffix("s")) >= ServerConfig().drain_seconds + 5
    assert [volume["target"] for volume in server["volumes"]] == re.findall(r"(?m)^VOLUME (.+)", DOCKERFILE)


def test_the_services_agree_on_addresses_paths_and_the_key():
    config = load_compose_config("docker-compose.yml", SHARPSERVE_API_KEY=KEY)
    server, prometheus, grafana = (
        config["services"][name] for name in ("sharpserve", "prometheus", "grafana")
    )
    [job] = read_yaml("prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"sharpserve:{server['environment']['SHARPSERVE_PORT']}"]}]
    [key_file] = prometheus["configs"]
    assert key_file["target"] == job["authorization"]["credentials_file"]
    assert (
        config["configs"][key_file["source"]]["content"] == server["environment"]["SHARPSERVE_API_KEY"] == KEY
    )

    [source] = read_yaml("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{prometheus['ports'][0]['target']}"
    source_ids = {panel["datasource"]["uid"] for panel in DASHBOARD["panels"] if "targets" in panel}
    assert source_ids == {source["uid"]}
    mounts = {volume["target"]: Path(volume["source"]) for volume in grafana["volumes"]}
    [provider] = read_yaml("grafana/provisioning/dashboards/sharpserve.yml")["providers"]
    settings = configparser.ConfigParser()
    settings.read_string(mounts["/etc/grafana/grafana.ini"].read_text())
    home = Path(settings["dashboards"]["default_home_dashboard_path"])
    assert str(home.parent) == provider["options"]["path"]
    assert (mounts[str(home.parent)] / home.name).exists()
    assert all(path.exists() for path in mounts.values())


def test_the_image_runs_as_a_user_and_copies_only_allowed_files():
    for target in ("cpu", "cuda"):
        [stage] = re.findall(rf"(?ms)^FROM runtime AS {target}$(.*?)(?=^FROM|\Z)", DOCKERFILE)
        assert stage.strip().endswith("USER 10001:10001")
    allowed_paths = re.findall(r"(?m)^!(.+)", (ROOT / ".dockerignore").read_text())
    assert all((ROOT / path).exists() for path in allowed_paths)
    assert set(re.findall(r"(?m)^COPY (\w\S+)", DOCKERFILE)) <= set(allowed_paths)


def run_health_check(port):
    command = [sys.executable, DOCKER / "healthcheck.py"]
    return subprocess.run(command, env=os.environ | {"SHARPSERVE_PORT": str(port)}, check=False).returncode


def test_the_health_check_passes_only_if_the_server_is_up(model):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        assert run_health_check(unused_socket.getsockname()[1]) == 1
    with start_server_process(model, "--api-key", KEY, "--no-kernels", "--kv-cache-tokens", "512") as server:
        assert run_health_check(httpx.URL(server.url).port) == 0


def is_responding(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, timeout=60).is_success


def test_every_alert_fires_on_an_unhealthy_server_and_none_on_a_healthy_one():
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True)


@contextmanager
def start_prometheus(url, directory):
    """The shipped configuration, with this test's address and key, and shorter intervals."""
    config = read_yaml("prometheus/prometheus.yml")
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [url.removeprefix("http://")]}]
    job["authorization"]["credentials_file"] = "key"
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    shutil.copytree(DOCKER / "prometheus", directory, dirs_exist_ok=True)
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    (directory / "key").write_text(KEY)
    address = f"127.0.0.1:{find_free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with (
        start_process(["prometheus", *flags], cwd=directory),
        httpx.Client(base_url=f"http://{address}/api/v1") as http,
    ):
        wait_until(lambda: is_responding(f"http://{address}/-/ready"))
        yield lambda route, **params: http.get(route, params=params).raise_for_status().json()["data"]


def send_mixed_traffic(api):
    """Produces data for every panel: cache hits and misses, preemptions, scores, an abstention, and a 429."""
    for method in ("plain", "activation", "ndad"):
        api.create_chat(decoding=method, max_tokens=8, ignore_eos=True, confidence=True)
    api.create_chat(max_tokens=2, min_confidence=0.99)
    api.create_chat(max_tokens=8, decoding={"method": "grounded", "min_score": 1})
    api.create_chat(max_tokens=8, grounding=True, n=8)
    api.create_completion("Crowded", n=8, max_tokens=70, ignore_eos=True, decoding="plain")
    with api.sdk.completions.create(model=api.model, prompt="Many", n=128, stream=True):
        assert api.post(COMPLETIONS, prompt="One too many").status_code == 429
    wait_until(lambda: api.post(COMPLETIONS, prompt="Room again", max_tokens=1).is_success)


def test_every_query_and_rule_has_data_on_a_live_server(model, profile_directory, tmp_path):
    flags = ("--api-key", KEY, "--no-kernels", "--kv-cache-tokens", "512", "--max-queue-length", "8")
    with (
        start_server_process(
            model, *flags, "--drain-seconds", "600", "--profile-dir", profile_directory
        ) as server,
        closing(ApiClient(server.url, model)) as api,
        start_prometheus(server.url, tmp_path) as query_api,
    ):
        api.http.headers["authorization"], api.sdk.api_key = f"Bearer {KEY}", KEY

        def query_values(query):
            results = query_api("/query", query=query.replace("$__rate_interval", "5m"))["result"]
            return [float(series["value"][1]) for series in results]

        def wait_for_scrapes(count):
            [scrape_count] = query_values("sum_over_time(up[1h])") or [0]
            wait_until(lambda: query_values(f"sum_over_time(up[1h]) >= {scrape_count + count}"))

        for _ in range(2):  # A rate needs a series to grow after it was first seen.
            wait_for_scrapes(1)
            send_mixed_traffic(api)
        # A server that is draining returns 503. These requests keep it draining, and fill its gauges.
        with api.sdk.completions.create(model=model, prompt=["Long"] * 8, n=128, max_tokens=200, stream=True):
            server.process.terminate()
            for _ in range(2):
                wait_until(lambda: api.http.get("/health").status_code == 503)
                wait_for_scrapes(2)
            panels = {
                (panel["title"], target["legendFormat"]): query_values(target["expr"])
                for panel in DASHBOARD["panels"]
                for target in panel.get("targets", [])
            }
            rules = {rule["name"]: rule for group in query_api("/rules")["groups"] for rule in group["rules"]}
            rule_values = {
                name: query_values(re.sub(r" [<>] \S+$", "", rule["query"])) for name, rule in rules.items()
            }

        assert len(panels) > 30
        for name, results in (panels | rule_values).items():
            assert results, name
            assert all(map(math.isfinite, results)), name
        zero_series = {name for name, results in (panels | rule_values).items() if not any(results)}
        assert zero_series - {("Fullness", "KV, reusable")} == {"SharpserveRequestsFail"}
        assert [rule["health"] for rule in rules.values()] == ["ok"] * 7
        assert rules["SharpserveDown"]["state"] == "inactive"
        server.process.kill()
        wait_until(lambda: query_values('ALERTS{alertname="SharpserveDown"}'))
