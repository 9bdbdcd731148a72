"""Reads what a checkpoint's safetensors files hold, without loading the model."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class WeightSummary:
    fingerprint: str
    tensors: dict[str, torch.Tensor]  # On the meta device: only shapes and dtypes.

    def count_parameters(self) -> int:
        """After dequantization. MXFP4 packs two parameters into each byte of a `_blocks` tensor."""
        return sum(
            tensor.numel() * (2 if name.endswith("_blocks") and tensor.dtype == torch.uint8 else 1)
            for name, tensor in self.tensors.items()
        )

    def infer_dtype(self) -> torch.dtype:
        """The dtype of most unquantized values."""
        value_counts: Counter[torch.dtype] = Counter()
        for tensor in self.tensors.values():
            value_counts[tensor.dtype] += tensor.numel()
        return max(COMPUTE_DTYPES, key=value_counts.__getitem__)


def extend_fingerprint(fingerprint: str, modification: object) -> str:
    """The fingerprint of a model after `modification`, a JSON value."""
    return hashlib.sha256(json.dumps([fingerprint, modification], sort_keys=True).encode()).hexdigest()


def summarize_weights(files: list[Path]) -> WeightSummary:
    """The fingerprint hashes each tensor's name, shape and three slices.

    Reading all of a large model would take minutes, and any training changes every slice. File names,
    sharding and --dtype don't matter.
    """
    digests, meta_tensors = {}, {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it isn't a dict)
                tensor = tensors.get_tensor(name)
                values = tensor.flatten()
                starts = (0, len(values) // 2, max(0, len(values) - 1024))
                samples = [values[start : start + 1024] for start in starts]
                content = torch.cat(samples).float().numpy().tobytes()
                digests[name] = hashlib.sha256(f"{name}{list(tensor.shape)}".encode() + content).digest()
                meta_tensors[name] = tensor.to("meta")
    fingerprint = hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()
    return WeightSummary(fingerprint, meta_tensors)
