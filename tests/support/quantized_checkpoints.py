"""Quantizes a saved model. Each format maps a matrix to its stored tensors and its dequantized values."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

GROUP_SIZE = 32


class Format(NamedTuple):
    settings: dict
    quantize: Callable


def update_config(directory, **fields):
    path = Path(directory, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def update_tensors(directory, tensors):
    """A value of None removes the tensor."""
    path = Path(directory, "model.safetensors")
    tensors = {
        name: tensor.contiguous()
        for name, tensor in (load_file(path) | tensors).items()
        if tensor is not None
    }
    save_file(tensors, path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)


def quantize_checkpoint(directory, weight_format):
    """Quantizes the layers' projections in place. Returns their dequantized values, by tensor name."""
    torch.manual_seed(0)
    stored, expected = {}, {}
    for name, weight in load_file(Path(directory, "model.safetensors")).items():
        if re.search(r"(_proj\w*|\.w[123]|\.c_attn|\.c_fc)\.weight$", name):
            orient = torch.t if ".c_" in name else torch.clone  # GPT-2's Conv1D is [inputs, outputs].
            parts, values = weight_format.quantize(orient(weight))
            stored |= {name: None} | {name.removesuffix("weight") + key: part for key, part in parts.items()}
            expected[name] = orient(values)
    update_tensors(directory, stored)
    update_config(directory, quantization_config=weight_format.settings)
    return expected


def pack_rows(codes, bits, order=None):
    """Packs each row's unsigned codes into int32s. Field i of a word gets its `order[i]`th code."""
    fields = codes.long().unflatten(1, (-1, 32 // bits))
    return (fields[:, :, order or slice(None)] << torch.arange(0, 32, bits)).sum(2).int()


def _round_to_groups(weight, bits, groups, *, is_symmetric=False):
    """The unsigned codes, the [outputs, groups] scales and zero points, and the dequantized weight."""
    shape = len(weight), int(groups.max()) + 1
    scales = (weight.abs().max() * (1 + torch.rand(shape)) / 2**bits).half()
    zero_points = torch.full(shape, 2 ** (bits - 1))
    if not is_symmetric:
        zero_points += torch.randint(-1, 2, shape)
        zero_points[:2, 0] = torch.tensor([0, 2**bits - 1])
    codes = (weight / scales[:, groups] + zero_points[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zero_points, (codes - zero_points[:, groups]) * scales[:, groups]


def build_awq_format():
    def quantize(weight):
        groups = torch.arange(weight.shape[1]) // GROUP_SIZE
        codes, scales, zero_points, values = _round_to_groups(weight, 4, groups)
        qweight, qzeros = (pack_rows(part.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for part in (codes, zero_points))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "version": "GEMM"}
    return Format(settings | {"zero_point": True}, quantize)


def build_gptq_format(bits, *, group_size=GROUP_SIZE, desc_act=False, sym=False, checkpoint_format="gptq"):
    def quantize(weight):
        columns = torch.randperm(weight.shape[1]) if desc_act else torch.arange(weight.shape[1])
        groups = columns // (len(columns) if group_size == -1 else group_size)
        codes, scales, zero_points, values = _round_to_groups(weight, bits, groups, is_symmetric=sym)
        qzeros = pack_rows((zero_points.T - int(checkpoint_format == "gptq")) % 2**bits, bits)
        parts = {"qweight": pack_rows(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
        return parts | {"g_idx": groups.int()}, values

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act}
    return Format(settings | {"sym": sym, "checkpoint_format": checkpoint_format}, quantize)


def build_fp8_format(settings, get_scale_shape, scale_name="weight_scale"):
    def quantize(weight):
        scales = weight.abs().max() / 448 * (1 + torch.rand(get_scale_shape(*weight.shape)))
        expanded = scales
        if block_size := settings.get("weight_block_size"):
            expanded = torch.kron(scales, torch.ones(block_size))[: len(weight), : weight.shape[1]]
        codes = (weight / expanded).to(torch.float8_e4m3fn)
        return {"weight": codes, scale_name: scales, "input_scale": torch.ones(())}, codes.float() * expanded

    return Format({"quant_method": "fp8"} | settings, quantize)


def build_compressed_format(format_name, **arguments):
    """compressed-tensors itself writes the tensors, and its fake quantization gives the expected values."""

    def quantize(weight):
        from compressed_tensors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme, fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        rows, columns = {
            "tensor": weight.shape,
            "channel": (1, weight.shape[1]),
            "group": (1, GROUP_SIZE),
            "block": arguments.get("block_structure"),
        }[arguments["strategy"]]
        maxima, negated_minima = torch.max_pool2d(
            torch.stack([weight, -weight]), (rows, columns), ceil_mode=True
        )
        scales, zero_points = calculate_qparams(-negated_minima, maxima, scheme.weights)
        if arguments["strategy"] == "tensor":
            scales, zero_points = scales[0], zero_points[0]
        parts = {"weight": weight, "weight_scale": scales, "weight_zero_point": zero_points}
        stored = BaseCompressor.get_value_from_registry(format_name).compress(parts, scheme)
        return stored, fake_quantize(weight, scales, zero_points, scheme.weights)

    arguments = {"type": "int", "num_bits": 8} | arguments
    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    return Format(
        {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}, quantize
    )


_GROUPS = {"strategy": "group", "group_size": GROUP_SIZE}
FORMATS = {
    "awq": build_awq_format(),
    "gptq-4": build_gptq_format(4, sym=True),
    "gptq-4-act-order": build_gptq_format(4, desc_act=True),
    "gptq-8-act-order": build_gptq_format(8, desc_act=True),
    "gptq-8-channel": build_gptq_format(8, group_size=-1),
    "gptq-2-v2": build_gptq_format(2, checkpoint_format="gptq_v2"),
    "fp8-tensor": build_fp8_format({"activation_scheme": "static"}, lambda rows, columns: ()),
    "fp8-channel": build_fp8_format({"quant_method": "fbgemm_fp8"}, lambda rows, columns: (rows, 1)),
    "fp8-block": build_fp8_format(  # A dimension of 96 ends in a partial block.
        {"weight_block_size": [64, 64]},
        lambda rows, columns: (-(-rows // 64), -(-columns // 64)),
        "weight_scale_inv",
    ),
    "modelopt": build_fp8_format({"quant_method": "modelopt", "quant_algo": "FP8"}, lambda rows, columns: ()),
    "pack-4": build_compressed_format("pack-quantized", num_bits=4, **_GROUPS),
    "pack-4-asymmetric": build_compressed_format("pack-quantized", num_bits=4, symmetric=False, **_GROUPS),
    "pack-8-channel": build_compressed_format("pack-quantized", strategy="channel", symmetric=False),
    "int-channel": build_compressed_format("int-quantized", strategy="channel"),
    "int-tensor-asymmetric": build_compressed_format("int-quantized", strategy="tensor", symmetric=False),
    "float-channel": build_compressed_format("float-quantized", type="float", strategy="channel"),
    "float-block": build_compressed_format(
        "float-quantized", type="float", strategy="block", block_structure=[64, 32]
    ),
}
