"""Saving with the GPU engine. While one batch's kernels run, the batch before goes to the file."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from gpuarr._native import MAX_STREAM_BYTES
from gpuarr.devices import cuda
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.host import HostArray
from gpuarr.devices.lane import Download, Lane
from gpuarr.devices.memory import Memory, nbytes_of
from gpuarr.devices.transfer import STAGING_BYTES
from gpuarr.engines.cuda import encoder
from gpuarr.engines.cuda.batches import ALIGNMENT, JOB, RESULT, most_bytes, new_jobs
from gpuarr.errors import DeviceError
from gpuarr.formats.writing import ChunkSink
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import Shape, Stack, divide_up, patches, round_up
from gpuarr.pipeline import engine_choice
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.engine import Engine
from gpuarr.pipeline.engine_choice import Area
from gpuarr.pipeline.fetching import copy_to_host
from gpuarr.pipeline.parts import Write, grouped
from gpuarr.pipeline.sampling import Encoded, Trials
from gpuarr.scheduler import Job

Located = TypeVar("Located", HostArray, DeviceArray)

_BATCH_CHUNKS = 4096
_DOWNLOAD_BYTES = 8 << 20
_TABLE_BYTES = 256  # for each chunk: its job, its span, and aligning each area


class _Coding:
    """How one array's chunks use working memory. A staged chunk is copied there in C order."""

    def __init__(self, write: Write, sink: ChunkSink) -> None:
        spec, source = write.spec, write.source
        self.write, self.framing = write, sink.framing(spec)
        self.grid = write.grid
        compress = spec.compression.codec != "none"
        self.kind = kind = encoder.kind_of(spec.layout, most_bytes(self.grid), compress=compress)
        in_place = isinstance(source, DeviceArray) and self.grid.lies_in_place(source.strides)
        staged = spec.rounding is not None or not in_place
        self.staged_bytes = round_up(kind.most_bytes, ALIGNMENT) if staged else 0
        self.out_bytes = kind.max_stored_bytes + self.framing.room
        self.bytes_each = _TABLE_BYTES + self.staged_bytes + self.out_bytes + kind.scratch_bytes

    def fits(self, call: Call) -> bool:
        spec = self.write.spec
        is_raw_here = (
            spec.compression.codec == "auto" and spec.layout.block_bytes > MAX_STREAM_BYTES
        )
        if call.engine == "auto" and is_raw_here:
            return False
        return engine_choice.fits(spec.name, self.grid.chunk_bytes, self.bytes_each, call)


_Part = tuple[_Coding, Stack, Memory]


class GpuWriter(Engine[Write]):
    def __init__(self, sink: ChunkSink, call: Call, device: int) -> None:
        super().__init__(call)
        self._sink, self._device, self._trials = sink, device, Trials(call)

    def jobs(self, writes: list[Write]) -> Iterator[Job]:
        codings, areas = self._suitable(writes), list[Area]()
        if codings:
            least = max(coding.bytes_each for coding in codings)
            wanted = sum(coding.bytes_each * coding.grid.count for coding in codings)
            areas = engine_choice.reserve(self._device, least, wanted, self.call)
        taken = {id(coding.write) for coding in codings if areas}
        self.refused += [write for write in writes if id(write) not in taken]
        if not areas:
            return
        room, launched = min(len(area.addresses) for area in areas), deque[Iterator[Job]]()
        parts = (pair for pair in _parts(codings, room) if not self._hands_back(pair[0]))
        batches = grouped(parts, room, _BATCH_CHUNKS)
        for (batch, _), area in zip(batches, itertools.cycle(areas), strict=False):
            with cuda.traced("encode"):
                address, spans = _launch(batch, area, self.call)
            launched.append(self._deliveries(batch, area.lane, address, spans))
            if len(launched) == len(areas):  # the next batch needs the oldest one's area
                yield from launched.popleft()
        yield from itertools.chain(*launched)

    def _suitable(self, writes: list[Write]) -> list[_Coding]:
        call = self.call
        codings = [_Coding(w, self._sink) for w in writes if engine_choice.has_kernels(w.spec)]
        codings = [coding for coding in codings if coding.fits(call)]
        return codings if codings and engine_choice.kernels_are_ready(self._device, call) else []

    def _hands_back(self, part: _Part) -> bool:
        coding, stack, values = part
        if not self._trials.need_general(coding.write):
            return False
        self.refused.append(coding.write._replace(source=values, first_chunk=stack.indices.start))
        return True

    def _deliveries(
        self, parts: list[_Part], lane: Lane, address: int, download: Download
    ) -> Iterator[Job]:
        yield Job()  # lets earlier batches be written before the wait
        spans, encoded, end = iter(download.result().view(RESULT).tolist()), [], address
        for coding, stack, values in parts:
            sizes = list(itertools.islice(spans, len(stack.indices)))
            if not coding.framing.room < min(sizes) <= max(sizes) <= coding.out_bytes:
                problem = f"GPU {lane.device} made a chunk of impossible size"
                raise DeviceError(f'{problem}: use engine="cpu"')
            head = end + coding.framing.headroom
            encoded.append(Encoded(coding.write, values, sizes, head))
            end += sum(sizes)
        with cuda.traced("sample"):
            self._trials.sample(encoded, lane)
        sized = zip(parts, (each.sizes for each in encoded), strict=True)
        for is_refused, run in itertools.groupby(sized, lambda pair: self._hands_back(pair[0])):
            for some, nbytes in grouped(_encoded(run), _DOWNLOAD_BYTES, _BATCH_CHUNKS):
                if not is_refused:
                    place = range(address, address + nbytes)
                    yield _Deliver(some, lane, place, self._sink, self.call)
                address += nbytes


def _parts(codings: list[_Coding], room: int) -> Iterator[tuple[_Part, int]]:
    for coding in codings:
        source, cost = coding.write.source, max(coding.bytes_each, room // _BATCH_CHUNKS)
        height = room // cost
        if source.device is None:  # it comes through a pinned buffer
            height = min(height, max(1, STAGING_BYTES // coding.staged_bytes))
        axis, _ = coding.grid.stacking(source.read_unit if coding.staged_bytes else None)
        for stack, values in coding.write.stacks(axis, height):
            yield (coding, stack, values), len(stack.indices) * cost


def _launch(parts: list[_Part], place: Area, call: Call) -> tuple[int, Download]:
    """Queue a batch's work. Returns where its encoded chunks will lie, and their spans."""
    # The area holds the two tables, the encoded chunks, the staged ones, and scratch.
    lane, area = place
    count = sum(len(stack.indices) for _, stack, _ in parts)
    spans = area.start + count * JOB.itemsize
    encoded = spans + count * RESULT.itemsize
    out_bytes = sum(coding.out_bytes * len(stack.indices) for coding, stack, _ in parts)
    free, places = round_up(encoded + out_bytes, ALIGNMENT), []
    lane.follow(e for *_, values in parts if isinstance(values, DeviceArray) for e in values.ready)
    for coding, stack, values in parts:
        staged = range(free, free + len(stack.indices) * coding.staged_bytes)
        if staged:
            _stage(coding, values, staged, lane, call)
        places.append(staged.start)
        free = staged.stop
    table = _table(parts, places)
    lane.upload_copy(area.start, table)
    with cuda.on_device(lane.device):
        encoder.encode(table, area.start, spans, range(free, area.stop), encoded, lane.stream)
    return encoded, Download(lane, spans, count * RESULT.itemsize)


def _table(parts: list[_Part], places: list[int]) -> np.ndarray:
    """The batch's jobs. Within a stack, each column is a first value and a step."""
    counts = [len(stack.indices) for _, stack, _ in parts]
    table = new_jobs([coding.kind for coding, _, _ in parts], counts)
    firsts, steps, layers = [], [], []
    for (coding, stack, values), address in zip(parts, places, strict=True):
        grid, lead, pitch = coding.grid, coding.grid.lead_axis, coding.staged_bytes
        if not pitch:
            assert isinstance(values, DeviceArray)
            address, pitch = values.pointer, grid.chunks[stack.axis] * values.strides[stack.axis]
        left, framing = values.shape[lead] * grid.byte_strides[lead], coding.framing
        salt = coding.write.spec.salt
        firsts.append((address, stack.indices.start, left, salt, framing.headroom, framing.room))
        steps.append((pitch, stack.indices.step, -grid.chunk_bytes))
        layers.append(len(stack.indices) // divide_up(values.shape[lead], grid.chunks[lead]))
    numbers = np.arange(len(table)) - np.repeat(np.cumsum(counts) - counts, counts)
    columns = np.repeat(firsts, counts, axis=0).T
    depths = numbers // np.repeat(layers, counts)  # only the last along the lead axis is short
    columns[:3] += (numbers, numbers, depths) * np.repeat(steps, counts, axis=0).T
    columns[2] = np.minimum(columns[2], table["kind"]["most_bytes"])
    names = "data", "index", "size", "salt", "headroom", "framing_bytes"
    for name, column in zip(names, columns, strict=True):
        table[name] = column
    return table


def _stage(coding: _Coding, values: Memory, place: range, lane: Lane, call: Call) -> None:
    """Copy a stack's chunks to `place`, each in C order with zeros for padding, and round them."""
    grid = coding.grid
    padded = any(size % extent for size, extent in zip(values.shape, grid.chunks, strict=True))
    if isinstance(values, DeviceArray):
        if padded:
            lane.clear(place.start, len(place))
        for offset, strides, chunks in _by_chunk(values, coding):
            lane.reorder(chunks, replace(chunks, pointer=place.start + offset, strides=strides))
    else:
        if isinstance(values, HostArray):
            bits = values.bits
        else:
            bits = np.empty(values.shape, bits_dtype(values.dtype))
            copy_to_host(values, bits, call)
        host = HostArray(bits, values.dtype)
        buffer = lane.pin(len(place))
        if padded:
            buffer[:] = 0
        for offset, strides, part in _by_chunk(host, coding):
            copy_to_host(part, np.ndarray(part.shape, bits.dtype, buffer, offset, strides), call)
        lane.upload(place.start, buffer)
        lane.unpin_after_uploads(buffer)
    if rounding := coding.write.spec.rounding:
        with cuda.on_device(lane.device):
            encoder.round_floats(place.start, len(place), rounding, lane.stream)


def _by_chunk(values: Located, coding: _Coding) -> Iterator[tuple[int, Shape, Located]]:
    """Views of the full chunks and of the short ones, each with its staged place."""
    box = tuple(slice(0, size) for size in values.shape)
    views = patches(coding.grid, box, values.strides, coding.staged_bytes)
    for shape, (offset, strides), (place, pitches) in views:
        yield place, pitches, values.restride(offset, shape, strides)


class _Chunks(NamedTuple):
    """Some of a stack's chunks, in the output."""

    coding: _Coding
    indices: range
    sizes: list[int]
    progress: int


def _encoded(parts: Iterable[tuple[_Part, list[int]]]) -> Iterator[tuple[_Chunks, int]]:
    for (coding, stack, values), own in parts:
        first = 0
        for some, nbytes in grouped(zip(own, own, strict=True), _DOWNLOAD_BYTES, len(own)):
            end = first + len(some)
            progress = nbytes_of(values) if end == len(own) else 0
            yield _Chunks(coding, stack.indices[first:end], some, progress), nbytes
            first = end


class _Deliver(Job):
    """One download, whose chunks get their framing in the gaps that the kernels left."""

    threaded = True

    def __init__(
        self, encoded: list[_Chunks], lane: Lane, place: range, sink: ChunkSink, call: Call
    ) -> None:
        self._lane, self._place, self._sink, self._call = lane, place, sink, call
        self.nbytes, end = cuda.pinned_bytes(len(place)), 0
        self._edges: list[tuple[_Chunks, list[int]]] = []
        for chunks in encoded:
            self._edges.append((chunks, list(itertools.accumulate(chunks.sizes, initial=end))))
            end += sum(chunks.sizes)

    def start(self) -> None:
        self._download = Download(self._lane, self._place.start, len(self._place))

    def run(self) -> None:
        self._buffer = self._download.result()
        for chunks, edges in self._edges:
            chunks.coding.framing.wrap(self._buffer, edges)

    def finish(self) -> None:
        with cuda.traced("write"):
            for chunks, edges in self._edges:
                self._sink.write(chunks.coding.write.spec, chunks.indices, self._buffer.data, edges)
        del self._buffer
        done = sum(chunks.progress for chunks, _ in self._edges)
        self._call.advance(done, sum(len(chunks.sizes) for chunks, _ in self._edges))
