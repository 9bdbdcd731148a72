"""One decoder layer as a single kernel, for any `LayerStructure`. Activations are float32 throughout."""

import math

import numpy as np

from sharpserve.engine.backends.cpu.kernels import runtime, vector
from sharpserve.engine.backends.cpu.kernels.attention import ATTENTION, CHUNK, attend, write_kv
from sharpserve.engine.backends.cpu.kernels.matmul import MATRIX, PANELS, matmul, pack_row
from sharpserve.engine.backends.cpu.kernels.runtime import Record, compile_function, view_array
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_BYTES, VECTOR_WIDTH, exp, load, store

# One forward pass. `hidden` is updated in place; the next three buffers hold intermediate results.
# After a layer, `qkv` still has its rotated queries.
BATCH = runtime.define_record(
    "chunks chunk_count hidden qkv projected attended scratch scratch_bytes", panels=PANELS
)
# One layer. A norm is the address of its weight, or null. `cos` and `sin` are [positions, rotary_dim].
LAYER = runtime.define_record(
    "batch attention_input_norm attention_output_norm mlp_input_norm mlp_output_norm "
    "query_norm key_norm is_qk_norm_per_head cos sin rotary_dim",
    epsilon=float, residual_scale=float, gate_linear=float, gate_cubic=float,
    attention=ATTENTION, qkv=MATRIX, output=MATRIX, gate_up=MATRIX, down=MATRIX,
)  # fmt: skip
# Each activation is x * sigmoid(gate_linear * x + gate_cubic * x^3), since 1 + tanh(u) = 2 * sigmoid(2 * u).
GATE_COEFFICIENTS = {
    "silu": (1.0, 0.0),
    "gelu_pytorch_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}


@compile_function
def _normalize_and_rotate(layer: Record, position: int, head: int, norm: int) -> None:
    """Rotates the head's first `rotary_dim` values, where value i pairs with value i + rotary_dim / 2."""
    if norm and layer.is_qk_norm_per_head:
        vector.rms_norm(head, norm, layer.attention.head_dim, layer.epsilon, head)
    half_dim = layer.rotary_dim // 2
    aligned_count, second_half = half_dim - half_dim % VECTOR_WIDTH, head + 4 * half_dim
    cos, sin = layer.cos + 4 * layer.rotary_dim * position, layer.sin + 4 * layer.rotary_dim * position
    for offset in range(0, 4 * aligned_count, VECTOR_BYTES):
        first, second = load(head + offset), load(second_half + offset)
        store(head + offset, first * load(cos + offset) - second * load(sin + offset))
        store(second_half + offset, second * load(cos + offset) + first * load(sin + offset))
    halves = view_array(head, (2, half_dim), np.float32)
    cosines, sines = view_array(cos, half_dim, np.float32), view_array(sin, half_dim, np.float32)
    for index in range(aligned_count, half_dim):
        x, y = halves[0, index], halves[1, index]
        halves[0, index] = x * cosines[index] - y * sines[index]
        halves[1, index] = y * cosines[index] + x * sines[index]


@compile_function
def _normalize_across_heads(layer: Record, batch: Record, rows: int) -> None:
    attention = layer.attention
    query_size, key_size = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    for row in runtime.get_thread_range(rows):
        queries = batch.qkv + 4 * row * layer.qkv.outputs
        keys = queries + 4 * query_size
        vector.rms_norm(queries, layer.query_norm, query_size, layer.epsilon, queries)
        vector.rms_norm(keys, layer.key_norm, key_size, layer.epsilon, keys)
    runtime.barrier()


@compile_function
def _fill_page(layer: Record, batch: Record, chunk: Record, kv_head: int, page: int) -> None:
    attention = layer.attention
    head_bytes, group = 4 * attention.head_dim, attention.heads // attention.kv_heads
    physical_page = view_array(chunk.pages, page + 1, np.int64)[page]
    stop = min(chunk.start + chunk.count, (page + 1) * VECTOR_WIDTH)
    for position in range(max(chunk.start, page * VECTOR_WIDTH), stop):
        queries = batch.qkv + 4 * (chunk.row + position - chunk.start) * layer.qkv.outputs
        rotary_position = position + chunk.rotary_offset
        for head in range(kv_head * group, (kv_head + 1) * group):
            _normalize_and_rotate(layer, rotary_position, queries + head * head_bytes, layer.query_norm)
        key = queries + (attention.heads + kv_head) * head_bytes
        _normalize_and_rotate(layer, rotary_position, key, layer.key_norm)
        value = key + attention.kv_heads * head_bytes
        write_kv(attention, kv_head, physical_page, position % VECTOR_WIDTH, key, value)


@compile_function
def _rotate_and_cache(layer: Record, batch: Record, chunks: Record, rows: int) -> None:
    """A head's page is filled by one thread, in order, since neighbouring tokens share cache lines."""
    thread_range, row_offset = runtime.get_thread_range(rows * layer.attention.kv_heads), 0
    for chunk in chunks:
        stop = chunk.start + chunk.count
        for kv_head in range(layer.attention.kv_heads):
            for page in range(chunk.start // VECTOR_WIDTH, (stop - 1) // VECTOR_WIDTH + 1):
                if thread_range.start <= row_offset < thread_range.stop:
                    _fill_page(layer, batch, chunk, kv_head, page)
                row_offset += min(stop, (page + 1) * VECTOR_WIDTH) - max(chunk.start, page * VECTOR_WIDTH)


@compile_function
def _normalize_and_project(
    layer: Record, batch: Record, rows: int, norm: int, matrix: Record, target: int, scratch: int
) -> None:
    for row in runtime.get_thread_range(rows):
        source = batch.hidden + 4 * row * matrix.inputs
        if norm:
            vector.rms_norm(source, norm, matrix.inputs, layer.epsilon, scratch)
        pack_row(matrix, batch.panels, rows, row, scratch if norm else source)
    matmul(matrix, batch.panels, rows, target, False)


@compile_function
def _project_and_add(layer: Record, batch: Record, rows: int, matrix: Record, norm: int) -> None:
    """Multiplies the packed rows, and adds the result to `hidden`: directly, if nothing modifies it."""
    is_direct = not norm and layer.residual_scale == 1
    matmul(matrix, batch.panels, rows, batch.hidden if is_direct else batch.projected, is_direct)
    if is_direct:
        return
    row_bytes = 4 * matrix.outputs
    for row in runtime.get_thread_range(rows):
        hidden, update = batch.hidden + row * row_bytes, batch.projected + row * row_bytes
        if norm:
            vector.rms_norm(update, norm, matrix.outputs, layer.epsilon, update)
        for offset in range(0, row_bytes, VECTOR_BYTES):
            store(hidden + offset, load(hidden + offset) + load(update + offset) * layer.residual_scale)
    runtime.barrier()


@runtime.Kernel
def decoder_layer_kernel(address: int) -> None:
    layer = view_array(address, 1, LAYER)[0]
    batch = view_array(layer.batch, 1, BATCH)[0]
    scratch = batch.scratch + runtime.get_thread_index() * batch.scratch_bytes

    # Chunks below their `fork_layer` come last, and are copied instead of computed.
    all_chunks = view_array(batch.chunks, batch.chunk_count, CHUNK)
    active_count = batch.chunk_count
    while all_chunks[active_count - 1].fork_layer > layer.attention.layer:
        active_count -= 1
    chunks = all_chunks[:active_count]
    rows = chunks[-1].row + chunks[-1].count

    _normalize_and_project(layer, batch, rows, layer.attention_input_norm, layer.qkv, batch.qkv, scratch)
    if layer.query_norm and not layer.is_qk_norm_per_head:
        _normalize_across_heads(layer, batch, rows)
    _rotate_and_cache(layer, batch, chunks, rows)
    runtime.reset_claims(batch.panels.counters)
    runtime.barrier()
    attend(layer.attention, chunks, batch.qkv, batch.attended, scratch, batch.panels.counters)
    runtime.barrier()
    for row in runtime.get_thread_range(rows):
        pack_row(layer.output, batch.panels, rows, row, batch.attended + 4 * row * layer.output.inputs)
    _project_and_add(layer, batch, rows, layer.output, layer.attention_output_norm)

    _normalize_and_project(layer, batch, rows, layer.mlp_input_norm, layer.gate_up, batch.projected, scratch)
    gate_bytes, linear, cubic = 4 * layer.down.inputs, layer.gate_linear, layer.gate_cubic
    for row in runtime.get_thread_range(rows):
        gates = batch.projected + 2 * gate_bytes * row
        for offset in range(0, gate_bytes, VECTOR_BYTES):
            gate, up = load(gates + offset), load(gates + gate_bytes + offset)
            store(scratch + offset, gate * up / (1 + exp(gate * (-linear - cubic * gate * gate))))
        pack_row(layer.down, batch.panels, rows, row, scratch)
    _project_and_add(layer, batch, rows, layer.down, layer.mlp_output_norm)

    row_bytes = 4 * layer.qkv.inputs
    for chunk in all_chunks[active_count:]:
        for vector_index in runtime.get_thread_range(chunk.count * row_bytes // VECTOR_BYTES):
            start = batch.hidden + vector_index * VECTOR_BYTES
            store(start + chunk.row * row_bytes, load(start + chunk.base_row * row_bytes))
