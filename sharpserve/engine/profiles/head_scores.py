"""Scores retrieval heads (Wu et al. 2024) by their attention while the model copies a needle sentence."""

import itertools
import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from sharpserve.decoding.base import ModelInfo
from sharpserve.decoding.ops.head_mask import COPY_ATTENTION_KEY, COPY_SCORES_KEY
from sharpserve.engine.backends.attention_weights import AttentionRecorder
from sharpserve.engine.backends.batch import TokenChunk

MAX_TRIAL_LENGTH = 1024

_LENGTHS = (256, 512, MAX_TRIAL_LENGTH)
_DEPTHS = (0.15, 0.5, 0.85)
_NEEDLES = (
    (
        "What opens the north gate?",
        " The north gate opens to a copper whistle blown twice beside a violet lantern.",
    ),
    (
        "What does Marit keep in her attic?",
        " In her attic Marit keeps eleven clay owls and a map of Patagonia.",
    ),
    (
        "How is harbour soup made?",
        " Harbour soup is made from smoked barley, green plums and a spoon of cold tea.",
    ),
)
_FILLER = (
    " The committee met on a weekday and agreed to meet again.",
    " Rain fell for most of the afternoon, and the roads stayed quiet.",
    " A good index saves the reader more time than it cost the writer.",
    " Prices rose a little in spring and settled by the autumn.",
    " Most of the passengers slept until the train reached the coast.",
    " The older buildings in town were repainted every few years.",
    " Nobody could remember who had first suggested the change.",
    " Small teams often write less down than they later wish they had.",
    " The river runs slowly here, and children fish from its banks.",
    " After lunch the work went on much as it had before.",
    " Some gardeners prune early, while others wait for the frost to pass.",
    " The library extended its hours during the weeks of the examinations.",
)


class NeedleTrial:
    """A prompt that contains a needle, followed by the needle as the answer. It is an `AttentionObserver`."""

    def __init__(self, model: ModelInfo, prompt: list[int], needle: list[int], needle_start: int) -> None:
        self.tokens, self.answer_start = prompt + needle, len(prompt)
        self.first_position = len(prompt) - 1  # It predicts the needle's first token.
        self._model, self._needle_start = model, needle_start
        # For each token of the needle: whether its source has the top weight, and the source's weight.
        self.results = torch.zeros(2, model.num_layers, model.num_heads, len(needle))

    def observe_attention(self, attention: AttentionRecorder, chunk: TokenChunk) -> None:
        """After a preemption, it may see the same positions again."""
        positions = np.arange(max(chunk.start, self.first_position), min(chunk.stop, len(self.tokens) - 1))
        if not len(positions):
            return
        rows = positions - chunk.start + chunk.first_row
        indices = torch.from_numpy(positions - self.first_position)
        for layer in self._model.attention_layers:
            heads = [(layer, head) for head in range(self._model.num_heads)]
            weights = attention.compute_weights(heads, rows[None], positions[None], [chunk.pages])[:, 0]
            sources = (self._needle_start + indices).to(weights.device).expand(len(heads), -1)
            results = [weights.argmax(2) == sources, weights.gather(2, sources[:, :, None])[:, :, 0]]
            self.results[:, layer, :, indices] = torch.stack(results).cpu()


def build_trials(model: ModelInfo, tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[NeedleTrial]:
    """No trial has more than `max_length` tokens."""

    def encode_text(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    rng, trials = random.Random(0), []
    for (row, length), (column, depth) in itertools.product(enumerate(_LENGTHS), enumerate(_DEPTHS)):
        question, sentence = _NEEDLES[(row + column) % len(_NEEDLES)]
        length = min(length, max_length)
        # The four fixed parts are cut only in a very short context.
        prefix = tokenizer.encode("Read this text.\n")[: length // 4]
        needle = encode_text(sentence)[: length // 4]
        suffix = encode_text(f"\n\nQuestion: {question}\nAnswer:")[-(length // 4) :]
        filler_length = length - len(prefix) - len(suffix) - 2 * len(needle)
        before = prefix + _sample_filler(int(filler_length * depth), encode_text, rng)
        after = _sample_filler(int(filler_length * (1 - depth)), encode_text, rng) + suffix
        trials.append(NeedleTrial(model, before + needle + after, needle, len(before)))
    return trials


def compute_head_scores(trials: list[NeedleTrial]) -> dict[str, Tensor]:
    """The profile's tensors, once all `trials` have been observed."""
    scores, attention = torch.stack([trial.results.mean(3) for trial in trials]).mean(0)
    return {COPY_SCORES_KEY: scores.clone(), COPY_ATTENTION_KEY: attention.clone()}


def _sample_filler(max_tokens: int, encode_text: Callable[[str], list[int]], rng: random.Random) -> list[int]:
    tokens: list[int] = []
    while len(tokens) + len(sentence := encode_text(rng.choice(_FILLER))) <= max_tokens:
        tokens += sentence
    return tokens
