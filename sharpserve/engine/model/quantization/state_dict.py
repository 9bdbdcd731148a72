"""Presents a quantized checkpoint to transformers as an unquantized one, one weight at a time."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType

import torch
from safetensors.torch import load_file
from torch import Tensor

from sharpserve.engine.model.quantization.layouts import Layout, ScaledLayout
from sharpserve.engine.model.quantization.weights import QuantizedWeight

# The parameters of quantized activations and KV caches.
_ACTIVATION_PARAMETERS = re.compile(r"\.(input|output|activation|prob|kv|[qkv])_(scale|zero_point)$")


@dataclass(frozen=True)
class _LazyWeight:
    """transformers reads a state dict's value with `value[...]`, as it reads a safetensors slice."""

    weight: QuantizedWeight
    dtype: torch.dtype
    is_transposed: bool

    def __getitem__(self, index: EllipsisType) -> Tensor:
        weight = self.weight.dequantize(self.dtype)
        return weight.T.contiguous() if self.is_transposed else weight


class QuantizedTensors:
    """A checkpoint's memory-mapped tensors. The constructor validates their shapes, and dequantizes none."""

    def __init__(self, files: Iterable[Path], layout: Layout) -> None:
        self._tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
        self._layout = layout
        self._weights: dict[str, QuantizedWeight] = {}
        names = [layout.get_weight_name(name, tensor) for name, tensor in self._tensors.items()]
        for name in filter(None, names):
            try:
                self._weights[name] = layout.pop_weight(name, self._tensors)
            except KeyError as error:
                raise ValueError(f"the quantized tensor {name} has no {error.args[0]}") from None
            except ValueError as error:
                raise ValueError(f"the quantized tensor {name} is invalid: {error}") from None
        for name in list(filter(_ACTIVATION_PARAMETERS.search, self._tensors)):
            del self._tensors[name]

    def count_parameters(self) -> int:
        weight_count = sum(math.prod(weight.shape) for weight in self._weights.values())
        return weight_count + sum(tensor.numel() for tensor in self._tensors.values())

    def build_state_dict(self, dtype: torch.dtype, *, has_conv1d: bool) -> dict[str, object]:
        """GPT-2's `Conv1D` stores [inputs, outputs]. GPTQ and AWQ pack it as they pack an `nn.Linear`."""
        is_transposed = has_conv1d and not isinstance(self._layout, ScaledLayout)
        return self._tensors | {
            name: _LazyWeight(weight, dtype, is_transposed and name != "lm_head.weight")
            for name, weight in self._weights.items()
        }

    def find_zero_biases(self) -> tuple[str, ...]:
        """AutoGPTQ stores zeros for modules that have no bias. Returns suffixes such as `.o_proj.bias`."""
        is_zero: dict[str, bool] = {}
        for name, tensor in self._tensors.items():
            if match := re.search(r"\.\w+\.bias$", name):
                is_zero[match[0]] = is_zero.get(match[0], True) and not tensor.any()
        return tuple(filter(is_zero.__getitem__, is_zero))
