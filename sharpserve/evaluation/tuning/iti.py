"""Fits ITI (Li et al. 2023): which heads separate true from false answers, and in which direction."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupShuffleSplit
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import normalize, pad

from sharpserve.cache.prefix import PAGE_TOKENS, count_common_prefix, count_pages
from sharpserve.decoding.methods.iti import PROBE_ACCURACY_KEY, TRUTH_SHIFTS_KEY
from sharpserve.engine.backends.base import ObservableBackend
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.evaluation.inference.progress import show_progress
from sharpserve.evaluation.tasks.eval_set import EvalSet
from sharpserve.evaluation.tasks.templates import Prompt

_VALIDATION_FRACTION = 0.2


def fit_iti(backend: ObservableBackend, eval_set: EvalSet) -> dict[str, Tensor]:
    is_true = [choice in question.answers for question in eval_set.questions for choice in question.choices]
    question_ids = [question.fingerprint for question in eval_set.questions for _ in question.choices]
    tensors = fit_probes(record_head_outputs(backend, eval_set.prompts), torch.tensor(is_true), question_ids)
    if backend.state_cache is None:
        return tensors
    layer_count = len(backend.layer_devices)
    attention_layers = [layer for layer in range(layer_count) if layer not in backend.state_cache.layers]
    for key, fill_value in ((PROBE_ACCURACY_KEY, -1.0), (TRUTH_SHIFTS_KEY, 0.0)):
        all_layers = torch.full((layer_count, *tensors[key].shape[1:]), fill_value)
        all_layers[attention_layers] = tensors[key]
        tensors[key] = all_layers
    return tensors


@torch.inference_mode()
def record_head_outputs(backend: ObservableBackend, prompts: Sequence[Prompt]) -> Tensor:
    """Each head's output at the last token of each choice: [choices, attention layers, heads, head_dim]."""
    max_pages = max(
        count_pages(len(prompt.tokens) + len(choice)) for prompt in prompts for choice in prompt.choices
    )
    table_count = 1 + max(len(prompt.choices) for prompt in prompts)
    prompt_pages, *choice_tables = torch.arange(table_count * max_pages).view(table_count, -1).tolist()
    backend.allocate_kv_cache(table_count * max_pages)
    if backend.state_cache:
        backend.state_cache.allocate(table_count)
    outputs = []
    cached_tokens: list[int] = []  # In `prompt_pages`. The next prompt has the same few-shot examples.
    with show_progress("Fitting iti", len(prompts)) as advance:
        for prompt in prompts:
            start = min(count_common_prefix(cached_tokens, prompt.tokens), len(prompt.tokens) - 1)
            chunk = TokenChunk(prompt.tokens[start:], start, prompt_pages)
            backend.forward(ForwardBatch([chunk]), HiddenStates(()))
            cached_tokens = [] if backend.state_cache else prompt.tokens  # A state can't be truncated.
            outputs.append(_record_choices(backend, prompt, prompt_pages, choice_tables))
            advance(1)
    return torch.cat(outputs)


def _record_choices(
    backend: ObservableBackend, prompt: Prompt, prompt_pages: list[int], choice_tables: list[list[int]]
) -> Tensor:
    full_page_count = len(prompt.tokens) // PAGE_TOKENS
    chunks = []
    for slot, (choice, choice_pages) in enumerate(zip(prompt.choices, choice_tables, strict=False), 1):
        backend.copy_pages([prompt_pages[full_page_count]], [choice_pages[0]])
        if backend.state_cache:
            backend.state_cache.copy_slot(0, slot)
        pages = prompt_pages[:full_page_count] + choice_pages
        chunks.append(TokenChunk(choice, len(prompt.tokens), pages, state_slot=slot))
    outputs: list[Tensor] = []
    backend.forward(ForwardBatch(chunks), HiddenStates(()), head_outputs=outputs)
    last_rows = [chunk.first_row + len(chunk.tokens) - 1 for chunk in chunks]
    head_dim = max(output.shape[2] for output in outputs)  # Gemma 4's differs by layer.
    return torch.stack([pad(output[last_rows], (0, head_dim - output.shape[2])) for output in outputs], 1)


def fit_probes(outputs: Tensor, is_true: Tensor, question_ids: Sequence[int]) -> dict[str, Tensor]:
    """A probe's validation set shares no question with its training set."""
    labels = is_true.numpy()
    split = GroupShuffleSplit(1, test_size=_VALIDATION_FRACTION, random_state=0)
    training, validation = next(split.split(labels, groups=np.array(question_ids)))
    accuracy, shifts = torch.zeros(outputs.shape[1:3]), torch.zeros(outputs.shape[1:])
    with threadpool_limits(1):  # Each fit is so small that more threads only add overhead.
        for layer, head in itertools.product(*map(range, accuracy.shape)):
            output = outputs[:, layer, head].double()
            features = scale(output.numpy())  # Heads differ in magnitude, and need the same regularization.
            probe = LogisticRegression(solver="newton-cholesky").fit(features[training], labels[training])
            accuracy[layer, head] = probe.score(features[validation], labels[validation])
            direction = normalize(output[is_true].mean(0) - output[~is_true].mean(0), dim=0)
            shifts[layer, head] = (output @ direction).std() * direction
    return {PROBE_ACCURACY_KEY: accuracy, TRUTH_SHIFTS_KEY: shifts}
