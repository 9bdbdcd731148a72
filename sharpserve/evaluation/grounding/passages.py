"""Reads `--grounding-documents` as passages of plain text: from text, Markdown and JSON Lines files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from markdown_it import MarkdownIt

from sharpserve.confidence.grounding.segmentation import segment_prose
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.tasks.loading import read_json_rows, read_text

_TEXT_SUFFIXES = (".txt", ".md", ".markdown")
_JSON_SUFFIXES = (".jsonl", ".ndjson")
_TEXT_FIELDS = ("text", "content", "page_content", "context")
# In characters. A passage ends at `_TARGET_LENGTH`, or with its document if it has `_MIN_LENGTH`.
_TARGET_LENGTH = 700
_MIN_LENGTH = 300

# Indented text is prose in a text file, so only fences mark code.
_MARKDOWN = MarkdownIt().disable("code").enable("table")


def load_passages(paths: Sequence[str]) -> list[str]:
    """Without duplicates. Short documents are joined, so that removing a sentence leaves some text."""
    passages, pending = [], ""
    files = (file for path in paths for file in _find_files(Path(path).expanduser()))
    for document in dict.fromkeys(document for file in files for document in _read_documents(file)):
        for text in _split_blocks(_extract_blocks(document)):
            if len(pending := pending + text) >= _TARGET_LENGTH:
                passages.append(pending.strip())
                pending = ""
        if len(pending) >= _MIN_LENGTH:
            passages.append(pending.strip())
            pending = ""
    return list(dict.fromkeys(filter(None, [*passages, pending.strip()])))


def _find_files(path: Path) -> list[Path]:
    suffixes = _TEXT_SUFFIXES + _JSON_SUFFIXES
    if not path.exists():
        raise EvaluationError(f"--grounding-documents: {path} doesn't exist.")
    candidates = [path]
    if path.is_dir():
        candidates = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
    if not (files := [file for file in candidates if file.suffix.lower() in suffixes]):
        raise EvaluationError(
            f"--grounding-documents reads {', '.join(suffixes)} files, and found none at {path}. "
            "Convert other formats to text."
        )
    return files


def _read_documents(path: Path) -> Iterator[str]:
    if path.suffix.lower() in _JSON_SUFFIXES:
        for line_number, row in read_json_rows(path):
            text = next((row[name] for name in _TEXT_FIELDS if isinstance(row.get(name), str)), None)
            if text is None:
                fields = ", ".join(_TEXT_FIELDS)
                raise EvaluationError(f"{path}, line {line_number}: it needs a string in one of {fields}.")
            if row.get("split") != "test":
                yield text
    else:
        yield read_text(path)


def _extract_blocks(document: str) -> Iterator[str]:
    """Each paragraph, heading, list item and table cell on one line, without markup or fenced code."""
    for block in _MARKDOWN.parse(document):
        parts = (
            " " if token.type.endswith("break") else token.content
            for token in block.children or ()
            if token.type not in ("html_inline", "image")
        )
        if text := " ".join("".join(parts).split()):
            yield text


def _split_blocks(blocks: Iterable[str]) -> Iterator[str]:
    """A long block yields its sentences. Each text ends with its separator."""
    for block in blocks:
        sentences = [span.text for span in segment_prose(block)] if len(block) > _TARGET_LENGTH else [block]
        for index, sentence in enumerate(sentences, 1):
            yield sentence + (" " if index < len(sentences) else "\n")
