import pytest
from transformers import AutoTokenizer

from sharpserve.offline import runner
from tests.support.scripted_engine import ScriptedEngine
from tests.support.tiny_models import SMOLLM, save_tiny_model


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("tiny"), use_real_tokenizer=True)


@pytest.fixture
def scripted_engine(tokenizer, monkeypatch):
    """`LLM` and `batch` get this engine, whichever model they name."""
    engine = ScriptedEngine(tokenizer)
    monkeypatch.setattr(runner, "start_engine", lambda config: engine)
    monkeypatch.setattr(runner.OfflineRunner, "close", lambda self: None)  # Its full collection is slow.
    return engine
