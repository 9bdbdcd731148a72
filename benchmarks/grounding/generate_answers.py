"""Generates a model's answers to document questions, and its summaries, under `plain` and `grounded`.

    python -m benchmarks.grounding.generate_answers MODEL OUTPUT_DIRECTORY squad.jsonl defacto.jsonl

It resumes, and rewrites OUTPUT_DIRECTORY/answers.jsonl after each batch. `judge_answers` reads that file.
"""

import json
import random
import time
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.grounding.common import (
    EngineFlags,
    Row,
    assign_split,
    parse_engine_flags,
    read_rows,
    write_rows,
)
from sharpserve import LLM
from sharpserve.confidence.grounding.weights import GroundingWeights
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.startup import load_profile
from sharpserve.evaluation.grounding.questions import SYSTEM_PROMPT, build_document_questions
from sharpserve.evaluation.inference.progress import show_progress
from sharpserve.evaluation.inference.response_cache import compute_digest, open_response_cache
from sharpserve.evaluation.tasks.loading import load_data

_SYSTEM_PROMPTS = {"question": SYSTEM_PROMPT, "summary": "Use only the document."}
# The fit split varies the system prompt by source, so that the detector doesn't depend on one.
_FIT_SYSTEM_PROMPTS = (
    "",
    "You are a support assistant. Answer briefly, using the provided information.",
    "Use the context to answer the question. Say that you don't know if the context has no answer.",
    "Give a short answer.",
    "You are a helpful assistant. Reply in a complete sentence.",
)
_MAX_TOKENS = {"question": 48, "summary": 96}
_SUMMARY_REQUEST = "Summarize the document in two sentences."
_ARTICLE_LENGTHS = range(500, 1300)  # In characters.
_BATCH_SIZE = 20


def build_question_rows(spec: str, split: str, limit: int, seed: int) -> list[Row]:
    questions = [item for item in load_data(spec).questions if assign_split(item.context) == split]
    return [
        {
            "task": "question",
            "source_id": compute_digest(item.question.context),
            "context": item.passage,
            "question": item.question.text,
            "answers": item.question.answers,
            "is_answerable": item.is_answerable,
        }
        for item in build_document_questions(questions, seed)[:limit]
    ]


def build_summary_rows(path: Path, split: str, limit: int, seed: int) -> list[Row]:
    rows = [
        {"task": "summary", "source_id": source_id, "context": context, "question": _SUMMARY_REQUEST}
        for source_id, context in {
            row["source_id"]: row["context"]
            for row in read_rows(path)
            if row["split"] == split and len(row["context"]) in _ARTICLE_LENGTHS
        }.items()
    ]
    return random.Random(seed).sample(rows, len(rows))[:limit]


def add_system_prompt(row: Row, split: str, seed: int) -> Row:
    prompts = _FIT_SYSTEM_PROMPTS if split == "fit" else [_SYSTEM_PROMPTS[row["task"]]]
    return row | {"system_prompt": prompts[(int(compute_digest(row["source_id"]), 16) + seed) % len(prompts)]}


def build_request(row: Row) -> dict[str, Any]:
    messages = [{"role": "system", "content": row["system_prompt"]}] if row["system_prompt"] else []
    messages.append({"role": "user", "content": row["question"]})
    return {"messages": messages, "documents": [row["context"]], "max_tokens": _MAX_TOKENS[row["task"]]}


def generate_outputs(llm: LLM, rows: list[Row], decoding: str | dict[str, Any]) -> list[Row]:
    """Each output's `seconds` is an equal fraction of the batch's wall time."""
    start_time = time.perf_counter()
    completions = llm.chat(
        map(build_request, rows), decoding=decoding, grounding=True, temperature=0, seed=0, progress=False
    )
    seconds = time.perf_counter() - start_time
    return [
        {
            "text": choice.message.content or "",
            "is_truncated": choice.finish_reason == "length",
            "score": choice.grounding.score,
            "span_scores": [span.score for span in choice.grounding.spans],
            "seconds": seconds / len(rows),
        }
        for choice in (completion.choices[0] for completion in completions)
    ]


def generate_grounded_outputs(
    llm: LLM, rows: list[Row], plain_outputs: list[Row], decoding: dict[str, Any], *, is_timed: bool
) -> list[Row]:
    """Runs only the rows in which a span of `plain` failed, since `grounded` changes no other.

    Their prompts are already in the prefix cache, so `added_seconds` is relative to a second `plain` run.
    """
    outputs = [output | {"added_seconds": 0.0 if is_timed else None} for output in plain_outputs]
    indices = [
        index
        for index, output in enumerate(plain_outputs)
        if min(output["span_scores"], default=1) < decoding["min_score"]
    ]
    if failed_rows := [rows[index] for index in indices]:
        if is_timed:  # After an interruption, the prefix cache is empty.
            requests = (build_request(row) | {"max_tokens": 1} for row in failed_rows)
            llm.chat(requests, decoding="plain", progress=False)
        baseline_seconds = generate_outputs(llm, failed_rows, "plain")[0]["seconds"] if is_timed else 0
        for index, output in zip(indices, generate_outputs(llm, failed_rows, decoding), strict=True):
            added_seconds = output["seconds"] - baseline_seconds if is_timed else None
            outputs[index] = output | {"added_seconds": added_seconds}
    return outputs


def main(
    model: str,
    output_directory: Path,
    question_data: Annotated[str, typer.Argument(help="A task or file with contexts, as `--data` takes.")],
    article_file: Annotated[Path, typer.Argument(help="JSON Lines: context, source_id, split.")],
    question_count: int = 300,
    summary_count: int = 100,
    split: Annotated[str, typer.Option(help="test or fit.")] = "test",
    seed: int = 0,
    grounded: Annotated[bool, typer.Option(help="Also run the `grounded` method.")] = True,
    grounded_settings: Annotated[str, typer.Option(help='JSON, such as {"min_score": 0.5}.')] = "{}",
    timing_interval: Annotated[int, typer.Option(min=1, help="Time `grounded` in every nth batch.")] = 3,
    engine_flags: EngineFlags = "{}",
) -> None:
    flags = parse_engine_flags(engine_flags)
    profile = load_profile(EngineConfig(model=model, **flags))
    if not (weights := GroundingWeights.from_profile_tensors(profile.tensors)):
        raise typer.BadParameter(f"{model} has no grounding detector.")
    span_threshold, answer_threshold = weights.thresholds.tolist()
    decoding = {"method": "grounded", "min_score": span_threshold} | json.loads(grounded_settings)
    detector_values = [tensor.tolist() for tensor in weights.to_profile_tensors().values()]
    setup_key = compute_digest(profile.fingerprint, detector_values, flags)
    task_rows = [
        build_question_rows(question_data, split, question_count, seed),
        build_summary_rows(article_file, split, summary_count, seed),
    ]
    batches = [
        (
            [add_system_prompt(row, split, seed) for row in rows[start : start + _BATCH_SIZE]],
            index % timing_interval == 0,
        )
        for rows in task_rows
        for index, start in enumerate(range(0, len(rows), _BATCH_SIZE))
    ]
    load_llm, results = cache(partial(LLM, model, **flags)), list[Row]()
    with (
        open_response_cache(str(output_directory)) as responses,
        show_progress("Generating", sum(map(len, task_rows))) as advance,
    ):
        for rows, is_timed in batches:
            keys = {"plain": compute_digest(setup_key, list(map(build_request, rows)))}
            if keys["plain"] not in responses:
                responses.add_entries({keys["plain"]: generate_outputs(load_llm(), rows, "plain")})
            if grounded:
                keys["grounded"] = compute_digest(keys["plain"], decoding)
                if keys["grounded"] not in responses:
                    outputs = generate_grounded_outputs(
                        load_llm(), rows, responses[keys["plain"]], decoding, is_timed=is_timed
                    )
                    responses.add_entries({keys["grounded"]: outputs})
            results += [
                row
                | {"split": split, "answer_threshold": answer_threshold}
                | {"outputs": {method: responses[key][index] for method, key in keys.items()}}
                for index, row in enumerate(rows)
            ]
            write_rows(output_directory / "answers.jsonl", results)
            advance(len(rows))


if __name__ == "__main__":
    typer.run(main)
