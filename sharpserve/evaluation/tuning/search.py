"""Searches each method's hyperparameters by two-fold cross-validation, and selects the default method."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold

from sharpserve.confidence.calibration.metrics import BoolArray
from sharpserve.decoding.base import ModelInfo
from sharpserve.decoding.registry import METHODS
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.scoring.metrics import LOWER_IS_BETTER
from sharpserve.evaluation.scoring.results import BASELINE, ScoredResponses, TaskResults
from sharpserve.evaluation.scoring.statistics import Difference
from sharpserve.evaluation.tasks.eval_set import EvalSet
from sharpserve.evaluation.tasks.question import assign_cluster_ids

Hyperparameters = dict[str, Any]  # Some of a method's settings.


@dataclass(frozen=True)
class SearchResult:
    held_out: TaskResults
    gains: dict[str, Difference]  # Of each method's cross-validated search over its current settings.
    adopted: dict[str, Hyperparameters]  # Where that gain is significant, the best on both folds together.


def build_search_grid(name: str, model_info: ModelInfo) -> list[Hyperparameters]:
    """The defaults come first, so they win a tie with the grid."""
    grid = METHODS[name].get_search_grid(model_info)
    return [{}, *(dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))]


def search_hyperparameters(
    evaluator: Evaluator,
    eval_set: EvalSet,
    names: Sequence[str],
    metric: str,
    current_settings: Mapping[str, Hyperparameters],
) -> SearchResult:
    model, in_first_fold = evaluator.model, split_into_folds(eval_set)
    grids = {
        name: [current_settings.get(name, {}), *build_search_grid(name, model.info)]
        for name in (BASELINE, *names)
    }
    methods = {
        name: [model.resolve_method(point | {"method": name}) for point in grids[name]] for name in grids
    }
    all_methods = list(itertools.chain(*methods.values()))
    scored = evaluator.score_methods(eval_set, all_methods, share_forward_pass=True)

    held_out, gains, adopted = {BASELINE: scored[methods[BASELINE][0]]}, {}, {}
    for name in names:
        candidates = [scored[method] for method in methods[name]]
        validated = cross_validate(candidates, in_first_fold, metric)
        best_index = _find_best_index(candidates, metric, slice(None))
        versus_current = TaskResults(eval_set, {BASELINE: candidates[0], name: validated}, metric)
        gains[name] = versus_current.compute_difference(name)
        if best_index and gains[name].low > 0 and not find_first_regression(name, [versus_current]):
            adopted[name] = grids[name][best_index]
        # The report describes the settings that are served. The best ones' own scores would be optimistic.
        held_out[name] = validated if name in adopted or best_index == 0 else candidates[0]
    note = (
        "Two-fold cross-validation: each fold has the settings that scored best on the other, "
        "or the current ones where a better-scoring setting wasn't adopted."
    )
    return SearchResult(TaskResults(eval_set, held_out, metric, [note]), gains, adopted)


def split_into_folds(eval_set: EvalSet) -> BoolArray:
    """Whether each question is in the first of two folds. A cluster stays in one fold."""
    cluster_ids = assign_cluster_ids(eval_set.questions)
    if cluster_ids.max() == 0:
        raise EvaluationError(
            f"{eval_set.name} can't be split into two folds: its questions all share a text or a context."
        )
    first_fold, _ = next(GroupKFold(2).split(cluster_ids, groups=cluster_ids))
    return np.isin(np.arange(len(cluster_ids)), first_fold)


def cross_validate(
    candidates: Sequence[ScoredResponses], in_first_fold: BoolArray, metric: str
) -> ScoredResponses:
    """Each fold gets the candidate that scores best on the other."""
    first = candidates[_find_best_index(candidates, metric, ~in_first_fold)]
    second = candidates[_find_best_index(candidates, metric, in_first_fold)]
    return ScoredResponses(
        {"first_half": first.settings, "second_half": second.settings},
        [(first if is_first else second).responses[index] for index, is_first in enumerate(in_first_fold)],
        {name: np.where(in_first_fold, first.scores[name], second.scores[name]) for name in first.scores},
    )


def _find_best_index(candidates: Sequence[ScoredResponses], metric: str, questions: BoolArray | slice) -> int:
    return int(np.argmax([candidate.scores[metric][questions].mean() for candidate in candidates]))


def select_default_method(
    current: str, candidates: Sequence[str], held_out: TaskResults, checks: Sequence[TaskResults]
) -> tuple[str, list[str]]:
    """Returns the method's name, and the reasons for the report."""
    # The best of many methods would often clear a 95% interval by chance, so apply Bonferroni's correction.
    confidence = 1 - 0.05 / max(1, len(candidates))
    gains = {name: held_out.compute_difference(name, confidence=confidence) for name in candidates}
    improved = sorted((name for name in gains if gains[name].low > 0), key=lambda name: -gains[name].mean)
    correction = f", corrected for {len(gains)} comparisons" if len(gains) > 1 else ""
    scope = (
        f"over plain in {held_out.primary_metric} on {held_out.eval_set.name} "
        f"({100 * confidence:.3g}% interval{correction})"
    )
    reasons = [f"{name} gains {gains[name]} points {scope}." for name in improved]
    if not improved:
        reasons.append(f"No method that could be the default gains significantly {scope}.")
    regressions = {name: find_first_regression(name, [held_out, *checks]) for name in (*improved, current)}
    reasons += filter(None, regressions.values())

    eligible = [name for name in improved if not regressions[name]]
    if current in eligible:
        eligible = [
            name
            for name in eligible
            if held_out.compute_difference(name, baseline=current, confidence=confidence).low > 0
        ]
    selected = eligible[0] if eligible else BASELINE if regressions[current] else current
    outcome = f"stays {current}" if selected == current else f"changes from {current} to {selected}"
    return selected, [*reasons, f"The default method {outcome}."]


def find_first_regression(name: str, all_results: Sequence[TaskResults]) -> str | None:
    """Every metric counts, since verbose output can raise the primary metric at the cost of the others."""
    for results in all_results:
        for metric in results.methods[name].scores if name in results.methods else ():
            difference = results.compute_difference(name, metric)
            if metric not in LOWER_IS_BETTER and difference.high < 0:
                scope = f"in {metric} on {results.eval_set.name}"
                return f"{name} is significantly worse than plain {scope}: {difference}."
    return None
