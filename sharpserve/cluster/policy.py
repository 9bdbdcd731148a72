"""Selects a request's replica: the one with the longest cached prefix, unless it is overloaded."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

from sharpserve.cache.prefix import PAGE_TOKENS, PrefixKeys

_MAX_INDEXED_KEYS = 2**16  # For each replica: about two million tokens, which few KV pools exceed.


class RoutedRequest:
    """The router reads its attributes. It is pickled as `payload`, so the replica receives only that."""

    def __init__(self, payload: bytes, prompt: list[int], cache_salt: str, choice_count: int) -> None:
        self._payload = payload
        self.keys = PrefixKeys(prompt, cache_salt)
        self.prompt_length = len(prompt)
        self.page_keys = [self.keys[end] for end in range(PAGE_TOKENS, len(prompt) + 1, PAGE_TOKENS)]
        self.unfinished_choice_count = choice_count

    def __reduce__(self) -> Any:
        return bytes, (self._payload,)


class ReplicaPrefixIndex:
    """The requests routed to one replica, with an LRU set of the keys of their pages and full prompts."""

    def __init__(self) -> None:
        self.requests: set[RoutedRequest] = set()
        self._keys: OrderedDict[bytes, None] = OrderedDict()

    def add_request(self, request: RoutedRequest) -> None:
        self.requests.add(request)
        for key in (
            request.keys[request.prompt_length],
            *reversed(request.page_keys),
        ):  # Evict suffixes first.
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > _MAX_INDEXED_KEYS:
            self._keys.popitem(last=False)

    def count_cached_tokens(self, request: RoutedRequest) -> int:
        missing_pages = (index for index, key in enumerate(request.page_keys) if key not in self._keys)
        paged_length = PAGE_TOKENS * next(missing_pages, len(request.page_keys))
        # A full prompt's key distinguishes a conversation's replica from those with only its system prompt.
        lengths = range(min(request.prompt_length, paged_length + PAGE_TOKENS - 1), paged_length, -1)
        return next((length for length in lengths if request.keys[length] in self._keys), paged_length)


class PrefixAwarePolicy:
    """Counts choices as it assigns them. Ray's own counts lag, and would send a burst to one replica."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._indexes: dict[Hashable, ReplicaPrefixIndex] = {}

    def rank_replicas(self, request: RoutedRequest, replica_ids: Iterable[Hashable]) -> list[Any]:
        """The replicas with fewer than `capacity` unfinished choices, best first."""
        self._indexes = {id_: self._indexes.get(id_) or ReplicaPrefixIndex() for id_ in replica_ids}
        loads = {}
        for replica_id, index in self._indexes.items():
            index.requests = {other for other in index.requests - {request} if other.unfinished_choice_count}
            loads[replica_id] = sum(other.unfinished_choice_count for other in index.requests)

        def get_sort_key(replica_id: Hashable) -> tuple[bool, int, int]:
            is_overloaded = loads[replica_id] > 2 * min(loads.values()) + 2
            return is_overloaded, -self._indexes[replica_id].count_cached_tokens(request), loads[replica_id]

        return sorted((id_ for id_, load in loads.items() if load < self._capacity), key=get_sort_key)

    def assign_request(self, request: RoutedRequest, replica_id: Hashable) -> None:
        if (selected := self._indexes.get(replica_id)) and request not in selected.requests:
            for index in self._indexes.values():
                index.requests.discard(request)
            selected.add_request(request)
