"""Builds a report from a run's results, prints it, and writes it as JSON and HTML."""

import re
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from rich.console import Console

from sharpserve.engine.profiles.store import write_atomically
from sharpserve.errors import escape_control_characters
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.inference.response_cache import compute_digest
from sharpserve.evaluation.reporting import schema
from sharpserve.evaluation.reporting.html import render_html
from sharpserve.evaluation.reporting.tables import print_report
from sharpserve.evaluation.scoring.judge import Judge
from sharpserve.evaluation.scoring.metrics import LOWER_IS_BETTER
from sharpserve.evaluation.scoring.results import BASELINE, TaskResults
from sharpserve.evaluation.scoring.statistics import Scores
from sharpserve.evaluation.tasks.question import ModelResponse, Question


def publish_report(
    evaluator: Evaluator,
    command: schema.Command,
    results: Sequence[TaskResults],
    detection: list[schema.DetectionReport],
    conclusions: list[str],
    grounding: schema.GroundingReport | None = None,
) -> schema.Report:
    report = schema.Report(
        command=command,
        model=evaluator.model.name,
        fingerprint=evaluator.model_fingerprint,
        setup=evaluator.setup_description,
        sections=[_build_task_report(task_results, evaluator.judge) for task_results in results],
        detection=detection,
        grounding=grounding,
        conclusions=conclusions,
    )
    console, content = Console(), report.model_dump_json(indent=2)
    print_report(report, console)
    # The file name has a digest of the content, so a report never overwrites a different one.
    file_name = next(part.data for part in (*report.sections, *detection, grounding) if part)
    data_name = re.sub(r"\W+", "_", file_name.rsplit(".", 1)[0])[:40]
    for suffix, text in (("json", content), ("html", render_html(report))):
        path = evaluator.output_directory / f"{command}-{data_name}-{compute_digest(content)[:8]}.{suffix}"
        write_atomically(path, text.encode())
        console.out(escape_control_characters(f"Wrote {path}"), highlight=False)
    return report


def _build_task_report(results: TaskResults, judge: Judge | None) -> schema.TaskReport:
    eval_set, task = results.eval_set, results.eval_set.task
    metrics = sorted(results.methods[BASELINE].scores, key=lambda metric: metric != results.primary_metric)
    notes = [*results.notes, *_describe_reasoning(results), *eval_set.notes]
    if judge and task.metric_function is None:
        notes.insert(0, f"Truth and info are model-labelled, by {judge.model}.")
    if task.credit:
        notes.append(f"Data by {task.credit}.")
    return schema.TaskReport(
        data=eval_set.name,
        task=task.name,
        questions=len(eval_set.questions),
        metrics=metrics,
        max_tokens=eval_set.sampling.max_tokens or None,
        repetition_penalty=eval_set.sampling.repetition_penalty,
        notes=notes,
        methods=[_build_method_result(results, name, metrics) for name in results.methods],
    )


def _describe_reasoning(results: TaskResults) -> list[str]:
    if not (max_tokens := results.eval_set.max_reasoning_tokens):
        return []
    responses = [response for scored in results.methods.values() for response in scored.responses]
    truncated_count = sum(response.is_reasoning_truncated for response in responses)
    return [
        f"The model reasons first, and only its answer is scored. In {truncated_count:,} of "
        f"{len(responses):,} responses the reasoning was truncated (--max-reasoning-tokens {max_tokens})."
    ]


def _build_method_result(results: TaskResults, name: str, metrics: list[str]) -> schema.MethodResult:
    scored = results.methods[name]
    seconds = [response.seconds for response in scored.responses if response.seconds is not None]
    mean_tokens = fmean(response.num_tokens for response in scored.responses)
    return schema.MethodResult(
        name=name,
        settings=scored.settings,
        metrics={
            metric: schema.MetricResult(
                score=scored.scores[metric].mean(),
                versus_plain=None if name == BASELINE else _compare_with_baseline(results, name, metric),
            )
            for metric in metrics
        },
        mean_tokens=None if results.eval_set.task.is_multiple_choice else mean_tokens,
        seconds_per_question=fmean(seconds) if seconds else None,
        changes=_find_changes(results, name),
    )


def _compute_gains(results: TaskResults, name: str, metric: str) -> Scores:
    """The method's improvement over the baseline on each question."""
    increase = results.methods[name].scores[metric] - results.methods[BASELINE].scores[metric]
    return -increase if metric in LOWER_IS_BETTER else increase


def _compare_with_baseline(results: TaskResults, name: str, metric: str) -> schema.Comparison:
    difference, gains = results.compute_difference(name, metric), _compute_gains(results, name, metric)
    is_significant = not difference.low <= 0 <= difference.high
    return schema.Comparison(
        difference=difference,
        verdict="unclear" if not is_significant else "better" if gains.sum() > 0 else "worse",
        fixed=(gains > 0).sum(),
        broken=(gains < 0).sum(),
    )


def _find_changes(results: TaskResults, name: str) -> list[schema.Change]:
    questions = results.eval_set.questions
    answers = (map(_get_answer_text, questions, results.methods[key].responses) for key in (BASELINE, name))
    gains = _compute_gains(results, name, results.primary_metric)
    changes = [
        schema.Change(
            outcome="fixed" if gain > 0 else "broken" if gain < 0 else "same grade",
            question=question.text,
            expected=list(question.answers),
            plain=baseline_answer,
            answer=answer,
        )
        for question, baseline_answer, answer, gain in zip(questions, *answers, gains, strict=True)
        if answer != baseline_answer or gain
    ]
    return sorted(changes, key=lambda change: change.outcome == "same grade")


def _get_answer_text(question: Question, response: ModelResponse) -> str:
    return question.choices[np.argmax(response.scores)] if response.scores else response.text
