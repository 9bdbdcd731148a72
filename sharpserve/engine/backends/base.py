"""The interface between the engine and an implementation of the forward pass."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from sharpserve.engine.backends.attended_tokens import AttendedTokensFunction
from sharpserve.engine.backends.batch import ForwardBatch
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.backends.state_cache import StateCache
from sharpserve.engine.model.lm_head import LMHead
from sharpserve.engine.sampling.reference import SampleFunction

# "torch" is the unmodified transformers modules. On the CPU, kernels replace their linear layers ("linear")
# or decoder layers ("fused"). On a GPU, they replace attention ("triton") or decoder layers ("triton-fused").
BackendName = Literal["torch", "linear", "fused", "triton", "triton-fused"]


@dataclass(frozen=True)
class BackendCapabilities:
    """A `default_*` field applies if the `EngineConfig` field of that name is None."""

    default_max_num_seqs: int
    default_max_num_batched_tokens: int
    default_interleaved_prefill_tokens: int
    default_overlap_scheduling: bool
    supports_speculation: bool  # Whether a few draft rows add little to the cost of a step.
    min_ngram_size: int  # A step with drafts isn't overlapped, so on a GPU a short match doesn't pay.
    max_logits_rows: int  # Bounds the memory of a prompt's logits.

    @classmethod
    def for_device(cls, device: torch.device, *, is_fused: bool = False) -> "BackendCapabilities":
        is_gpu = device.type == "cuda"
        return cls(
            default_max_num_seqs=256 if is_gpu else 64,
            default_max_num_batched_tokens=8192 if is_gpu else 512,
            default_interleaved_prefill_tokens=8192 if is_gpu else 64,
            default_overlap_scheduling=is_gpu,
            supports_speculation=is_fused,
            min_ngram_size=3 if is_gpu else 1,
            max_logits_rows=64 if device.type == "cpu" else 512,
        )


class ModelBackend(Protocol):
    """A model's forward pass, its KV cache, and its operations over the vocabulary."""

    name: BackendName
    capabilities: BackendCapabilities
    layer_devices: list[torch.device]
    lm_head: LMHead
    sample_tokens: SampleFunction

    @property
    def find_attended_tokens(self) -> AttendedTokensFunction: ...

    def allocate_kv_cache(self, page_count: int, attention_layers: Collection[int] = ()) -> None:
        """Replaces the KV cache. On the CPU, a page's memory is committed on its first write.

        Steps will record the attention of `attention_layers`, so CUDA graphs must retain their queries.
        """

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        """Every source is read before any target is written."""

    def forward(self, batch: ForwardBatch, states: HiddenStates) -> None:
        """Runs the embedding, the decoder layers and the final norm, and records into `states`."""


class ObservableBackend(ModelBackend, Protocol):
    """A backend whose attention runs in torch, so that single heads' outputs can be read."""

    state_cache: StateCache | None  # Of a hybrid model.

    def forward(
        self,
        batch: ForwardBatch,
        states: HiddenStates,
        head_outputs: list[Tensor] | None = None,
    ) -> None:
        """Appends each attention layer's [rows, heads, head_dim] output to `head_outputs`, on the CPU."""


def get_state_cache(backend: ModelBackend) -> StateCache | None:
    """None unless the model is a hybrid. Only the backends that can run one have the attribute."""
    return getattr(backend, "state_cache", None)
