"""The entropy cache: an LRU of tensors on the model's device, bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class EntropyCacheEntry:
    """The state needed to extend the entropy vector past a prefix. Its tensors are never modified."""

    sums: Tensor
    vector: Tensor | None = None  # The entropy vector, if a prompt ended here.
    pending_states: Tensor | None = None  # Hidden states of the prefix's last positions, not yet in `sums`.

    @property
    def nbytes(self) -> int:
        tensors = (self.sums, self.vector, self.pending_states)
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)


class EntropyCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._entries: OrderedDict[Hashable, EntropyCacheEntry] = OrderedDict()

    def get(self, key: Hashable) -> EntropyCacheEntry | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, entry: EntropyCacheEntry) -> None:
        if key in self._entries:
            self.nbytes -= self._entries.pop(key).nbytes
        if entry.nbytes > self.capacity:
            return
        self._entries[key] = entry
        self.nbytes += entry.nbytes
        while self.nbytes > self.capacity:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0

    def find_newest_pending(self) -> tuple[Hashable, EntropyCacheEntry] | None:
        items = reversed(self._entries.items())
        return next(((key, entry) for key, entry in items if entry.pending_states is not None), None)
