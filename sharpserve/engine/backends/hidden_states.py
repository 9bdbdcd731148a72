"""The output of a forward pass: the hidden states that the step requested."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from sharpserve.engine.backends.attention_weights import AttentionRecorder
from sharpserve.engine.transfers import select_rows, upload

LayerRecorder = Callable[[int, Tensor], None]  # Receives a layer's index and its [rows, hidden_size] states.

_CPU = torch.device("cpu")


class HiddenStates:
    """Copies all rows of `full_layers`, and only `rows` of `gathered_layers`, to `device`.

    Layer 0 is the embedding. The last layer is the output of the final norm.
    """

    def __init__(
        self,
        full_layers: Collection[int],
        gathered_layers: Collection[int] = (),
        rows: Sequence[int] = (),
        device: torch.device = _CPU,
        attention_layers: Collection[int] = (),
    ) -> None:
        self.attention = AttentionRecorder(attention_layers, device)
        self.all_rows: dict[int, Tensor] = {}  # By layer.
        self._gathered: dict[int, Tensor] = {}
        self._stacks: dict[tuple[int, ...], Tensor] = {}
        self._full_layers, self._gathered_layers = full_layers, gathered_layers
        self._rows, self._device = rows, device
        self._row_indices: dict[int, int] | None = None  # Into `_gathered`. None if that has every row.

    def record_layer(self, layer: int, hidden: Tensor) -> None:
        if layer in self._full_layers:
            self.all_rows[layer] = hidden.to(self._device, torch.float32, copy=True)
        if layer in self._gathered_layers:
            if self._row_indices is None:
                self._row_indices = {row: index for index, row in enumerate(self._rows)}
                self._uploaded_rows = upload(self._rows, self._device)
            self._gathered[layer] = hidden.to(self._device).index_select(0, self._uploaded_rows)

    def record_static_layers(self, layers: Mapping[int, Tensor], row_count: int) -> None:
        """Replaces `record_layer` for buffers that are unchanged until the next forward pass."""
        for layer in self._full_layers:
            self.all_rows[layer] = layers[layer][:row_count].to(self._device, torch.float32, copy=True)
        self._gathered = dict(layers)

    def gather_rows(self, rows: Sequence[int], layers: tuple[int, ...]) -> Tensor:
        """[rows, layers, hidden_size], in float32."""
        if layers not in self._stacks:
            self._stacks[layers] = torch.stack([self._gathered[layer] for layer in layers], 1)
        indices = rows if self._row_indices is None else [self._row_indices[row] for row in rows]
        return select_rows(self._stacks[layers], indices).float()
