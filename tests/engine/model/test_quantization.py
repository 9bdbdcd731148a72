"""A quantized checkpoint loads with the weights that its producer meant, or is rejected with the cause."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from sharpserve.engine.backends.cpu.kernels import are_kernels_available
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model import memory
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.model.quantization import weights
from sharpserve.engine.model.quantization.layouts import AwqLayout, GptqLayout, ScaledLayout
from sharpserve.errors import StartupError
from tests.support.hf_comparison import assert_engine_matches, build_unprofiled_engine
from tests.support.quantized_checkpoints import (
    FORMATS,
    GROUP_SIZE,
    build_gptq_format,
    quantize_checkpoint,
    update_config,
    update_tensors,
)
from tests.support.tiny_models import save_tiny_model

MODULE = "model.layers.0.mlp.up_proj"  # [96, 64]
FUSED_BACKEND = "fused" if are_kernels_available() else "torch"
GROUP_BLOCKS = frozenset({(1, GROUP_SIZE)})


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    return save_tiny_model("qwen2", tmp_path_factory.mktemp("qwen2"), **layers)


@pytest.fixture
def directory(original_directory, tmp_path):
    return Path(shutil.copytree(original_directory, tmp_path / "model"))


def open_checkpoint(directory, **flags):
    return Checkpoint(EngineConfig(model=str(directory), device="cpu", **flags))


def quantize_with_reference(directory, weight_format):
    """Returns transformers' model of an ordinary checkpoint that holds the dequantized weights."""
    reference_directory = shutil.copytree(directory, directory.with_name("reference"))
    update_tensors(reference_directory, quantize_checkpoint(directory, weight_format))
    return AutoModelForCausalLM.from_pretrained(reference_directory)


def assert_weights_match(directory, reference):
    torch.testing.assert_close(
        open_checkpoint(directory).load_hf_model().state_dict(), reference.state_dict()
    )


def dequantize_module(layout, tensors):
    return layout.pop_weight("weight", dict(tensors)).dequantize(torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_the_engine_matches_transformers(directory, name):
    reference = quantize_with_reference(directory, FORMATS[name])
    engine = build_unprofiled_engine(directory)
    assert engine.loaded_model.backend.name == FUSED_BACKEND
    assert_engine_matches(engine, reference)


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_moe", "awq"), ("mixtral", "pack-4"), ("phi3", "fp8-block"), ("gpt2", "gptq-4-act-order")],
)
def test_experts_merged_projections_and_conv1d_are_dequantized(tmp_path, family, name):
    directory = Path(save_tiny_model(family, tmp_path / "model"))
    assert_weights_match(directory, quantize_with_reference(directory, FORMATS[name]))


@pytest.mark.slow
def test_each_format_has_its_own_fingerprint(original_directory, tmp_path):
    directories = [original_directory]
    for name in ("awq", "gptq-4", "gptq-4-act-order", "fp8-tensor", "pack-4"):
        directories.append(shutil.copytree(original_directory, tmp_path / name))
        quantize_checkpoint(directories[-1], FORMATS[name])
    assert len({open_checkpoint(directory).fingerprint for directory in directories}) == len(directories)


def test_words_that_autoawq_and_autogptq_packed_are_decoded():
    """Both packed code[output, input] = (output + 2 input) mod 16, with zero point[output] = output + 1."""
    outputs, inputs = torch.arange(8)[:, None], torch.arange(8)
    expected = ((outputs + 2 * inputs) % 16 - (outputs + 1)).float()

    def build_tensors(qweight, qzeros):
        words = {"qweight": torch.tensor(qweight).int(), "qzeros": torch.tensor([[qzeros]]).int()}
        return words | {"scales": torch.ones(1, 8)}

    awq_words = "75316420 97538642 B975A864 DB97CA86 FDB9ECA8 1FDB0ECA 31FD20EC 531F420E"
    gptq_words = "ECA86420 FDB97531 0ECA8642 1FDB9753 20ECA864 31FDB975 420ECA86 531FDB97"
    awq = build_tensors([[int(word, 16)] for word in awq_words.split()], 0x86427531)
    assert torch.equal(dequantize_module(AwqLayout(frozenset()), awq), expected)
    gptq = build_tensors([[int(word, 16) for word in gptq_words.split()]], 0x76543210)
    assert torch.equal(dequantize_module(GptqLayout(frozenset(), True, False), gptq), expected)


@pytest.mark.slow
@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.sampled_from(list(FORMATS)), st.integers(1, 7), st.integers(1, 4))
def test_a_weight_of_any_shape_is_dequantized_across_chunks(name, row_units, column_units):
    weight_format = FORMATS[name]
    layout = {
        "awq": AwqLayout(GROUP_BLOCKS),
        "gptq": GptqLayout(GROUP_BLOCKS, "v2" not in name, False),
    }.get(weight_format.settings["quant_method"])
    block_sizes = {"fp8-block": {(64, 64)}, "float-block": {(64, 32)}}.get(name, GROUP_BLOCKS)
    torch.manual_seed(0)
    tensors, expected = weight_format.quantize(torch.randn(16 * row_units, 32 * column_units))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(weights, "_CHUNK_VALUES", 1)
        actual = dequantize_module(layout or ScaledLayout(frozenset(block_sizes)), tensors)
    torch.testing.assert_close(actual, expected)


def test_compressed_tensors_act_order_permutes_the_groups():
    tensors, values = FORMATS["pack-4"].quantize(torch.randn(8, 96))
    scales, groups = tensors["weight_scale"], torch.randperm(96) // GROUP_SIZE
    actual = dequantize_module(ScaledLayout(GROUP_BLOCKS), tensors | {"weight_g_idx": groups.int()})
    torch.testing.assert_close(actual, values / scales.repeat_interleave(GROUP_SIZE, 1) * scales[:, groups])


def test_stacked_experts_have_their_own_scales():
    experts = [FORMATS["fp8-block"].quantize(torch.randn(96, 128)) for _ in range(3)]
    tensors = {name: torch.stack([parts[name] for parts, _ in experts]) for name in experts[0][0]}
    actual = dequantize_module(ScaledLayout(frozenset({(64, 64)})), tensors)
    torch.testing.assert_close(actual, torch.stack([values for _, values in experts]))


def test_an_early_autogptq_checkpoint_is_loaded(directory):
    """It has its settings in a separate file, zeros for absent biases, and no meaningful g_idx."""
    reference = quantize_with_reference(directory, FORMATS["gptq-4"])
    update_config(directory, quantization_config=None)
    (directory / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": GROUP_SIZE}))
    update_tensors(directory, {f"{MODULE}.bias": torch.zeros(96), f"{MODULE}.g_idx": torch.zeros(64).int()})
    assert_weights_match(directory, reference)
    update_tensors(directory, {f"{MODULE}.bias": torch.ones(96)})
    with pytest.raises(StartupError, match=f"such as {MODULE}.bias"):
        open_checkpoint(directory).load_hf_model()


def test_symmetric_gptq_v2_that_is_labelled_gptq_is_loaded(directory):
    reference = quantize_with_reference(
        directory, build_gptq_format(4, sym=True, checkpoint_format="gptq_v2")
    )
    update_config(directory, quantization_config=FORMATS["gptq-4"].settings)
    assert_weights_match(directory, reference)


def test_float16_becomes_bfloat16_and_the_dequantized_memory_is_counted(directory, monkeypatch):
    quantize_checkpoint(directory, FORMATS["awq"])
    update_config(directory, dtype="float16")
    (directory / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    model = open_checkpoint(directory).load_hf_model()
    assert (model.dtype, model.generation_config.eos_token_id) == (torch.bfloat16, [0, 7])
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr(memory, "measure_free_memory", lambda *_: weight_bytes - 1)
    with pytest.raises(StartupError, match="GB for its weights"):
        open_checkpoint(directory).load_hf_model()


@pytest.mark.slow
def test_the_quantization_flag_must_name_the_checkpoints_format(directory):
    with pytest.raises(StartupError, match="--quantization is fp8, and its weights are not quantized"):
        open_checkpoint(directory, quantization="fp8")
    reference = quantize_with_reference(directory, FORMATS["awq"])
    with pytest.raises(StartupError, match="--quantization is gptq, and its weights are quantized with awq"):
        open_checkpoint(directory, quantization="gptq")
    assert_engine_matches(build_unprofiled_engine(directory, quantization="awq_marlin"), reference)


def change_settings(name, **changes):
    return {"quantization_config": FORMATS[name].settings | changes}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (change_settings("awq", version="gemv"), "version is gemv"),
        (change_settings("awq", group_size=0), "positive integers"),
        (change_settings("awq") | {"model_type": "starcoder2"}, "scaled activation"),
        (change_settings("gptq-4", bits=3), "bits is 3"),
        (change_settings("gptq-4", dynamic={"-:.*gate": {}, "+:.*down": {"bits": 5}}), "bits is 5"),
        (change_settings("gptq-4", checkpoint_format="marlin"), "checkpoint_format is marlin"),
        (change_settings("gptq-4", rotation="hadamard"), "rotation is hadamard"),
        (change_settings("fp8-block", weight_scale_semantics="inverse"), "weight_scale_semantics"),
        (change_settings("modelopt", quant_algo="NVFP4"), "quant_algo is NVFP4"),
        (change_settings("pack-4", format="nvfp4-pack-quantized"), "format is nvfp4"),
        (change_settings("pack-4", sparsity_config={"format": "sparse-24-bitmask"}), "format is sparse"),
        (change_settings("pack-4", transform_config={"config_groups": {}}), "transform_config"),
        (change_settings("pack-4", config_groups=None), "malformed"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "with bitsandbytes"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "with mxfp4"),
        ({"quantization_config": {"load_in_8bit": True}}, "an unnamed format"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "an unnamed format"),
    ],
)
def test_an_unsupported_format_is_rejected_before_the_weights_are_fetched(directory, fields, cause):
    update_config(directory, **fields)
    (directory / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=cause):
        open_checkpoint(directory)


def test_a_pruned_checkpoint_with_dense_storage_is_loaded(directory):
    reference = AutoModelForCausalLM.from_pretrained(directory)
    sparsity = {"format": "dense", "sparsity_structure": "2:4"}
    settings = {"quant_method": "compressed-tensors", "sparsity_config": sparsity}
    update_config(directory, quantization_config=settings)
    assert_weights_match(directory, reference)


def test_modelopt_is_recognized_by_its_own_config_file(directory):
    reference = quantize_with_reference(directory, FORMATS["modelopt"])
    update_config(directory, quantization_config=None)
    (directory / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert_weights_match(directory, reference)


@pytest.mark.parametrize(
    ("name", "tensor_name", "tensor", "cause"),
    [
        ("fp8-tensor", "weight_scale", None, f"has no {MODULE}.weight_scale"),
        ("fp8-block", "weight_scale_inv", torch.ones(3, 2), "must match exactly one"),
        ("gptq-4", "g_idx", torch.arange(64).int(), "from 0 to 1"),
        ("awq", "qzeros", torch.zeros(1, 12).int(), "96 zero points for 192 scales"),
        ("pack-4", "weight_shape", torch.tensor([96, 48]), "can't pack 48 columns"),
    ],
)
def test_an_inconsistent_tensor_is_rejected(directory, name, tensor_name, tensor, cause):
    quantize_checkpoint(directory, FORMATS[name])
    assert f"{MODULE}.{tensor_name}" in load_file(directory / "model.safetensors")
    update_tensors(directory, {f"{MODULE}.{tensor_name}": tensor})
    with pytest.raises(StartupError, match=cause):
        open_checkpoint(directory)
