"""`sharpserve eval`: compares methods with plain decoding on the same questions."""

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.startup import load_checkpoint_profile
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.config import EvalConfig
from sharpserve.evaluation.detection.evaluate import evaluate_detection, evaluate_logs
from sharpserve.evaluation.detection.logs import load_logs
from sharpserve.evaluation.evaluator import Evaluator, create_judge
from sharpserve.evaluation.grounding.commands import evaluate_grounding, load_test_data
from sharpserve.evaluation.inference.methods import (
    ENTROPY_ONLY,
    get_unsupported_reason,
    resolve_methods,
    split_method_specs,
)
from sharpserve.evaluation.inference.response_cache import open_response_cache
from sharpserve.evaluation.reporting.schema import Report
from sharpserve.evaluation.reporting.writer import publish_report
from sharpserve.evaluation.tasks.eval_set import DETECTOR, build_eval_set, get_training_fingerprints
from sharpserve.evaluation.tasks.loading import load_data
from sharpserve.evaluation.tasks.user_prompts import apply_user_prompt


def evaluate(config: EvalConfig, engine_config: EngineConfig) -> Report:
    has_labelled_answers = config.detector_logs or config.grounding_data or config.grounding_questions
    if not config.data and (config.methods or not has_labelled_answers):
        raise EvaluationError(
            "Give --data to compare methods on, or --detector-logs, --grounding-data or "
            "--grounding-questions without --methods."
        )
    specs = split_method_specs(config.methods)
    data_sets = [apply_user_prompt(load_data(spec), config) for spec in config.data or ()]
    logs, grounding_data = load_logs(config), load_test_data(config)
    with open_response_cache(config.out) as cache:
        judge = create_judge(data_sets, config, cache)
        profile = load_checkpoint_profile(Checkpoint(engine_config), engine_config)
        evaluator = Evaluator(engine_config, profile, cache, judge)
        model = evaluator.model
        methods = resolve_methods(specs or [*model.method_names, ENTROPY_ONLY], model)

        # The entropy-only score uses the layer that was tuned for activation.
        names = {
            "activation" if method.method == ENTROPY_ONLY else method.method for method in methods.values()
        }
        has_forks = any(method.get_requirements(model.info).fork_config for method in methods.values())
        if config.detectors != "none" or has_forks:
            names.add(DETECTOR)
        excluded = get_training_fingerprints(names, profile.tensors)
        eval_sets = [
            build_eval_set(data, evaluator.prompt_builder, config, config.limit, excluded)
            for data in data_sets
        ]
        for spec in specs:
            reasons = [get_unsupported_reason(methods[spec], eval_set, model.info) for eval_set in eval_sets]
            if all(reasons):
                raise EvaluationError(f"--methods: {reasons[0]}.")

        log_reports = [evaluate_logs(evaluator, logs, config.limit)] if logs else []
        grounding = evaluate_grounding(evaluator, grounding_data, config) if grounding_data else None
        results = [
            evaluator.compare_methods(eval_set, methods, share_forward_pass=not config.timed)
            for eval_set in eval_sets
        ]
        detection = [
            evaluate_detection(evaluator, eval_set, include_expensive=config.detectors == "all")
            for eval_set in eval_sets
            if config.detectors != "none" and not eval_set.task.is_multiple_choice
        ]
        conclusion = f"This model's default method is {model.default_method}."
        return publish_report(evaluator, "eval", results, detection + log_reports, [conclusion], grounding)
