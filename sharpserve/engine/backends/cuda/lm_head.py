"""The operations over the vocabulary, on Triton kernels."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sharpserve.decoding.ops.candidates import Penalties
from sharpserve.decoding.ops.entropy import EntropyJob
from sharpserve.decoding.ops.top_k import find_top_k
from sharpserve.engine.backends.cuda.kernels import entropy, sampling
from sharpserve.engine.backends.cuda.kernels import logits as logits_kernels
from sharpserve.engine.backends.cuda.kernels.linear import apply_linear
from sharpserve.engine.model.lm_head import LMHead, LMHeadWeights, TorchLinear
from sharpserve.engine.sampling.state import TEMPERATURE, TOP_K
from sharpserve.engine.transfers import upload


class _MaskedLinear(TorchLinear):
    """Its results are float32, without being rounded to the weight's dtype first."""

    def __init__(self, weight: Tensor, bias: Tensor | None, allow_tf32: bool) -> None:
        super().__init__(weight.contiguous(), bias)
        self._allow_tf32 = allow_tf32

    def forward(self, inputs: Tensor, row_mask: Tensor | None = None) -> Tensor:
        weight, shape = self._weight, inputs.shape[:-1]
        rows = inputs.to(weight.dtype).reshape(-1, weight.shape[1]).contiguous()
        if row_mask is None and self._bias is None and weight.itemsize == 2:
            return torch.mm(rows, weight.T, out_dtype=torch.float32).view(*shape, -1)
        if row_mask is not None:
            row_mask = row_mask[:, None].expand(-1, len(rows) // len(row_mask)).contiguous()
        outputs = apply_linear(rows, weight, self._bias, row_mask, allow_tf32=self._allow_tf32)
        return outputs.view(*shape, -1)


class TritonLMHead(LMHead):
    def __init__(self, weights: LMHeadWeights) -> None:
        self._weight, self._bias = weights.weight.contiguous(), weights.bias
        # TF32 has the mantissa of float16, so it costs a 16-bit model no precision.
        build_linear = partial(_MaskedLinear, allow_tf32=self._weight.itemsize == 2)
        super().__init__(weights, build_linear, build_linear(self._weight, self._bias))
        self.input_dtype = self._weight.dtype

    def compute_layer_sums(
        self, layer_logits: Tensor, logits: Tensor, row_mask: Tensor | None = None
    ) -> Tensor:
        return logits_kernels.compute_layer_sums(layer_logits, logits, row_mask)

    def rescore_candidates(self, logits: Tensor, relative_top: float, penalties: Penalties) -> Tensor:
        return logits_kernels.rescore_candidates(logits, math.log(relative_top), *penalties)

    def compute_logsumexp_and_entropy(self, logits: Tensor) -> Tensor:
        return logits_kernels.compute_logsumexp_and_entropy(logits)

    def gather_entries(self, vectors: Sequence[Tensor], tokens: Tensor) -> Tensor:
        return logits_kernels.gather_entries(vectors, tokens)

    def accumulate_entropy(self, jobs: Sequence[EntropyJob]) -> list[list[Tensor]]:
        hidden = torch.cat([job.hidden_states.to(self.input_dtype) for job in jobs])
        lengths = [length for job in jobs for length in job.segment_lengths]
        fragment_sums, fragment_ranges = entropy.reduce_segments(
            hidden, lengths, self._weight, self._bias, self._scale, self._softcap or None
        )
        results: list[list[Tensor]] = []
        ranges = iter(fragment_ranges)
        for job in jobs:
            sums = job.sums
            results.append([])
            for _ in job.segment_lengths:
                sums = entropy.merge_fragments(sums, fragment_sums, *next(ranges))
                results[-1].append(sums)
        return results

    def _apply_linear(self, linear: Callable[..., Tensor], hidden: Tensor, row_mask: Tensor | None) -> Tensor:
        return linear(hidden, row_mask)


def sample_tokens(
    logits: Tensor, top_tokens: Tensor, parameters: NDArray[np.float64], generators: Sequence[random.Random]
) -> Tensor:
    """A `SampleFunction`."""
    device = logits.device
    min_logits = logits.new_full((len(logits),), -math.inf)
    is_sampled = parameters[:, TEMPERATURE] > 0
    uses_top_k = is_sampled & (parameters[:, TOP_K] < logits.shape[1])
    top_counts = np.where(uses_top_k, parameters[:, TOP_K], 0).astype(int)
    if top_counts.max() > 0:
        top_logits, _ = find_top_k(logits, int(top_counts.max()))
        min_logits = nn.functional.pad(top_logits, (1, 0), value=-math.inf)
        min_logits = min_logits.gather(1, upload(top_counts.clip(0)[:, None], device))
    seeds = [
        generator.getrandbits(63) if is_used else 0
        for generator, is_used in zip(generators, is_sampled.tolist(), strict=True)
    ]
    uploaded = upload(np.ascontiguousarray(parameters[:, :TOP_K]), device, torch.float32)
    return sampling.sample_tokens(logits, uploaded, min_logits, upload(seeds, device), top_tokens)
