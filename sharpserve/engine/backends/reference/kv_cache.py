"""The KV cache of the reference and CUDA backends. An attention layer's pages are on its device."""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.engine.model.architecture import Architecture
from sharpserve.engine.transfers import upload


class KVCache:
    def __init__(self, architecture: Architecture, devices: list[torch.device], dtype: torch.dtype) -> None:
        self.architecture, self.layer_devices, self.dtype = architecture, devices, dtype
        self.devices = Counter(devices)  # With the number of layers on each.
        # The layers of one device and shape share a buffer.
        self._layer_groups: dict[tuple[torch.device, tuple[int, int]], list[int]] = defaultdict(list)
        for layer in architecture.attention_layers:
            self._layer_groups[devices[layer], architecture.get_kv_shape(layer)].append(layer)
        self.allocate(0)

    def __getitem__(self, layer: int) -> tuple[Tensor, ...]:
        """The layer's keys and its values, each [slots, kv_heads, head_dim]."""
        return self._layers[layer]

    def allocate(self, page_count: int) -> None:
        self._layers: dict[int, tuple[Tensor, ...]] = {}  # Frees the old buffers first.
        self._buffers: list[Tensor] = []
        for (device, kv_shape), layers in self._layer_groups.items():
            shape = (len(layers), 2, page_count, PAGE_TOKENS, *kv_shape)
            self._buffers.append(buffer := torch.empty(shape, dtype=self.dtype, device=device))
            self._layers.update(zip(layers, map(torch.unbind, buffer.flatten(2, 3)), strict=True))

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        for buffer in self._buffers:
            pages = buffer.index_select(2, upload(sources, buffer.device))
            buffer.index_copy_(2, upload(targets, buffer.device), pages)
