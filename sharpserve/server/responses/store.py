"""An LRU store of responses, so that later requests can refer to them."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass

from sharpserve.server.serialization import Json, to_json

NOT_STORED_REASON = "It was never stored, or has been deleted or evicted."

_OVERHEAD_PER_ID = 300  # The approximate bytes of an id and its index entry.


@dataclass(frozen=True)
class StoredResponse:
    response: Json
    input_items: list[Json]  # The whole conversation before it, so that it outlives its predecessors.


@dataclass(frozen=True)
class _Entry:
    """Kept as JSON text, whose size is known."""

    text: str
    output_items: dict[str, str]

    @property
    def size(self) -> int:
        return sum(len(text) + _OVERHEAD_PER_ID for text in (self.text, *self.output_items.values()))


class ResponseStore:
    """In memory, and bounded in bytes: the least recently used responses are evicted. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._response_ids: dict[str, str] = {}  # By output item id.
        self.size = 0

    def put(self, stored: StoredResponse) -> None:
        response_id = stored.response["id"]
        items = {item["id"]: to_json(item) for item in stored.response["output"]}
        entry = _Entry(to_json([stored.response, stored.input_items]), items)
        if entry.size > self._capacity:
            return
        with self._lock:
            self._entries[response_id] = entry
            self._response_ids |= dict.fromkeys(items, response_id)
            self.size += entry.size
            while self.size > self._capacity:
                self._remove_entry(next(iter(self._entries)))

    def get(self, response_id: str) -> StoredResponse | None:
        entry = self._touch_entry(response_id)
        return StoredResponse(*json.loads(entry.text)) if entry else None

    def get_item(self, item_id: str) -> str | None:
        """An output item, as JSON text."""
        entry = self._touch_entry(self._response_ids.get(item_id, ""))
        return entry.output_items[item_id] if entry else None

    def delete(self, response_id: str) -> bool:
        with self._lock:
            if exists := response_id in self._entries:
                self._remove_entry(response_id)
            return exists

    def _touch_entry(self, response_id: str) -> _Entry | None:
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
            return self._entries.get(response_id)

    def _remove_entry(self, response_id: str) -> None:
        entry = self._entries.pop(response_id)
        self.size -= entry.size
        for item_id in entry.output_items:
            del self._response_ids[item_id]
