"""Loading with the CPU engine."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuarr import _native
from gpuarr.devices import cuda
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import nbytes_of
from gpuarr.devices.transfer import STAGING_BYTES
from gpuarr.engines.cpu import stock
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.own_arrays import Blosc2Array
from gpuarr.layout.grid import CHUNK_BYTES, LAYER_BYTES, Box, Grid, Shape, with_extent
from gpuarr.layout.selection import Pieces, Positions, Selection, is_unbroken
from gpuarr.pipeline import engine_choice
from gpuarr.pipeline.call import MOST_PIECES_IN_JOB, Call
from gpuarr.pipeline.engine import Engine
from gpuarr.pipeline.fetching import Pinned
from gpuarr.pipeline.parts import Read, grouped
from gpuarr.scheduler import Job
from gpuarr.storage.source import MemorySource

_THINNEST_SHARE = 16  # a thin slice of a chunk still costs this share of the whole


class CpuReader(Engine[Read]):
    def jobs(self, reads: list[Read]) -> Iterator[Job]:
        call = self.call
        total, on_gpu, is_remote, unit = 0, False, False, CHUNK_BYTES
        for array, selection, target, _ in reads:
            unit = min(unit, cost := _cost(array.grid, selection))
            total += max(nbytes_of(target), cost * len(selection[0]) // array.grid.chunks[0])
            on_gpu |= target.device is not None
            is_remote |= array.is_remote
        is_slow = on_gpu and not all(engine_choice.may_decode(read.array) for read in reads)
        limit = call.job_bytes(total, int(on_gpu), is_slow, None if on_gpu else unit)
        if is_remote:  # so that the jobs under way lie close together, within what is fetched
            limit = min(limit, CHUNK_BYTES)
        parts = (part for read in reads for part in _parts(read, limit))
        for batch, _ in grouped(parts, limit, MOST_PIECES_IN_JOB, _apart):
            yield _Decode(batch, call)


def _apart(read: Read) -> object:
    return read.target.device, read.array.sequential


def _cost(grid: Grid, selection: Selection) -> int:
    """Of the part of a selection in one chunk, at most."""
    wanted = math.prod(map(min, map(len, selection), grid.chunks)) * grid.item_bytes
    return max(wanted, grid.chunk_bytes // _THINNEST_SHARE)


def _parts(read: Read, limit: int) -> Iterator[tuple[Read, int]]:
    for array, selection, place in read.array.split(read.selection):
        array.prepare(selection)
        target = read.target if place is None else read.target[place]
        cost = _cost(array.grid, selection)
        if array.grid.count == 1 and cost <= limit:
            yield Read(array, selection, target, read.counted), cost
            continue
        most = max(1, min(limit // cost, MOST_PIECES_IN_JOB))
        pieces = None
        if isinstance(array, Blosc2Array):
            arguments = array, selection, target.read_unit, limit
            pieces = _sheets(*arguments) or _tiles(*arguments)
        for part, box in pieces or array.cut(selection, most):
            piece = target[box]
            chunks = math.prod(map(_chunks_touched, part, array.grid.chunks))
            cost_here = max(
                nbytes_of(piece), min(chunks, most) * array.grid.chunk_bytes // _THINNEST_SHARE
            )
            yield (
                Read(array, part, piece, read.counted),
                max(cost_here, chunks * limit // MOST_PIECES_IN_JOB),
            )


def _chunks_touched(positions: Positions, extent: int) -> int:
    return min(len(positions), int(positions[-1]) // extent - int(positions[0]) // extent + 1)


def _tiles(
    array: Blosc2Array, selection: Selection, read_unit: Shape, limit: int
) -> Iterator[tuple[Selection, Box]] | None:
    """Whole blocks that cover the target's cache lines, where a chunk is too thin to."""
    grid = array.grid
    if grid.stacking(read_unit)[1] == 1:
        return None
    blocks = Grid(grid.shape, array.spec.blocks, grid.item_bytes)
    axis, height = blocks.stacking(read_unit)
    height = max(1, min(height, STAGING_BYTES // blocks.chunk_bytes))
    unit = with_extent(blocks.chunks, axis, blocks.chunks[axis] * height)
    return Pieces(selection, unit).cut(max(1, limit // (blocks.chunk_bytes * height)))


def _sheets(
    array: Blosc2Array, selection: Selection, read_unit: Shape, limit: int
) -> Iterator[tuple[Selection, Box]] | None:
    """A layer of box chunks, a few blocks deep at a time.

    Cut side by side instead, several threads would each fault in and clear the same huge pages.
    """
    grid, blocks = array.grid, array.spec.blocks
    lead, layer_bytes = grid.lead_axis, grid.layer_count * grid.chunk_bytes
    if grid.linear or array.is_remote or layer_bytes > LAYER_BYTES:
        return None
    sheet = (*blocks[: lead + 1], *grid.shape[lead + 1 :])
    if read_unit[lead] > sheet[lead] or math.prod(read_unit[:lead]) > 1:  # as in Fortran order
        return None
    size = math.prod(map(min, map(len, selection), sheet)) * grid.item_bytes
    cost = max(size, math.prod(sheet) * grid.item_bytes // _THINNEST_SHARE)
    return Pieces(selection, sheet).cut(max(1, round(limit / cost)))


class _Decode(Job):
    def __init__(self, parts: list[Read], call: Call) -> None:
        self._parts, self._call = parts, call
        self._pinned: Pinned | None = None
        self.threaded = not parts[0].array.sequential
        self._done = total = copies = 0
        for array, selection, target, counted in parts:
            total += (size := nbytes_of(target))
            self._done += size if counted else 0
            if not isinstance(array, Blosc2Array):  # it decodes beside the target
                working = 3 * array.grid.chunk_bytes
            else:
                if isinstance(target, HostArray) and not target.bits.flags.c_contiguous:
                    copies += size
                if isinstance(array.file, MemorySource):  # which only its jobs keep
                    copies += size
                working = 2 * size if array.is_remote else 0
                if not is_unbroken(selection[-1]):  # the gaps may be decoded too
                    working += 2 * min(array.grid.chunk_bytes, CHUNK_BYTES)
            self.nbytes = max(self.nbytes, working)
        self.nbytes += copies
        if parts[0].target.device is not None:
            self.nbytes += cuda.pinned_bytes(total)

    def start(self) -> None:
        if (device := self._parts[0].target.device) is not None:
            targets: Any = [part.target for part in self._parts]
            self._pinned = Pinned(self._call.lane(device), targets)

    def run(self) -> None:
        if self.threaded:
            self._decode()

    def finish(self) -> None:
        if not self.threaded:
            self._decode()
        if self._pinned is not None:
            self._pinned.upload()
            self._pinned = None
        array = self._parts[0].array
        self._call.advance(self._done, max(len(self._parts), self._done // array.grid.chunk_bytes))

    def _decode(self) -> None:
        pieces, strided = [], []
        for number, (array, selection, target, _) in enumerate(self._parts):
            if isinstance(target, HostArray):
                out, zeroed = target.bits, target.zeroed
            else:
                assert self._pinned is not None
                out, zeroed = self._pinned.views[number], False
            if isinstance(array, Blosc2Array) and array.grid.linear and not out.flags.c_contiguous:
                strided.append((self._call.buffers.empty(out.shape, out.dtype), out))
                out, zeroed = strided[-1][0], False
            pieces.append((array, selection, out, zeroed))
        _read_together(pieces)
        for block, out in strided:
            _native.copy(block, out)


def _read_together(pieces: list[tuple[StoredArray, Selection, np.ndarray, bool]]) -> None:
    """In one native call, as far as that goes."""
    batch = []
    for array, selection, out, zeroed in pieces:
        task = array.task(selection, out, zeroed)
        if task is None:
            array.read(selection, out, zeroed)
        else:
            batch.append((task, array, selection, out))
    try:
        _native.decode_batch([each[0] for each in batch], stock.decompress_into)
        return
    except (_native.Damage, _native.NewerSubset):
        pass
    except OSError as error:
        if not error.errno:  # from a signal handler
            raise
    for _, array, selection, out in batch:  # each can name its damage, or has a way round it
        array.read(selection, out)
