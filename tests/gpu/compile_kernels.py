"""Compiles the kernels for an H100, as real models would launch them, and prints what each needs.

It needs no GPU. It is a separate process because Triton either compiles or interprets.
"""

import json
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from sharpserve.engine.backends.cuda.kernels import attention, entropy, linear, logits, pointwise, sampling


class H100:
    get_current_target = staticmethod(partial(GPUTarget, "cuda", 90, 32))
    get_current_device = get_current_stream = staticmethod(lambda device=None: 0)


def compile_only(kernel, *args, warmup, run=triton.JITFunction.run, **options):
    compiled = run(kernel, *args, warmup=True, **options)
    properties = {"shared_bytes": compiled.metadata.shared, "uses_tensor_cores": "mma" in compiled.asm["ptx"]}
    print(json.dumps({"name": compiled.name, **properties}))


def build_bfloat16_tensor(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def attend(heads, kv_heads, head_dim, *, is_decode, softcap=None, sinks=None):
    cache, integers = build_bfloat16_tensor(32, kv_heads, head_dim), torch.empty(1, 10, dtype=torch.long)
    queries, options = (
        build_bfloat16_tensor(1, heads, head_dim),
        attention.AttentionOptions(0, 4096, 0.1, softcap, sinks),
    )
    attention.attend(
        queries, cache, cache, queries, integers, integers, integers if is_decode else None, options
    )


def main():
    triton.runtime.driver.set_active(H100())
    triton.JITFunction.run = compile_only
    attend(32, 8, 128, is_decode=True)  # Llama 3
    attend(32, 8, 128, is_decode=False)
    attend(16, 8, 256, is_decode=False, softcap=50.0)  # Gemma 2
    attend(64, 8, 64, is_decode=True, sinks=build_bfloat16_tensor(64))  # GPT-OSS

    norm = SimpleNamespace(weight=build_bfloat16_tensor(4096), variance_epsilon=1e-5)
    pointwise.add_and_normalize(build_bfloat16_tensor(1, 4096), build_bfloat16_tensor(1, 4096), norm)
    pointwise.apply_swiglu(build_bfloat16_tensor(1, 2 * 14336))
    cache, integers = build_bfloat16_tensor(32, 8, 128), torch.empty(1, dtype=torch.long)
    module = SimpleNamespace(q_norm=norm, k_norm=norm)
    pointwise.rotate_and_store(
        build_bfloat16_tensor(1, 48 * 128),
        [build_bfloat16_tensor(1, 128)] * 2,
        integers,
        cache,
        cache,
        module,
    )

    for row_count in (20, 200):
        linear.apply_linear(
            build_bfloat16_tensor(row_count, 4096), build_bfloat16_tensor(16, 4096), None, integers.bool()
        )
    sums, _ = entropy.reduce_segments(
        build_bfloat16_tensor(3, 4096), [3], build_bfloat16_tensor(256, 4096), None, 1, None
    )
    entropy.merge_fragments(sums[0], sums, 0, 1)

    rows = torch.empty(1, 128_256)
    logits.compute_logsumexp_and_entropy(rows)
    logits.rescore_candidates(rows, -1.0, rows, list(rows), 1)
    logits.compute_layer_sums(rows[None], rows, integers.bool())
    logits.gather_entries(list(rows), integers)
    sampling.sample_tokens(rows, rows, rows, integers, integers)


if __name__ == "__main__":
    main()
