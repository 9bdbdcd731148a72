"""Reads the labelled answers of `--grounding-data`: rows with a `context`, or logged conversations."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, StrictBool, model_validator
from pydantic_core import from_json

from sharpserve.engine.text.documents import Document, Turn
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.inference.response_cache import compute_digest
from sharpserve.evaluation.tasks.logs import LogRow, add_system_prompt, read_log_rows

DEFAULT_QUESTION = "Summarize the documents."


class Fingerprints(NamedTuple):
    """A profile stores those of its training data, so that `eval` can exclude it."""

    sources: int
    answer: int


@dataclass(frozen=True, eq=False)
class GroundingExample:
    turns: list[Turn]  # The conversation before the answer.
    documents: list[Document]
    response: str
    is_supported: bool
    # Character ranges of `response`. None if the answer is unsupported, and the row doesn't say where.
    unsupported_ranges: list[tuple[int, int]] | None
    source_id: str | None = None
    task: str | None = None
    split: str | None = None
    line_number: int = 0  # 0 if it comes from no file.

    def add_system_prompt(self, text: str | None) -> Self:
        return replace(self, turns=add_system_prompt(self.turns, text))

    @cached_property
    def is_json(self) -> bool:
        try:
            return isinstance(from_json(self.response), dict | list)
        except ValueError:
            return False

    @property
    def source_texts(self) -> list[str]:
        if self.documents:
            return [text for document in self.documents for text in (document.title, document.text) if text]
        return [turn["content"] for turn in self.turns if turn["role"] != "assistant"]

    @cached_property
    def source_digest(self) -> str:
        return compute_digest(self.source_texts)

    @property
    def fingerprints(self) -> Fingerprints:
        digests = self.source_digest, compute_digest(self.source_digest, self.response)
        return Fingerprints(*(int(digest[:15], 16) for digest in digests))

    @property
    def cluster_key(self) -> str:
        """Examples with equal keys stay in one fold, and are resampled together."""
        return self.source_id or self.source_digest


@dataclass(frozen=True)
class GroundingData:
    name: str
    examples: list[GroundingExample]
    notes: tuple[str, ...] = ()
    is_synthetic: bool = False  # The labels hold by construction.

    def __post_init__(self) -> None:
        if not self.examples:
            raise EvaluationError(" ".join([f"{self.name} has no usable answer.", *self.notes]))

    def exclude_examples(self, predicate: Callable[[GroundingExample], bool], reason: str) -> Self:
        examples = [example for example in self.examples if not predicate(example)]
        if not (count := len(self.examples) - len(examples)):
            return self
        return replace(self, examples=examples, notes=(*self.notes, f"Excluded: {count:,} {reason}."))


def _parse_range(span: Any) -> Any:
    return (span.get("start"), span.get("end")) if isinstance(span, dict) else span


def _parse_document(document: Any) -> Any:
    return {"text": document} if isinstance(document, str) else document


class _Document(BaseModel):
    text: str
    title: str | None = None


class _Row(LogRow):
    context: str | None = None
    question: str | None = None
    documents: list[Annotated[_Document, BeforeValidator(_parse_document)]] | None = None
    spans: list[Annotated[tuple[int, int], BeforeValidator(_parse_range)]] | None = None
    # Not a boolean or a number, since data sets disagree on which class is 1.
    label: Literal["supported", "unsupported"] | None = None
    hallucinated: StrictBool | None = None
    source_id: str | None = None
    task: str | None = None
    split: str | None = None

    @model_validator(mode="after")
    def check_fields(self) -> Self:
        if not (self.context or self.documents or self.messages):
            raise ValueError("it needs `context`, `documents` or `messages` before the answer")
        if any(not 0 <= start < end <= len(self.response) for start, end in self.spans or ()):
            raise ValueError(f"`spans` must satisfy 0 <= start < end <= {len(self.response)}")
        if not (labels := self.get_labels()):
            raise ValueError("it needs `spans`, `label` or `hallucinated`")
        if len(labels) > 1:
            raise ValueError("`spans`, `label` and `hallucinated` contradict each other")
        return self

    def get_labels(self) -> set[bool]:
        """Whether the answer is supported, by each field that is set. Empty `spans` defer to the others."""
        labels = {False} if self.spans else set()
        labels |= set() if self.label is None else {self.label == "supported"}
        labels |= set() if self.hallucinated is None else {not self.hallucinated}
        return labels or ({True} if self.spans == [] else set())

    def build_example(self, line_number: int) -> GroundingExample:
        documents = [Document(self.context)] if self.context else []
        documents += [Document(document.text, document.title) for document in self.documents or ()]
        [is_supported] = self.get_labels()
        return GroundingExample(
            self.turns or [{"role": "user", "content": self.question or DEFAULT_QUESTION}],
            documents,
            self.response,
            is_supported,
            [] if is_supported else self.spans or None,
            self.source_id,
            self.task,
            self.split,
            line_number,
        )


def load_grounding_data(file: str) -> GroundingData:
    path = Path(file).expanduser()
    return GroundingData(path.name, [row.build_example(number) for number, row in read_log_rows(path, _Row)])


def sample_examples(data: GroundingData, limit: int, seed: int) -> GroundingData:
    """At most `limit` answers, source by source, since the answers to one source share a prefill."""
    clusters: dict[str, list[GroundingExample]] = {}
    for example in data.examples:
        clusters.setdefault(example.cluster_key, []).append(example)
    shuffled = random.Random(seed).sample(list(clusters.values()), len(clusters))
    examples = [example for cluster in shuffled for example in cluster][:limit]
    note = f"A sample of the {len(data.examples):,} answers, with seed {seed}: see --grounding-limit."
    return replace(
        data, examples=examples, notes=(*data.notes, note) if data.examples[limit:] else data.notes
    )
