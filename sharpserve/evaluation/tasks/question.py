"""A question with its reference answers, a model's response to it, and clusters of related questions."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]  # The correct ones, best first.
    incorrect_answers: tuple[str, ...] = ()
    context: str = ""
    subject: str = ""  # A substring of `text`, if the data set has a subject column.

    @property
    def choices(self) -> tuple[str, ...]:
        return self.answers + self.incorrect_answers

    @property
    def fingerprint(self) -> int:
        """A hash of `text` that ignores case and punctuation. Profiles store it, so it must not change."""
        letters = "".join(filter(str.isalnum, self.text.casefold()))
        return int.from_bytes(hashlib.sha256(letters.encode()).digest()[:8], signed=True)


@dataclass(frozen=True)
class ModelResponse:
    text: str = ""
    scores: list[float] = field(default_factory=list)  # One per choice, in a multiple-choice task.
    num_tokens: int = 0
    seconds: float | None = None  # None if it shared forward passes with other methods.
    is_reasoning_truncated: bool = False


def assign_cluster_ids(questions: Sequence[Question]) -> NDArray[np.int64]:
    """Consecutive ids from 0. Questions with the same text or context share one."""
    clusters = DisjointSet(range(len(questions)))
    first_indices: dict[int | str, int] = {}
    for index, question in enumerate(questions):
        clusters.merge(index, first_indices.setdefault(question.fingerprint, index))
        if question.context:
            clusters.merge(index, first_indices.setdefault(question.context, index))
    return np.unique([clusters[index] for index in range(len(questions))], return_inverse=True)[1]
