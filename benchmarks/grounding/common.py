"""Options, files and statistics that the grounding benchmarks share."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from sharpserve.confidence.calibration.metrics import Estimate, measure_detectors, measure_ratio
from sharpserve.evaluation.inference.response_cache import compute_digest
from sharpserve.evaluation.tasks.loading import read_json_rows

Row = dict[str, Any]
EngineFlags = Annotated[
    str, typer.Option(help='Keywords of `LLM` as JSON, such as {"profile_dir": "profiles"}.')
]


def parse_engine_flags(text: str) -> dict[str, Any]:
    return {"kv_cache_tokens": 16384} | json.loads(text)


def read_rows(path: Path) -> list[Row]:
    return [row for _, row in read_json_rows(path)]


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Atomic, since another stage may be reading `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".part")
    temporary_path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    temporary_path.replace(path)


def assign_split(context: str) -> str:
    """For data without a `split`: two fifths of the contexts are for fitting."""
    return "fit" if int(compute_digest(context), 16) % 5 < 2 else "test"


def format_estimate(estimate: Estimate, number_format: str = ".2f") -> str:
    value, low, high = (format(number, number_format) for number in estimate.model_dump().values())
    return f"{value} [{low}, {high}]"


def format_auroc(scores: Sequence[float], is_supported: Sequence[bool], source_ids: Sequence[str]) -> str:
    counts = f"{len(scores) - sum(is_supported)} of {len(scores)} unsupported"
    if len(set(is_supported)) < 2:
        return f"undefined ({counts})"
    [result] = measure_detectors({"": scores}, np.array(is_supported), _index_clusters(source_ids))
    return f"{format_estimate(result.auroc)} ({counts})"


def format_ratio(
    numerators: Sequence[float], denominators: Sequence[float], source_ids: Sequence[str], number_format: str
) -> str:
    if not any(denominators):
        return "undefined"
    arrays = (np.array(values, float) for values in (numerators, denominators))
    return format_estimate(measure_ratio(*arrays, _index_clusters(source_ids)), number_format)


def _index_clusters(source_ids: Sequence[str]) -> np.ndarray:
    return np.unique(source_ids, return_inverse=True)[1]
