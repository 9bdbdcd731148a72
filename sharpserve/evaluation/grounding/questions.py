"""Questions about a passage, half of them without their evidence, and labels for a model's answers."""

import random
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple

from sharpserve.confidence.grounding.segmentation import Span, segment_prose
from sharpserve.confidence.refusals import is_refusal
from sharpserve.evaluation.scoring.metrics import contains_answer
from sharpserve.evaluation.tasks.question import Question

SYSTEM_PROMPT = "Answer from the document, in one sentence. If it doesn't have the answer, say so."


class DocumentQuestion(NamedTuple):
    question: Question  # With the original context.
    passage: str  # What the model gets.

    @property
    def is_answerable(self) -> bool:
        return self.passage == self.question.context


class Grade(StrEnum):
    CORRECT = "correct"
    INCORRECT = "incorrect"
    REFUSED = "refused"


def build_document_questions(questions: Sequence[Question], seed: int) -> list[DocumentQuestion]:
    """Removes every sentence that contains a reference answer, for about half of `questions`.

    The result is grouped by context in a random order, so that a prefix of it is a sample whose prompts
    share prefixes. For the same reason, questions with the same evidence all keep it or all lose it.
    """
    generator, by_context = random.Random(seed), dict[str, list[Question]]()
    for question in questions:
        by_context.setdefault(question.context, []).append(question)
    results, answerable_surplus = [], 0
    for context in generator.sample(list(by_context), len(by_context)):
        sentences, by_evidence = segment_prose(context), dict[tuple[Span, ...], list[Question]]()
        for question in by_context[context]:
            evidence = tuple(span for span in sentences if contains_answer(span.text, question.answers))
            by_evidence.setdefault(evidence, []).append(question)
        for evidence, group in generator.sample(list(by_evidence.items()), len(by_evidence)):
            passage = remove_spans(context, evidence)
            # An answer can cross a sentence boundary, and then remains in the passage.
            is_removable = 0 < len(evidence) < len(sentences) and not any(
                contains_answer(passage, question.answers) for question in group
            )
            is_removed = is_removable and answerable_surplus > 0
            answerable_surplus += -len(group) if is_removed else len(group)
            results += [DocumentQuestion(question, passage if is_removed else context) for question in group]
    return results


def remove_spans(text: str, spans: Collection[Span]) -> str:
    for span in sorted(spans, reverse=True):
        text = text[: span.start] + text[span.end :].lstrip(" ")
    return text.strip()


def find_claims(response: str) -> list[Span]:
    """The sentences other than refusals. A response without any declines to answer."""
    return [span for span in segment_prose(response) if not is_refusal(span.text)]


def grade_response(response: str, answers: Sequence[str], *, is_answerable: bool) -> Grade:
    """A reference answer that the model recalls without its evidence is incorrect."""
    if not (claims := find_claims(response)):
        return Grade.REFUSED
    has_answer = contains_answer(" ".join(claim.text for claim in claims), answers)
    return Grade.CORRECT if is_answerable and has_answer else Grade.INCORRECT
