"""Writes JSON extractions with planted wrong fields, as `--grounding-data` rows of both splits.

    python -m benchmarks.grounding.json_fields squad.jsonl ragtruth.jsonl json-fields.jsonl
    sharpserve eval MODEL --grounding-data json-fields.jsonl

Each source gets one correct extraction, and one in which one or two values are replaced.
"""

import ast
import json
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from benchmarks.grounding.common import Row, assign_split, read_rows, write_rows
from sharpserve.confidence.grounding.segmentation import segment_json
from sharpserve.evaluation.inference.response_cache import compute_digest
from sharpserve.evaluation.scoring.metrics import contains_answer

_FIELD_COUNTS = range(3, 7)


class Source(NamedTuple):
    source_id: str
    split: str
    text: str
    fields: dict[str, Any]


def build_passage_sources(rows: list[Row]) -> list[Source]:
    """Each question about a passage is a field, and its reference answer is the value."""
    fields: dict[str, dict[str, str]] = {}
    for row in rows:
        key = "_".join(re.findall(r"\w+", row["question"].lower()))
        fields.setdefault(row["context"], {})[key] = row["answers"][0]
    return [Source(compute_digest(text), assign_split(text), text, fields[text]) for text in fields]


def build_record_sources(rows: list[Row]) -> list[Source]:
    """From RAGTruth's data-to-text records, without the reviews, which no field depends on."""
    sources = []
    for row in {row["source_id"]: row for row in rows if row["task"] == "data2txt"}.values():
        record = {
            key: value for key, value in ast.literal_eval(row["context"]).items() if key != "review_info"
        }
        sources.append(Source(row["source_id"], row["split"], str(record), dict(flatten_record(record))))
    return sources


def flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from flatten_record(value, f"{prefix}{key}_")
        elif value not in (None, ""):
            yield prefix + key, value


def find_wrong_values(task: str, source: Source, key: str, sources: Sequence[Source]) -> list[Any]:
    correct = source.fields[key]
    if task == "record":
        values = [other.fields[key] for other in sources if key in other.fields]
    elif task == "passage, misplaced value":
        values = list(source.fields.values())
    else:
        values = [
            value
            for other in sources
            for value in other.fields.values()
            if value[0].isdigit() == correct[0].isdigit() and value not in source.text
        ]
    return [
        value
        for value in values
        if not (contains_answer(str(value), [str(correct)]) or contains_answer(str(correct), [str(value)]))
    ]


def build_rows(task: str, source: Source, sources: Sequence[Source], seed: int) -> Iterator[Row]:
    """`sources` supply the wrong values."""
    generator = random.Random(f"{seed} {source.source_id}")
    keys = generator.sample(list(source.fields), min(len(source.fields), generator.choice(_FIELD_COUNTS)))
    planted = {
        key: generator.choice(values)
        for key in generator.sample(keys, min(len(keys), generator.randint(1, 2)))
        if (values := find_wrong_values(task, source, key, sources))
    }
    for replacements in ({}, planted) if planted else ():
        response = json.dumps({key: source.fields[key] for key in keys} | replacements, ensure_ascii=False)
        yield {
            "source_id": source.source_id,
            "split": source.split,
            "task": task,
            "context": source.text,
            "question": f"Extract these fields as JSON: {', '.join(keys)}.",
            "response": response,
            "spans": [
                [span.start, span.end] for span in segment_json(response) if span.path[1:] in replacements
            ],
        }


def main(
    question_file: Annotated[Path, typer.Argument(help="JSON Lines: context, question, answers.")],
    ragtruth_file: Annotated[Path, typer.Argument(help="JSON Lines: context, source_id, task, split.")],
    output_file: Path,
    seed: int = 0,
) -> None:
    groups = {
        ("passage, misplaced value", "passage, invented value"): build_passage_sources(
            read_rows(question_file)
        ),
        ("record",): build_record_sources(read_rows(ragtruth_file)),
    }
    rows: list[Row] = []
    for tasks, all_sources in groups.items():
        for split in ("fit", "test"):
            sources = [source for source in all_sources if source.split == split]
            for index, source in enumerate(sources):
                rows += build_rows(tasks[index % len(tasks)], source, sources, seed)
    write_rows(output_file, rows)
    print(f"Wrote {len(rows)} rows, of which {sum(row['split'] == 'test' for row in rows)} are for testing.")


if __name__ == "__main__":
    typer.run(main)
