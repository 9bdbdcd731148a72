"""Maps a prompt's tokens to the source sentences that they encode, without knowing the chat template."""

import json
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from sharpserve.confidence.grounding.segmentation import Span

NO_SENTENCE = -1

_MAX_ALIGNED_SOURCES = 1024  # Each one scans the whole prompt, so only the longest are aligned.
# How a template can render text: through `tojson`, with or without escaping non-ASCII, or verbatim.
_ENCODINGS: tuple[Callable[[str], str], ...] = (
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    str,
)


def align_prompt_tokens(
    token_bytes: Sequence[bytes], source_texts: Sequence[str], sentences: Sequence[Sequence[Span]]
) -> NDArray[np.int32]:
    """Each token's index in the concatenation of the sources' `sentences`, or `NO_SENTENCE`.

    A source is aligned only if the prompt contains its text exactly once, so no token is misattributed.
    """
    prompt, token_ends = b"".join(token_bytes), np.cumsum(list(map(len, token_bytes)))
    first_indices = [0, *accumulate(map(len, sentences))]
    sentence_indices = np.full(len(token_bytes), NO_SENTENCE, np.int32)
    by_length = sorted(range(len(source_texts)), key=lambda index: -len(source_texts[index]))
    for source_index in by_length[:_MAX_ALIGNED_SOURCES] if prompt else ():
        byte_ranges = _find_sentences(prompt, source_texts[source_index], sentences[source_index])
        for index, (start, end) in enumerate(byte_ranges, first_indices[source_index]):
            first_token, last_token = token_ends.searchsorted([start, end - 1], "right")
            sentence_indices[first_token : last_token + 1] = index
    return sentence_indices


def _find_sentences(prompt: bytes, text: str, sentences: Sequence[Span]) -> list[tuple[int, int]]:
    """Each sentence's byte range in `prompt`, or none. Templates may trim the text around them."""
    boundaries = [offset for sentence in sentences for offset in (sentence.start, sentence.end)]
    for encode in _ENCODINGS if sentences else ():
        pieces = [encode(text[start:end]).encode() for start, end in pairwise(boundaries)]
        encoded_text = b"".join(pieces)
        if (start := prompt.find(encoded_text)) >= 0:
            offsets = list(accumulate(map(len, pieces), initial=start))
            is_unique = prompt.find(encoded_text, start + 1) < 0
            return list(zip(offsets[::2], offsets[1::2], strict=True)) if is_unique else []
    return []
