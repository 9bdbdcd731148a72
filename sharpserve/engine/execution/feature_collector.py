"""Computes a step's inputs to the detectors and the logit lens. It does not modify logits."""

from collections import defaultdict

import torch
from torch import Tensor

from sharpserve.decoding.base import LogitsContext
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.execution.results import GroupTensors
from sharpserve.engine.model.lm_head import LMHead
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.transfers import select_rows, upload


class FeatureCollector:
    def __init__(self, lm_head: LMHead, model: ServedModel, num_layers: int) -> None:
        self._lm_head, self._detector = lm_head, model.detector
        self._grounding_detector = model.grounding_detector
        self._lens_layers = tuple(range(1, num_layers + 1))

    def get_layers(self, sequence: Sequence) -> tuple[int, ...]:
        request = sequence.request
        layers = () if request.target_token_id is None else self._lens_layers
        if request.grounding or request.return_hidden_states:
            layers += self._grounding_detector.layers
        return layers + (self._detector.layers if sequence.collects_trace else ())

    def collect_features(self, group: GroupTensors, context: LogitsContext, states: HiddenStates) -> None:
        """Adds its tensors to `group`, so that they share its download."""
        rows, target_tokens = self._select_rows(group)
        group.rows.update(rows)

        def gather_states(name: str, layers: tuple[int, ...]) -> Tensor:
            return states.gather_rows([group.positions[row].row for row in rows[name]], layers)

        tensors, detector = group.tensors, self._detector
        if stats_rows := rows.get("token_stats"):
            tokens = tensors["tokens"][:, None]
            can_fork = any(position.state.fork_recorder for position in group.positions)
            if can_fork:
                tokens = torch.cat([tokens, tensors["top_tokens"]], 1)
            token_stats = self._compute_token_stats(context, tokens, stats_rows)
            tensors["token_stats"] = token_stats[:, 0]
            if can_fork:
                tensors["top_token_stats"], group.rows["top_token_stats"] = token_stats[:, 1:], stats_rows
        if "hidden_states" in rows:
            tensors["hidden_states"] = gather_states("hidden_states", detector.layers)
        if "projections" in rows:
            tensors["projections"] = detector.project_hidden_states(
                gather_states("projections", detector.layers)
            )
        grounding = self._grounding_detector
        for name in rows.keys() & {"grounding_projections", "grounding_states"}:
            tensors[name] = grounding.normalize_hidden_states(gather_states(name, grounding.layers))
            if name == "grounding_projections":
                tensors[name] = grounding.project_hidden_states(tensors[name])
        if "activations" in rows:
            hidden_states = gather_states("activations", self._lens_layers)
            tensors["activations"] = self._compute_activations(hidden_states, target_tokens)

    def _select_rows(self, group: GroupTensors) -> tuple[dict[str, list[int]], list[int]]:
        """The rows that need each tensor, and the target token of each row of "activations"."""
        rows, target_tokens = defaultdict(list), []
        for row, position in enumerate(group.positions):
            if not position.state.gathered_layers:
                continue
            sequence, request = position.state.sequence, position.state.sequence.request
            # If `max_tokens` is 0, the scored part of the prompt is the output.
            if sequence.collects_trace and position.is_sampled == (sequence.max_tokens > 0):
                rows["token_stats"].append(row)
                if request.return_trace or self._detector.is_fitted:
                    rows["hidden_states" if request.return_trace else "projections"].append(row)
            if position.token_index > sequence.first_output_index:  # Its row holds an output token.
                if request.grounding:
                    rows["grounding_projections"].append(row)
                if request.return_hidden_states and sequence.max_tokens == 0:
                    rows["grounding_states"].append(row)
            if request.target_token_id is not None and position.token_index <= sequence.num_prompt_tokens:
                rows["activations"].append(row)
                target_tokens.append(request.target_token_id)
        return rows, target_tokens

    def _compute_token_stats(self, context: LogitsContext, tokens: Tensor, rows: list[int]) -> Tensor:
        """From [all rows, k] tokens to [rows, k, 3]: the fields of `TokenStats`."""
        logits = context.raw_logits
        if len(rows) < len(logits):
            logits, tokens = select_rows(logits, rows), select_rows(tokens, rows)
        logsumexps, entropies = self._lm_head.compute_logsumexp_and_entropy(logits).split(1, 1)
        logprobs = (logits.gather(1, tokens) - logsumexps).clamp_(max=0)
        # A candidate that reports no `TokenStats` has no entropy vector, since the detector doesn't read it.
        # The kernel needs one for each row, so such a row borrows another's.
        vectors = [context.entropy_vectors[row] for row in rows]
        if (fallback := next((vector for vector in vectors if vector.numel()), None)) is None:
            contextual_entropies = torch.zeros_like(logprobs)
        else:
            columns = range(tokens.shape[1])
            vectors = [vector if vector.numel() else fallback for vector in vectors for _ in columns]
            contextual_entropies = self._lm_head.gather_entries(vectors, tokens.flatten()).view(tokens.shape)
        return torch.stack([logprobs, entropies.expand_as(logprobs), contextual_entropies], 2)

    def _compute_activations(self, hidden_states: Tensor, tokens: list[int]) -> Tensor:
        """[rows, layers]: each layer's logit for the row's token."""
        rows = self._lm_head.apply_lens(hidden_states, self._lens_layers, "normed")
        return self._lm_head.compute_token_logits(rows, upload(tokens, rows.device))
