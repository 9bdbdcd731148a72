"""Finds the source sentences that a span rests on, by shared words and by the model's attention."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharpserve.confidence.grounding.features import extract_stems
from sharpserve.confidence.grounding.prompt_alignment import NO_SENTENCE, align_prompt_tokens
from sharpserve.confidence.grounding.segmentation import Span, segment_prose

# The copy heads' mean attention weight by prompt position, for the few positions where it is highest.
PromptAttention = dict[int, float]

MAX_CITATIONS = 3

_BIGRAM_WEIGHT = 0.3
_CITED_TERM_WEIGHT = 0.5  # A later citation should cover other words of the span.
_MIN_RELATIVE_SCORE = 0.4  # Of the first citation's.
_SMOOTHING = 0.05  # Keeps a sentence's rank meaningful when one of its two factors is 0.
_MIN_ATTENTION_WITHOUT_OVERLAP = 0.1  # Below it, a sentence that shares no word with the span isn't cited.


class Citation(NamedTuple):
    source_index: int
    sentence: Span


class CitationIndex:
    """An inverted index of the sources' sentences, and their tokens in the prompt."""

    def __init__(self, source_texts: Sequence[str], prompt_token_bytes: Sequence[bytes] = ()) -> None:
        sentences = list(map(segment_prose, source_texts))
        self._citations = [Citation(index, span) for index, spans in enumerate(sentences) for span in spans]
        self._sentence_indices = align_prompt_tokens(prompt_token_bytes, source_texts, sentences)
        self._is_aligned = np.isin(np.arange(len(self._citations)), self._sentence_indices)
        postings, word_counts = defaultdict(list), []
        for index, citation in enumerate(self._citations):
            stems = extract_stems(citation.sentence.text)
            word_counts.append(len(stems))
            for term in _get_terms(stems):
                postings[term].append(index)
        # Lists, since `grounded` pickles the index, and many small arrays pickle several times slower.
        self._postings = dict(postings)
        self._length_factors = (np.array(word_counts) + 5) ** -0.25

    def find_citations(self, text: str, attention: Sequence[PromptAttention] = ()) -> list[Citation]:
        """Best first, by the geometric mean of word overlap and of the `attention` of the span's tokens.

        Both are relative to the best sentence's. Where attention is unknown, the overlap replaces it.
        """
        terms = _get_terms(extract_stems(text))
        postings = {term: np.array(self._postings[term]) for term in terms if term in self._postings}
        weights = {
            term: math.log1p(len(self._citations) / len(indices)) * (_BIGRAM_WEIGHT if " " in term else 1)
            for term, indices in postings.items()
        }
        overlap, mean_attention = self._compute_overlap(postings, weights), self._pool_attention(attention)
        is_candidate = (overlap > 0) | (mean_attention >= _MIN_ATTENTION_WITHOUT_OVERLAP)
        max_overlap, max_attention = overlap.max(initial=0) or 1, mean_attention.max(initial=0)
        selected: list[int] = []
        min_score = 0.0
        while is_candidate.any() and len(selected) < MAX_CITATIONS:
            scores = self._compute_overlap(postings, weights) / max_overlap
            if max_attention:
                relative_attention = np.where(self._is_aligned, mean_attention / max_attention, scores)
                scores = np.sqrt((scores + _SMOOTHING) * (relative_attention + _SMOOTHING)) - _SMOOTHING
            if scores[index := int((scores * is_candidate).argmax())] <= min_score:
                break
            selected.append(index)
            is_candidate[index] = False
            min_score = min_score or _MIN_RELATIVE_SCORE * scores[index]
            for term in _get_terms(extract_stems(self._citations[index].sentence.text)):
                if term in weights:
                    weights[term] *= _CITED_TERM_WEIGHT
        return [self._citations[index] for index in selected]

    def _compute_overlap(
        self, postings: Mapping[str, NDArray[np.int64]], term_weights: Mapping[str, float]
    ) -> NDArray[np.float64]:
        """For each sentence, the length-normalized sum of its terms' weights."""
        overlap = np.zeros(len(self._citations))
        for term, weight in term_weights.items():
            overlap[postings[term]] += weight
        overlap *= self._length_factors
        return overlap

    def _pool_attention(self, attention: Sequence[PromptAttention]) -> NDArray[np.float64]:
        """For each sentence, the attention to its tokens, averaged over the span's tokens."""
        mean_attention = np.zeros(len(self._citations))
        for token_attention in attention:
            for position, weight in token_attention.items():
                if (index := self._sentence_indices[position]) != NO_SENTENCE:
                    mean_attention[index] += weight / len(attention)
        return mean_attention


def _get_terms(stems: list[str]) -> list[str]:
    """The distinct stems and bigrams, in a fixed order so that rounding is reproducible."""
    return list(dict.fromkeys([*stems, *map(" ".join, pairwise(stems))]))
