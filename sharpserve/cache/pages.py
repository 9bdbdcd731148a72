"""The KV pages' reference counts and the prefix cache's index. The backend owns the tensors."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass

from sharpserve.cache.prefix import PAGE_TOKENS, PrefixKeys


@dataclass(frozen=True)
class PrefixHit:
    length: int
    full_pages: list[int]  # To be shared.
    partial_page: int | None  # To be copied, since the new sequence will write to it.


class PagePool:
    """A page is referenced, cached (unreferenced, but still indexed) or free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._reference_counts = [0] * size
        self._free_pages = list(range(size))  # A heap: reusing low pages leaves the other memory untouched.
        self._cached_pages: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._pages_by_key: dict[bytes, int] = {}
        self._keys_by_page: dict[int, list[bytes]] = {}

    @property
    def num_cached_pages(self) -> int:
        return len(self._cached_pages)

    @property
    def num_available_pages(self) -> int:
        return len(self._free_pages) + len(self._cached_pages)

    def is_referenced(self, page: int) -> bool:
        return self._reference_counts[page] > 0

    def find_prefix(self, keys: PrefixKeys, max_length: int) -> PrefixHit:
        """The longest cached prefix of at most `max_length` tokens."""
        pages = []
        for length in range(PAGE_TOKENS, max_length + 1, PAGE_TOKENS):
            if (page := self._pages_by_key.get(keys[length])) is None:
                break
            pages.append(page)
        aligned_length = len(pages) * PAGE_TOKENS
        for length in range(min(max_length, aligned_length + PAGE_TOKENS - 1), aligned_length, -1):
            if (page := self._pages_by_key.get(keys[length])) is not None:
                return PrefixHit(length, pages, page)
        return PrefixHit(aligned_length, pages, None)

    def share_pages(self, pages: list[int]) -> None:
        for page in pages:
            self._cached_pages.pop(page, None)
            self._reference_counts[page] += 1

    def mark_recently_used(self, page: int) -> None:
        if page in self._cached_pages:
            self._cached_pages.move_to_end(page)

    def allocate_page(self) -> int:
        if self._free_pages:
            page = heapq.heappop(self._free_pages)
        else:
            page, _ = self._cached_pages.popitem(last=False)
            for key in self._keys_by_page.pop(page):
                del self._pages_by_key[key]
        self._reference_counts[page] = 1
        return page

    def cache_prefix(self, key: bytes, page: int) -> None:
        """Records that the prefix `key` ends in `page`. The page's owner may still append tokens to it."""
        if key not in self._pages_by_key:
            self._pages_by_key[key] = page
            self._keys_by_page.setdefault(page, []).append(key)

    def release_pages(self, pages: list[int]) -> None:
        # Last page first, so that eviction shortens a prefix from its end.
        for page in reversed(pages):
            self._reference_counts[page] -= 1
            if self._reference_counts[page] > 0:
                continue
            if page in self._keys_by_page:
                self._cached_pages[page] = None
            else:
                heapq.heappush(self._free_pages, page)
