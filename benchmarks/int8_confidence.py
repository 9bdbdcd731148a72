"""The confidence detector's AUROC with and without `--quantization int8`, on the same answers."""

import numpy as np
import typer
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score

from benchmarks.support.servers import DEFAULT_MODEL
from sharpserve import LLM
from sharpserve.evaluation.scoring.metrics import contains_answer
from sharpserve.evaluation.tasks.loading import load_data

SYSTEM_MESSAGE = {"role": "system", "content": "Give only the answer."}


def compute_auroc_difference(labels: np.ndarray, baseline: np.ndarray, scores: np.ndarray) -> float:
    return roc_auc_score(labels, scores) - roc_auc_score(labels, baseline)


def main(data: str, model: str = DEFAULT_MODEL, limit: int = 300) -> None:
    """DATA is a task or file whose questions the detector wasn't fitted on."""
    questions = load_data(data).questions[:limit]
    prompts = [[SYSTEM_MESSAGE, {"role": "user", "content": question.text}] for question in questions]
    with LLM(model, quantization="int8", speculative_model="none") as llm:
        completions = llm.chat(prompts, temperature=0, max_tokens=32, confidence=True, decoding="plain")
    # A truncated answer would be scored as a complete one, so it is left out.
    answers = {
        index: completion.choices[0]
        for index, completion in enumerate(completions)
        if completion.choices[0].finish_reason == "stop" and completion.choices[0].message.content
    }
    texts = {index: choice.message.content for index, choice in answers.items()}
    with LLM(model, speculative_model="none") as llm:
        results = llm.score(
            [[*prompts[index], {"role": "assistant", "content": texts[index]}] for index in texts]
        )
    labels = np.array([contains_answer(text, questions[index].answers) for index, text in texts.items()])
    unquantized = np.array([result.score for result in results])
    quantized = np.array([choice.confidence.score for choice in answers.values()])
    samples = (labels, unquantized, quantized)
    low, high = bootstrap(
        samples, compute_auroc_difference, paired=True, n_resamples=1000, rng=0
    ).confidence_interval
    print(
        f"{len(labels)} answers: unquantized {roc_auc_score(labels, unquantized):.3f}, "
        f"int8 {compute_auroc_difference(*samples):+.4f} [{low:+.4f}, {high:+.4f}]"
    )


if __name__ == "__main__":
    typer.run(main)
