"""A natural language inference model: the judge of generated answers, and the second-model baseline."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from sharpserve.engine.backends.cpu.kernels.linear import pack_linear_layers
from sharpserve.evaluation.inference.progress import show_progress
from sharpserve.evaluation.inference.response_cache import ResponseCache, compute_digest

DEFAULT_NLI_MODEL = "facebook/bart-large-mnli"
_WINDOW_OVERLAP_TOKENS = 128

Pair = tuple[str, str]  # A premise and a hypothesis.


class Entailment(NamedTuple):
    probability: float
    seconds: float


def compute_entailments(
    pairs: Iterable[Pair], cache: ResponseCache, model_name: str, device: str
) -> dict[Pair, Entailment]:
    """Loads the model only if `cache` lacks a pair. A premise that is too long scores as its best window."""
    keys = {pair: compute_digest("entailment", model_name, device, pair) for pair in pairs}
    if missing := [pair for pair, key in keys.items() if key not in cache]:
        tokenizer = AutoTokenizer.from_pretrained(model_name)
        model = AutoModelForSequenceClassification.from_pretrained(model_name, dtype=torch.float32).to(device)
        if device == "cpu":  # In int8 it is nearly three times as fast.
            pack_linear_layers(model.base_model, quantize=True)
        label_index = {label.lower(): index for label, index in model.config.label2id.items()}["entailment"]
        with show_progress("Entailment", len(missing)) as advance, torch.inference_mode():
            for pair in missing:
                start_time = time.perf_counter()
                windows = tokenizer(
                    *pair,
                    truncation="only_first",
                    max_length=model.config.max_position_embeddings,
                    stride=_WINDOW_OVERLAP_TOKENS,
                    return_overflowing_tokens=True,
                    split_special_tokens=True,
                )
                # One window at a time: on a CPU, padding costs more than batching saves.
                probability = max(
                    model(torch.tensor([token_ids], device=device)).logits.softmax(1)[0, label_index].item()
                    for token_ids in windows["input_ids"]
                )
                cache.add_entries({keys[pair]: [probability, time.perf_counter() - start_time]})
                advance(1)
    return {pair: Entailment(*cache[key]) for pair, key in keys.items()}
