"""Loads the task and the questions that `--data` names: a download, or a CSV, TSV or JSON Lines file."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import from_json

from sharpserve.errors import EvaluationError
from sharpserve.evaluation.tasks import columns, registry
from sharpserve.evaluation.tasks.columns import Row
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.registry import PUBLIC_TASKS, TASKS, Task

_NumberedRows = list[tuple[int, Row]]  # With the number of the line that each starts on.

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 50


class DownloadError(EvaluationError):
    pass


@dataclass(frozen=True)
class DataSet:
    name: str
    task: Task
    questions: list[Question]
    notes: tuple[str, ...] = ()


def load_data(spec: str) -> DataSet:
    """`spec` is a task's name, a file, or TASK=FILE. A file named after a task is read as that task."""
    name, _, file = spec.partition("=")
    task = TASKS.get(name)
    if task and task.source and not file:
        return DataSet(name, task, _parse_questions(_download_rows(task), task, f"{name}, row"))

    path = Path(file if task and file else spec).expanduser()
    if not path.exists():
        names = ", ".join(public_task.name for public_task in PUBLIC_TASKS)
        raise EvaluationError(f"{path} is neither a file nor a task. The tasks are: {names}.")
    if not (rows := _read_rows(path)):
        raise EvaluationError(f"{path} has no questions.")
    if not (task and file):
        task = next((public_task for public_task in PUBLIC_TASKS if public_task.name == path.stem), None)
    task = task or _infer_task(rows, f"{path}, line")
    questions = _parse_questions(rows, task, f"{path}, line")
    unused = dict.fromkeys(name for _, row in rows for name in columns.find_unused_columns(row, task))
    notes = (f"Unused columns of {path.name}: {', '.join(unused)}.",) if unused else ()
    return DataSet(path.name, task, questions, notes)


def _download_rows(task: Task) -> _NumberedRows:
    import datasets  # It takes seconds to import, and files don't need it.

    try:
        return list(enumerate(datasets.load_dataset(**task.source), 1))
    except Exception as error:  # It raises a dozen exception types, with no common base.
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise DownloadError(
            f"Can't download {task.name} ({cause}). Check the network, or give a copy as {task.name}=FILE."
        ) from error


def _infer_task(rows: _NumberedRows, location: str) -> Task:
    _, first_row = rows[0]
    if columns.has_incorrect_answers(first_row):
        has_prefix = any(name in first_row for name in columns.PREFIX_COLUMNS)
        return registry.CONTINUATIONS if has_prefix else registry.CHOICES
    for line_number, row in rows:
        with _report_row_errors(row, f"{location} {line_number}"):
            if columns.parse_context(row):
                return registry.READING
    return registry.QUESTIONS


def _parse_questions(rows: _NumberedRows, task: Task, location: str) -> list[Question]:
    questions = []
    for line_number, row in rows:
        with _report_row_errors(row, f"{location} {line_number}"):
            questions.append(columns.parse_question(row, task))
    return questions


@contextmanager
def _report_row_errors(row: Row, location: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        names = ", ".join(filter(None, row))[:200]
        raise EvaluationError(
            f"{location}, {error}. Correct or remove it. Its columns are: {names}."
        ) from None


def read_json_rows(path: Path) -> _NumberedRows:
    return list(_parse_json_rows(read_text(path), path))


def _read_rows(path: Path) -> _NumberedRows:
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    return read_json_rows(path) if is_json else list(_parse_table_rows(read_text(path), path))


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise EvaluationError(f"{path} isn't UTF-8 text. Save it as UTF-8, or CSV UTF-8.") from None
    except OSError as error:
        raise EvaluationError(f"Can't read {path}: {error.strerror}.") from None


def _normalize_column_name(title: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", title.casefold()))


def _parse_json_rows(text: str, path: Path) -> Iterator[tuple[int, Row]]:
    hint = "Each line must hold one complete JSON object."
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = from_json(line)
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            raise EvaluationError(f"{path}, line {line_number}, isn't JSON ({cause}). {hint}") from None
        if not isinstance(row, dict):
            raise EvaluationError(f"{path}, line {line_number}: {hint}")
        yield line_number, {_normalize_column_name(key): value for key, value in row.items()}


def _parse_table_rows(text: str, path: Path) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(2**31 - 1)  # A context can be a whole document.
    lines = io.StringIO(text).readlines()
    header_index, delimiter, header = _find_header(lines, path)
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise EvaluationError(f"{path} has two columns named {duplicates[0]!r}. Rename one.")
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_index + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise EvaluationError(
                    f"{path}, line {line_number}, has more cells than the header. "
                    f"Put double quotes around a cell that contains {delimiter!r}."
                )
            is_header = [_normalize_column_name(cell) for cell in cells[: len(header)]] == header
            if any(cell.strip() for cell in cells) and not is_header:
                yield line_number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
            line_number = header_index + reader.line_num + 1
    except csv.Error as error:
        raise EvaluationError(
            f"{path}, line {line_number}, has an unmatched double quote ({error}). "
            "Put quotes around the whole cell, and double those inside it."
        ) from None


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Returns its line index, its delimiter and its column names."""
    for line_index, line in enumerate(lines[:_MAX_LINES_ABOVE_HEADER]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [_normalize_column_name(cell) for cell in cells]
            if columns.is_header(names):
                # Trailing unnamed columns are padding, and text there means that a row is misaligned.
                column_count = max(index for index, name in enumerate(names) if name) + 1
                return line_index, delimiter, names[:column_count]
    raise EvaluationError(
        f"{path} has no header row with a `question` and an `answer` column. Name them so, and save it "
        f"as CSV UTF-8 or TSV, or as JSON Lines in a .jsonl file. It starts {''.join(lines[:1])[:80]!r}."
    )
