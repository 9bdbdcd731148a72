"""Selects the attention heads that NDAD masks."""

import random
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from sharpserve.decoding.base import ModelInfo

HeadSelection = Literal["importance", "random_heads", "random_layers"]

# Keys of the profile's [num_layers, num_heads] tensors.
COPY_SCORES_KEY = "copy_scores"  # How often a head's highest attention weight is on the token being copied.
COPY_ATTENTION_KEY = "copy_attention"  # Its mean attention weight on that token.

# Lower scores are noise. A layer with a single such hit would have zero entropy, and be ranked first.
MIN_COPY_SCORE = 0.1


def get_head_scores(profile_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Both tensors of head scores, or an empty dict if they haven't been measured."""
    keys = (COPY_SCORES_KEY, COPY_ATTENTION_KEY)
    return {key: profile_tensors[key] for key in keys} if profile_tensors.keys() >= set(keys) else {}


def get_maskable_layers(model: ModelInfo) -> list[int]:
    """The last layer is excluded, since NDAD doesn't use its output."""
    return [layer for layer in model.attention_layers if layer < model.num_layers - 1]


def select_masked_heads(
    model: ModelInfo, layer_count: int, head_count: int, selection: HeadSelection, seed: int
) -> list[tuple[int, int]]:
    """(layer, head) pairs: the top retrieval heads of the layers whose scores have the lowest entropy."""
    scores, attention = model.profile_tensors[COPY_SCORES_KEY], model.profile_tensors[COPY_ATTENTION_KEY]
    sort_keys = torch.stack([scores, attention], 2).tolist()
    entropies = torch.special.entr(scores / scores.sum(1, keepdim=True)).sum(1).tolist()

    by_top_head = sorted(get_maskable_layers(model), key=lambda layer: max(sort_keys[layer]), reverse=True)
    eligible = [layer for layer in by_top_head if scores[layer].max() >= MIN_COPY_SCORE]
    layers = sorted(eligible, key=entropies.__getitem__) + by_top_head[len(eligible) :]

    rng = random.Random(seed)
    if selection == "random_layers":
        rng.shuffle(layers)
    pairs = []
    for layer in sorted(layers[:layer_count]):
        heads = sorted(range(model.num_heads), key=sort_keys[layer].__getitem__, reverse=True)
        if selection == "random_heads":
            rng.shuffle(heads)
        pairs += [(layer, head) for head in sorted(heads[:head_count])]
    return pairs
