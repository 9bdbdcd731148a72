"""How often the annotated evidence of a faithful summary is among its first citations.

`LLM.score` reads each summary after its document. Results are appended to a file, so a stopped run resumes.
"""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer
from scipy.stats import binomtest

from benchmarks.grounding.common import EngineFlags, parse_engine_flags
from sharpserve import LLM
from sharpserve.confidence.grounding.citations import MAX_CITATIONS, CitationIndex

Row = dict[str, Any]


def find_evidence_rank(evidence: list[int], citations_by_span: Iterable[list[Any]]) -> int | None:
    """A citation counts if it and the evidence overlap in more than half of the shorter one.

    If there are several spans, all of their first citations rank before their second ones.
    """
    start, end = evidence
    citations = filter(None, chain.from_iterable(zip_longest(*citations_by_span)))
    for rank, (first, last) in enumerate(dict.fromkeys((item.start, item.end) for item in citations), 1):
        if 2 * (min(end, last) - max(start, first)) > min(end - start, last - first):
            return rank
    return None


def measure_rows(llm: LLM, rows: list[Row]) -> Iterator[Row]:
    # A span below the threshold gets no citations, which would hide its ranking.
    detector = llm._runner._processor.model.grounding_detector
    threshold, detector.span_threshold = detector.span_threshold, 0.0
    for row in rows:
        messages = [
            {"role": "user", "content": "Summarize the documents."},
            {"role": "assistant", "content": row["response"]},
        ]
        [answer] = llm.score(
            [messages], documents=[row["context"]], grounding=True, decoding="plain", progress=False
        )
        spans, index = answer.grounding.spans, CitationIndex([row["context"]])
        rankings = {
            "ranked": [span.citations for span in spans],
            "served": [span.citations for span in spans if span.score >= threshold],
            "lexical": [[sentence for _, sentence in index.find_citations(span.text)] for span in spans],
        }
        ranks = {name: find_evidence_rank(row["evidence_span"], value) for name, value in rankings.items()}
        yield {"id": row["id"], "is_supported": bool(rankings["served"]), **ranks}


def print_results(results: list[Row]) -> None:
    supported_count = sum(result["is_supported"] for result in results)
    print(f"{len(results)} summaries, of which {supported_count} have a span at or above the threshold")
    for name in ("lexical", "ranked", "served"):
        for count in range(1, MAX_CITATIONS + 1):
            test = binomtest(sum(result[name] in range(count + 1) for result in results), len(results))
            low, high = test.proportion_ci(method="wilson")
            print(f"{name}, top {count}: {test.statistic:.0%} [{low:.0%}, {high:.0%}]")


def read_rows(path: Path) -> list[Row]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def main(
    model: Annotated[str, typer.Argument(help="It needs a grounding detector.")],
    data: Annotated[
        Path,
        typer.Argument(
            exists=True, help="JSON Lines: id, context, response, hallucinated, evidence_span, split."
        ),
    ],
    output: Annotated[Path, typer.Argument(help="JSON Lines that each summary's ranks are appended to.")],
    split: str = "test",
    max_seconds: Annotated[float, typer.Option(help="Stop after this time. Run again to resume.")] = float(
        "inf"
    ),
    engine_flags: EngineFlags = "{}",
) -> None:
    deadline, key = time.monotonic() + max_seconds, {"model": model, "split": split}
    results = [result for result in read_rows(output) if key.items() <= result.items()]
    finished_ids = {result["id"] for result in results}
    rows = [
        row
        for row in read_rows(data)
        if row["split"] == split and row.get("evidence_span") and not row["hallucinated"]
    ]
    if remaining_rows := [row for row in rows if row["id"] not in finished_ids]:
        with (
            LLM(model, **parse_engine_flags(engine_flags)) as llm,
            output.open("a", encoding="utf-8") as file,
        ):
            for result in measure_rows(llm, remaining_rows):
                results.append(result)
                print(json.dumps(key | result), file=file, flush=True)
                if time.monotonic() > deadline:
                    break
    print(f"{len(rows) - len(results)} summaries remain")
    if results:
        print_results(results)


if __name__ == "__main__":
    typer.run(main)
