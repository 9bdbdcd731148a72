"""Compares the grounding detector with an NLI model that reads the sources again, on the same sentences.

    python -m benchmarks.grounding.second_model MODEL ragtruth.jsonl OUTPUT_DIRECTORY

It resumes, and reuses the hidden states that `sharpserve eval --out OUTPUT_DIRECTORY` has stored.
"""

import random
import statistics
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
import typer

from benchmarks.grounding.common import EngineFlags, format_auroc, parse_engine_flags
from benchmarks.grounding.entailment import DEFAULT_NLI_MODEL, Pair, compute_entailments
from sharpserve.engine.startup import load_profile
from sharpserve.evaluation.config import BatchEngineConfig, EvalConfig
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.grounding.commands import load_test_data, score_test_data
from sharpserve.evaluation.grounding.report import ScoredAnswer
from sharpserve.evaluation.inference.response_cache import ResponseCache, open_response_cache


class Sentence(NamedTuple):
    pair: Pair
    score: float
    is_supported: bool
    source_id: str


def sample_sentences(answers: Sequence[ScoredAnswer], count_per_label: int, seed: int) -> list[Sentence]:
    """AUROC doesn't depend on the ratio of the labels. A higher `count_per_label` only adds sentences."""
    sentences = [
        Sentence(("\n".join(example.source_texts), span.text), score, span.is_supported, example.cluster_key)
        for example, answer, span_scores, _ in answers
        for span, score in zip(answer.spans, span_scores, strict=True)
    ]
    random.Random(seed).shuffle(sentences)
    return [
        sentence
        for label in (False, True)
        for sentence in [item for item in sentences if item.is_supported is label][:count_per_label]
    ]


def compare_with_nli(
    answers: Sequence[ScoredAnswer], sample: list[Sentence], cache: ResponseCache, nli_model: str, device: str
) -> None:
    pairs, scores, labels, source_ids = zip(*sample, strict=True)
    entailments = compute_entailments(pairs, cache, nli_model, device)
    probabilities, durations = zip(*(entailments[pair] for pair in pairs), strict=True)
    print(f"Sentence AUROC, grounding detector: {format_auroc(scores, labels, source_ids)}")
    print(f"Sentence AUROC, {nli_model}: {format_auroc(probabilities, labels, source_ids)}")
    low, median, high = np.quantile(durations, [0.25, 0.5, 0.75])
    span_count = statistics.fmean(len(item.span_scores) for item in answers)
    print(
        f"{nli_model} on {device}: a median of {median:.2f} s a sentence (quartiles {low:.2f}, {high:.2f}), "
        f"so {median * span_count:.1f} s for the mean answer of {span_count:.1f} sentences"
    )


def main(
    model: str,
    data: Annotated[str, typer.Argument(help="As `--grounding-data` takes, with span labels.")],
    output_directory: str,
    count_per_label: Annotated[int, typer.Option(help="Supported sentences, and unsupported ones.")] = 100,
    grounding_limit: Annotated[int, typer.Option(help="The most answers to sample them from.")] = 2000,
    seed: int = 0,
    nli_model: str = DEFAULT_NLI_MODEL,
    nli_device: str = "cpu",
    engine_flags: EngineFlags = "{}",
) -> None:
    config = EvalConfig(grounding_data=data, grounding_limit=grounding_limit, seed=seed)
    engine_config = BatchEngineConfig(model=model, **parse_engine_flags(engine_flags))
    test_data = load_test_data(config)
    with open_response_cache(output_directory) as cache:
        evaluator = Evaluator(engine_config, load_profile(engine_config), cache, None)
        _, answers = score_test_data(evaluator, test_data, config)
        compare_with_nli(
            answers, sample_sentences(answers, count_per_label, seed), cache, nli_model, nli_device
        )


if __name__ == "__main__":
    typer.run(main)
