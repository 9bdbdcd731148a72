"""`logit_bias` and the three penalties, as a sparse table on the device with a row for each slot.

A step uploads only the entries that have changed, and touches only the logits that have one.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sharpserve.engine.transfers import upload


class Adjustment(NamedTuple):
    """Applied to the token's logit in this order. A negative logit is multiplied by `divisor`."""

    token: int
    bias: float
    divisor: float
    penalty: float


@dataclass
class _SlotEntries:
    columns: dict[int, int] = field(default_factory=dict)  # By token.
    changes: dict[int, Adjustment] = field(default_factory=dict)  # By column, until they are uploaded.
    table_row: int | None = None  # Allocated on first use, so that queued requests take no device memory.


class AdjustmentTable:
    def __init__(self, device: torch.device) -> None:
        self._table = torch.zeros(0, 0, len(Adjustment._fields), device=device)  # [rows, columns, fields]
        self._entries: dict[int, _SlotEntries] = defaultdict(_SlotEntries)
        self._free_rows: list[int] = []
        self._row_count = 0

    def set_entry(self, slot: int, adjustment: Adjustment) -> None:
        entries = self._entries[slot]
        entries.changes[entries.columns.setdefault(adjustment.token, len(entries.columns))] = adjustment

    def clear_slot(self, slot: int) -> None:
        if (entries := self._entries.pop(slot, None)) and entries.table_row is not None:
            self._free_rows.append(entries.table_row)
            if len(self._free_rows) == self._row_count:
                self._table, self._free_rows, self._row_count = self._table[:0, :0].clone(), [], 0

    def adjust_logits(self, logits: Tensor, slots_by_row: Sequence[tuple[int, int]]) -> None:
        """Modifies `logits` in place."""
        entries_by_row = {row: self._entries[slot] for row, slot in slots_by_row if slot in self._entries}
        if not entries_by_row:
            return
        self._upload_changes(list(entries_by_row.values()))
        rows = [(row, entries.table_row, len(entries.columns)) for row, entries in entries_by_row.items()]
        row_indices, table_rows, lengths = upload(rows, logits.device)[:, :, None].unbind(1)
        columns = torch.arange(max(length for _, _, length in rows), device=logits.device)
        # A shorter row repeats its first entry, which writes the same value twice.
        tokens, biases, divisors, penalties = self._table[table_rows, columns * (columns < lengths)].unbind(2)
        indices = row_indices, tokens.long()
        values = logits[indices] + biases
        logits[indices] = torch.where(values > 0, values / divisors, values * divisors) - penalties

    def _upload_changes(self, batch_entries: list[_SlotEntries]) -> None:
        changes: list[float] = []
        for entries in batch_entries:
            if entries.table_row is None:
                entries.table_row = self._free_rows.pop() if self._free_rows else self._row_count
                self._row_count = max(self._row_count, entries.table_row + 1)
            for column, adjustment in entries.changes.items():
                changes += entries.table_row, column, *adjustment
        if not changes:
            return
        self._grow_table(self._row_count, max(len(entries.columns) for entries in batch_entries))
        values = upload(changes, self._table.device, torch.float32).view(-1, 2 + len(Adjustment._fields))
        self._table[values[:, :2].long().unbind(1)] = values[:, 2:]
        for entries in batch_entries:
            entries.changes.clear()

    def _grow_table(self, *min_sizes: int) -> None:
        added_rows, added_columns = (
            max(0, (1 << (min_size - 1).bit_length()) - size)
            for min_size, size in zip(min_sizes, self._table.shape, strict=False)
        )
        if added_rows or added_columns:
            self._table = torch.nn.functional.pad(self._table, (0, 0, 0, added_columns, 0, added_rows))
