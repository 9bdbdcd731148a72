"""`--detector-logs`: logged answers that are labelled correct or incorrect, and their traces."""

import random
import statistics
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import model_validator

from sharpserve.confidence.trace import GenerationTrace
from sharpserve.engine.text.documents import Turn
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.config import RunConfig
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.grounding.conversations import Conversation, ConversationEncoder
from sharpserve.evaluation.tasks.logs import LogRow, add_system_prompt, read_log_rows
from sharpserve.evaluation.tasks.question import Question


class LoggedAnswer(NamedTuple):
    question: Question  # The last user message. It has no reference answers.
    turns: list[Turn]
    response: str
    is_correct: bool


class Logs(NamedTuple):
    name: str
    answers: list[LoggedAnswer]


class _Row(LogRow):
    # Not a boolean or a number, since data sets disagree on which class is 1.
    label: Literal["correct", "incorrect"]

    @model_validator(mode="after")
    def check_messages(self) -> Self:
        if not any(message.role == "user" for message in self.messages):
            raise ValueError("`messages` needs a user message before the answer")
        return self


def load_logs(config: RunConfig) -> Logs | None:
    if not config.detector_logs:
        return None
    path, answers = Path(config.detector_logs).expanduser(), []
    for _, row in read_log_rows(path, _Row):
        text = next(turn["content"] for turn in reversed(row.turns) if turn["role"] == "user")
        turns = add_system_prompt(row.turns, config.system_prompt)
        answers.append(LoggedAnswer(Question(text, ()), turns, row.response, row.label == "correct"))
    if not answers:
        raise EvaluationError(f"{path} has no rows.")
    return Logs(path.name, random.Random(config.seed).sample(answers, len(answers)))


def iter_logged_traces(
    evaluator: Evaluator, logs: Logs, limit: int, notes: list[str], excluded_fingerprints: Container[int] = ()
) -> Iterator[tuple[LoggedAnswer, GenerationTrace]]:
    """Teacher-forces up to `limit` answers. Appends a line to `notes` for each reason to omit some."""
    encoder, max_length = ConversationEncoder(evaluator.model), evaluator.model.max_model_len
    answers = [answer for answer in logs.answers if answer.question.fingerprint not in excluded_fingerprints]
    encoded = []
    for answer in answers[:limit]:
        prompt = encoder.encode_prompt(
            Conversation(answer.turns, []), evaluator.prompt_builder.reasoning_format
        )
        response = encoder.encode_response(answer.response, prompt)
        if len(prompt) + len(response) <= max_length:
            encoded.append((answer, (prompt, response)))
    exclusion_counts = {
        "used for fitting": len(logs.answers) - len(answers),
        f"beyond the limit of {limit:,}": len(answers[limit:]),
        f"too long for a context of {max_length} tokens": len(answers[:limit]) - len(encoded),
    }
    notes += [
        f"Excluded from {logs.name}: {count:,} {reason}."
        for reason, count in exclusion_counts.items()
        if count
    ]
    if not encoded:
        raise EvaluationError(" ".join([f"{logs.name} has no usable answer.", *notes]))
    traces = evaluator.trace_store.iter_forced_traces([pair for _, pair in encoded], logs.name)
    return zip((answer for answer, _ in encoded), traces, strict=True)


def find_system_prompt(logs: Logs) -> str | None:
    """The most common one."""
    turns = (turn for answer in logs.answers for turn in answer.turns)
    texts: list[str] = [turn["content"] for turn in turns if turn["role"] == "system"]
    return statistics.mode(texts) if texts else None
