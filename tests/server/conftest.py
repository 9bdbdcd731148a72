import copy
from contextlib import ExitStack, closing, contextmanager

import pytest
from transformers import AutoTokenizer

from tests.support.api_client import ApiClient
from tests.support.scripted_engine import ScriptedEngine, serve_in_thread
from tests.support.server_process import SMOLLM, start_server_process, wait_until
from tests.support.tiny_models import save_tiny_model

SLOW_FIXTURES = {"real_client", "start_server", "tiny_model"}


def pytest_itemcollected(item):
    if SLOW_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def real_client():
    """One process for all tests. In float32, so that results don't depend on the batch or the caches."""
    flags = ("--dtype=float32", "--max-model-len=1024", "--kv-cache-tokens=8192", "--max-num-seqs=8")
    with (
        start_server_process(SMOLLM, *flags) as server,
        closing(ApiClient(server.url, SMOLLM, server=server)) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("tiny"), use_real_tokenizer=True)


@contextmanager
def connect_to_new_server(engine, **settings):
    with (
        serve_in_thread(engine, **settings) as (server, url),
        closing(ApiClient(url, "scripted", engine, server)) as client,
    ):
        yield client


@pytest.fixture
def start_server(tokenizer):
    """Starts a server for one test, by default on a scripted engine with SmolLM2's tokenizer."""
    with ExitStack() as stack:

        def start(*, engine=None, template=tokenizer.chat_template, **settings):
            if engine is None and template == tokenizer.chat_template:
                engine = ScriptedEngine(tokenizer)
            elif engine is None:
                engine = ScriptedEngine(copy.copy(tokenizer))
                engine.model.tokenizer.chat_template = template
            return stack.enter_context(connect_to_new_server(engine, **settings))

        yield start


@pytest.fixture(scope="package")
def shared_scripted_client(tokenizer):
    with connect_to_new_server(ScriptedEngine(tokenizer)) as client:
        yield client


@pytest.fixture
def scripted_client(shared_scripted_client):
    """Its engine is reset after each test. Use `start_server` for a shutdown or for fresh metrics."""
    client = shared_scripted_client
    yield client
    # Resume on every poll, since a request can still be on its way to the engine.
    wait_until(lambda: client.engine.resume() or client.server._state.is_idle)
    client.engine.reset()
