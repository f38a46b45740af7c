"""Turning a matrix that is stored dense into compressed rows, a tile at a time."""

import contextlib
import math
from collections.abc import Generator, Iterator
from functools import partial

import numpy as np

from gpuarr import _native
from gpuarr.devices import host
from gpuarr.devices.cuda import DeviceArray
from gpuarr.engines.cpu import stock
from gpuarr.engines.cuda import nonzeros as gpu_nonzeros
from gpuarr.formats.arrays import StoredArray
from gpuarr.kinds.sparse import Lines, index_dtype
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import CHUNK_BYTES, Box, Grid, box_shape, c_strides
from gpuarr.layout.selection import everything, from_box
from gpuarr.pipeline import engine_choice
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.parts import Read
from gpuarr.pipeline.stream import Scan, read_all, stream

_TILE_BYTES = 4 * CHUNK_BYTES
_CHECKED_EVERY_BYTES = 256 << 20


def tiles_of(array: StoredArray, size: int = _TILE_BYTES) -> Iterator[Box]:
    """Boxes of whole chunks that cover a matrix, in C order."""
    grid = array.grid
    # Across chunks that are narrower than the rows, a read would go through a copy.
    tiles = Grid(grid.shape, grid.whole_chunks(size) if grid.linear else grid.chunks, 1)
    if array.raw_bytes:
        array.prepare(everything(grid.shape))
    return map(tiles.box, range(tiles.count))


def find_nonzeros(array: StoredArray, box: Box, call: Call) -> Lines:
    """On any thread. Any bit counts, so -0.0 is kept. Columns count from the box's first."""
    shape, bits = box_shape(box), bits_dtype(array.dtype)
    items, selection = math.prod(shape), from_box(box)
    # Only the pages that are written cost anything.
    values, columns = call.buffers.empty(items * bits.itemsize), call.buffers.empty(items * 4)
    indptr = np.zeros(shape[0] + 1, np.int64)
    outputs = bits.itemsize, values, columns, indptr[1:], stock.decompress_into
    found = None
    task = array.task(selection, np.ndarray(shape, bits, values), True)
    if task and array.grid.linear:
        with contextlib.suppress(_native.Damage, _native.NewerSubset):  # `read` says what
            found = _native.find_nonzeros(task, *outputs)
    if found is None:
        indptr[:], dense = 0, call.buffers.empty(shape, bits)
        array.read(selection, dense)
        found = _native.find_nonzeros(dense, *outputs)
    data = np.ndarray(found, bits, values).copy().view(array.dtype)
    indices = np.ndarray(found, np.uint32, columns).astype(index_dtype(array.shape[1]))
    return Lines(data, indices, indptr.cumsum(out=indptr))


def compress_rows(array: StoredArray, gpu: int | None, call: Call) -> Lines:
    """`gpu` is where the result is going."""
    # They grow in place, so the whole is never held twice.
    data, indices = bytearray(), bytearray()
    counts = np.zeros(array.shape[0] + 1, np.int64)
    tiles: list[Lines] = []  # so far, of the same rows
    found = _found_on_cpu(array, call) if gpu is None else _found_on_gpu(array, gpu, call)
    with contextlib.closing(found):
        for box, tile in found:
            if box[1].start:
                np.add(tile.indices, box[1].start, out=tile.indices)
            tiles.append(tile)
            call.advance(math.prod(box_shape(box)) * array.dtype.itemsize)
            if box[1].stop == array.shape[1]:
                band, tiles, before = _side_by_side(tiles), [], len(data)
                counts[1:][box[0]] = np.diff(band.indptr)
                data += band.data.view(np.uint8).data
                indices += band.indices.view(np.uint8).data
                if before // _CHECKED_EVERY_BYTES < len(data) // _CHECKED_EVERY_BYTES:
                    host.check_fits(_CHECKED_EVERY_BYTES * (1 + 8 // band.data.itemsize))
    values = np.frombuffer(data, bits_dtype(array.dtype)).view(array.dtype)
    columns = np.frombuffer(indices, index_dtype(array.shape[1]))
    dtype = index_dtype(len(values), *array.shape)
    return Lines(values, columns.astype(dtype, copy=False), counts.cumsum(dtype=dtype))


def _found_on_cpu(array: StoredArray, call: Call) -> Generator[tuple[Box, Lines], None, None]:
    def find(box: Box) -> tuple[Box, Lines]:
        return box, find_nonzeros(array, box, call)

    item = array.dtype.itemsize
    scans = (
        Scan(array, partial(find, box), math.prod(box_shape(box)) * (3 * item + 8))
        for box in tiles_of(array, min(_TILE_BYTES, CHUNK_BYTES * item))
    )
    with stream(scans, call) as found:
        yield from found


def _found_on_gpu(
    array: StoredArray, gpu: int, call: Call
) -> Generator[tuple[Box, Lines], None, None]:
    """The GPU decodes slabs of whole rows, and sends back only their non-zeros."""
    width, item = array.shape[1], array.dtype.itemsize
    room = engine_choice.slab_bytes(array, gpu, engine_choice.AUTO_LEAST_BYTES, is_brief=True)
    bands = Grid(array.shape, (array.grid.chunks[0], max(1, width)), item)
    slabs, lane = Grid(array.shape, bands.whole_chunks(room), item), call.lane(gpu)
    is_large = min(room - 1, array.raw_bytes) >= engine_choice.AUTO_LEAST_BYTES
    if not (
        (call.engine == "gpu" or (call.engine == "auto" and is_large))
        and slabs.chunk_bytes <= room
        and item in gpu_nonzeros.ITEM_BYTES
        and engine_choice.kernels_are_ready(gpu, call)
        and lane.reserve("slab", _TILE_BYTES + slabs.chunk_bytes)
    ):
        yield from _found_on_cpu(array, call)
        return
    work = lane.area("slab")[:_TILE_BYTES]
    for box in map(slabs.box, range(slabs.count)):
        shape = box_shape(box)
        slab = DeviceArray(work.stop, shape, c_strides(shape, item), array.dtype, gpu, None, ())
        read_all([Read(array, from_box(box), slab, counted=False)], call)
        data, positions = gpu_nonzeros.find(lane, slab.pointer, math.prod(shape), item, work)
        starts = np.arange(shape[0] + 1, dtype=np.uint32) * np.uint32(width)
        indptr = positions.searchsorted(starts)
        positions -= np.repeat(starts[:-1], np.diff(indptr))
        yield box, Lines(data.view(array.dtype), positions.view(np.int32), indptr)


def _side_by_side(tiles: list[Lines]) -> Lines:
    if len(tiles) == 1:
        return tiles[0]
    indptr = np.zeros_like(tiles[0].indptr)
    for tile in tiles:
        indptr += tile.indptr
    data, indices = (np.empty(indptr[-1], part.dtype) for part in tiles[0][:2])
    filled = indptr[:-1].copy()
    tiles.reverse()
    while tiles:
        counts = np.diff((tile := tiles.pop()).indptr)
        places = np.repeat(filled - tile.indptr[:-1], counts) + np.arange(len(tile.data))
        data[places], indices[places] = tile.data, tile.indices
        filled += counts
    return Lines(data, indices, indptr)
