"""Finds the document sentence that can replace a span which garbled it."""

from sharpserve.confidence.grounding.citations import CitationIndex
from sharpserve.confidence.grounding.features import extract_stems

_MIN_ANSWER_SCORE = 0.35  # An answer that scores lower is usually to a question that no sentence answers.
_MAX_QUOTE_LENGTH = 400
_MIN_KEYWORD_LENGTH = 4
_QUESTION_MARKS = "?\uff1f\u061f"  # ASCII, full-width and Arabic.


class QuoteFinder:
    def __init__(self, document_index: CitationIndex, user_text: str) -> None:
        self._index = document_index
        # Any related sentence serves an instruction, such as one to summarize.
        self._question = user_text if any(mark in user_text for mark in _QUESTION_MARKS) else ""
        self._keywords = {stem for stem in extract_stems(self._question) if len(stem) >= _MIN_KEYWORD_LENGTH}

    def find_quote(self, span_text: str, span_score: float) -> str:
        """The closest sentence to the span that shares a keyword with the question, or an empty string."""
        if self._question and span_score < _MIN_ANSWER_SCORE:
            return ""
        for citation in self._index.find_citations(f"{self._question} {span_text}"):
            text = citation.sentence.text
            is_relevant = not self._question or not self._keywords.isdisjoint(extract_stems(text))
            if is_relevant and len(text) <= _MAX_QUOTE_LENGTH:
                return text
        return ""
