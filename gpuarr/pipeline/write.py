"""Saving: one stream of jobs for all of a call's arrays, and those of the CPU engine."""

import itertools
from collections.abc import Iterable, Iterator

from gpuarr import _native
from gpuarr.devices import cuda
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import LazyArray, Memory, nbytes_of
from gpuarr.devices.transfer import STAGING_BYTES
from gpuarr.engines.cpu import encoder
from gpuarr.formats.writing import ChunkSink
from gpuarr.layout.grid import Stack
from gpuarr.pipeline import engine_choice, gpu_write, sparse_bands
from gpuarr.pipeline.call import MOST_PIECES_IN_JOB, Call
from gpuarr.pipeline.fetching import Fetch
from gpuarr.pipeline.parts import Write, batched
from gpuarr.pipeline.scheduler import Job

BAND_BYTES = 44 << 20  # the most that is gathered at once, so that a few bands fit the budget
_MOST_ARRAYS_IN_JOB = 64

# Whether it is a band: chunks too thin for the source's memory order, and so gathered together.
_Part = tuple[Write, Stack, Memory, bool]


def write_all(writes: Iterable[Write], sink: ChunkSink, call: Call) -> None:
    """Encode every source into `sink`. When this returns, all of them have been read."""
    by_engine: dict[int | None, list[Write]] = {}
    for write in writes:
        engine_choice.check_codec(write.spec.compression.codec, call)
        if 0 not in write.source.shape:
            device = engine_choice.gpu_for(write.source, call)
            if device is not None and not gpu_write.takes(write, sink, call):
                device = None
            by_engine.setdefault(device, []).append(write)

    streams, left = [], list[Write]()
    for device, share in by_engine.items():
        on_gpu = None if device is None else gpu_write.jobs(share, device, sink, call)
        streams.append(on_gpu or _jobs(share, sink, call, left))
    call.run(itertools.chain(*streams))
    if left:
        call.run(_dense_jobs(left, sink, call))


def _jobs(writes: list[Write], sink: ChunkSink, call: Call, left: list[Write]) -> Iterator[Job]:
    dense = []
    for write in writes:
        if plan := sparse_bands.plan(write, call):
            for stack, _ in write.stacks(plan.axis, plan.height):
                yield sparse_bands.Encode(write, stack, plan.band_bytes, sink, call, left)
        else:
            dense.append(write)
    yield from _dense_jobs(dense, sink, call)


def _dense_jobs(writes: list[Write], sink: ChunkSink, call: Call) -> Iterator[Job]:
    in_place = all(type(write.source) is HostArray for write in writes)
    limit = call.job_bytes(sum(nbytes_of(write.source) for write in writes), 1 if in_place else 2)
    parts = (part for write in writes for part in _parts(write, limit))
    for batch, _ in batched(parts, limit, _MOST_ARRAYS_IN_JOB):
        yield _Encode(batch, sink, call)


def _parts(write: Write, limit: int) -> Iterator[tuple[_Part, int]]:
    grid, source = write.grid, write.source
    axis, needed = grid.stacking(source.grain if grid.count > 1 else None)
    room = BAND_BYTES if source.device is None else STAGING_BYTES
    height = min(limit // grid.chunk_bytes, MOST_PIECES_IN_JOB)
    height = max(1, height - height % needed, min(needed, room // grid.chunk_bytes))
    is_band = min(needed, height) > 1 and isinstance(source, HostArray)
    for stack, values in write.stacks(axis, height):
        yield (write, stack, values, is_band), len(stack.indices) * grid.chunk_bytes


class _Encode(Job):
    threaded = True

    def __init__(self, parts: list[_Part], sink: ChunkSink, call: Call) -> None:
        self._parts, self._sink, self._call = parts, sink, call
        self._framings: list[_native.Framing] = []
        self._out_bytes = self._scratch_bytes = pinned = copied = working = 0
        for (_, spec, _, _), stack, values, is_band in parts:
            self._framings.append(framing := sink.framing(spec))
            self._out_bytes += len(stack.indices) * (encoder.capacity(spec) + framing.room)
            self._scratch_bytes = max(self._scratch_bytes, spec.grid.chunk_bytes)
            working = max(working, encoder.working_bytes(spec))
            if isinstance(values, LazyArray):
                working = max(working, values.working_bytes)
            if is_band or type(values) is not HostArray:
                copied += nbytes_of(values) * (values.device is None)
                pinned += nbytes_of(values) * (not isinstance(values, HostArray | LazyArray))
        self.nbytes = self._out_bytes + max(self._scratch_bytes, working) + copied
        self.nbytes += cuda.pinned_bytes(pinned)

    def start(self) -> None:
        self._fetch = Fetch([part[2] for part in self._parts], self._call)

    def run(self) -> None:
        fetch, call = self._fetch, self._call
        fetch.wait()
        orders = [
            encoder.Order(write.spec, framing, stack, (fetch.values, fetch.gathered)[band](values))
            for (write, stack, values, band), framing in zip(
                self._parts, self._framings, strict=True
            )
        ]
        scratch, self._buffer = call.borrow(self._scratch_bytes), call.borrow(self._out_bytes)
        self._edges = [0, *encoder.encode(orders, scratch, self._buffer)]
        call.give_back(scratch)
        fetch.give_back_copies()

    def finish(self) -> None:
        data, first, done = self._buffer.data, 0, 0
        for write, stack, _, _ in self._parts:
            end = first + len(stack.indices)
            self._sink.write(write.spec, stack.indices, data, self._edges[first : end + 1])
            first, done = end, done + write.progress(stack)
        self._fetch.release()
        self._call.give_back(self._buffer)
        del self._buffer
        self._call.advance(done, first)
