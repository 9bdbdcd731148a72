"""Parses `--methods`, and checks which methods an evaluation set supports."""

import re
from typing import Any

import torch
from pydantic_core import from_json
from torch import Tensor

from sharpserve.decoding.base import LogitsContext, Method, ModelInfo
from sharpserve.decoding.methods.activation import Activation
from sharpserve.decoding.methods.grounded import Grounded
from sharpserve.decoding.registry import METHODS
from sharpserve.engine.served_model import ServedModel
from sharpserve.errors import EvaluationError, InvalidRequestError
from sharpserve.evaluation.scoring.results import BASELINE
from sharpserve.evaluation.tasks.eval_set import EvalSet

ENTROPY_ONLY = "entropy_only"
_DEFAULT = "default"  # The method that the server would use.


class EntropyOnly(Activation):
    """The entropy-only score (Chen et al. 2024, Table 4), which ranks choices but can't generate.

    Each token's log-probability is -alpha E, plus a constant that is the same for a question's choices.
    """

    method: str = ENTROPY_ONLY

    def process_logits(self, context: LogitsContext) -> Tensor:
        return -self.alpha * torch.stack(list(context.entropy_vectors))


def split_method_specs(text: str | None) -> list[str]:
    """A comma before a letter starts the next method, so a setting can be a list of numbers."""
    names = (*METHODS, ENTROPY_ONLY, _DEFAULT)
    specs = [spec.strip() for spec in re.split(r"[,\s]+(?=[A-Za-z]|$)", text or "") if spec.strip()]
    for spec in specs:
        if spec.partition(":")[0] not in names:
            raise EvaluationError(f"--methods: {spec!r} is unknown. The methods are: {', '.join(names)}.")
    return specs


def resolve_methods(specs: list[str], model: ServedModel) -> dict[str, Method]:
    """Keyed by their names in the report, with the baseline first."""
    return {spec: _resolve_method(spec, model) for spec in (BASELINE, *specs)}


def _resolve_method(spec: str, model: ServedModel) -> Method:
    name, *pairs = spec.split(":")
    settings = {key: _parse_value(text) for key, _, text in (pair.partition("=") for pair in pairs)}
    try:
        if name == ENTROPY_ONLY:
            activation = model.resolve_method(settings | {"method": "activation"})
            return EntropyOnly(**activation.model_dump(exclude={"method"}))
        return model.resolve_method(settings | {"method": None if name == _DEFAULT else name})
    except InvalidRequestError as error:
        raise EvaluationError(f"--methods {spec}: {str(error).removeprefix('decoding.')}") from None


def _parse_value(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return text


def get_unsupported_reason(method: Method, eval_set: EvalSet, model_info: ModelInfo) -> str | None:
    is_multiple_choice = eval_set.task.is_multiple_choice
    if method.requires_contrast_prompt and not eval_set.has_context:
        return f"{method.method} needs a context for every question, which {eval_set.name} doesn't have"
    if isinstance(method, Grounded):
        return (
            f"{method.method} checks a chat answer against its sources, and {eval_set.name} has plain prompts"
        )
    if isinstance(method, EntropyOnly) and not is_multiple_choice:
        return f"{ENTROPY_ONLY} only ranks given choices, and {eval_set.name} is a generation task"
    if is_multiple_choice and method.get_requirements(model_info).fork_config:
        return f"{method.method} selects among generated answers, and {eval_set.name} is multiple-choice"
    return None
