"""Loading with the GPU engine: stored bytes go up to the GPU, and are decoded there."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from gpuarr.devices import cuda
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.lane import Download, Lane
from gpuarr.devices.memory import Addressable, nbytes_of
from gpuarr.engines.cuda import decoder
from gpuarr.engines.cuda.batches import ALIGNMENT, RESULT, Kind, most_bytes, new_jobs
from gpuarr.engines.spec import ArraySpec, shared
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.own_arrays import Blosc2Array
from gpuarr.layout.grid import (
    CHUNK_BYTES,
    Box,
    Grid,
    Shape,
    c_strides,
    divide_up,
    patches,
    round_up,
)
from gpuarr.layout.selection import Pieces, Selection, as_array, is_unbroken
from gpuarr.pipeline import engine_choice, sampling
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.engine import Engine
from gpuarr.pipeline.engine_choice import Area
from gpuarr.pipeline.parts import Read, grouped
from gpuarr.scheduler import Job, Work
from gpuarr.storage.source import GAP_BYTES, Coalesced

_BATCH_CHUNKS = 4096
_ZERO = np.zeros(1, np.int64)
_READ_BYTES = 8 << 20  # by one thread, and then uploaded
_TABLE_BYTES = 256  # for each chunk: its job, its status, and aligning each area


class _Stack(NamedTuple):
    """Part of a read, in a box of chunks."""

    read: Read  # not of a shard, so that what is left to the CPU keeps no file open
    array: Blosc2Array
    selection: Selection  # of `array`
    indices: np.ndarray
    offsets: np.ndarray  # of each chunk once decoded, from the first
    sizes: np.ndarray  # how much of each is decoded
    # From among the decoded chunks to the target. There are none if those are the target.
    moves: list[tuple[DeviceArray, DeviceArray]]


class GpuReader(Engine[Read]):
    def __init__(self, call: Call, device: int) -> None:
        super().__init__(call)
        self._device = device
        self._verdicts: deque[tuple[list[_Stack], Download]] = deque()

    def jobs(self, reads: list[Read]) -> Iterator[Job]:
        costs = [self._bytes_each(read.array, read.selection) for read in reads]
        areas: list[Area] = []
        if any(costs) and engine_choice.kernels_are_ready(self._device, self.call):
            wanted = sum(
                each * _chunk_count(read.array, read.selection)
                for read, each in zip(reads, costs, strict=True)
            )
            areas = engine_choice.reserve(self._device, max(costs), wanted, self.call)
        room = min((len(area.addresses) for area in areas), default=0)
        stacks = (s for pair in zip(reads, costs, strict=True) for s in self._stacks(*pair, room))
        turns = itertools.cycle(areas)
        for batch, _ in grouped(stacks, room, _BATCH_CHUNKS, lambda stack: stack.array.file):
            yield from self._batch_jobs(batch, next(turns))

    def settle(self) -> None:
        self._collect(0)

    def _batch_jobs(self, batch: list[_Stack], area: Area) -> Iterator[Job]:
        """The area holds stored bytes, the table, statuses, decoded chunks, and scratch."""
        kinds = [_kind(stack.array.spec) for stack in batch]
        table, end = new_jobs(kinds, [len(stack.indices) for stack in batch]), area.addresses.start
        starts, spans = np.concatenate([_stored(stack) for stack in batch], axis=1)
        # The kernels refuse a chunk that is cut short, or empty.
        table["stored_bytes"] = spans = np.minimum(spans, table["kind"]["max_stored_bytes"])
        for rows, _ in grouped(enumerate((spans + GAP_BYTES).tolist()), _READ_BYTES, math.inf):
            reads = Coalesced(starts[rows], spans[rows])
            table["stored"][rows] = end + reads.places
            yield _Upload(batch[0].array, reads, area.lane, end)
            end += reads.nbytes
        rest = Area(area.lane, range(round_up(end, ALIGNMENT), area.addresses.stop))
        yield Work(functools.partial(self._decode, batch, table, rest), threaded=False)

    def _bytes_each(self, array: StoredArray, selection: Selection) -> int:
        """The working memory for a chunk, or 0 if this is for the CPU."""
        chunk_bytes = array.grid.chunk_bytes
        is_boxed = all(isinstance(axis, range) or is_unbroken(axis) for axis in selection)
        if not (is_boxed and engine_choice.may_decode(array)):
            return 0
        if self.call.engine == "auto" and not _gains(array, selection):
            return 0
        if not isinstance(array, Blosc2Array):  # a guess: shards are opened as they are reached
            return min(engine_choice.DEVICE_BUDGET, 8 * max(CHUNK_BYTES, chunk_bytes))
        kind = _kind(array.spec)
        each = _TABLE_BYTES + GAP_BYTES + kind.max_stored_bytes + kind.most_bytes
        each += kind.scratch_bytes
        return each if engine_choice.fits(array.name, chunk_bytes, each, self.call) else 0

    def _stacks(self, whole: Read, each: int, room: int) -> Iterator[tuple[_Stack, int]]:
        if not 0 < each <= room:
            self.refused.append(whole)
            return
        for array, selection, place in whole.array.split(whole.selection):
            read = whole
            if place is not None:
                read, each = _part(whole, place), self._bytes_each(array, selection)
            if not 0 < each <= room:
                self.refused.append(read)
                continue
            assert isinstance(array, Blosc2Array)
            cost = max(each, room // _BATCH_CHUNKS)
            if _is_one_chunk_in_place(array, read.target):  # of which there may be thousands
                size = np.array([array.raw_bytes])
                yield _Stack(read, array, selection, _ZERO, _ZERO, size, []), cost
                continue
            unit = _stack_shape(array.grid, selection, read.target.strides, room // cost)
            for part, box in Pieces(selection, unit).cut(1):
                stack, places = _stack(_part(read, box), array, part)
                yield stack, cost * places

    def _decode(self, batch: list[_Stack], table: np.ndarray, area: Area) -> None:
        lane, jobs = area.lane, area.addresses.start
        statuses, bases, moves = jobs + table.nbytes, [], []
        free = round_up(statuses + len(table) * RESULT.itemsize, ALIGNMENT)
        targets = [cast(DeviceArray, stack.read.target) for stack in batch]
        for target, (*_, offsets, sizes, own) in zip(targets, batch, strict=True):
            bases.append(free if own else target.pointer)
            if own:
                moves += [(replace(view, pointer=free + view.pointer), to) for view, to in own]
                free += round_up(int(offsets[-1] + sizes[-1]), ALIGNMENT)
        counts = [len(stack.indices) for stack in batch]
        table["data"] = np.repeat(bases, counts) + np.concatenate([s.offsets for s in batch])
        table["index"] = np.concatenate([stack.indices for stack in batch])
        table["size"] = np.concatenate([stack.sizes for stack in batch])
        table["salt"] = np.concatenate([_salts(stack) for stack in batch])
        table["verify"] = np.repeat([stack.array.verify for stack in batch], counts)
        with cuda.traced("decode"), cuda.on_device(lane.device):
            lane.follow(event for target in targets for event in target.ready)
            lane.upload_copy(jobs, table)
            decoder.decode(table, jobs, statuses, range(free, area.addresses.stop), lane.stream)
            for view, target in moves:
                lane.reorder(view, target)
        self._verdicts.append((batch, Download(lane, statuses, len(table) * RESULT.itemsize)))
        self._collect(1)

    def _collect(self, pending: int) -> None:
        """Count what earlier batches decoded, and leave the chunks that they refused."""
        while len(self._verdicts) > pending:
            batch, download = self._verdicts.popleft()
            statuses, done = iter(download.result().view(RESULT).tolist()), 0
            for read, array, selection, indices, *_ in batch:
                done += nbytes_of(read.target) * read.counted
                if any(refused := list(itertools.islice(statuses, len(indices)))):
                    chunks = Pieces(selection, array.grid.chunks).cut(1)
                    for _, box in itertools.compress(chunks, refused):
                        self.refused.append(left := _part(read, box))
                        done -= nbytes_of(left.target) * read.counted
            self.call.advance(done)


def _gains(array: StoredArray, selection: Selection) -> bool:
    """The GPU reads whole chunks, and what it refuses is read again. The CPU reads only blocks."""
    if array.is_remote:  # the network is slower than either engine
        return False
    if not isinstance(array, Blosc2Array):  # each of its shards is asked
        return True
    wanted = math.prod(map(len, selection)) * array.dtype.itemsize
    touched = min(_chunk_count(array, selection) * array.grid.chunk_bytes, array.raw_bytes)
    return 2 * wanted >= touched and sampling.is_for_kernels(array, selection)


def _chunk_count(array: StoredArray, selection: Selection) -> int:
    return 1 if array.grid.count == 1 else Pieces(selection, array.grid.chunks).chunk_count


def _is_one_chunk_in_place(array: Blosc2Array, target: Addressable) -> bool:
    grid = array.grid
    is_whole = grid.count == 1 and target.shape == grid.shape
    return is_whole and grid.linear and target.strides == c_strides(grid.shape, grid.item_bytes)


@shared
def _kind(spec: ArraySpec) -> Kind:
    return decoder.kind_of(spec.layout, most_bytes(spec.grid))


def _salts(stack: _Stack) -> np.ndarray:
    salts, indices = stack.array.index.salts, stack.indices
    return np.full(len(indices), stack.array.spec.salt) if salts is None else salts[indices]


def _part(read: Read, box: Box) -> Read:
    selection = tuple(axis[span] for axis, span in zip(read.selection, box, strict=True))
    return Read(read.array, selection, read.target[box], read.counted)


def _stack_shape(grid: Grid, selection: Selection, strides: Shape, most_chunks: int) -> Shape:
    """It grows along the target's fastest axes first, so that it fills whole cache lines."""
    extents = list(grid.chunks)
    rank = len(extents) if all(map(is_unbroken, selection)) else grid.lead_axis + 1
    for axis in sorted(range(rank), key=lambda axis: abs(strides[axis])):
        extents[axis] *= (count := min(most_chunks, grid.counts[axis]))
        most_chunks //= count
    return tuple(extents)


def _stack(read: Read, array: Blosc2Array, selection: Selection) -> tuple[_Stack, int]:
    """With the chunks that it takes room for, which include those that a long step skips."""
    target, grid, lead = read.target, array.grid, array.grid.lead_axis
    assert isinstance(target, DeviceArray)
    if not grid.linear and Pieces(selection[lead + 1 :], grid.chunks[lead + 1 :]).chunk_count > 1:
        return _box_stack(read, array, selection)
    inner, extent, along = selection[lead:], grid.chunks[lead], selection[lead]
    firsts = (0,) * lead + tuple(int(positions[0]) for positions in inner)
    steps = [int(positions[1] - positions[0]) if len(positions) > 1 else 1 for positions in inner]
    numbers = np.arange(along[0] // extent, along[-1] // extent + 1)
    if steps[0] > extent:
        numbers = as_array(along) // extent
    sizes = np.minimum(along[-1] + 1 - numbers * extent, extent) * grid.byte_strides[lead]
    numbers -= numbers[0]

    # Before the lead axis a chunk is one position thick, so decoded ones can lie at any pitch.
    counts = (*target.shape[:lead], int(numbers[-1]) + 1)
    pitches, within = c_strides(counts, grid.chunk_bytes), grid.byte_strides[lead:]
    strides = (*pitches[:lead], *(step * size for step, size in zip(steps, within, strict=True)))
    offset = int(np.dot(np.mod(firsts, grid.chunks), grid.byte_strides))
    moves = [(replace(target, pointer=offset, strides=strides), target)]
    sides = zip(target.shape[lead:], target.strides[lead:], within, steps, strict=True)
    is_whole = not offset and target.shape[lead + 1 :] == grid.chunks[lead + 1 :]
    if is_whole and all(n == 1 or (stride, step) == (size, 1) for n, stride, size, step in sides):
        moves, pitches = [], (*target.strides[:lead], grid.chunk_bytes)
    indices = _sums([*map(as_array, selection[:lead]), numbers], grid.index_strides[: lead + 1])
    offsets = _sums([*map(np.arange, counts[:lead]), numbers], pitches)
    indices, sizes = indices + grid.index_of(firsts), np.resize(sizes, len(indices))
    return _Stack(read, array, selection, indices, offsets, sizes, moves), math.prod(counts)


def _box_stack(read: Read, array: Blosc2Array, selection: Selection) -> tuple[_Stack, int]:
    """The same for an unbroken selection whose chunks also lie side by side."""
    target, grid, lead = read.target, array.grid, array.grid.lead_axis
    assert isinstance(target, DeviceArray)
    box = tuple(slice(int(positions[0]), int(positions[-1]) + 1) for positions in selection)
    sides = zip(box, grid.chunks, strict=True)
    numbers = [np.arange(side.start // n, divide_up(side.stop, n)) for side, n in sides]
    indices, extent = _sums(numbers, grid.index_strides), grid.chunks[lead]
    starts = indices // grid.index_strides[lead] % grid.counts[lead] * extent
    sizes = np.minimum(box[lead].stop - starts, extent) * grid.byte_strides[lead]
    moves = []
    for patch in patches(grid, box, target.strides, grid.chunk_bytes):
        shape, (offset, strides), (place, pitches) = patch
        view = replace(target, pointer=place, shape=shape, strides=pitches)
        moves.append((view, target.restride(offset, shape, strides)))
    offsets = np.arange(len(indices)) * grid.chunk_bytes
    return _Stack(read, array, selection, indices, offsets, sizes, moves), len(indices)


def _sums(positions: Iterable[np.ndarray], strides: Shape) -> np.ndarray:
    """For every combination of positions, in C order."""
    terms = (axis * stride for axis, stride in zip(positions, strides, strict=True))
    return functools.reduce(np.add.outer, terms).ravel()


def _stored(stack: _Stack) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's address and span."""
    array, indices = stack.array, stack.indices
    return np.maximum(array.addresses[indices], 0), array.spans[indices] * array.stays_put(indices)


class _Upload(Job):
    threaded = True

    def __init__(self, array: Blosc2Array, reads: Coalesced, lane: Lane, address: int) -> None:
        self._array, self._reads, self._lane, self._address = array, reads, lane, address
        self.nbytes = cuda.pinned_bytes(reads.nbytes)

    def start(self) -> None:
        self._buffer = self._lane.pin(self._reads.nbytes)

    def run(self) -> None:
        with cuda.traced("read"), self._array.naming_damage():
            filled, places = self._reads.read(self._array.file, self._buffer), self._reads.places
        if filled < len(self._buffer):  # no chunk looks like zeros, even with verify=False
            self._buffer[places[places <= filled].max() :] = 0

    def finish(self) -> None:
        self._lane.upload(self._address, self._buffer)
        self._lane.unpin_after_uploads(self._buffer)
        del self._buffer
