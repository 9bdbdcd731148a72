"""N-gram speculative decoding: proposes the tokens that followed the same n-gram earlier in the sequence.

While a step is bound by memory bandwidth, a few more rows cost almost nothing. Each token is still sampled
from its own logits; an accepted draft token only means that the next token's logits are already computed.
"""

import itertools

# From the size of the matched n-gram to the number of draft tokens.
_DRAFT_LENGTHS = {16: 15, 6: 15, 3: 5, 2: 3, 1: 1}


class NgramProposer:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # The owner appends to it.
        self._text = ""  # A character for each token, which lets `rfind` do the search.

    def propose(self, max_count: int, min_ngram_size: int = 1) -> list[int]:
        if max_count <= 0:
            return []
        size, continuation = self._find_match([], min_ngram_size)
        return list(
            itertools.islice(itertools.cycle(continuation), min(max_count, _DRAFT_LENGTHS.get(size, 0)))
        )

    def find_next_token(self, draft_tokens: list[int]) -> tuple[int, int | None]:
        """The size of the longest match that ends in `draft_tokens`, and the token that followed it."""
        size, continuation = self._find_match(draft_tokens, 1)
        return size, continuation[0] if size else None

    def _find_match(self, draft_tokens: list[int], min_ngram_size: int) -> tuple[int, list[int]]:
        """The size of the longest matching suffix, and the tokens after its latest occurrence."""
        self._text += "".join(map(chr, self._tokens[len(self._text) :]))
        text = self._text + "".join(map(chr, draft_tokens))
        for size, draft_length in _DRAFT_LENGTHS.items():
            if size >= min_ngram_size and (index := text.rfind(text[-size:], 0, -1)) >= 0:
                return size, list(map(ord, text[index + size : index + size + draft_length]))
        return 0, []
