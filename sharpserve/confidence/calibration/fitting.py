"""Fits the detector by stacking: each stage is trained on the held-out predictions of earlier stages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from torch import Tensor
from torch.nn.functional import normalize

from sharpserve.confidence.calibration.metrics import BoolArray
from sharpserve.confidence.calibration.thresholds import find_max_fork_score
from sharpserve.confidence.features import AnswerFeatures, compute_relative_features, compute_scalars
from sharpserve.confidence.selection import truncate_candidates
from sharpserve.confidence.trace import GenerationTrace
from sharpserve.confidence.weights import DetectorWeights, apply_linear

MIN_EXAMPLES_PER_CLASS = 20  # Distinct questions with a correct answer, and with an incorrect one.

NUM_FOLDS = 5
_RIDGE_ALPHA = 2.0  # For inputs with a mean squared norm of 1.
_STACKING_C = 0.3
_DOMAIN_C = 10.0


class DomainStates(NamedTuple):
    """The prompt states of the examples in domain_prompts.py."""

    in_domain: Tensor
    out_of_domain: Tensor


class ExampleFeatures(NamedTuple):
    """One prompt's rows: its whole base candidate, and then any candidates that `rerank` would compare."""

    pooled_states: Tensor  # The probe's input.
    scalars: Tensor
    relative_features: Tensor  # Relative to the other compared candidates.
    is_correct: Tensor
    prompt_state: Tensor  # A single row.


class DetectorFit(NamedTuple):
    """The lists have one cross-validated prediction for each example."""

    weights: DetectorWeights
    scores: list[float]  # The probability that the base candidate is correct.
    is_in_domain: list[bool]
    rerank_gains: list[int]  # 1 if `rerank` corrects the answer, and -1 if it makes it incorrect.


class _Stage(NamedTuple):
    weights: Tensor
    held_out: Tensor


def get_prompt_state(trace: GenerationTrace) -> Tensor:
    """[1, hidden_size]: the state of the position before the first scored token."""
    return normalize(trace.hidden_states[:1, 0], dim=1)


def extract_features(
    candidates: Sequence[GenerationTrace], is_correct: BoolArray, locator: Tensor | None
) -> ExampleFeatures:
    groups, labels = [[candidates[0]]], [is_correct[:1]]
    if candidates[1:]:
        groups.append(truncate_candidates(candidates, has_locator=locator is not None))
        labels.append(is_correct)
    answer_groups = [[AnswerFeatures(trace, locator) for trace in group] for group in groups]
    answers = [answer for group in answer_groups for answer in group]
    pooled = [item.pool_tokens(normalize(item.trace.hidden_states, dim=2).flatten(1)) for item in answers]
    return ExampleFeatures(
        torch.stack(pooled).flatten(1),
        compute_scalars(answers),
        torch.cat(list(map(compute_relative_features, answer_groups))),
        torch.from_numpy(np.concatenate(labels)),
        get_prompt_state(candidates[0]),
    )


def fit_detector_weights(
    examples: Sequence[ExampleFeatures],
    cluster_ids: NDArray[np.int64],
    domain_states: DomainStates,
    locator: Tensor | None,
) -> DetectorFit:
    """A cluster of examples stays in one fold."""
    pooled_states, scalars, relative_features, is_correct, prompt_states = map(
        torch.cat, zip(*examples, strict=True)
    )
    row_counts = torch.tensor([len(example.is_correct) for example in examples])
    example_folds = torch.from_numpy(cluster_ids % NUM_FOLDS)
    folds = example_folds.repeat_interleave(row_counts)
    all_rows, base_rows = torch.arange(len(is_correct)), row_counts.cumsum(0) - row_counts
    is_forked = row_counts > 1

    def fit_stage(rows: Tensor, *inputs: Tensor) -> _Stage:
        model = LogisticRegression(C=_STACKING_C, solver="newton-cholesky")
        return _fit_logistic(model, torch.column_stack(inputs), is_correct, folds, rows)

    probe = _fit_probe(pooled_states, is_correct, folds)
    classifier = fit_stage(base_rows, scalars, probe.held_out)
    scores, gains = classifier.held_out[base_rows].sigmoid(), torch.zeros(len(examples), dtype=torch.int64)
    ranker_weights = torch.zeros(scalars.shape[1] + relative_features.shape[1] + 2)
    calibrator_weights = torch.tensor([1.0, 0.0, 0.0])
    if is_correct[base_rows[is_forked]].long().bincount(minlength=2).min() >= MIN_EXAMPLES_PER_CLASS:
        compared_rows = all_rows[~torch.isin(all_rows, base_rows)]
        ranker = fit_stage(compared_rows, scalars, probe.held_out, relative_features)
        groups = compared_rows.split((row_counts[is_forked] - 1).tolist())
        selected_rows = torch.stack([rows[ranker.held_out[rows].argmax()] for rows in groups])
        ranker_weights = ranker.weights
        calibrator_weights = fit_stage(selected_rows, classifier.held_out, ranker.held_out).weights
        gains[is_forked] = is_correct[selected_rows].long() - is_correct[base_rows[is_forked]].long()
    domain = _fit_domain_classifier(prompt_states, example_folds, domain_states)
    weights = DetectorWeights(
        probe.weights,
        classifier.weights,
        ranker_weights,
        calibrator_weights,
        domain.weights,
        locator,
        torch.tensor([find_max_fork_score(scores[is_forked].numpy(), gains[is_forked].numpy())]),
    )
    return DetectorFit(
        weights, scores.tolist(), (domain.held_out[: len(examples)] > 0).tolist(), gains.tolist()
    )


def _fit_domain_classifier(prompt_states: Tensor, folds: Tensor, domain_states: DomainStates) -> _Stage:
    """A distance from the training prompts would fail: greetings are as close to them as many questions."""
    inputs = torch.cat([prompt_states, *domain_states])
    rows = torch.arange(len(inputs))
    is_in_domain = rows < len(inputs) - len(domain_states.out_of_domain)
    model = LogisticRegression(C=_DOMAIN_C / inputs.shape[1], class_weight="balanced", max_iter=500)
    folds = torch.cat([folds, rows[len(folds) :] % NUM_FOLDS])
    return _fit_logistic(model, inputs, is_in_domain, folds, rows)


def _fit_probe(states: Tensor, labels: Tensor, folds: Tensor) -> _Stage:
    """Ridge regression in its dual form, since there are far more features than answers."""
    mean, std = states.mean(0), states.std(0)
    std += 0.3 * std.mean()
    scaled = (states - mean).div_(std)
    rms_norm = scaled.norm() / len(scaled) ** 0.5
    scaled /= rms_norm
    kernel, targets = (scaled @ scaled.T).numpy(), (labels.float() - labels.float().mean()).numpy()
    ridge = KernelRidge(_RIDGE_ALPHA, kernel="precomputed")
    held_out = cross_val_predict(ridge, kernel, targets, cv=PredefinedSplit(folds.numpy()))
    slopes = torch.from_numpy(ridge.fit(kernel, targets).dual_coef_).float() @ scaled
    return _Stage(_unscale_weights(slopes, 0.0, mean, std * rms_norm), torch.from_numpy(held_out).float())


def _fit_logistic(
    model: LogisticRegression, inputs: Tensor, labels: Tensor, folds: Tensor, rows: Tensor
) -> _Stage:
    """Trains on `rows` only, and predicts all rows."""
    mean, std = inputs[rows].mean(0), inputs[rows].std(0).clamp(min=1e-3)

    def fit_rows(rows: Tensor) -> Tensor:
        model.fit(((inputs[rows] - mean) / std).double().numpy(), labels[rows].numpy())
        return _unscale_weights(torch.from_numpy(model.coef_[0]).float(), model.intercept_[0], mean, std)

    held_out = torch.empty(len(inputs))
    for fold in folds.unique():
        held_out[folds == fold] = apply_linear(fit_rows(rows[folds[rows] != fold]), inputs[folds == fold])
    return _Stage(fit_rows(rows), held_out)


def _unscale_weights(slopes: Tensor, bias: float, mean: Tensor, std: Tensor) -> Tensor:
    """The equivalent linear model for inputs that are not standardized."""
    slopes = slopes / std
    return torch.cat([slopes, (bias - slopes @ mean)[None]])
