"""Measures each device's free memory, and divides it between the weights, the states and the KV cache."""

import gc
import logging
import math
import sys
from collections import Counter
from collections.abc import Iterator

import psutil
import torch

from sharpserve.cache.prefix import PAGE_TOKENS, count_pages
from sharpserve.engine.backends.base import ModelBackend, get_state_cache
from sharpserve.engine.backends.state_cache import NUM_RESERVED_SLOTS, SLOTS_PER_SEQUENCE
from sharpserve.engine.config import MAX_TOKEN_SEQUENCES_PER_REQUEST, EngineConfig
from sharpserve.engine.model.architecture import Architecture
from sharpserve.engine.model.cgroups import read_memory_limits
from sharpserve.errors import StartupError

logger = logging.getLogger(__name__)

_MAX_WEIGHT_FRACTION = 0.8  # Of the GPUs in use. More would leave too little for the KV cache.
_CPU_KV_CACHE_FRACTION = 0.4  # Of the memory that is free once the weights are loaded.
_MAX_STATE_FRACTION = 0.5  # Of the memory that the KV cache would get in a model without recurrent layers.


def measure_free_memory(device: torch.device, gpu_utilization: float) -> int:
    if device.type == "cuda":
        gc.collect()  # A model that was loaded earlier, to fit ITI, may not have been collected yet.
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return max(0, int(free - (1 - gpu_utilization) * total))
    return max(0, min(_measure_host_headroom()))


def _measure_host_headroom() -> Iterator[int]:
    """The bytes that remain under each limit on this process's memory."""
    yield psutil.virtual_memory().available
    if sys.platform != "linux":
        return
    process = psutil.Process()
    usage = process.memory_info()
    for limit in read_memory_limits():
        # The RSS includes memory-mapped weights, which a cgroup counts as reclaimable.
        yield limit.limit_bytes - max(limit.used_bytes, usage.rss)
    for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
        if (soft_limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield soft_limit - used_bytes


def select_weight_devices(
    weight_bytes: int, devices: list[torch.device], gpu_utilization: float
) -> dict[torch.device, int]:
    """The free bytes of the fewest `devices` that fit the weights in `_MAX_WEIGHT_FRACTION`, or of all."""
    free_bytes: dict[torch.device, int] = {}
    for device in devices:
        if weight_bytes > _MAX_WEIGHT_FRACTION * sum(free_bytes.values()):
            free_bytes[device] = measure_free_memory(device, gpu_utilization)
    return free_bytes


def allocate_state_cache(backend: ModelBackend, config: EngineConfig) -> None:
    """Sizes a hybrid model's state slots, which bound its running sequences. Call it before sizing the KV."""
    if (state_cache := get_state_cache(backend)) is None:
        return
    sequence_count = max_num_seqs = config.max_num_seqs or backend.capabilities.default_max_num_seqs
    for device, slot_bytes in state_cache.slot_bytes.items():
        fraction = _MAX_STATE_FRACTION * (1 if device.type == "cuda" else _CPU_KV_CACHE_FRACTION)
        slot_count = int(fraction * measure_free_memory(device, config.gpu_memory_utilization)) // slot_bytes
        sequence_count = min(sequence_count, (slot_count - NUM_RESERVED_SLOTS) // SLOTS_PER_SEQUENCE)
    megabytes = SLOTS_PER_SEQUENCE * state_cache.slot_bytes.total() / 1e6
    if sequence_count < 1:
        raise StartupError(
            f"One sequence's recurrent states ({megabytes:.0f} MB) don't fit. Free some memory."
        )
    if sequence_count < max_num_seqs:
        message = "--max-num-seqs is lowered to %d, since each sequence needs %.0f MB of recurrent states."
        logger.log(
            logging.WARNING if config.max_num_seqs else logging.INFO, message, sequence_count, megabytes
        )
    state_cache.allocate(NUM_RESERVED_SLOTS + SLOTS_PER_SEQUENCE * sequence_count)


def compute_kv_cache_size(
    backend: ModelBackend, architecture: Architecture, dtype: torch.dtype, config: EngineConfig
) -> tuple[int, int]:
    """The page count, and the context length at which one request still fits alone and so can finish."""
    context_length = config.max_model_len or architecture.max_context_length
    token_bytes: Counter[torch.device] = Counter()
    for layer in architecture.attention_layers:
        layer_bytes = 2 * math.prod(architecture.get_kv_shape(layer)) * dtype.itemsize
        token_bytes[backend.layer_devices[layer]] += layer_bytes
    free_bytes = {
        device: measure_free_memory(device, config.gpu_memory_utilization) for device in token_bytes
    }
    lm_head = backend.lm_head
    is_gpu = lm_head.device.type == "cuda"
    if not is_gpu and (state_cache := get_state_cache(backend)):
        # Slots that have yet to be written still count as free memory.
        state_bytes = state_cache.slot_count * state_cache.slot_bytes.total()
        free_bytes = {device: max(0, size - state_bytes) for device, size in free_bytes.items()}
    if is_gpu and lm_head.device in free_bytes:
        # On a GPU the KV cache takes all that remains, so count the entropy cache and the stored states too.
        free_bytes[lm_head.device] = max(0, free_bytes[lm_head.device] - config.entropy_cache_bytes)
        token_bytes[lm_head.device] += lm_head.hidden_size * lm_head.input_dtype.itemsize
    # A page has a part on each layer's device, so the fullest device limits the count.
    free_pages = min(free_bytes[device] // (PAGE_TOKENS * token_bytes[device]) for device in free_bytes)

    if config.kv_cache_tokens is None:
        max_num_seqs = config.max_num_seqs or backend.capabilities.default_max_num_seqs
        max_usable_pages = MAX_TOKEN_SEQUENCES_PER_REQUEST * max_num_seqs * count_pages(context_length)
        page_count = min(int(free_pages * (1 if is_gpu else _CPU_KV_CACHE_FRACTION)), max_usable_pages)
    elif (page_count := count_pages(config.kv_cache_tokens)) > free_pages:
        raise StartupError(f"Only {free_pages * PAGE_TOKENS} tokens of KV fit. Lower --kv-cache-tokens.")

    max_length = page_count // MAX_TOKEN_SEQUENCES_PER_REQUEST * PAGE_TOKENS
    if max_length == 0 or max_length < (config.max_model_len or 0):
        raise StartupError(
            f"The KV cache holds a context of {max_length} tokens, since a request can need two sequences. "
            "Lower --max-model-len, raise --kv-cache-tokens, or free some memory."
        )
    return page_count, min(context_length, max_length)
