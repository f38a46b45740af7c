"""Saving: one stream of jobs for all of a call's arrays, and those of the CPU engine."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from gpuarr import _native
from gpuarr.devices import cuda
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import LazyArray, Memory, nbytes_of
from gpuarr.devices.transfer import STAGING_BYTES
from gpuarr.engines.cpu import encoder
from gpuarr.formats.writing import ChunkSink
from gpuarr.layout.grid import Grid, Shape, Stack, divide_up
from gpuarr.pipeline import engine_choice, sparse_bands
from gpuarr.pipeline.call import MOST_PIECES_IN_JOB, Call
from gpuarr.pipeline.engine import Dispatch, Engine
from gpuarr.pipeline.fetching import Fetch
from gpuarr.pipeline.gpu_write import GpuWriter
from gpuarr.pipeline.parts import Write, grouped
from gpuarr.scheduler import Job

BAND_BYTES = 44 << 20  # the most that is gathered at once, so that a few bands fit the budget
_MOST_ARRAYS_IN_JOB = 64


class _Part(NamedTuple):
    write: Write
    stack: Stack
    values: Memory
    is_band: bool  # its chunks are too thin for the source's memory order, so gathered together
    framing: _native.Framing
    out_bytes: int
    scratch_bytes: int  # none if its chunks are encoded where they lie
    working_bytes: int


def write_all(writes: Iterable[Write], sink: ChunkSink, call: Call) -> None:
    """Encode every source into `sink`. When this returns, all of them have been read."""
    writes = list(writes)
    for write in writes:
        engine_choice.check_codec(write.spec.compression.codec, call)
    dispatch = Dispatch(CpuWriter(sink, call), partial(GpuWriter, sink, call))
    call.run(dispatch.jobs([write for write in writes if 0 not in write.source.shape]))
    dispatch.complete()


class CpuWriter(Engine[Write]):
    """It refuses only the parts of a sparse band that turn out dense, and takes those next."""

    def __init__(self, sink: ChunkSink, call: Call) -> None:
        super().__init__(call)
        self._sink, self._tries_bands = sink, True

    def jobs(self, writes: list[Write]) -> Iterator[Job]:
        sink, call, dense = self._sink, self.call, []
        for write in writes:
            plan = sparse_bands.plan(write, call) if self._tries_bands else None
            if plan is None:
                dense.append(write)
                continue
            for stack, _ in write.stacks(plan.axis, plan.height):
                yield sparse_bands.Encode(write, stack, plan.band_bytes, sink, call, self.refused)
        self._tries_bands = False
        yield from _dense_jobs(dense, sink, call)


def _dense_jobs(writes: list[Write], sink: ChunkSink, call: Call) -> Iterator[Job]:
    total, unit = sum(nbytes_of(write.source) for write in writes), None
    if on_host := all(type(write.source) is HostArray for write in writes):
        unit = min((write.spec.grid.chunk_bytes for write in writes), default=None)
    is_slow = any(write.spec.compression.level is not None for write in writes)
    limit = call.job_bytes(total, 1 if on_host else 2, is_slow, unit)
    for batch, _ in grouped(_parts(writes, limit, sink), limit, _MOST_ARRAYS_IN_JOB):
        yield _Encode(batch, sink, call)


def _parts(writes: list[Write], limit: int, sink: ChunkSink) -> Iterator[tuple[_Part, int]]:
    for write in writes:
        grid, source, spec = write.grid, write.source, write.spec
        axis, needed = grid.stacking(source.read_unit if grid.count > 1 else None)
        room = BAND_BYTES if source.device is None else STAGING_BYTES
        if isinstance(source, LazyArray):
            needed = _whole_layers(grid, axis, source.read_unit) or needed
        height = min(limit // grid.chunk_bytes, MOST_PIECES_IN_JOB)
        height = max(1, height - height % needed, min(needed, room // grid.chunk_bytes))
        is_band = min(needed, height) > 1 and isinstance(source, HostArray)
        framing, working = sink.framing(spec), encoder.working_bytes(spec)
        capacity = encoder.capacity(spec) + framing.room
        if isinstance(source, LazyArray):
            working = max(working, source.working_bytes)
        in_place = type(source) is HostArray and grid.lies_in_place(source.strides)
        scratch = 0 if in_place and not spec.rounding else grid.chunk_bytes
        for stack, values in write.stacks(axis, height):
            count = len(stack.indices)
            part = _Part(write, stack, values, is_band, framing, count * capacity, scratch, working)
            yield part, count * grid.chunk_bytes


def _whole_layers(grid: Grid, axis: int, read_unit: Shape | None) -> int | None:
    """How many boxes to take together, so that a source on disk is read once and in order."""
    lead = grid.lead_axis
    is_across = axis > lead and grid.index_strides[axis] == 1
    if not is_across or grid.layer_count * grid.chunk_bytes > BAND_BYTES:
        return None
    depth = min(read_unit[lead], grid.shape[lead]) if read_unit else 1
    return divide_up(depth, grid.chunks[lead]) * grid.layer_count


class _Encode(Job):
    threaded = True

    def __init__(self, parts: list[_Part], sink: ChunkSink, call: Call) -> None:
        self._parts, self._sink, self._call = parts, sink, call
        self._copied: list[Memory] = []
        self._out_bytes = self._scratch_bytes = pinned = working = 0
        for part in parts:
            self._out_bytes += part.out_bytes
            self._scratch_bytes = max(self._scratch_bytes, part.scratch_bytes)
            working = max(working, part.working_bytes)
            if part.is_band or type(part.values) is not HostArray:
                self._copied.append(part.values)
                if part.values.device is None:
                    self.nbytes += nbytes_of(part.values)
                if not isinstance(part.values, HostArray | LazyArray):
                    pinned += nbytes_of(part.values)
        self.nbytes += self._out_bytes + max(self._scratch_bytes, working)
        self.nbytes += cuda.pinned_bytes(pinned)
        self.is_quick = not self._copied

    def start(self) -> None:
        self._fetch = Fetch(self._copied, self._call) if self._copied else None

    def run(self) -> None:
        if (fetch := self._fetch) is not None:
            fetch.wait()
        orders: list[encoder.Order] = []
        for write, stack, values, is_band, framing, *_ in self._parts:
            if type(values) is HostArray and not is_band:
                bits = values.bits
            else:
                assert fetch is not None
                bits = fetch.gathered(values) if is_band else fetch.values(values)
            orders.append((write.spec, framing, stack, bits))
        scratch = self._call.buffers.empty(self._scratch_bytes)
        self._buffer = self._call.buffers.empty(self._out_bytes)
        self._edges = [0, *encoder.encode(orders, scratch, self._buffer)]

    def finish(self) -> None:
        data, first, done = self._buffer.data, 0, 0
        for write, stack, values, *_ in self._parts:
            end = first + len(stack.indices)
            self._sink.write(write.spec, stack.indices, data, self._edges[first : end + 1])
            first, done = end, done + nbytes_of(values)
        if self._fetch is not None:
            self._fetch.release()
        del self._buffer
        self._call.advance(done, first)
