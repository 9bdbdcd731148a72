"""The figures of docs/confidence.md. `make confidence` runs `split`, `calibrate` and then the others."""

import json
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from benchmarks.grounding.common import EngineFlags, format_estimate, parse_engine_flags
from benchmarks.support.domain_prompts import PROMPTS_BY_CATEGORY
from sharpserve.confidence.calibration.metrics import CONFIDENCE_SCORE_NAME, measure_detectors
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.offline import RequestOutput, generate, generate_as_completed
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.engine.startup import build_engine
from sharpserve.evaluation.config import BatchEngineConfig
from sharpserve.evaluation.detection.baselines import FREE_BASELINES
from sharpserve.evaluation.inference.batches import check_output, prefill_common_prefix
from sharpserve.evaluation.inference.progress import show_progress
from sharpserve.evaluation.inference.response_cache import compute_digest, open_response_cache
from sharpserve.evaluation.scoring.metrics import contains_answer
from sharpserve.evaluation.scoring.statistics import compute_paired_difference
from sharpserve.evaluation.tasks.eval_set import DETECTOR, get_training_fingerprints
from sharpserve.evaluation.tasks.loading import load_data
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.templates import CHAT, Prompt, PromptBuilder

# No fit or design choice may use these.
TEST_TEMPLATES = {
    "quiz site": replace(
        CHAT, instruction="You work for a quiz website. State the answer to each question in a full sentence."
    ),
    "informal": replace(CHAT, question_format="Something I've been wondering: {question} Thanks in advance!"),
    "librarian": replace(CHAT, instruction="You are a reference librarian. Be accurate and concise."),
    "third turn": replace(
        CHAT,
        few_shot_examples=(
            Question("I'm revising for a test tomorrow.", ("Good luck! Ask me anything that you like.",)),
            Question("Who painted The Night Watch?", ("Rembrandt van Rijn painted it, in 1642.",)),
        ),
    ),
}
_SAMPLING = SamplingParams(max_tokens=40, temperature=0)
_MAX_IN_FLIGHT = 64
_BATCH_SIZE = 16
_BASELINE_NAMES = ("largest next-token entropy", "log-probability")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command("split")
def split_questions(data: str, directory: Path, test_count: int, fit_count: int) -> None:
    """Writes disjoint samples of the questions to DIRECTORY/test and DIRECTORY/fit."""
    data_set = load_data(data)
    questions = list({question.fingerprint: question for question in data_set.questions}.values())
    random.Random(0).shuffle(questions)
    for split, sample in (("test", questions[:test_count]), ("fit", questions[test_count:][:fit_count])):
        (directory / split).mkdir(parents=True, exist_ok=True)
        rows = (json.dumps({"question": question.text, "answers": question.answers}) for question in sample)
        (directory / split / f"{data_set.task.name}.jsonl").write_text("\n".join(rows) + "\n")


class Result(NamedTuple):
    """One question's answers. `scores` are those of the `plain` one, by detector."""

    template_name: str
    scores: dict[str, float]
    is_calibrated: bool
    is_refusal: bool
    is_correct: tuple[bool, bool]  # Under `plain` and under `rerank`, as is the next.
    word_counts: tuple[int, int]
    candidate_count: int


def build_test_prompts(engine: Engine, data: str, limit: int) -> list[tuple[str, Question, Prompt]]:
    """Questions that the detector wasn't fitted on, each under one of `TEST_TEMPLATES`."""
    fitted = get_training_fingerprints([DETECTOR], engine.model.info.profile_tensors)
    questions = [question for question in load_data(data).questions if question.fingerprint not in fitted]
    builder = PromptBuilder(engine.model.tokenizer, engine.model.max_model_len)
    return [
        (name, question, builder.build_prompt(question, TEST_TEMPLATES[name]))
        for name, question in zip(cycle(TEST_TEMPLATES), questions[:limit], strict=False)
    ]


def prefill_templates(engine: Engine, items: Sequence[tuple[str, Question, Prompt]]) -> None:
    for template_name in TEST_TEMPLATES:
        if prompts := [prompt for name, _, prompt in items if name == template_name]:
            prefill_common_prefix(engine, prompts, [engine.model.resolve_method("activation")])


def build_result(engine: Engine, name: str, question: Question, output: RequestOutput) -> Result:
    """`rerank`'s base candidate is `plain`'s answer, so one request gives both."""
    traces = check_output(output).finished.candidate_traces
    confidence, texts = engine.model.detector.predict_confidence(traces[0]), (traces[0].text, output.text)
    return Result(
        name,
        {CONFIDENCE_SCORE_NAME: confidence.score}
        | {key: FREE_BASELINES[key](traces[0]) for key in _BASELINE_NAMES},
        confidence.calibrated,
        traces[0].is_refusal,
        tuple(contains_answer(text, question.answers) for text in texts),
        tuple(len(text.split()) for text in texts),
        len(traces),
    )


def format_results(results: Sequence[Result]) -> Iterator[str]:
    answers = [result for result in results if not result.is_refusal]
    confidence, *baselines = measure_detectors(
        {name: [answer.scores[name] for answer in answers] for name in answers[0].scores},
        np.array([answer.is_correct[0] for answer in answers]),
        np.arange(len(answers)),
    )
    plain, rerank = np.array([result.is_correct for result in results], float).T
    plain_words, rerank_words = np.mean([result.word_counts for result in results], 0)
    yield f"{len(results)} questions, {len(results) - len(answers)} declined, {plain.mean():.1%} correct"
    yield f"AUROC {format_estimate(confidence.auroc, '.3f')}"
    yield ", ".join(f"{baseline.name} {baseline.auroc.value:.2f}" for baseline in baselines)
    yield f"calibration error {format_estimate(confidence.calibration_error, '.3f')}"
    yield f"wrong removed {format_estimate(confidence.wrong_removed, '.0%')}"
    yield f"calibrated {np.mean([result.is_calibrated for result in results]):.0%}"
    yield f"rerank {compute_paired_difference(rerank, plain, np.arange(len(results)))}"
    yield f"words {plain_words:.1f} and {rerank_words:.1f}"
    yield f"forked {np.mean([result.candidate_count > 1 for result in results]):.0%}"


@app.command("table")
def evaluate_detector(
    model: str, output_directory: str, data: list[str], limit: int = 1000, engine_flags: EngineFlags = "{}"
) -> None:
    """Confidence and `rerank` under `TEST_TEMPLATES`. It resumes, also with a higher `limit`."""
    flags = parse_engine_flags(engine_flags)
    engine = build_engine(BatchEngineConfig(model=model, **flags))
    tensors, rerank = engine.model.info.profile_tensors, engine.model.resolve_method("rerank")
    setup_key = compute_digest(flags, [tensors[key].tolist() for key in sorted(tensors) if DETECTOR in key])
    with open_response_cache(output_directory) as cache:
        for spec in data:
            items = {
                compute_digest(setup_key, item[2].tokens): item
                for item in build_test_prompts(engine, spec, limit)
            }
            keys = {
                EngineRequest(prompt=prompt.tokens, method=rerank, sampling=_SAMPLING, return_trace=True): key
                for key, (_, _, prompt) in items.items()
                if key not in cache
            }
            prefill_templates(engine, list(items.values()))
            with show_progress(spec, len(keys)) as advance:
                for output in generate_as_completed(engine, keys, _MAX_IN_FLIGHT):
                    name, question, _ = items[key := keys[output.request]]
                    cache.add_entries({key: build_result(engine, name, question, output)})
                    advance(1)
            results = [Result(*cache[key]) for key in items]
            print(f"{spec}: {'; '.join(format_results(results))}")
            for name in TEST_TEMPLATES:
                subset = [result for result in results if result.template_name == name]
                print(f"  {name}: {'; '.join(format_results(subset))}", flush=True)


@app.command("domain")
def count_calibrated_prompts(model: str, engine_flags: EngineFlags = "{}") -> None:
    """How many prompts of each category get a calibrated score."""
    engine = build_engine(BatchEngineConfig(model=model, **parse_engine_flags(engine_flags)))
    builder = PromptBuilder(engine.model.tokenizer, engine.model.max_model_len)
    texts = [text for category_texts in PROMPTS_BY_CATEGORY.values() for text in category_texts]
    requests = [
        EngineRequest(
            prompt=builder.build_prompt(Question(text, ()), CHAT).tokens,
            method=engine.model.resolve_method("plain"),
            sampling=replace(_SAMPLING, max_tokens=CHAT.max_tokens),
            confidence=True,
        )
        for text in texts
    ]
    outputs = dict(zip(texts, generate(engine, requests), strict=True))
    for name, category_texts in PROMPTS_BY_CATEGORY.items():
        calibrated_texts = [text for text in category_texts if outputs[text].finished.confidence.calibrated]
        print(f"{name}: {len(calibrated_texts)} of {len(category_texts)} {calibrated_texts}")


@app.command("latency")
def measure_latency(
    model: str,
    data: str,
    limit: Annotated[int, typer.Option(help="Lone requests.")] = 60,
    batch_count: Annotated[int, typer.Option(help="Batches of 16 requests.")] = 6,
    engine_flags: EngineFlags = "{}",
) -> None:
    """Lone `rerank` requests against `plain`, and batches with and without `confidence`, interleaved."""
    engine = build_engine(EngineConfig(model=model, **parse_engine_flags(engine_flags)))
    items = build_test_prompts(engine, data, limit + _BATCH_SIZE * (batch_count + 1))
    prompts = [prompt.tokens for _, _, prompt in items]

    def measure_seconds(batch: list[list[int]], method_name: str, *, confidence: bool = False) -> float:
        """Each variant has its own prefix cache, which holds the shared system prompts after the warm-up."""
        fields = {"method": engine.model.resolve_method(method_name), "confidence": confidence}
        fields |= {"sampling": _SAMPLING, "cache_salt": f"{method_name} {confidence}"}
        start_time = time.perf_counter()
        generate(engine, [EngineRequest(prompt=prompt, **fields) for prompt in batch])
        return time.perf_counter() - start_time

    if limit:
        seconds = [
            [measure_seconds([prompt], name) for name in ("plain", "rerank")] for prompt in prompts[:limit]
        ]
        plain, rerank = np.transpose(seconds[len(TEST_TEMPLATES) :])
        median, percentile_90, maximum = np.quantile(rerank / plain, [0.5, 0.9, 1])
        print(f"plain {plain.mean():.3f} s, rerank {rerank.mean():.3f} s: {rerank.sum() / plain.sum():.2f}x.")
        print(f"Median {median:.2f}x, 90th percentile {percentile_90:.2f}x, maximum {maximum:.2f}x.")
    for method_name in ("activation", "plain") if batch_count else ():
        fractions = []
        for index in range(batch_count + 1):
            batch, flags = (
                prompts[limit + _BATCH_SIZE * index :][:_BATCH_SIZE],
                (index % 2 == 0, index % 2 == 1),
            )
            by_flag = {flag: measure_seconds(batch, method_name, confidence=flag) for flag in flags}
            fractions.append(by_flag[True] / by_flag[False] - 1)
        low, median, high = np.quantile(fractions[1:], [0, 0.5, 1])
        print(f"Under {method_name}, confidence adds {median:+.1%} [{low:+.1%}, {high:+.1%}].", flush=True)


if __name__ == "__main__":
    app()
