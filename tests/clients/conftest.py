import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.support.server_process import SMOLLM, SMOLLM3, start_server_process

SERVER_PYTHON = Path(__file__).parents[2] / ".venv/bin/python"
# No telemetry and no remote look-ups.
OFFLINE_ENV = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
_SERVER_ENV = os.environ.copy()  # The server may still have to download its model.


def pytest_configure(config):
    if config.rootpath == Path(__file__).parent:  # The main suite loads this file too, and finds no tests.
        os.environ.update(OFFLINE_ENV)


def _serve_model(model, *flags):
    with start_server_process(
        model, *flags, "--max-model-len", "1024", python=SERVER_PYTHON, env=_SERVER_ENV
    ) as server:
        yield server
        assert " ERROR " not in server.log


@pytest.fixture(scope="session")
def server():
    yield from _serve_model(SMOLLM, "--dtype", "float32")


@pytest.fixture(scope="module")
def smollm3_server():
    yield from _serve_model(SMOLLM3, "--device", "cpu", "--quantization", "int8")


@pytest.fixture
def server_python():
    return SERVER_PYTHON


@pytest.fixture
def url(server):
    return server.url


@cache
def _list_methods():
    code = "from tests.support.api_client import GENERAL_METHODS; print(*GENERAL_METHODS)"
    return subprocess.check_output(
        [SERVER_PYTHON, "-c", code], text=True, cwd=SERVER_PYTHON.parents[2]
    ).split()


def pytest_generate_tests(metafunc):
    """A test with a `model` parameter runs once for each method that accepts any prompt."""
    if "model" in metafunc.fixturenames:
        metafunc.parametrize(
            "model", [f"{SMOLLM}:{method}" for method in _list_methods()], ids=_list_methods()
        )
