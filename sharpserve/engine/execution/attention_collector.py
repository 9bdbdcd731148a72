"""Finds the prompt tokens that the model attends to most as it predicts each output token, for citations."""

import torch

from sharpserve.decoding.ops.head_mask import COPY_ATTENTION_KEY, COPY_SCORES_KEY, MIN_COPY_SCORE
from sharpserve.engine.backends.attended_tokens import AttendedTokensFunction, AttentionQuery
from sharpserve.engine.backends.attention_weights import AttentionRecorder
from sharpserve.engine.execution.input_batch import LogitsPosition
from sharpserve.engine.execution.results import GroupTensors
from sharpserve.engine.model.architecture import Architecture
from sharpserve.engine.served_model import ServedModel

NUM_CITATION_HEADS = 4


def select_citation_heads(model: ServedModel, architecture: Architecture) -> list[tuple[int, int]]:
    """(layer, head) pairs: the best copy heads of the layers that attend to the whole context."""
    tensors = model.info.profile_tensors
    if COPY_SCORES_KEY not in tensors or not model.grounding_detector.is_fitted:
        return []
    sort_keys = torch.stack([tensors[COPY_SCORES_KEY], tensors[COPY_ATTENTION_KEY]], 2).tolist()
    heads = [
        (layer, head)
        for layer, window in enumerate(architecture.sliding_windows)
        for head, (score, _) in enumerate(sort_keys[layer])
        if score >= MIN_COPY_SCORE and (window is None or window >= model.max_model_len)
    ]
    return sorted(heads, key=lambda pair: sort_keys[pair[0]][pair[1]], reverse=True)[:NUM_CITATION_HEADS]


class AttentionCollector:
    def __init__(
        self, model: ServedModel, architecture: Architecture, find_attended_tokens: AttendedTokensFunction
    ) -> None:
        self._heads = select_citation_heads(model, architecture)
        self._find_attended_tokens = find_attended_tokens
        self.layers = frozenset(layer for layer, _ in self._heads)

    def get_layers(self, positions: list[LogitsPosition]) -> frozenset[int]:
        """The layers that a forward pass must record for `positions`."""
        return self.layers if self.layers and any(map(_needs_attention, positions)) else frozenset()

    def collect_attention(self, group: GroupTensors, recorder: AttentionRecorder) -> None:
        """Adds [rows, NUM_ATTENDED_TOKENS, 2] positions and weights to `group`, to share its download."""
        if not (self._heads and recorder.layers):
            return
        if rows := [row for row, position in enumerate(group.positions) if _needs_attention(position)]:
            queries = [_build_query(group.positions[row]) for row in rows]
            group.tensors["prompt_attention"] = self._find_attended_tokens(recorder, self._heads, queries)
            group.rows["prompt_attention"] = rows


def _build_query(position: LogitsPosition) -> AttentionQuery:
    sequence = position.state.sequence
    return AttentionQuery(
        position.row, position.token_index - 1, sequence.first_output_index, sequence.primary.pages
    )


def _needs_attention(position: LogitsPosition) -> bool:
    sequence = position.state.sequence
    return sequence.request.grounding and position.token_index >= sequence.first_output_index
