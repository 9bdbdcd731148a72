"""`sharpserve calibrate`: fits the detectors and tunes the methods for a model, and writes its profile."""

import json
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
from torch import Tensor

from sharpserve.confidence.grounding.weights import GroundingWeights
from sharpserve.decoding.methods.grounded import Grounded
from sharpserve.decoding.methods.rerank import Rerank
from sharpserve.decoding.registry import METHODS
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.model.loader import load_observable_backend
from sharpserve.engine.profiles.store import Profile, get_lock_path, get_profile_directory, save_profile
from sharpserve.engine.startup import find_stored_profile, load_checkpoint_profile
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.config import CalibrateConfig
from sharpserve.evaluation.detection.logs import Logs, load_logs
from sharpserve.evaluation.evaluator import Evaluator, create_judge
from sharpserve.evaluation.grounding.commands import fit_grounding, load_training_data
from sharpserve.evaluation.grounding.ragtruth import RAGTRUTH
from sharpserve.evaluation.inference.methods import get_unsupported_reason, split_method_specs
from sharpserve.evaluation.inference.response_cache import ResponseCache, compute_digest, open_response_cache
from sharpserve.evaluation.locks import acquire_lock
from sharpserve.evaluation.reporting.schema import Report
from sharpserve.evaluation.reporting.writer import publish_report
from sharpserve.evaluation.scoring.metrics import LOWER_IS_BETTER
from sharpserve.evaluation.scoring.results import BASELINE, TaskResults, get_metric_names
from sharpserve.evaluation.tasks import registry
from sharpserve.evaluation.tasks.eval_set import (
    DETECTOR,
    GROUNDING,
    EvalSet,
    build_eval_set,
    encode_training_fingerprints,
    get_training_fingerprints,
)
from sharpserve.evaluation.tasks.loading import DataSet, DownloadError, load_data
from sharpserve.evaluation.tasks.templates import PromptBuilder
from sharpserve.evaluation.tasks.user_prompts import apply_user_prompt
from sharpserve.evaluation.tuning.detector import (
    CalibrationResult,
    evaluate_existing_detector,
    fit_detector_on_data,
)
from sharpserve.evaluation.tuning.iti import fit_iti
from sharpserve.evaluation.tuning.search import SearchResult, search_hyperparameters, select_default_method

# Those of the Activation Decoding paper's Table 5, and one with a context, where tuning for recall can harm.
_DEFAULT_CHECK_TASKS = ("triviaqa", "nq_open", "hotpotqa", "nq_swap")
_DEFAULT_ITI_TASK = "truthfulqa_mc"
_MIN_ITI_QUESTIONS = 5
_DEFAULT_FIT_MESSAGE = (
    "Fitting a grounding detector on up to {:,} answers of RAGTruth. A lower --grounding-limit takes less "
    "time. After an interruption, the same command resumes."
)
_ALREADY_FITTED_MESSAGE = (
    "This model already has a grounding detector, so nothing changed. To replace it, give --grounding-data "
    "(a file, or ragtruth) or --grounding-documents. To tune the methods, give --data."
)


@dataclass(frozen=True)
class _TuningInputs:
    method_names: list[str]
    data: DataSet  # With the user's prompt, if one is given.
    original_data: DataSet
    metric: str
    check_data: list[DataSet]
    iti_data: DataSet | None


def calibrate(config: CalibrateConfig, engine_config: EngineConfig) -> Report | None:
    """Without data flags it fits grounding on RAGTruth, or returns None if the model has that detector."""
    # All inputs are validated and loaded before any slow work begins.
    notes: list[str] = []
    inputs, detector_data = _load_tuning_inputs(config, notes), _load_detector_data(config)
    logs = load_logs(config)
    if not (
        config.data or config.detector_data or logs or config.grounding_data or config.grounding_documents
    ):
        if _has_grounding_detector(engine_config):
            print(_ALREADY_FITTED_MESSAGE)
            return None
        print(_DEFAULT_FIT_MESSAGE.format(config.grounding_limit), file=sys.stderr)
        config = config.model_copy(update={"grounding_data": RAGTRUTH})
    grounding_data = load_training_data(config)
    if not (inputs or detector_data or logs or grounding_data):
        raise EvaluationError("--detector-data none leaves nothing to fit. Give --data, or omit the flag.")
    iti_data = inputs.iti_data if inputs else None
    notes += [note for data in (*detector_data, iti_data) if data for note in data.notes]
    profile_directory = get_profile_directory(engine_config.profile_dir)
    with open_response_cache(config.out) as cache, ExitStack() as stack:
        tuning_data = [inputs.data, *inputs.check_data] if inputs else []
        judge = create_judge([*tuning_data, *detector_data], config, cache)
        checkpoint = Checkpoint(engine_config)
        # Held from reading the profile to saving it, so that no concurrent run's result is overwritten.
        lock_path = get_lock_path(profile_directory, checkpoint.fingerprint)
        stack.enter_context(acquire_lock(lock_path, "--profile-dir"))
        old_profile = profile = load_checkpoint_profile(checkpoint, engine_config)
        iti_fingerprints = set[int]()
        if iti_data:
            iti_set = _build_iti_eval_set(iti_data, checkpoint, config)
            profile = _add_tensors(profile, _load_or_fit_iti(iti_set, checkpoint, engine_config, cache))
            iti_fingerprints = iti_set.fingerprints
            notes.append(f"iti was fitted on {len(iti_set.questions)} questions of {iti_set.name}.")

        # The search grids are relative to the methods' defaults, not to the profile's settings.
        evaluator = Evaluator(engine_config, replace(profile, settings={}), cache, judge)
        profile = _add_tensors(profile, evaluator.measure_head_scores())
        calibration = _calibrate_detector(evaluator, inputs, detector_data, logs, config)
        profile = _add_tensors(profile, calibration.profile_tensors)
        grounding_report = None
        if grounding_data:
            grounding_tensors, grounding_report = fit_grounding(evaluator, grounding_data, config)
            profile = _add_tensors(profile, grounding_tensors)
        results, reasons = list[TaskResults](), list[str]()
        if inputs:
            profile, results, reasons = _tune_methods(evaluator, profile, inputs, config, iti_fingerprints)
        notes += _save_profile_with_backup(profile, old_profile, profile_directory, cache.directory)
        conclusions = [*reasons, *calibration.conclusions, *notes]
        return publish_report(
            evaluator, "calibrate", results, calibration.detection, conclusions, grounding_report
        )


def _has_grounding_detector(config: EngineConfig) -> bool:
    profile = find_stored_profile(config, Checkpoint(config).fingerprint)
    return profile is not None and GroundingWeights.from_profile_tensors(profile.tensors) is not None


def _load_detector_data(config: CalibrateConfig) -> list[DataSet]:
    data_sets = [load_data(spec) for spec in config.detector_data or () if spec != "none"]
    for data in data_sets:
        if data.task.is_multiple_choice:
            raise EvaluationError(f"--detector-data needs a generation task. {data.name} is multiple-choice.")
    return data_sets


def _load_tuning_inputs(config: CalibrateConfig, notes: list[str]) -> _TuningInputs | None:
    """Default data that can't be downloaded is skipped, with a line appended to `notes`."""
    if config.data is None:
        if config.methods or config.metric or config.check or config.iti_data:
            raise EvaluationError("--methods, --metric, --check and --iti-data need --data to tune on.")
        return None
    tunable = [
        name for name in METHODS if name != BASELINE and not issubclass(METHODS[name], Rerank | Grounded)
    ]
    specs = split_method_specs(config.methods)
    requested = [spec for spec in dict.fromkeys(specs) if spec != BASELINE]
    if specs and not (requested and set(requested) <= set(tunable)):
        raise EvaluationError(f"--methods takes some of these names, without settings: {', '.join(tunable)}.")
    data = load_data(config.data)
    metrics = [metric for metric in get_metric_names(data.task) if metric not in LOWER_IS_BETTER]
    if config.metric not in (None, *metrics):
        raise EvaluationError(f"--metric must be one of these for {data.name}: {', '.join(metrics)}.")
    names, check_data = requested or tunable, _load_check_data(config, data, notes)
    iti_data = _load_iti_data(config, notes) if "iti" in names else None
    names = [name for name in names if iti_data or name != "iti"]
    return _TuningInputs(
        names, apply_user_prompt(data, config), data, config.metric or metrics[0], check_data, iti_data
    )


def _load_check_data(config: CalibrateConfig, data: DataSet, notes: list[str]) -> list[DataSet]:
    if config.check is not None:
        return [load_data(spec) for spec in config.check if spec != "none"]
    data_sets = []
    try:
        for name in _DEFAULT_CHECK_TASKS:
            if name != data.task.name:
                data_sets.append(load_data(name))
    except DownloadError as error:
        notes.append(f"The default checks on other tasks are incomplete: see --check. {error}")
    return data_sets


def _load_iti_data(config: CalibrateConfig, notes: list[str]) -> DataSet | None:
    try:
        data = load_data(config.iti_data or _DEFAULT_ITI_TASK)
    except DownloadError as error:
        if config.methods or config.iti_data:
            raise
        notes.append(f"iti was skipped: see --iti-data. {error}")
        return None
    if not data.task.requires_incorrect_answers:
        raise EvaluationError(f"--iti-data needs true and false answers, and {data.name} has no false ones.")
    return data if data.task.is_multiple_choice else replace(data, task=registry.CHOICES)


def _add_tensors(profile: Profile, tensors: dict[str, Tensor]) -> Profile:
    return replace(profile, tensors=profile.tensors | tensors)


def _build_iti_eval_set(data: DataSet, checkpoint: Checkpoint, config: CalibrateConfig) -> EvalSet:
    """At most half of the data, so that iti can still be evaluated on the rest."""
    builder = PromptBuilder(checkpoint.tokenizer, checkpoint.architecture.max_context_length)
    eval_set = build_eval_set(data, builder, config, min(config.iti_limit, (len(data.questions) + 1) // 2))
    if len(eval_set.fingerprints) < _MIN_ITI_QUESTIONS:
        raise EvaluationError(f"--iti-data needs at least {2 * _MIN_ITI_QUESTIONS} different questions.")
    return eval_set


def _load_or_fit_iti(
    eval_set: EvalSet, checkpoint: Checkpoint, config: EngineConfig, cache: ResponseCache
) -> dict[str, Tensor]:
    labels = [(question.fingerprint, len(question.answers)) for question in eval_set.questions]
    prompt_keys = [prompt.cache_key for prompt in eval_set.prompts]
    if (key := compute_digest("iti", checkpoint.fingerprint, config.dtype, labels, prompt_keys)) not in cache:
        tensors = fit_iti(load_observable_backend(checkpoint, config), eval_set)
        cache.add_entries({key: safetensors.torch.save(tensors)})
    return safetensors.torch.load(cache[key])


def _calibrate_detector(
    evaluator: Evaluator,
    inputs: _TuningInputs | None,
    detector_data: list[DataSet],
    logs: Logs | None,
    config: CalibrateConfig,
) -> CalibrationResult:
    if detector_data or logs:
        return fit_detector_on_data(evaluator, detector_data, logs, config)
    if config.detector_data or not inputs:
        return CalibrationResult()
    if inputs.data.task.is_multiple_choice:
        return CalibrationResult(
            [f"Confidence can't be calibrated on {inputs.data.name}: see --detector-data."]
        )
    if evaluator.model.detector.is_fitted:
        return evaluate_existing_detector(evaluator, inputs.data, config)
    return fit_detector_on_data(evaluator, [inputs.original_data], None, config)


def _tune_methods(
    evaluator: Evaluator,
    profile: Profile,
    inputs: _TuningInputs,
    config: CalibrateConfig,
    iti_fingerprints: set[int],
) -> tuple[Profile, list[TaskResults], list[str]]:
    model, builder = evaluator.model, evaluator.prompt_builder
    eval_set = build_eval_set(inputs.data, builder, config, config.limit, iti_fingerprints)
    excluded = iti_fingerprints | eval_set.fingerprints
    check_sets = [
        build_eval_set(data, builder, config, config.check_limit, excluded) for data in inputs.check_data
    ]
    names = []
    for name in inputs.method_names:
        # A method that the model or the data doesn't support is an error only if --methods names it.
        if config.methods or name in model.method_names:
            if not (reason := get_unsupported_reason(model.resolve_method(name), eval_set, model.info)):
                names.append(name)
            elif config.methods:
                raise EvaluationError(f"--methods: {reason}.")
    search = search_hyperparameters(evaluator, eval_set, names, inputs.metric, profile.settings)
    settings = profile.settings | search.adopted

    tuned = {
        name: model.resolve_method(settings.get(name, {}) | {"method": name}) for name in (BASELINE, *names)
    }
    note = "With the settings that the profile now has."
    checks = [
        replace(evaluator.compare_methods(check_set, tuned, share_forward_pass=True), notes=[note])
        for check_set in check_sets
    ]
    # As the default, a method that needs a context would reject every request that has none.
    candidates = [name for name in names if not tuned[name].requires_contrast_prompt]
    default_method, reasons = select_default_method(model.default_method, candidates, search.held_out, checks)

    for name in names:
        fingerprints = excluded if name == "iti" else eval_set.fingerprints
        if name not in search.adopted:  # Unchanged settings still depend on an earlier run's questions.
            fingerprints = fingerprints | get_training_fingerprints([name], profile.tensors)
        profile = _add_tensors(profile, encode_training_fingerprints(name, fingerprints))
    profile = replace(profile, default_method=default_method, settings=settings)
    return profile, [search.held_out, *checks], [*reasons, *_describe_search(search, eval_set.name)]


def _describe_search(search: SearchResult, data_name: str) -> list[str]:
    lines = [
        f"{name}'s settings change to {json.dumps(settings) if settings else 'its defaults'}, "
        f"which gain {search.gains[name]} points on held-out questions."
        for name, settings in search.adopted.items()
    ]
    if unchanged := ", ".join(name for name in search.gains if name not in search.adopted):
        reason = f"no others gain significantly on held-out questions of {data_name}"
        lines.append(f"The settings of {unchanged} stay: {reason}.")
    return lines


def _save_profile_with_backup(
    profile: Profile, old_profile: Profile, profile_directory: Path, output_directory: Path
) -> list[str]:
    notes, old_settings = [], (old_profile.settings, old_profile.default_method)
    try:
        if any(old_settings) or get_training_fingerprints([DETECTOR, GROUNDING], old_profile.tensors):
            digest = compute_digest(old_settings, list(map(Tensor.tolist, old_profile.tensors.values())))
            backup_path = save_profile(old_profile, output_directory / f"profile-{digest[:8]}")
            notes.append(f"The previous profile is backed up as {backup_path}.")
        path = save_profile(profile, profile_directory, overwrite=True)
    except OSError as error:
        raise EvaluationError(
            f"Can't save the profile ({error}). Run again with another --profile-dir: responses are cached."
        ) from None
    return [f"The profile is saved as {path}, which `serve` now uses.", *notes]
