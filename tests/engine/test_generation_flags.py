"""--generation-config, --override-generation-config, --seed, --chat-template and --download-dir."""

import json
import shutil

import pytest
from huggingface_hub import constants as hub_constants

from sharpserve import LLM
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.sampling_defaults import SamplingDefaults, load_generation_settings
from sharpserve.errors import StartupError
from tests.support.hf_comparison import build_unprofiled_engine
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model("gpt2", tmp_path_factory.mktemp("tiny"), num_hidden_layers=2)


@pytest.mark.parametrize(
    ("generation_config", "expected", "max_new_tokens"),
    [
        ("auto", {"temperature": 0.6}, None),
        ("vllm", {}, None),
        ({"min_p": 0.1, "max_new_tokens": 7}, {"min_p": 0.1}, 7),
    ],
)
def test_overrides_apply_to_the_selected_generation_config(
    tmp_path, generation_config, expected, max_new_tokens
):
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps({"temperature": 0.6, "top_k": 20, "top_p": 0.5, "max_new_tokens": 9}))
    overrides = {"top_k": 5, "top_p": None}
    config = EngineConfig(generation_config=generation_config, override_generation_config=overrides)
    settings = load_generation_settings(config, path)
    assert settings.sampling_defaults == SamplingDefaults(top_k=5, **expected)
    assert settings.max_new_tokens == max_new_tokens


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"override_generation_config": {"top_p": 2}}, "top_p in --override-generation-config"),
        ({"override_generation_config": {"num_beams": 2}}, "can't set num_beams. Its keys are: temperature"),
        ({"generation_config": {"top_p": 2}}, "top_p in --generation-config"),
        ({"chat_template": "\n{% if %}"}, "--chat-template has a syntax error in line 2"),
    ],
)
def test_an_invalid_value_is_rejected_without_the_weights(model_directory, tmp_path, settings, message):
    shutil.copytree(model_directory, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(StartupError, match=message):
        Checkpoint(EngineConfig(model=str(tmp_path / "model"), **settings))


def test_every_file_is_read_from_download_dir(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    commit = "0" * 40
    shutil.copytree(model_directory, tmp_path / "models--org--name" / "snapshots" / commit)
    checkpoint = Checkpoint(EngineConfig(model="org/name", revision=commit, download_dir=str(tmp_path)))
    assert checkpoint.fingerprint == Checkpoint(EngineConfig(model=model_directory)).fingerprint
    assert checkpoint.load_hf_model().config.num_hidden_layers == 2


@pytest.fixture
def start_llm(model_directory, monkeypatch):
    def build_engine(config):
        return build_unprofiled_engine(
            config.model, **config.model_dump(exclude={"model"}, exclude_unset=True)
        )

    monkeypatch.setattr("sharpserve.offline.runner.build_engine", build_engine)
    monkeypatch.setattr("sharpserve.offline.runner.gc.collect", lambda: None)  # It is slow.
    return lambda **flags: LLM(model_directory, kernels=False, decoding="plain", **flags)


@pytest.mark.slow
def test_seed_repeats_a_run_without_repeating_its_samples(start_llm):
    def sample_texts(seed):
        with start_llm(seed=seed) as llm:
            results = llm.complete(["a", "a", {"prompt": "a", "seed": 5}], max_tokens=12, ignore_eos=True)
            return [result.choices[0].text for result in results]

    first, repeated, other = map(sample_texts, (0, 0, 1))
    assert first == repeated
    assert len({*first[:2], *other[:2]}) == 4
    assert first[2] == other[2]


@pytest.mark.slow
def test_the_template_the_token_limit_and_eos_reach_requests(start_llm, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text("{% for message in messages %}[{{ message.content }}]{% endfor %}")
    overrides = {"max_new_tokens": 4, "eos_token_id": [40], "temperature": 0}
    with start_llm(chat_template=path, override_generation_config=overrides) as llm:
        requests = [
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": limit} for limit in (None, 9, 2)
        ]
        results = llm.chat(requests, ignore_eos=True)
        assert [result.usage.completion_tokens for result in results] == [4, 4, 2]
        assert results[0].usage.prompt_tokens == len("[Hi]")
        [result] = llm.complete(["a"], logit_bias={"40": 100})
        assert (result.choices[0].finish_reason, result.usage.completion_tokens) == ("stop", 1)
