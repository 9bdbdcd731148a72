"""CPU kernels, compiled by Numba for the host processor.

Every matrix is stored as 32 x 32 blocks, and `tile.multiply_tile` multiplies a few rows by a run of blocks.
A KV page has the same layout, so that function also computes both products of attention.
Importing this package compiles nothing; importing a module that defines a kernel does, once per machine.
"""

import platform
import sys

import torch


def are_kernels_available() -> bool:
    """The kernels require Linux, x86-64 with AVX2 or AVX-512, and torch's OpenMP runtime."""
    return (
        sys.platform == "linux"
        and platform.machine() == "x86_64"
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.openmp.is_available()
    )
