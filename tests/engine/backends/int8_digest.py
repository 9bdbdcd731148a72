"""A hash of int8 products at every row count, to compare kernels that are built in different processes."""

import hashlib

import torch

from sharpserve.engine.backends.cpu.kernels.linear import PackedLinear


def compute_int8_digest():
    generator = torch.Generator().manual_seed(0)
    weight, source = torch.randint(-99, 99, (2, 70, 2112), generator=generator).float()
    packed = PackedLinear(weight, quantize=True)
    products = torch.cat([packed(source[:row_count]) for row_count in (*range(1, 14), 70)])
    return hashlib.sha256(products.numpy().tobytes()).hexdigest()
