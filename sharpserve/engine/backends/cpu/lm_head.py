"""The operations over the vocabulary, on CPU kernels."""

from functools import partial

from torch import Tensor

from sharpserve.decoding.ops.candidates import Penalties
from sharpserve.engine.backends.cpu.kernels import logits as logits_kernels
from sharpserve.engine.backends.cpu.kernels import reductions
from sharpserve.engine.backends.cpu.kernels.linear import CenteredLinear, PackedLinear
from sharpserve.engine.model.lm_head import LMHead, LMHeadWeights
from sharpserve.engine.sampling import reference

sample_tokens = partial(reference.sample_tokens, softmax_fn=logits_kernels.compute_softmax)


class CpuLMHead(LMHead):
    def __init__(self, weights: LMHeadWeights, *, quantize: bool) -> None:
        self.packed_weights = (CenteredLinear if quantize else PackedLinear)(weights.weight, weights.bias)
        super().__init__(weights, PackedLinear, self.packed_weights)

    def compute_layer_sums(
        self, layer_logits: Tensor, logits: Tensor, row_mask: Tensor | None = None
    ) -> Tensor:
        return reductions.compute_layer_sums(layer_logits, logits)

    def rescore_candidates(self, logits: Tensor, relative_top: float, penalties: Penalties) -> Tensor:
        return logits_kernels.rescore_candidates(logits, relative_top, penalties)

    def compute_logsumexp_and_entropy(self, logits: Tensor) -> Tensor:
        return reductions.compute_logsumexp_and_entropy(logits)

    def _accumulate_entropy_sums(self, sums: Tensor | None, logits: Tensor) -> Tensor:
        return reductions.accumulate_entropy_sums(sums, logits)
