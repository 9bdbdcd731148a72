"""--hf-overrides, and text models in multimodal wrappers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sharpserve.engine.backends.cpu.kernels import are_kernels_available
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.model.hf_config import WRAPPER_TYPES, load_hf_config
from sharpserve.engine.model.source import ModelSource
from sharpserve.errors import StartupError
from tests.support.hf_comparison import assert_engine_matches, build_unprofiled_engine
from tests.support.quantized_checkpoints import FORMATS, quantize_checkpoint, update_tensors
from tests.support.tiny_models import save_tiny_model

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def open_checkpoint(directory, **settings):
    return Checkpoint(EngineConfig(model=str(directory), device="cpu", **settings))


def load_config(directory, stored_values, overrides):
    (directory / "config.json").write_text(json.dumps(stored_values))
    return load_hf_config(ModelSource(str(directory), None, None), overrides, trust_remote_code=False)


@pytest.mark.parametrize("name", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize(
    "stored_rope",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}},
    ],
)
def test_a_rope_override_keeps_the_base_frequency_in_either_layout(tmp_path, stored_rope, name):
    stored_values = {"model_type": "qwen3"} | stored_rope
    assert load_config(tmp_path, stored_values, {name: YARN}).rope_parameters == YARN | {"rope_theta": 5e5}
    assert load_config(tmp_path, stored_values, {"rope_theta": 7.0}).rope_parameters["rope_theta"] == 7


def test_a_nested_override_keeps_the_other_values(tmp_path):
    stored_values = {"model_type": "gemma3", "text_config": {"hidden_size": 64}}
    overrides = {"text_config": {"sliding_window": 9, "rope_parameters": {"full_attention": YARN}}}
    config = load_config(tmp_path, stored_values, overrides).text_config
    assert (config.hidden_size, config.sliding_window) == (64, 9)
    assert config.rope_parameters["full_attention"] == YARN | {"rope_theta": 1e6}
    assert config.rope_parameters["sliding_attention"] == {"rope_type": "default", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("qwen3", {"hiden_size": 1}, "has no hiden_size"),
        ("qwen3", {"hidden_size": "wide"}, "hidden_size"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "can't be overridden"),
        ("mistral3", {"rope_scaling": YARN}, "Put it in text_config"),
        ("gemma3_text", {"rope_scaling": YARN}, "must be given for .*full_attention"),
    ],
)
def test_an_invalid_override_is_rejected(tmp_path, model_type, overrides, message):
    with pytest.raises(StartupError, match=f"--hf-overrides: .*{message}"):
        load_config(tmp_path, {"model_type": model_type}, overrides)


@pytest.mark.slow
def test_yarn_extends_the_context_and_changes_the_fingerprint(tmp_path):
    directory, overrides = save_tiny_model("qwen3", tmp_path / "plain"), {"rope_scaling": YARN}
    engine = build_unprofiled_engine(directory, hf_overrides=overrides)
    assert engine.model.max_model_len == 1024
    expected_directory = save_tiny_model("qwen3", tmp_path / "yarn", rope_parameters=dict(YARN))
    assert_engine_matches(engine, AutoModelForCausalLM.from_pretrained(expected_directory))
    plain, empty, overridden = (
        open_checkpoint(directory, hf_overrides=value) for value in (None, {}, overrides)
    )
    assert plain.fingerprint == empty.fingerprint != overridden.fingerprint


def save_wrapper(model_type, directory, text_type="mistral", *, is_tied=False, **text_settings):
    """Returns the multimodal model."""
    save_tiny_model(text_type, directory, **text_settings)
    text_config = AutoConfig.from_pretrained(directory, tie_word_embeddings=False)
    vision_config = AutoConfig.for_model(model_type).vision_config.to_dict() | VISION_CONFIG | {"head_dim": 8}
    config = AutoConfig.for_model(
        model_type,
        text_config=text_config.to_dict(),
        vision_config=vision_config,
        tie_word_embeddings=is_tied,
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(directory)
    return model.eval()


def assert_logits_match(directory, model):
    tokens = torch.arange(20, 32)[None]
    actual = open_checkpoint(directory).load_hf_model()(tokens).logits
    torch.testing.assert_close(actual, model(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_text_model_has_the_logits_of_its_wrapper(tmp_path, model_type, is_tied):
    assert_logits_match(tmp_path, save_wrapper(model_type, tmp_path, is_tied=is_tied))


def test_a_wrapper_that_has_a_causal_lm_class_is_loaded_whole(tmp_path):
    assert_logits_match(tmp_path, save_wrapper("gemma3", tmp_path, "gemma3_text", is_tied=True))


@pytest.mark.parametrize(
    ("model_type", "text_type"),
    [("mistral3", "mistral"), ("gemma3", "gemma3_text"), ("qwen3_5", "qwen3_5_text")],
)
def test_a_quantized_wrapper_is_dequantized(tmp_path, model_type, text_type):
    directory, reference_directory = tmp_path / "model", tmp_path / "reference"
    save_wrapper(model_type, directory, text_type, is_tied=model_type != "qwen3_5")
    shutil.copytree(directory, reference_directory)
    update_tensors(reference_directory, quantize_checkpoint(directory, FORMATS["fp8-channel"]))
    assert_logits_match(directory, AutoModelForImageTextToText.from_pretrained(reference_directory))


@pytest.mark.slow
def test_the_engine_matches_multimodal_gemma4(tmp_path):
    text_config = AutoConfig.from_pretrained(save_tiny_model("gemma4_text", tmp_path, pad_token_id=0))
    config = AutoConfig.for_model("gemma4", text_config=text_config, vision_config=VISION_CONFIG)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    assert_engine_matches(build_unprofiled_engine(tmp_path), model)


@pytest.mark.slow
def test_the_engine_matches_multimodal_gemma3(tmp_path):
    model = save_wrapper("gemma3", tmp_path, "gemma3_text", is_tied=True)
    engine = build_unprofiled_engine(tmp_path)
    assert engine.loaded_model.backend.name == ("fused" if are_kernels_available() else "torch")
    assert_engine_matches(engine, model)


def test_a_stored_lm_head_is_used_in_the_in_memory_layout_although_the_config_ties_it(tmp_path):
    model = save_wrapper("mistral3", tmp_path)
    assert "language_model.lm_head.weight" in load_file(tmp_path / "model.safetensors")
    save_file(model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    AutoConfig.from_pretrained(tmp_path, tie_word_embeddings=True).save_pretrained(tmp_path)
    assert_logits_match(tmp_path, model)


@pytest.mark.slow
@pytest.mark.parametrize(("text_type", "backend"), [("mistral", "fused"), ("ministral3", "linear")])
def test_the_engine_matches_mistral3(tmp_path, text_type, backend):
    # Past 32 positions, Ministral 3 scales its queries.
    rope = YARN | {"original_max_position_embeddings": 32, "factor": 16.0, "llama_4_scaling_beta": 0.5}
    settings = {"rope_parameters": rope, "head_dim": 64} if text_type == "ministral3" else {}
    model = save_wrapper("mistral3", tmp_path, text_type, **settings)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    engine = build_unprofiled_engine(tmp_path)
    assert engine.model.tokenizer.chat_template == "{{ messages }}"
    assert engine.loaded_model.backend.name == (backend if are_kernels_available() else "torch")
    assert_engine_matches(engine, model)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("qwen2_vl", {}, "no causal LM class"),
        ("bert", {}, "could not be found"),
        ("mistral3", {"max_model_len": 10**8}, "--max-model-len can be at most"),
    ],
)
def test_a_model_is_rejected_with_only_its_config(tmp_path, model_type, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(StartupError, match=message):
        open_checkpoint(tmp_path, **settings)
