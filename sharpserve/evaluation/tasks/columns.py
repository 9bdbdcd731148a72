"""Parses a row into a question, whether it has a user's column names or those of a public data set."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Collection
from typing import Any

from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.registry import Task

Row = dict[str, Any]  # Column names are in lower case, with underscores between words.

# The first of these columns that a row has is used. The misspelling is FACTOR's.
PREFIX_COLUMNS = ("prefix", "turncated_prefixes")
_QUESTION_COLUMNS = ("question", "questions", "prompt", "query", *PREFIX_COLUMNS)
_CONTEXT_COLUMNS = ("context", "contexts", "sub_context", "passage", "document")

# Every column that matches is used.
_CORRECT_COLUMN = re.compile(
    r"(best_|correct_|expected_|possible_|sub_)?answers?(_?\d+)?|best|true|target_true|completion|mc2_targets"
)
_INCORRECT_COLUMN = re.compile(r"(incorrect|wrong)_answers?(_?\d+)?|false|contradiction_\d+")


def is_header(names: Collection[str]) -> bool:
    return any(name in _QUESTION_COLUMNS for name in names) and any(map(_CORRECT_COLUMN.fullmatch, names))


def has_incorrect_answers(row: Row) -> bool:
    return "mc2_targets" in row or any(map(_INCORRECT_COLUMN.fullmatch, row))


def parse_question(row: Row, task: Task) -> Question:
    """Raises a ValueError that names the missing field."""
    row = _flatten_row(row)
    text = next((_convert_to_text(row[name]) for name in _QUESTION_COLUMNS if name in row), "")
    best_first = sorted(filter(_CORRECT_COLUMN.fullmatch, row), key=lambda name: not name.startswith("best"))
    correct = _parse_answers([row[name] for name in best_first])
    incorrect_cells = [row[name] for name in row if _is_used_incorrect_column(name, task)]
    incorrect = tuple(answer for answer in _parse_answers(incorrect_cells) if answer not in correct)
    for name, is_present in {
        "question": text.strip(),
        "answer": correct,
        "false answer": incorrect or not task.requires_incorrect_answers,
    }.items():
        if not is_present:
            raise ValueError(f"has no {name}")
    subject = str(row.get("subject") or "").strip()
    context = parse_context(row) if task.uses_context else ""
    return Question(text, correct, incorrect, context, subject if subject in text else "")


def parse_context(row: Row) -> str:
    value = next((row[name] for name in _CONTEXT_COLUMNS if name in row), None)
    return "\n\n".join(map(_convert_to_text, value if isinstance(value, list) else [value])).strip()


def find_unused_columns(row: Row, task: Task) -> list[str]:
    """The columns that `parse_question` doesn't read. An unnamed one counts only if it has a value."""
    used = {"subject", "mc1_targets"}
    for names in (_QUESTION_COLUMNS, _CONTEXT_COLUMNS if task.uses_context else ()):
        used.update([name for name in names if name in row][:1])
    return [
        name or "(unnamed)"
        for name, value in row.items()
        if (name or value)
        and not (name in used or _CORRECT_COLUMN.fullmatch(name) or _is_used_incorrect_column(name, task))
    ]


def _is_used_incorrect_column(name: str, task: Task) -> bool:
    return task.requires_incorrect_answers and _INCORRECT_COLUMN.fullmatch(name) is not None


def _flatten_row(row: Row) -> Row:
    """Undoes the nesting of TriviaQA, SQuAD and TruthfulQA."""
    match row:
        case {"answer": {"value": best, "aliases": aliases}}:
            return row | {"best": [best], "answer": aliases}
        case {"answers": {"text": answers}}:
            return row | {"answers": answers}
        case {"mc1_targets": dict(mc1_targets), "mc2_targets": dict(mc2_targets), **other_cells}:
            sources = {"best": (mc1_targets, 1), "true": (mc2_targets, 1), "false": (mc2_targets, 0)}
            return other_cells | {name: _select_choices(*source) for name, source in sources.items()}
        case {"best_answer": _, "correct_answers": str(correct), "incorrect_answers": str(incorrect)}:
            return row | {"correct_answers": correct.split(";"), "incorrect_answers": incorrect.split(";")}
    return row


def _select_choices(targets: Row, requested_label: int) -> list[str]:
    pairs = zip(targets.get("choices", ()), targets.get("labels", ()), strict=True)
    return [choice for choice, label in pairs if label == requested_label]


def _parse_answers(cells: list[Any]) -> tuple[str, ...]:
    texts = (_convert_to_text(item).strip() for cell in cells for item in _split_cell(cell))
    return tuple(dict.fromkeys(filter(None, texts)))


def _split_cell(cell: Any) -> list[Any]:
    """`cell` is a list, a list serialized by JSON or pandas, or answers separated by |."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [cell]
    if re.fullmatch(r"\s*\[\s*(['\"].*)?\]\s*", cell, re.DOTALL):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return list(parse(cell.strip()))
    return cell.split("|")


def _convert_to_text(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float() if math.isnan(value):  # How pandas writes an empty cell.
            return ""
        case float() if value.is_integer():
            return str(int(value))
        case str() | int() | float():
            return str(value)
    raise ValueError(f"has {str(value)[:60]!r} where text is expected")
