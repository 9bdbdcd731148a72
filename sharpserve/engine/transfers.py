"""Asynchronous copies between the host and a GPU. On the CPU they copy nothing.

The host queues a whole step while the GPU runs its forward pass. A plain `torch.tensor(..., device=)`,
a list used as an index or a `.tolist()` would synchronize the two.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(
    values: Tensor | NDArray[Any] | Sequence[object], device: torch.device, dtype: torch.dtype = torch.long
) -> Tensor:
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.asarray(values))  # NumPy converts a list several times faster.
    tensor = values.to(dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def select_rows(tensor: Tensor, rows: Sequence[int] | NDArray[np.int64]) -> Tensor:
    """`tensor[rows]`, without synchronizing."""
    return tensor.index_select(0, upload(rows, tensor.device))


class Download:
    """Queues one copy of several tensors to the host, in float32, which holds any token id exactly."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        packed = torch.cat([tensor.flatten().float() for tensor in tensors])
        self._packed = packed.to("cpu", non_blocking=packed.is_cuda)
        self._event = torch.cuda.current_stream(packed.device).record_event() if packed.is_cuda else None

    def wait(self) -> list[NDArray[np.float32]]:
        """Waits for the copy, and not for work that was queued after it."""
        if self._event:
            self._event.synchronize()
        stops = np.cumsum([shape.numel() for shape in self._shapes])
        arrays = np.split(self._packed.numpy(), stops[:-1])
        return [array.reshape(shape) for array, shape in zip(arrays, self._shapes, strict=True)]
