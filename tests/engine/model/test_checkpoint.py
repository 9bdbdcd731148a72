"""A checkpoint loads with the weights that it stores, or is rejected with the cause."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model import memory
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.model.source import ModelSource
from sharpserve.errors import StartupError
from tests.support.hub import CACHED_COMMIT, add_cached_repository, serve_mock_hub
from tests.support.quantized_checkpoints import update_config, update_tensors
from tests.support.tiny_models import save_tiny_model

PROJECTION = "model.layers.0.mlp.up_proj.weight"  # [96, 64]
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    return save_tiny_model("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture
def directory(original_directory, tmp_path):
    return Path(shutil.copytree(original_directory, tmp_path / "model"))


def open_checkpoint(directory):
    return Checkpoint(EngineConfig(model=str(directory), device="cpu"))


@pytest.mark.parametrize(
    "name",
    [f"{PROJECTION}_scale", "model.layers.0.self_attn.q_proj.bias", "model.layers.4.input_layernorm.weight"],
)
def test_a_tensor_that_the_model_ignores_is_rejected(directory, name):
    update_tensors(directory, {name: torch.ones(1)})
    with pytest.raises(StartupError, match=f"such as {name},"):
        open_checkpoint(directory).load_hf_model()


def test_tensors_that_are_known_to_be_unused_are_accepted(directory):
    names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.4.eh_proj.weight",
        "model.mtp_layers.0.input_proj.weight",
        "v_head.summary.weight",
        "vision_tower.patch_embedding.weight",
    ]
    update_tensors(directory, {name: torch.ones(1) for name in names})
    update_config(directory, num_nextn_predict_layers=1)
    expected = load_file(directory / "model.safetensors")[PROJECTION]
    assert torch.equal(open_checkpoint(directory).load_hf_model().get_parameter(PROJECTION), expected)


def test_mxfp4_is_dequantized_to_bfloat16_and_its_memory_is_counted(tmp_path, monkeypatch):
    save_tiny_model("gpt_oss", tmp_path)
    tensors, expected = {}, {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors[name] = tensor.bfloat16()
            continue
        codes = torch.randint(16, tensor.mT.shape).unflatten(-1, (-1, 32))
        exponents = torch.randint(-6, -2, codes.shape[:-1])
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{name}_scales"] = (exponents + 127).byte()
        expected[name] = (FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(-2).mT.bfloat16()
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    update_config(tmp_path, dtype=None, quantization_config={"quant_method": "mxfp4"})

    model = open_checkpoint(tmp_path).load_hf_model()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close({name: model.get_parameter(name) for name in expected}, expected)

    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr(memory, "measure_free_memory", lambda *_: weight_bytes - 1)
    with pytest.raises(StartupError, match="GB for its weights"):
        open_checkpoint(tmp_path).load_hf_model()
    monkeypatch.setattr(memory, "measure_free_memory", lambda *_: int(1.05 * weight_bytes))
    assert open_checkpoint(tmp_path).load_hf_model().dtype == torch.bfloat16


@pytest.mark.parametrize(("status", "revision"), [(None, None), (503, "v1")])
def test_a_cached_model_loads_after_one_request_to_an_unreachable_hub(
    original_directory, tmp_path, status, revision
):
    add_cached_repository(tmp_path, "org/model", original_directory, revision or "main")
    config = EngineConfig(model="org/model", revision=revision, download_dir=str(tmp_path), device="cpu")
    with serve_mock_hub(status) as requested_paths:
        checkpoint = Checkpoint(config)
        weight = checkpoint.load_hf_model().get_parameter(PROJECTION)
    assert torch.equal(weight, load_file(Path(original_directory, "model.safetensors"))[PROJECTION])
    assert (checkpoint.name, len(requested_paths)) == ("org/model", 1)


def test_an_uncached_model_fails_after_one_request_to_an_unreachable_hub(tmp_path):
    with serve_mock_hub() as requested_paths, pytest.raises(StartupError, match="Hub is unreachable"):
        Checkpoint(EngineConfig(model="org/model", download_dir=str(tmp_path), device="cpu"))
    assert len(requested_paths) == 1


def test_a_hub_that_responds_is_used_even_if_the_model_is_cached(original_directory, tmp_path):
    add_cached_repository(tmp_path, "org/model", original_directory)
    source = ModelSource("org/model", None, str(tmp_path))
    with serve_mock_hub(404):  # An adapter's repository has no config.json.
        assert source.find_reachable_source() == source


@pytest.mark.parametrize(("hub_commit", "expected"), [(CACHED_COMMIT, CACHED_COMMIT), ("1" * 40, None)])
def test_the_revision_is_pinned_only_if_the_cache_is_current(
    original_directory, tmp_path, hub_commit, expected
):
    add_cached_repository(tmp_path, "org/model", original_directory)
    with serve_mock_hub(200, hub_commit):
        source = ModelSource("org/model", None, str(tmp_path)).find_reachable_source()
    assert (source.name, source.revision) == ("org/model", expected)


def test_the_tokenizer_keeps_spaces_before_punctuation(tmp_path):
    save_tiny_model("llama", tmp_path)
    path = tmp_path / "tokenizer_config.json"
    settings = {
        "clean_up_tokenization_spaces": True,
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    tokenizer = open_checkpoint(tmp_path).tokenizer
    assert tokenizer.decode(tokenizer.encode("a , b .")) == "a , b ."
