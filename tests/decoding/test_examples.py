"""The custom method in examples/, through the offline API and through the server."""

import runpy
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.server_process import read_metrics, start_server_process, sum_metric
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
MESSAGES = [{"role": "user", "content": "Who wrote Emma?"}]
MAX_TOKENS = 16


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return save_tiny_model("olmo2", tmp_path_factory.mktemp("model"), use_real_tokenizer=True)


@pytest.fixture(scope="module")
def expected_texts(model_path):
    """The greedy output for each `weight`, computed with transformers alone."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model_path),
        AutoTokenizer.from_pretrained(model_path),
    )
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)

    @torch.inference_mode()
    def generate_text(weight):
        tokens = []
        for _ in range(MAX_TOKENS):
            output = model(torch.tensor([prompt + tokens]), output_hidden_states=True, logits_to_keep=1)
            states = torch.stack([states[0, -1] for states in output.hidden_states[-3:-1]])
            layer_logits = model.lm_head(model.model.norm(states)).mean(0)
            tokens.append(int(((1 - weight) * output.logits[0, -1] + weight * layer_logits).argmax()))
        return tokenizer.decode(tokens)

    texts = {weight: generate_text(weight) for weight in (0, 0.3, 0.6)}
    assert len(set(texts.values())) == 3
    return texts


def test_offline_example_matches_transformers(model_path, expected_texts, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path)
    monkeypatch.setattr(sys, "argv", ["custom_method.py", model_path])
    runpy.run_path(str(EXAMPLES_DIRECTORY / "custom_method.py"), run_name="__main__")
    for line, expected in zip(capsys.readouterr().out.splitlines(), expected_texts.values(), strict=True):
        assert line.endswith(f": {expected!r}")


def test_custom_method_is_served_by_an_engine_process(model_path, expected_texts):
    flags = ["--engine-process", "--decoding", "layer_ensemble"]
    entry_point = [str(EXAMPLES_DIRECTORY / "serve_custom_method.py")]
    with (
        start_server_process(model_path, *flags, entry_point=entry_point) as server,
        httpx.Client(base_url=f"{server.url}/v1", timeout=120, trust_env=False) as client,
    ):
        name = f"{model_path}:layer_ensemble"
        assert name in [model["id"] for model in client.get("/models").json()["data"]]
        for weight, fields in ((0.3, {"model": name}), (0.6, {"decoding": {"weight": 0.6}})):
            body = {"messages": MESSAGES, "temperature": 0, "max_tokens": MAX_TOKENS} | fields
            [choice] = client.post("/chat/completions", json=body).json()["choices"]
            assert choice["message"]["content"] == expected_texts[weight]
        assert sum_metric(read_metrics(server.url), "requests_running", 'method="layer_ensemble"') == 0


def test_engine_process_rejects_a_class_defined_in_main(tmp_path):
    definition = (EXAMPLES_DIRECTORY / "custom_method.py").read_text().partition("def main(")[0]
    script = f"{definition}\nfrom sharpserve.cli import app\napp()"
    command = [sys.executable, "-c", script, "serve", str(tmp_path), "--port", "0", "--engine-process"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    assert "__main__.LayerEnsemble. Move the class to the top level of a module" in result.stderr
    assert "Traceback" not in result.stderr
