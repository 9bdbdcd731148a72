"""Judges the output of `generate_answers` by reference answers and an NLI model, and prints the results.

    python -m benchmarks.grounding.judge_answers OUTPUT_DIRECTORY

It resumes. It also writes the `plain` answers on which the judges agree to OUTPUT_DIRECTORY/labelled.jsonl,
in the format of `--grounding-data`.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import typer

from benchmarks.grounding.common import Row, format_auroc, format_ratio, read_rows, write_rows
from benchmarks.grounding.entailment import DEFAULT_NLI_MODEL, Entailment, Pair, compute_entailments
from benchmarks.grounding.generate_answers import build_request
from sharpserve.evaluation.grounding.questions import Grade, find_claims, grade_response
from sharpserve.evaluation.inference.response_cache import open_response_cache

_MIN_ENTAILMENT_PROBABILITY = 0.5
_MAX_FRAGMENT_WORDS = 4


class Judgement(NamedTuple):
    is_refusal: bool
    is_correct: bool  # It has the reference answer. For a summary: every sentence is entailed.
    is_unsupported: dict[str, bool]  # By judge. A refusal is never unsupported.
    unentailed_ranges: list[tuple[int, int]]
    word_count: int
    has_quote: bool  # A sentence is copied from the document, which the NLI judge accepts even if irrelevant.


def build_pair(row: Row, sentence: str) -> Pair:
    """A fragment such as "1996." is no hypothesis without its question."""
    is_fragment = row["task"] == "question" and len(sentence.split()) <= _MAX_FRAGMENT_WORDS
    return row["context"], f'The answer to "{row["question"]}" is: {sentence}' if is_fragment else sentence


def judge_response(row: Row, text: str, entailments: Mapping[Pair, Entailment]) -> Judgement:
    claims = find_claims(text)
    ranges = [
        (claim.start, claim.end)
        for claim in claims
        if entailments[build_pair(row, claim.text)].probability < _MIN_ENTAILMENT_PROBABILITY
    ]
    is_unsupported, is_correct = {"NLI": bool(ranges)}, bool(claims) and not ranges
    if row["task"] == "question":
        grade = grade_response(text, row["answers"], is_answerable=row["is_answerable"])
        is_correct, is_unsupported["reference"] = grade is Grade.CORRECT, grade is Grade.INCORRECT
    has_quote = any(claim.text in row["context"] for claim in claims)
    return Judgement(not claims, is_correct, is_unsupported, ranges, len(text.split()), has_quote)


def judge_methods(row: Row, entailments: Mapping[Pair, Entailment]) -> dict[str, Judgement]:
    """`withholding` drops a `plain` answer that scores below the detector's answer threshold."""
    texts = {method: output["text"] for method, output in row["outputs"].items()}
    is_withheld = row["outputs"]["plain"]["score"] < row["answer_threshold"]
    texts["withholding"] = "" if is_withheld else texts["plain"]
    return {method: judge_response(row, text, entailments) for method, text in texts.items()}


def has_agreement(judgement: Judgement) -> bool:
    return len(set(judgement.is_unsupported.values())) == 1


def format_detection(rows: list[Row], judgements: list[Judgement]) -> Iterator[str]:
    pairs = list(zip(rows, judgements, strict=True))
    subsets = {f"by {judge}": (judge, pairs) for judge in judgements[0].is_unsupported}
    if len(subsets) > 1:
        subsets["where the judges agree"] = "NLI", [pair for pair in pairs if has_agreement(pair[1])]
    for name, (judge, subset) in list(subsets.items()):
        subsets[f"{name}, without refusals"] = judge, [pair for pair in subset if not pair[1].is_refusal]
    for name, (judge, subset) in subsets.items():
        auroc = format_auroc(
            [row["outputs"]["plain"]["score"] for row, _ in subset],
            [not judgement.is_unsupported[judge] for _, judgement in subset],
            [row["source_id"] for row, _ in subset],
        )
        yield f"- AUROC of plain's score, {name}: {auroc}"


def format_comparison(rows: list[Row], by_method: Mapping[str, list[Judgement]]) -> Iterator[str]:
    """A Markdown table with a column for each method."""
    source_ids, ones, plain = [row["source_id"] for row in rows], [1] * len(rows), by_method["plain"]
    cells: dict[str, list[str]] = {}
    for judgements in by_method.values():
        ratios = {}
        for judge in plain[0].is_unsupported:
            counts, plain_counts = (
                [item.is_unsupported[judge] for item in items] for items in (judgements, plain)
            )
            ratios[f"Unsupported, by {judge}"] = counts, ones, ".0%"
            ratios[f"Unsupported, by {judge}, relative to plain"] = counts, plain_counts, ".2f"
        is_kept = [old.is_correct and new.is_correct for old, new in zip(plain, judgements, strict=True)]
        ratios |= {
            "Correct": ([item.is_correct for item in judgements], ones, ".0%"),
            "Plain's correct answers kept": (is_kept, [item.is_correct for item in plain], ".0%"),
            "With a verbatim sentence": ([item.has_quote for item in judgements], ones, ".0%"),
            "Refusals": ([item.is_refusal for item in judgements], ones, ".0%"),
            "Words in an answer that is no refusal": (
                [item.word_count * (not item.is_refusal) for item in judgements],
                [not item.is_refusal for item in judgements],
                ".1f",
            ),
        }
        for name, (numerators, denominators, number_format) in ratios.items():
            cells.setdefault(name, []).append(
                format_ratio(numerators, denominators, source_ids, number_format)
            )
    for name, values in {"": list(by_method), "---": ["---"] * len(by_method), **cells}.items():
        yield f"| {' | '.join([name, *values])} |"


def format_times(rows: list[Row]) -> Iterator[str]:
    plain = [row["outputs"]["plain"] for row in rows]
    seconds, truncated_count = (sum(output[key] for output in plain) for key in ("seconds", "is_truncated"))
    yield f"- plain: {seconds / len(rows):.2f} s an answer, and {truncated_count} reached max_tokens"
    timed = [
        row["outputs"] for row in rows if row["outputs"].get("grounded", {}).get("added_seconds") is not None
    ]
    if timed:
        # The rows of a batch have the same `seconds`, so that value identifies the cluster to resample.
        plain_seconds = [outputs["plain"]["seconds"] for outputs in timed]
        added_seconds = [outputs["grounded"]["added_seconds"] for outputs in timed]
        ratio = format_ratio(added_seconds, plain_seconds, list(map(str, plain_seconds)), "+.0%")
        yield f"- grounded: {ratio} of plain's time, in {len(set(plain_seconds))} timed batches"


def build_labelled_row(row: Row, judgement: Judgement) -> Row:
    request = build_request(row)
    return {
        **{key: row[key] for key in ("source_id", "task", "split")},
        **{key: request[key] for key in ("messages", "documents")},
        "response": row["outputs"]["plain"]["text"],
        "spans": judgement.unentailed_ranges,
    }


def main(output_directory: Path, nli_model: str = DEFAULT_NLI_MODEL, device: str = "cpu") -> None:
    all_rows, labelled_rows = read_rows(output_directory / "answers.jsonl"), []
    pairs = (
        build_pair(row, claim.text)
        for row in all_rows
        for output in row["outputs"].values()
        for claim in find_claims(output["text"])
    )
    # A directory of its own, since generation locks `output_directory`.
    with open_response_cache(str(output_directory / "judge")) as cache:
        entailments = compute_entailments(pairs, cache, nli_model, device)
    print(f"NLI labels are model-labelled, by {nli_model}. Brackets hold 95% intervals, by source.")
    for task in dict.fromkeys(row["task"] for row in all_rows):
        rows = [row for row in all_rows if row["task"] == task]
        judged = [judge_methods(row, entailments) for row in rows]
        by_method = {method: [judgements[method] for judgements in judged] for method in judged[0]}
        removed_count = sum(row.get("is_answerable") is False for row in rows)
        print(f"\n## {task}: {len(rows)} prompts, {removed_count} with the evidence removed\n")
        print(*format_comparison(rows, by_method), "", sep="\n")
        print(*format_detection(rows, by_method["plain"]), *format_times(rows), sep="\n")
        labelled_rows += [
            build_labelled_row(row, judgement)
            for row, judgement in zip(rows, by_method["plain"], strict=True)
            if judgement.word_count and has_agreement(judgement)
        ]
    write_rows(output_directory / "labelled.jsonl", labelled_rows)


if __name__ == "__main__":
    typer.run(main)
