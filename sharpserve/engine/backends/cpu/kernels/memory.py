"""Allocates weights and KV pages on transparent huge pages."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor


def allocate_huge_pages(count: int, dtype: torch.dtype) -> Tensor:
    """Small pages cost a page-table walk every 4 KB. Memory is committed on the first write."""
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)
