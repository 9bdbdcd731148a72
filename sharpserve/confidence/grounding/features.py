"""The features of a span. Fitting and serving share them.

Stored detectors depend on these definitions and on their order.
"""

import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The dot products of one token's hidden states with the probes' first parts, and then with their second.
Projection = tuple[float, ...]

# One for each layer that the detector reads. A probe has two parts: for the weighted mean of a span's states,
# and for its last state, which has read the whole span.
NUM_PROBES = 3
PROJECTION_SIZE = 2 * NUM_PROBES
NUM_SPAN_FEATURES = 2 * NUM_PROBES + 6

_CJK = "\u3040-\u30ff\u3400-\u9fff"  # These scripts have no spaces, so each character counts as a word.
_WORD = re.compile(rf"[{_CJK}]|\d+(?:,\d{{3}})*|[^\W\d_{_CJK}]+")
_STEM_LENGTH = 5
_BASE_TOKEN_WEIGHT = 0.15  # A token of a word that the sources lack weighs 1 more.


class SpanToken(NamedTuple):
    text: str
    projection: Projection | None  # None for an output's last token, which no forward pass reads.


class LexicalFeatures(NamedTuple):
    token_weights: NDArray[np.float64]
    values: NDArray[np.float64]


def _get_stem(word: str) -> str:
    return word.replace(",", "") if word[0].isdigit() else word.casefold()[:_STEM_LENGTH]


def extract_stems(text: str) -> list[str]:
    return [_get_stem(word) for word in _WORD.findall(text)]


def hash_stem(stem: str) -> int:
    return zlib.crc32(stem.encode())


class SourceVocabulary:
    """The word stems of a request's sources, and the pairs of adjacent stems."""

    def __init__(self, source_texts: Iterable[str]) -> None:
        self.stem_counts: Counter[str] = Counter()
        self.bigrams: set[tuple[str, str]] = set()
        for text in source_texts:
            self.stem_counts.update(stems := extract_stems(text))
            self.bigrams.update(itertools.pairwise(stems))
        self.word_count = self.stem_counts.total()
        self.counts_by_hash = {hash_stem(stem): count for stem, count in self.stem_counts.items()}


def compute_lexical_features(
    text: str, token_texts: Sequence[str], vocabulary: SourceVocabulary, *, is_json_value: bool
) -> LexicalFeatures:
    words = _WORD.findall(text)
    stems = [_get_stem(word) for word in words]
    is_novel = [stem not in vocabulary.stem_counts for stem in stems]
    is_novel_bigram = [bigram not in vocabulary.bigrams for bigram in itertools.pairwise(stems)]
    values = [
        np.log1p(sum(is_novel)),
        np.mean(is_novel_bigram or is_novel or [False]),
        any(word[0].isdigit() for word in itertools.compress(words, is_novel)),
        any(word[0].isupper() for word in itertools.compress(words[1:], is_novel[1:])),
        np.log1p(len(words)),
        is_json_value,
    ]
    return LexicalFeatures(_compute_token_weights(token_texts, vocabulary), np.array(values, np.float64))


def _compute_token_weights(token_texts: Sequence[str], vocabulary: SourceVocabulary) -> NDArray[np.float64]:
    offsets = np.cumsum([0, *map(len, token_texts)])
    is_novel = np.zeros(offsets[-1] + 1, bool)  # By character, shifted by 1 so that its cumsum starts at 0.
    for match in _WORD.finditer("".join(token_texts)):
        is_novel[match.start() + 1 : match.end() + 1] = _get_stem(match[0]) not in vocabulary.stem_counts
    return np.where(np.diff(is_novel.cumsum()[offsets]), 1 + _BASE_TOKEN_WEIGHT, _BASE_TOKEN_WEIGHT)


def compute_span_features(lexical: LexicalFeatures, projections: NDArray[np.float64]) -> NDArray[np.float64]:
    """`projections` is [tokens, PROJECTION_SIZE], and may lack the last tokens. Higher means supported."""
    if not len(projections):
        return np.concatenate([np.zeros(2 * NUM_PROBES), lexical.values])
    mean_parts, last_parts = np.hsplit(projections, 2)
    means = np.average(mean_parts, 0, lexical.token_weights[: len(projections)])
    return np.concatenate([means + last_parts[-1], mean_parts.min(0), lexical.values])
