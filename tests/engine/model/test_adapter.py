"""A LoRA adapter as the model, against PEFT's own forward pass."""

import json
import shutil
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.errors import StartupError
from tests.support.hf_comparison import assert_engine_matches, build_unprofiled_engine
from tests.support.hub import add_cached_repository, serve_mock_hub
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return save_tiny_model("mistral", tmp_path_factory.mktemp("base"))  # Its embeddings are tied.


def save_adapter(base_directory, directory, seed=0, **settings):
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_directory), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return directory


def load_peft_model(base_directory, directory):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base_directory), directory).eval()


def update_adapter_config(directory, **fields):
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def open_checkpoint(directory):
    return Checkpoint(EngineConfig(model=str(directory), device="cpu"))


@pytest.mark.slow
def test_the_engine_matches_peft(base_directory, tmp_path):
    engine = build_unprofiled_engine(save_adapter(base_directory, tmp_path))
    assert (engine.model.name, engine.model.info.tied_embeddings) == (str(tmp_path), True)
    assert_engine_matches(engine, load_peft_model(base_directory, tmp_path))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 30}},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [3, 5]},
    ],
)
@torch.no_grad()
def test_each_lora_variant_is_merged_exactly(base_directory, tmp_path, settings):
    tokens = torch.arange(12)[None]
    expected = load_peft_model(base_directory, save_adapter(base_directory, tmp_path, **settings))(tokens)
    actual = open_checkpoint(tmp_path).load_hf_model()(tokens)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_fingerprint_depends_on_the_base_the_tensors_and_the_settings(base_directory, tmp_path):
    directory = save_adapter(base_directory, tmp_path / "adapter")
    other_directory = save_adapter(base_directory, tmp_path / "other", seed=1)
    fingerprints = [
        open_checkpoint(path).fingerprint for path in (base_directory, other_directory, directory)
    ]
    update_adapter_config(
        directory, base_model_name_or_path=str(shutil.copytree(base_directory, tmp_path / "b"))
    )
    assert open_checkpoint(directory).fingerprint == fingerprints[-1]
    other_base = save_tiny_model("mistral", tmp_path / "other_base", seed=1)
    for fields in ({"lora_alpha": 99}, {"base_model_name_or_path": other_base}):
        update_adapter_config(directory, **fields)
        fingerprints.append(open_checkpoint(directory).fingerprint)
    assert len(set(fingerprints)) == 5


def test_a_cached_adapter_and_its_base_load_while_the_hub_is_unreachable(base_directory, tmp_path):
    directory = save_adapter(base_directory, tmp_path / "adapter")
    expected = open_checkpoint(directory).load_hf_model().state_dict()
    update_adapter_config(directory, base_model_name_or_path="org/base")
    add_cached_repository(tmp_path, "org/adapter", directory)
    add_cached_repository(tmp_path, "org/base", base_directory)
    with serve_mock_hub() as requested_paths:
        checkpoint = Checkpoint(EngineConfig(model="org/adapter", download_dir=str(tmp_path), device="cpu"))
        torch.testing.assert_close(checkpoint.load_hf_model().state_dict(), expected)
    assert requested_paths == ["/org/adapter/main/config.json", "/org/base/main/config.json"]


def test_the_adapters_tokenizer_replaces_that_of_the_base(base_directory, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(base_directory, chat_template="{{ messages }}")
    tokenizer.save_pretrained(save_adapter(base_directory, tmp_path))
    assert open_checkpoint(tmp_path).tokenizer.chat_template == "{{ messages }}"


def test_an_adapter_beside_full_weights_is_ignored(base_directory, tmp_path, caplog):
    shutil.copytree(base_directory, save_adapter(base_directory, tmp_path), dirs_exist_ok=True)
    checkpoint, expected = open_checkpoint(tmp_path), open_checkpoint(base_directory)
    assert checkpoint.fingerprint == expected.fingerprint
    torch.testing.assert_close(checkpoint.load_hf_model().state_dict(), expected.load_hf_model().state_dict())
    assert "Ignoring adapter_config.json" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "only LORA"),
        ({"task_type": "SEQ_CLS"}, "Choose a CAUSAL_LM adapter"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens can't be merged"),
        ({"base_model_name_or_path": None}, "Set base_model_name_or_path"),
    ],
)
def test_an_unsupported_adapter_is_rejected_without_any_weights(tmp_path, fields, message):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | fields))
    with pytest.raises(StartupError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"r": 2}, "size mismatch"),
        ({"target_modules": ["q_proj"]}, "unexpected adapter keys"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "missing adapter keys"),
        (
            {"base_model_name_or_path": "/absent/base/model"},
            "/absent/base/model, the base of .*: no such directory",
        ),
    ],
)
def test_an_adapter_that_does_not_match_its_base_is_rejected(base_directory, tmp_path, fields, message):
    update_adapter_config(
        save_adapter(base_directory, tmp_path, target_modules=["q_proj", "v_proj"]), **fields
    )
    with pytest.raises(StartupError, match=message) as caught:
        open_checkpoint(tmp_path).load_hf_model()
    assert "\n" not in str(caught.value)


def test_a_full_checkpoint_loads_without_importing_peft(base_directory, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "peft"]:
        monkeypatch.delitem(sys.modules, name)
    open_checkpoint(base_directory).load_hf_model()
    assert "peft" not in sys.modules
