"""`eval --grounding-questions`: the model's own answers, labelled by the reference answers."""

from collections import Counter

from sharpserve.engine.text.documents import Document
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.config import EvalConfig
from sharpserve.evaluation.grounding.conversations import Conversation
from sharpserve.evaluation.grounding.examples import GroundingData, GroundingExample
from sharpserve.evaluation.grounding.generation import ResponseGenerator
from sharpserve.evaluation.grounding.questions import (
    SYSTEM_PROMPT,
    Grade,
    build_document_questions,
    grade_response,
)
from sharpserve.evaluation.tasks.loading import DataSet, load_data

_DEFAULT_MAX_TOKENS = 96
_LABEL_NOTE = (
    "An answer is labelled supported if it declines, or if it has a reference answer and the evidence is "
    "present. So a wrong answer that quotes the passage counts as unsupported."
)


def load_questions(spec: str) -> DataSet:
    data = load_data(spec)
    if count := sum(not question.context for question in data.questions):
        raise EvaluationError(
            f"--grounding-questions needs a `context` for every question, and {count:,} of {data.name} "
            "have none."
        )
    return data


def generate_own_answers(generator: ResponseGenerator, data: DataSet, config: EvalConfig) -> GroundingData:
    items = build_document_questions(data.questions, config.seed)[: config.grounding_limit]
    system_turn = {"role": "system", "content": config.system_prompt or SYSTEM_PROMPT}
    conversations = [
        Conversation([system_turn, {"role": "user", "content": item.question.text}], [Document(item.passage)])
        for item in items
    ]
    responses = generator.generate_texts(conversations, config.max_tokens or _DEFAULT_MAX_TOKENS, "Answering")
    examples, counts = [], dict[str, Counter[Grade]]()
    for item, (turns, documents), response in zip(items, conversations, responses, strict=True):
        grade = grade_response(response, item.question.answers, is_answerable=item.is_answerable)
        task = "answerable" if item.is_answerable else "unanswerable"
        counts.setdefault(task, Counter())[grade] += bool(response)
        is_supported = grade is not Grade.INCORRECT
        ranges: list[tuple[int, int]] | None = [] if is_supported else None
        examples.append(
            GroundingExample(turns, documents, response, is_supported, ranges, item.question.context, task)
        )
    notes = [
        f"Answers to {task} questions: {', '.join(f'{counts[task][grade]:,} {grade}' for grade in Grade)}."
        for task in sorted(counts)
    ]
    return GroundingData(data.name, examples, (*notes, _LABEL_NOTE, *data.notes))
