"""The allocation of recurrent-state slots, and the index of those that hold the state after a prefix."""

from collections import OrderedDict
from typing import NamedTuple

from sharpserve.cache.prefix import PrefixKeys


class Snapshot(NamedTuple):
    slot: int
    length: int


class SnapshotPool:
    """A slot is allocated, free, or a snapshot. The backend owns the tensors."""

    def __init__(self, slots: range) -> None:
        self._free_slots = list(reversed(slots))  # A stack: reuse leaves the other memory untouched.
        self._snapshots: OrderedDict[bytes, Snapshot] = OrderedDict()  # Least recently used first.

    @property
    def num_available_slots(self) -> int:
        return len(self._free_slots) + len(self._snapshots)

    def find_longest_prefix(self, keys: PrefixKeys, max_length: int) -> int:
        """The length of the longest prefix of at most `max_length` tokens that has a snapshot, or 0."""
        lengths = {snapshot.length for snapshot in self._snapshots.values() if snapshot.length <= max_length}
        return max((length for length in lengths if keys[length] in self._snapshots), default=0)

    def get_snapshot(self, key: bytes) -> Snapshot | None:
        if key in self._snapshots:
            self._snapshots.move_to_end(key)
        return self._snapshots.get(key)

    def add_snapshot(self, key: bytes, snapshot: Snapshot) -> None:
        """Takes over the allocated `snapshot.slot`."""
        if self.get_snapshot(key):
            self.free_slot(snapshot.slot)
        else:
            self._snapshots[key] = snapshot

    def allocate_slot(self) -> int:
        """Evicts a snapshot if no slot is free."""
        return self._free_slots.pop() if self._free_slots else self._snapshots.popitem(last=False)[1].slot

    def free_slot(self, slot: int) -> None:
        self._free_slots.append(slot)
