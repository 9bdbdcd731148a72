import pytest
import torch

from sharpserve.decoding import ModelInfo
from sharpserve.decoding.ops.head_mask import select_masked_heads

SCORES = torch.tensor(
    [
        [0.00, 0.02, 0.00, 0.00],  # Zero entropy, but below the minimum score.
        [0.50, 0.50, 0.50, 0.40],
        [0.00, 0.00, 0.90, 0.00],
        [0.05, 0.00, 0.00, 0.00],
        [0.90, 0.00, 0.00, 0.00],  # The last layer is excluded.
    ]
)
MODEL = ModelInfo(5, 4, 10, False, {"copy_scores": SCORES, "copy_attention": torch.arange(4.0).repeat(5, 1)})


@pytest.mark.parametrize(("count", "layers"), [(1, {2}), (2, {1, 2}), (3, {1, 2, 3}), (4, {0, 1, 2, 3})])
def test_eligible_layers_are_ranked_by_entropy_and_the_rest_by_score(count, layers):
    assert {layer for layer, _ in select_masked_heads(MODEL, count, 1, "importance", 0)} == layers


def test_tied_heads_are_ranked_by_attention():
    assert select_masked_heads(MODEL, 2, 2, "importance", 0) == [(1, 1), (1, 2), (2, 2), (2, 3)]


@pytest.mark.parametrize(("selection", "layers"), [("random_heads", {1, 2}), ("random_layers", {0, 1, 2, 3})])
def test_random_masks_have_the_requested_size_and_are_seeded(selection, layers):
    masks = [select_masked_heads(MODEL, 2, 2, selection, seed) for seed in range(12)]
    assert {len(set(mask)) for mask in masks} == {4}
    assert {layer for mask in masks for layer, _ in mask} == layers
    assert len({tuple(mask) for mask in masks}) > 3
    assert masks[5] == select_masked_heads(MODEL, 2, 2, selection, 5)
