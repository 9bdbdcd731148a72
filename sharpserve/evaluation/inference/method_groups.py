"""Shares forward passes: among methods that run on one request, and among choices with a common prefix."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from pydantic import InstanceOf
from torch import Tensor

from sharpserve.decoding.base import LMHeadProtocol, LogitsContext, Method, MethodRequirements, ModelInfo

Prefix = tuple[int, ...]  # The first tokens of a choice: a node of a `ContinuationTrie`.


class ContinuationTrie:
    """A question's choices. No logits are needed after a choice's last token, so that isn't a node."""

    def __init__(self, choices: Iterable[Sequence[int]]) -> None:
        self._choices = [tuple(choice) for choice in choices]
        next_tokens: dict[Prefix, set[int]] = defaultdict(set)
        for choice in self._choices:
            for length, token in enumerate(choice):
                next_tokens[choice[:length]].add(token)
        self.next_tokens = {prefix: sorted(tokens) for prefix, tokens in next_tokens.items()}
        self.logprobs: dict[Prefix, list[float]] = {}  # Of the prefix's last token, under each method.

    def get_unbranched_paths(self, parent: Prefix | None = None) -> list[list[Prefix]]:
        """The paths that start at the children of `parent`, or by default the one from the root."""
        paths = [[child] for child in self._get_children(parent)]
        for path in paths:
            while len(children := self._get_children(path[-1])) == 1:
                path += children
        return paths

    def get_logprobs(self, method_index: int) -> list[list[float]]:
        """Of each token of each choice, once all paths have been scored."""
        return [
            [self.logprobs[choice[: index + 1]][method_index] for index in range(len(choice))]
            for choice in self._choices
        ]

    def _get_children(self, parent: Prefix | None) -> list[Prefix]:
        prefixes = [()] if parent is None else [(*parent, token) for token in self.next_tokens[parent]]
        return [prefix for prefix in prefixes if prefix in self.next_tokens]


class MethodGrouper:
    """Decides from their requirements which methods can share a request."""

    def __init__(self, methods: Iterable[Method], model_info: ModelInfo) -> None:
        self.requirements = {method: method.get_requirements(model_info) for method in methods}

    def group_compatible_methods(self) -> list[list[Method]]:
        groups: list[list[Method]] = []
        for method in self.requirements:
            for group in groups:
                if self._are_compatible([*group, method]):
                    group.append(method)
                    break
            else:
                groups.append([method])
        # The method that projects the most layers runs first, and the others reuse its projections.
        return [sorted(group, key=lambda method: -len(self.requirements[method].layers)) for group in groups]

    def merge_requirements(self, methods: Sequence[Method]) -> MethodRequirements:
        items = [self.requirements[method] for method in methods]
        entropy_layers = [item.entropy_layer for item in items]
        return replace(
            items[0],
            layers=tuple(sorted({layer for item in items for layer in item.layers})),
            contrast_layers=tuple(sorted({layer for item in items for layer in item.contrast_layers})),
            entropy_layer=next((layer for layer in entropy_layers if layer is not None), None),
            contrast_intervention=next(filter(None, (item.contrast_intervention for item in items)), None),
        )

    def _are_compatible(self, methods: list[Method]) -> bool:
        """A request has one lens, one steering, and at most one entropy layer and one contrast sequence."""
        items = [self.requirements[method] for method in methods]
        steering = {item.steering_intervention and item.steering_intervention.cache_key for item in items}
        contrasts = {item.contrast_intervention.cache_key for item in items if item.contrast_intervention}
        return (
            not any(item.fork_config for item in items)
            and len({item.lens for item in items}) == len(steering) == 1
            and len({item.entropy_layer for item in items} - {None}) <= 1
            and len(contrasts) + any(method.requires_contrast_prompt for method in methods) <= 1
        )


class _MemoizedLMHead:
    """Projects each distinct hidden state only once."""

    def __init__(self, lm_head: LMHeadProtocol) -> None:
        self._lm_head = lm_head
        self._logits: dict[bytes, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lm_head, name)

    def compute_logits(self, hidden_states: Tensor, row_mask: Tensor | None = None) -> Tensor:
        states = hidden_states.flatten(0, -2)
        keys = [state.tobytes() for state in states.cpu().numpy()]
        if missing := [index for index, key in enumerate(keys) if key not in self._logits]:
            logits = self._lm_head.compute_logits(states[missing])
            self._logits.update(zip((keys[index] for index in missing), logits, strict=True))
        return torch.stack([self._logits[key] for key in keys]).view(*hidden_states.shape[:-1], -1)


class MethodGroup(Method):
    """Runs several methods on one request. It holds that request's state, so it compares by identity."""

    method: str = "group"
    methods: list[Method]
    grouper: InstanceOf[MethodGrouper]

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    @property
    def requires_contrast_prompt(self) -> bool:
        return any(method.requires_contrast_prompt for method in self.methods)

    def get_requirements(self, model_info: ModelInfo) -> MethodRequirements:
        return self.grouper.merge_requirements(self.methods)

    def _process_row(self, context: LogitsContext, row_index: int, methods: list[Method]) -> list[Tensor]:
        """Each method's logits for one row. A method gets only the layers that it requires."""
        row = replace(context.get_row(row_index), lm_head=_MemoizedLMHead(context.lm_head))
        merged = self.grouper.merge_requirements(self.methods)
        logits = []
        for method in methods:
            requirements = self.grouper.requirements[method]
            states = _select_layers(row.hidden_states, merged.layers, requirements.layers)
            contrast_states = _select_layers(
                row.contrast_hidden_states, merged.contrast_layers, requirements.contrast_layers
            )
            method_context = replace(row, hidden_states=states, contrast_hidden_states=contrast_states)
            logits.append(method.process_logits(method_context)[0])
        return logits


def _select_layers(states: Tensor, layers: tuple[int, ...], requested: tuple[int, ...]) -> Tensor:
    return states[:, [layers.index(layer) for layer in requested]] if requested else states[:, :0]


class GreedyMethodGroup(MethodGroup):
    """A method diverges when its argmax differs from the first method's. The others share the output."""

    diverged_methods: set[Method] = set()  # noqa: RUF012 (pydantic copies it)

    @property
    def active_methods(self) -> list[Method]:
        return [method for method in self.methods if method not in self.diverged_methods]

    def process_logits(self, context: LogitsContext) -> Tensor:
        methods = self.active_methods
        logits = torch.stack(self._process_row(context, 0, methods))
        tokens = logits.argmax(1).tolist()
        pairs = zip(methods, tokens, strict=True)
        self.diverged_methods.update(method for method, token in pairs if token != tokens[0])
        return logits[:1]


class ScoringMethodGroup(MethodGroup):
    """Its rows are an unbranched path of `trie`, in which it records each method's log-probabilities."""

    trie: InstanceOf[ContinuationTrie]
    unscored_prefixes: list[Prefix]

    def process_logits(self, context: LogitsContext) -> Tensor:
        for row_index in range(len(context.logits)):
            self._score_next_tokens(context, row_index, self.unscored_prefixes[0])
            del self.unscored_prefixes[0]
        return context.logits

    def _score_next_tokens(self, context: LogitsContext, row_index: int, prefix: Prefix) -> None:
        tokens, logits = self.trie.next_tokens[prefix], context.logits[row_index]
        best_rank = int((logits > logits[tokens].max()).sum())
        methods = [method for method in self.methods if best_rank < (method.max_candidates or len(logits))]
        processed = dict(zip(methods, self._process_row(context, row_index, methods), strict=True))
        logprobs = torch.stack([processed.get(method, logits) for method in self.methods]).log_softmax(1)
        for token, method_logprobs in zip(tokens, logprobs[:, tokens].T.tolist(), strict=True):
            self.trie.logprobs[*prefix, token] = method_logprobs
