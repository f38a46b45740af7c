"""The load pipeline: format, codec, device."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.intake import Memory
from gpuarr.errors import CorruptFileError
from gpuarr.formats.sharded.reading import ShardedArray
from gpuarr.formats.stored import StoredArray
from gpuarr.layout.grid import CHUNK_BYTES, Box, box_shape, divide_up
from gpuarr.layout.selection import Pieces, Selection
from gpuarr.pipeline.gpu_read import Piece, read_with_gpu
from gpuarr.pipeline.runner import run_in_order
from gpuarr.pipeline.settings import Settings, window_for
from gpuarr.pipeline.write import open_transfer

# A host array needs no slabs, so its pieces can be larger, which means less Python for each byte.
_HOST_PIECE_BYTES = 4 * CHUNK_BYTES
_MOST_CHUNKS_IN_PIECE = 256
_PIECES_PER_WORKER = 8
_THINNEST_SHARE = 16


def read_selection(
    array: StoredArray,
    selection: Selection,
    target: Memory,
    settings: Settings,
    advance: Callable[[int], None],
) -> None:
    """Fill `target`, which has the selection's shape. It is complete when this returns."""
    if not math.prod(target.shape):
        return
    by_gpu = settings.engine == "gpu"
    if by_gpu and isinstance(array, ShardedArray) and isinstance(target, DeviceArray):
        for number, within, box in array.split(selection):
            read_selection(array.shard(number), within, target[box], settings, advance)
    else:
        left = read_with_gpu(array, selection, target, settings, advance)
        if left is None or left:
            read_with_cpu(array, selection, target, settings, advance, left)


def read_with_cpu(
    array: StoredArray,
    selection: Selection,
    target: Memory,
    settings: Settings,
    advance: Callable[[int], None],
    only: list[Piece] | None = None,
) -> None:
    grid, on_gpu = array.grid, isinstance(target, DeviceArray)
    array.prepare(selection)
    pieces = Pieces(selection, grid.chunks)
    side_by_side = 1 if array.sequential else pieces.chunk_count
    workers = settings.workers(side_by_side, 3 * max(grid.chunk_bytes, CHUNK_BYTES))
    window = window_for(workers) if on_gpu else 4 * workers
    # At most this much is wanted of a chunk. A thin slice still costs a share of the whole.
    wanted = math.prod(map(min, map(len, selection), grid.chunks)) * grid.item_bytes
    cost = max(wanted, grid.chunk_bytes // _THINNEST_SHARE)
    worth_a_job = min(grid.chunk_bytes // cost, divide_up(pieces.chunk_count, workers))
    chunks_in_piece = max(
        1,
        min(
            (CHUNK_BYTES if on_gpu else _HOST_PIECE_BYTES) // cost,
            max(worth_a_job, pieces.chunk_count // (_PIECES_PER_WORKER * workers)),
            _MOST_CHUNKS_IN_PIECE,
        ),
    )
    slab_bytes = min(chunks_in_piece * wanted, math.prod(target.shape) * grid.item_bytes)

    with open_transfer(target, slab_bytes) as transfer:

        def read(slot: int, part: Selection, box: Box) -> int:
            transfer.fill(slot, box, partial(array.read, part))
            return math.prod(box_shape(box)) * grid.item_bytes

        jobs = (
            partial(read, number % window, *piece)
            for number, piece in enumerate(only or array.cut(selection, chunks_in_piece))
        )
        if pieces.chunk_count == 1:
            advance(next(jobs)())
        else:
            run_in_order(jobs, advance, workers=workers, window=window)


def find_damage(
    array: StoredArray, settings: Settings, advance: Callable[[int], None]
) -> list[range]:
    """Check every chunk, and return the stretches of rows that are damaged."""
    grid = array.grid
    damaged: list[range] = []

    def check(index: int) -> tuple[Box, bool]:
        try:
            array.verify_chunk(index)
        except CorruptFileError:
            return grid.box(index), False
        return grid.box(index), True

    def note(result: tuple[Box, bool]) -> None:
        box, intact = result
        if not intact:
            joins = damaged and damaged[-1].stop >= box[0].start
            damaged.append(range(damaged.pop().start if joins else box[0].start, box[0].stop))
        advance(math.prod(box_shape(box)) * grid.item_bytes)

    jobs: Iterator[Callable[[], tuple[Box, bool]]] = (partial(check, i) for i in range(grid.count))
    workers = settings.workers(1 if array.sequential else grid.count, 3 * grid.chunk_bytes)
    run_in_order(jobs, note, workers=workers, window=4 * workers)
    return damaged
