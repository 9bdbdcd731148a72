"""Matrix products in compiled code: rows are packed into panels, and the threads split the work."""

from sharpserve.engine.backends.cpu.kernels import runtime, vector
from sharpserve.engine.backends.cpu.kernels.formats import INPUTS_BYTES, INT8, store_inputs
from sharpserve.engine.backends.cpu.kernels.quantization import quantize_activations
from sharpserve.engine.backends.cpu.kernels.runtime import CACHE_LINE, Record, compile_function, view_array
from sharpserve.engine.backends.cpu.kernels.tile import MAX_SINGLE_PASS_ROWS, PANEL_ROWS, multiply_tile
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_BYTES, VECTOR_WIDTH, load, store

MATRIX = runtime.define_record(
    "format_id inputs outputs weights block_bytes plane_bytes group_bytes prefetch_blocks scales bias"
)
PANELS = runtime.define_record("blocks counters")
LINEAR_ARGUMENTS = runtime.define_record("rows source target", matrix=MATRIX, panels=PANELS)

# This many panels by this many blocks (480 KB) stay in the level-2 cache while the weights stream past.
# int8 panels are smaller, so twice as many blocks fit.
_CACHED_PANELS = 10
_CACHED_BLOCKS = 32
# With this many rows each, threads split the rows and not the outputs. A thread's results then stay in its
# cache for the next product, which outweighs the cost of reading all weights in every thread.
_MIN_ROWS_PER_THREAD = 32
_MIN_CLAIM_WEIGHTS = 2**17  # For each panel. Stealing less work costs more than it saves.


def count_max_panels(rows: int) -> int:
    """An upper bound for any thread count: if threads split the rows, each may add a partial panel."""
    return rows // PANEL_ROWS + 1 + rows // _MIN_ROWS_PER_THREAD


@compile_function
def _compute_part_size(count: int, limit: int) -> int:
    """The size that divides `count` evenly into the fewest parts of at most `limit`."""
    part_count = -(-count // limit)
    return -(-count // part_count)


@compile_function
def _count_parts(rows: int, count: int, limit: int) -> int:
    """The fewest parts of `count` with at most `limit` each. If threads split `rows`, each gets as many."""
    thread_count = runtime.get_thread_count()
    partition_count = thread_count if rows >= _MIN_ROWS_PER_THREAD * thread_count else 1
    return partition_count * -(-count // (partition_count * limit))


@compile_function
def _count_panels(rows: int) -> int:
    """Rows are spread evenly over the panels: 16 are 8 + 8, not 12 + 4."""
    return _count_parts(rows, rows, PANEL_ROWS)


@compile_function
def pack_row(matrix: Record, panels: Record, rows: int, row: int, source: int) -> None:
    """Packs the floats at `source` into `panels`, as row `row` of the input to `matrix`."""
    panel = ((row + 1) * _count_panels(rows) - 1) // rows
    row_in_panel = row - panel * rows // _count_panels(rows)
    blocks = matrix.inputs // VECTOR_WIDTH
    row_bytes = INPUTS_BYTES[matrix.format_id]
    target = panels.blocks + (panel * blocks * PANEL_ROWS + row_in_panel) * row_bytes
    for block in range(blocks):
        address, values = target + block * PANEL_ROWS * row_bytes, load(source + block * VECTOR_BYTES)
        if matrix.format_id == INT8:
            quantize_activations(address, values)
        else:
            store_inputs(matrix.format_id, address, values)


@compile_function
def _prefetch_results(target: int, rows: int, stride: int) -> None:
    """A large result isn't in the cache, and would stall the end of each tile."""
    for address in range(target, target + rows * stride, stride):
        vector.prefetch(address)
        vector.prefetch(address + CACHE_LINE)


@compile_function
def _multiply_group(
    matrix: Record, panels: Record, rows: int, group: range, tiles: range, target: int, accumulate: bool
) -> None:
    blocks, block_bytes, stride = matrix.inputs // VECTOR_WIDTH, matrix.block_bytes, 4 * matrix.outputs
    panel_count, panel_block_bytes = _count_panels(rows), PANEL_ROWS * INPUTS_BYTES[matrix.format_id]
    group_size = len(group)
    # `depth` sets the order of summation. It is independent of `rows`, so that a row's result is too.
    depth = _compute_part_size(blocks, _CACHED_BLOCKS * (2 if matrix.format_id == INT8 else 1))
    cached_blocks = _CACHED_PANELS // group_size * depth
    for first in range(0, blocks, cached_blocks):
        stop = min(first + cached_blocks, blocks)
        for tile in tiles:
            for start in range(first, stop, depth):
                count = min(depth, blocks - start)
                weights = matrix.weights + (tile * blocks + start) * block_bytes
                # All panels of the group read the same blocks, so each prefetches a part of the next ones.
                distance = count
                if start + count == stop:
                    is_rewinding = tile + 1 == tiles.stop and stop < blocks
                    distance = (
                        (tiles.start - tile) * blocks + stop if is_rewinding else blocks + first
                    ) - start
                if rows <= MAX_SINGLE_PASS_ROWS:
                    distance = matrix.prefetch_blocks
                next_weights = weights + distance * block_bytes
                for index, panel in enumerate(group):
                    row = panel * rows // panel_count
                    height = (panel + 1) * rows // panel_count - row
                    inputs = panels.blocks + (panel * blocks + start) * panel_block_bytes
                    results = target + row * stride + tile * VECTOR_BYTES
                    _prefetch_results(results, height, stride)
                    multiply_tile(
                        matrix.format_id, height, inputs, weights, count, block_bytes, matrix.plane_bytes,
                        matrix.group_bytes, next_weights + index * count * block_bytes // group_size,
                        group_size, results, stride, accumulate or start > 0,
                        matrix.scales + tile * VECTOR_BYTES,
                    )  # fmt: skip


@compile_function
def _add_bias(matrix: Record, rows: range, tiles: range, target: int) -> None:
    for row in rows:
        for tile in tiles:
            address = target + 4 * row * matrix.outputs + tile * VECTOR_BYTES
            store(address, load(address) + load(matrix.bias + tile * VECTOR_BYTES))


@compile_function
def matmul(matrix: Record, panels: Record, rows: int, target: int, accumulate: bool) -> None:
    """Writes the product at `target`, or adds it if `accumulate`. It begins and ends with a barrier."""
    runtime.reset_claims(panels.counters)
    runtime.barrier()
    panel_count, tile_count = _count_panels(rows), matrix.outputs // VECTOR_WIDTH
    group_count = _count_parts(rows, panel_count, _CACHED_PANELS)
    min_tile_count = 1 + _MIN_CLAIM_WEIGHTS // (matrix.inputs * VECTOR_WIDTH * -(-rows // PANEL_ROWS))
    # The work is numbered by group and then by tile, so a claim may span several groups.
    while True:
        claim = runtime.claim_range(panels.counters, group_count * tile_count, min_tile_count)
        if len(claim) == 0:
            break
        for index in range(claim.start // tile_count, -(-claim.stop // tile_count)):
            group = range(index * panel_count // group_count, (index + 1) * panel_count // group_count)
            offset = index * tile_count
            tiles = range(max(claim.start - offset, 0), min(claim.stop - offset, tile_count))
            _multiply_group(matrix, panels, rows, group, tiles, target, accumulate)
            if matrix.bias:
                group_rows = range(group.start * rows // panel_count, group.stop * rows // panel_count)
                _add_bias(matrix, group_rows, tiles, target)
    runtime.barrier()


@runtime.Kernel
def linear_kernel(address: int) -> None:
    args = view_array(address, 1, LINEAR_ARGUMENTS)[0]
    for row in runtime.get_thread_range(args.rows):
        pack_row(args.matrix, args.panels, args.rows, row, args.source + 4 * row * args.matrix.inputs)
    matmul(args.matrix, args.panels, args.rows, args.target, False)
