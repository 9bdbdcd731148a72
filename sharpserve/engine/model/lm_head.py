"""The projection from hidden states to logits, and the operations over the vocabulary, in torch."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sharpserve.decoding.base import Lens
from sharpserve.decoding.ops.alignment import compute_layer_sums
from sharpserve.decoding.ops.candidates import Penalties, rescore_candidates
from sharpserve.decoding.ops.entropy import EntropyJob, accumulate_entropy_sums
from sharpserve.engine.model.architecture import find_final_norm

# In multiply-adds. Two CPU cores compute a slice in about 0.1 s.
_GRAM_SLICE_COST = 2**33


@dataclass(frozen=True)
class LMHeadWeights:
    """The bare `lm_head` isn't enough: Gemma 2 caps its logits, and Granite and Cohere scale them."""

    weight: Tensor
    bias: Tensor | None
    final_norm: nn.Module
    num_layers: int
    scale: float = 1
    softcap: float | None = None

    @classmethod
    def from_hf_model(cls, hf_model: Any) -> "LMHeadWeights":
        config, output = hf_model.config.get_text_config(), hf_model.get_output_embeddings()
        norm = copy.deepcopy(find_final_norm(hf_model)).float()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(output.weight, output.bias, norm, config.num_hidden_layers, scale, softcap)


class TorchLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight, self._bias = weight, bias

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs.to(self._weight.dtype), self._weight, self._bias).float()

    def gather_weight_rows(self, outputs: Tensor) -> Tensor:
        return self._weight[outputs].float()


class GramMatrix:
    """W'W of the scaled weight W. For a large model on a CPU it takes seconds, so it is summed in slices."""

    def __init__(
        self,
        projection: Any,
        weights: LMHeadWeights,
        build_linear: Callable[[Tensor, Tensor | None], nn.Module],
    ) -> None:
        self._projection, self._scale, self._build_linear = projection, weights.scale, build_linear
        self._vocab_size, size = weights.weight.shape
        self._slice_rows, self._num_summed_rows = math.ceil(_GRAM_SLICE_COST / size**2), 0
        self._sum = weights.weight.new_zeros(size, size, dtype=torch.float32)
        self._linear: nn.Module | None = None
        if not weights.weight.is_cpu or self._vocab_size <= self._slice_rows:
            self.get_linear()

    @property
    def is_complete(self) -> bool:
        return self._linear is not None

    def add_slice(self) -> None:
        stop = min(self._num_summed_rows + self._slice_rows, self._vocab_size)
        for start in range(self._num_summed_rows, stop, 512):
            tokens = torch.arange(start, min(start + 512, stop), device=self._sum.device)
            rows = self._projection.gather_weight_rows(tokens)
            self._sum.addmm_(rows.T, rows)
            self._num_summed_rows += len(rows)
        if stop == self._vocab_size:
            self._linear = self._build_linear(self._sum * self._scale**2, None)
            del self._sum

    def get_linear(self) -> nn.Module:
        """It first adds any slices that remain."""
        while self._linear is None:
            self.add_slice()
        return self._linear


class LMHead:
    """Backends override its operations with kernels. These torch versions ignore `row_mask`."""

    def __init__(
        self,
        weights: LMHeadWeights,
        build_linear: Callable[[Tensor, Tensor | None], nn.Module] = TorchLinear,
        projection: nn.Module | None = None,
    ) -> None:
        """`build_linear(weight, bias)` builds the float32-to-float32 layers, except a given `projection`."""
        self.vocab_size, self.hidden_size = weights.weight.shape
        self.device = weights.weight.device
        self.input_dtype = torch.float32  # Storing hidden states in it changes no logit.
        # Positions to project at once. It bounds their logits, which on the CPU stay in the cache.
        self.entropy_chunk_size = max(24, (2**21 if weights.weight.is_cpu else 2**25) // self.vocab_size)
        self._last_layer, self._norm = weights.num_layers, weights.final_norm
        self._scale, self._softcap = weights.scale, weights.softcap
        self._bias = weights.bias
        self._projection: Any = projection or build_linear(weights.weight, weights.bias)
        is_linear = weights.softcap is None and weights.bias is None
        self.gram = GramMatrix(self._projection, weights, build_linear) if is_linear else None

    def apply_lens(self, hidden: Tensor, layers: tuple[int, ...], lens: Lens) -> Tensor:
        """Prepares [rows, layers, hidden_size] states for `compute_logits`. The last layer is normed."""
        if lens == "raw" or layers == (self._last_layer,):
            return hidden
        normed: Tensor = self._norm(hidden)
        if self._last_layer in layers:
            normed[:, layers.index(self._last_layer)] = hidden[:, layers.index(self._last_layer)]
        return normed

    def compute_logits(self, hidden: Tensor, row_mask: Tensor | None = None) -> Tensor:
        return self._scale_logits(self._apply_linear(self._projection, hidden, row_mask))

    def compute_token_logits(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """[rows, layers]: the logit of `tokens[i]` for each state of `hidden[i]`, and no other logit."""
        logits = (hidden @ self._projection.gather_weight_rows(tokens)[:, :, None])[:, :, 0]
        return self._scale_logits(logits if self._bias is None else logits + self._bias[tokens, None])

    def _scale_logits(self, logits: Tensor) -> Tensor:
        if self._scale != 1:
            logits *= self._scale
        if self._softcap:
            logits.div_(self._softcap).tanh_().mul_(self._softcap)
        return logits

    def compute_cosines(
        self, hidden: Tensor, other: Tensor, other_logits: Tensor, row_mask: Tensor | None = None
    ) -> Tensor:
        """cos(logits(hidden), other_logits). With G = W'W, <Wa, Wb> = a'Gb, which saves the projection."""
        if self.gram is None:
            return torch.cosine_similarity(self.compute_logits(hidden, row_mask), other_logits, dim=-1)
        mapped = self._apply_linear(self.gram.get_linear(), hidden, row_mask)
        norms: Tensor = (mapped * hidden).sum(-1).clamp(min=0).sqrt() * other_logits.norm(dim=-1)
        return (mapped * other).sum(-1) / norms.clamp(min=1e-20)

    def compute_layer_sums(
        self, layer_logits: Tensor, logits: Tensor, row_mask: Tensor | None = None
    ) -> Tensor:
        return compute_layer_sums(layer_logits, logits)

    def rescore_candidates(self, logits: Tensor, relative_top: float, penalties: Penalties) -> Tensor:
        return rescore_candidates(logits, relative_top, penalties)

    def compute_logsumexp_and_entropy(self, logits: Tensor) -> Tensor:
        """[rows, 2]: the log-sum-exp of each row's logits, and the entropy of their softmax."""
        logprobs = logits.log_softmax(1)
        weights = logprobs.clamp(min=-60).exp_()  # An exp that underflows is very slow.
        return torch.stack([logits[:, 0] - logprobs[:, 0], -weights.mul_(logprobs).sum(1)], 1)

    def gather_entries(self, vectors: Sequence[Tensor], tokens: Tensor) -> Tensor:
        """`vectors[i][tokens[i]]` for each i."""
        return torch.cat([vector[token] for vector, token in zip(vectors, tokens[:, None], strict=True)])

    def accumulate_entropy(self, jobs: Sequence[EntropyJob]) -> list[list[Tensor]]:
        """For each job, the entropy sums after each of its segments."""
        return [list(self._accumulate_segments(job)) for job in jobs]

    def _accumulate_segments(self, job: EntropyJob) -> Iterator[Tensor]:
        chunks = iter(job.hidden_states.tensor_split(-(-len(job.hidden_states) // self.entropy_chunk_size)))
        sums, logits = job.sums, job.hidden_states[:0]
        for remaining_count in job.segment_lengths:
            while remaining_count:
                logits = logits if len(logits) else self.compute_logits(next(chunks))
                count = min(remaining_count, len(logits))
                sums = self._accumulate_entropy_sums(sums, logits[:count])
                logits, remaining_count = logits[count:], remaining_count - count
            assert sums is not None
            yield sums

    def _accumulate_entropy_sums(self, sums: Tensor | None, logits: Tensor) -> Tensor:
        return accumulate_entropy_sums(sums, logits)

    def _apply_linear(self, linear: Callable[..., Tensor], hidden: Tensor, row_mask: Tensor | None) -> Tensor:
        return linear(hidden)
