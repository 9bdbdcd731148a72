"""Builds the fastest backend that supports a model on this machine and passes validation."""

import logging
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

import torch

from sharpserve.engine.backends import validation
from sharpserve.engine.backends.base import BackendName, ModelBackend, ObservableBackend
from sharpserve.engine.backends.cpu.kernels import are_kernels_available
from sharpserve.engine.backends.long_rope import replace_long_rope
from sharpserve.engine.backends.reference.model import ReferenceBackend
from sharpserve.engine.config import MAX_TOKEN_SEQUENCES_PER_REQUEST, EngineConfig
from sharpserve.engine.model.architecture import Architecture, build_unsupported_error
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.model.lm_head import LMHead, LMHeadWeights
from sharpserve.engine.model.progress import report_stages
from sharpserve.errors import StartupError

logger = logging.getLogger(__name__)

_Backend = TypeVar("_Backend", bound=ModelBackend)

_COMPILING_STAGE = "compiling the CPU kernels, unless they are cached"
_VALIDATION_TEXT = "The lighthouse keeper wrote down the weather every morning"


@dataclass(frozen=True)
class LoadedModel:
    backend: ModelBackend
    architecture: Architecture
    device: torch.device  # Of the logits, and so of the methods and the entropy cache.
    dtype: torch.dtype
    eos_token_ids: frozenset[int]
    has_tied_embeddings: bool


def load_model(checkpoint: Checkpoint, config: EngineConfig, *, fuse: bool = True) -> LoadedModel:
    """With `fuse=False`, attention stays in torch."""
    with report_stages(f"Loading {checkpoint.name}") as set_stage:
        return _load_model(checkpoint, config, fuse, set_stage)


def _load_model(
    checkpoint: Checkpoint, config: EngineConfig, fuse: bool, set_stage: Callable[[str], None]
) -> LoadedModel:
    set_stage("reading the weights")
    hf_model, architecture = checkpoint.load_hf_model(), checkpoint.architecture
    quantize = config.quantization == "int8"
    use_cpu_kernels = (
        config.kernels
        and checkpoint.device.type == "cpu"
        and hf_model.dtype in (torch.float32, torch.bfloat16)
        and hf_model.get_output_embeddings().in_features % 32 == 0
        and are_kernels_available()
    )
    if quantize and not use_cpu_kernels:
        raise StartupError("--quantization needs CPU kernels (Linux, AVX2, bfloat16 or float32). Omit it.")

    tokens = checkpoint.tokenizer.encode(_VALIDATION_TEXT)[:12]
    with ExitStack() as stack:
        if use_cpu_kernels:
            from sharpserve.engine.backends.cpu.compilation import compile_kernels

            set_stage(_COMPILING_STAGE)
            with ThreadPoolExecutor(1) as executor:  # Compiling leaves the disk idle.
                executor.submit(_prefault_weights, hf_model)
                stack.enter_context(compile_kernels())
        set_stage("validating the model")
        is_hybrid = bool(architecture.recurrent_layers)
        baseline = validation.build_hf_baseline(hf_model, tokens, checkpoint.device, is_hybrid=is_hybrid)
        if use_cpu_kernels:
            set_stage(_COMPILING_STAGE)  # The block's end waits for the child process.
    replace_long_rope(hf_model, architecture)
    tolerance = 0.2 if quantize else 1e-3 if hf_model.dtype == torch.float32 else 0.1
    if use_cpu_kernels:
        from sharpserve.engine.backends.cpu.model import build_cpu_backend  # The import loads the kernels.

        set_stage("packing the weights for the kernels")
        build = partial(build_cpu_backend, hf_model, architecture, quantize=quantize, fuse=fuse)
        if backend := _try_backend("CPU kernel", build, baseline, tolerance):
            return _build_loaded_model(hf_model, checkpoint, backend)
        if quantize:
            raise StartupError(f"{checkpoint.name} fails validation with --quantization. Omit it.")
        del build, hf_model  # The kernels have consumed it.
        hf_model = checkpoint.load_hf_model()
        replace_long_rope(hf_model, architecture)

    head_weights = LMHeadWeights.from_hf_model(hf_model)
    backend = reference = ReferenceBackend(hf_model, architecture, LMHead(head_weights))
    try:
        validation.validate_backend(reference, baseline, tolerance)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        logger.debug("The reference backend failed validation.", exc_info=True)
        reason = "with a paged KV cache it doesn't match its own forward pass"
        raise build_unsupported_error(hf_model.config, reason) from error
    has_uniform_layers = not (is_hybrid or architecture.layer_kv_shapes)
    use_cuda_kernels = config.kernels and fuse and not config.enforce_eager and has_uniform_layers
    if use_cuda_kernels and checkpoint.device.type == "cuda":
        set_stage("compiling the GPU kernels")
        backend = _select_cuda_backend(hf_model, reference, head_weights, config, tokens, tolerance)
    return _build_loaded_model(hf_model, checkpoint, backend)


def load_observable_backend(checkpoint: Checkpoint, config: EngineConfig) -> ObservableBackend:
    """For measuring single attention heads, which the fused kernels don't expose."""
    backend = load_model(checkpoint, config.model_copy(update={"quantization": None}), fuse=False).backend
    assert isinstance(backend, ReferenceBackend)
    return backend


def _prefault_weights(hf_model: Any) -> None:
    """The weights are memory-mapped, so reading a value of each page loads them."""
    for weight in hf_model.parameters():
        weight.flatten()[:: mmap.PAGESIZE // weight.itemsize].clone()


def _select_cuda_backend(
    hf_model: Any,
    reference: ReferenceBackend,
    head_weights: LMHeadWeights,
    config: EngineConfig,
    tokens: list[int],
    tolerance: float,
) -> ModelBackend:
    """The fastest one that matches `reference`, or else `reference`."""
    if not find_spec("triton"):
        logger.warning("The GPU kernels are disabled, since Triton isn't installed.")
        return reference
    from sharpserve.engine.backends.cuda.fused_layers import FusedDecoder, can_fuse
    from sharpserve.engine.backends.cuda.model import CudaBackend

    def build(name: BackendName) -> CudaBackend:
        forward_fn = FusedDecoder(hf_model) if name == "triton-fused" else reference.run_layers
        return CudaBackend(name, forward_fn, reference.kv_cache, head_weights, validation.SEQUENCE_COUNT)

    architecture = reference.kv_cache.architecture
    baseline = validation.build_reference_baseline(reference, architecture, tokens)
    names: list[BackendName] = ["triton-fused", "triton"] if can_fuse(hf_model, architecture) else ["triton"]
    for name in names:
        if backend := _try_backend(name, partial(build, name), baseline, tolerance):
            max_num_seqs = config.max_num_seqs or backend.capabilities.default_max_num_seqs
            backend.max_graph_rows = MAX_TOKEN_SEQUENCES_PER_REQUEST * max_num_seqs
            return backend
    return reference


def _try_backend(
    name: str, build: Callable[[], _Backend], baseline: validation.Baseline, tolerance: float
) -> _Backend | None:
    try:
        backend = build()
        relative_error = validation.validate_backend(backend, baseline, tolerance)
    except Exception as error:
        logger.warning("The %s backend is disabled, since it failed validation: %s", name, repr(error))
        logger.debug("Its traceback:", exc_info=True)
        return None
    logger.info("The %s backend has a relative error of %.2g, within %.2g.", name, relative_error, tolerance)
    return backend


def _build_loaded_model(hf_model: Any, checkpoint: Checkpoint, backend: ModelBackend) -> LoadedModel:
    eos, weight = hf_model.generation_config.eos_token_id, hf_model.get_output_embeddings().weight
    token_ids = [*(eos if isinstance(eos, list) else [eos]), checkpoint.tokenizer.eos_token_id]
    token_ids += checkpoint.generation_settings.eos_token_ids
    eos_token_ids = frozenset(token for token in token_ids if token is not None and token < len(weight))
    is_tied = bool(getattr(hf_model.config, "tie_word_embeddings", False))
    return LoadedModel(backend, checkpoint.architecture, weight.device, weight.dtype, eos_token_ids, is_tied)
