"""Streams and buffers that keep several batches of stored chunks on their way into GPU memory."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from gpuarr._native import ChunkLayout
from gpuarr.codecs.cuda import decoder
from gpuarr.devices import cuda
from gpuarr.devices.cuda import DeviceArray, DeviceMemoryError
from gpuarr.layout.grid import Shape, divide_up
from gpuarr.layout.sizes import format_bytes

# With the CPU path's packing buffer, which may follow, this stays under 512 MiB.
_DEVICE_BUDGET = 384 << 20
_MOST_LANES = 6
_MOST_CHUNKS_IN_BATCH = 1024
_SPARSE_SHARE = 8  # pinning is slow, so sparse data gets a buffer this many times smaller


@dataclass(frozen=True)
class LanePlan:
    """How much is in flight. A `staged` chunk is decoded beside its target, then copied there."""

    layout: ChunkLayout
    staged: bool
    lanes: int = 1
    batch_chunks: int = 1

    @classmethod
    def fitting(cls, layout: ChunkLayout, staged: bool, chunks: int) -> Self | None:
        """None if even one chunk is beyond the memory budget."""
        affordable = _DEVICE_BUDGET // cls(layout, staged).lane_bytes
        if not affordable:
            return None
        lanes = min(_MOST_LANES, affordable, chunks)
        batch_chunks = min(affordable // lanes, divide_up(chunks, lanes), _MOST_CHUNKS_IN_BATCH)
        return cls(layout, staged, lanes, batch_chunks)

    def halved(self) -> Self | None:
        if self.batch_chunks > 1:
            return replace(self, batch_chunks=self.batch_chunks // 2)
        return replace(self, lanes=self.lanes // 2) if self.lanes > 1 else None

    @property
    def stored_room(self) -> int:
        """For one chunk."""
        return decoder.max_stored_bytes(self.layout)

    @property
    def decoded_room(self) -> int:
        return decoder.aligned(self.layout.strips * self.layout.strip_bytes)

    @property
    def areas(self) -> tuple[int, int, int, int]:
        """The sizes of a lane's input, statuses, scratch and staging area."""
        chunks = self.batch_chunks
        return (
            decoder.aligned(chunks * (decoder.JOB.itemsize + self.stored_room)),
            decoder.aligned(chunks * decoder.STATUS.itemsize),
            decoder.scratch_bytes(self.layout, chunks),
            chunks * self.decoded_room * self.staged,
        )

    @property
    def lane_bytes(self) -> int:
        return sum(self.areas)


class ChunkOrder(NamedTuple):
    """Some of a chunk's elements, and their place in the target."""

    number: int  # of the chunk in its array
    stored_bytes: int
    offset: int  # of the first element in the decoded chunk
    strides: Shape  # in the decoded chunk
    place: DeviceArray

    @property
    def decoded_bytes(self) -> int:
        """Up to the end of the last element."""
        return self.offset + _extent(self.place.shape, self.strides, self.place.dtype.itemsize)[1]


class DecodeLanes:
    """Fills one array within a `with` block, whose end waits for all queued work.

    A lane has a stream and buffers, and holds one batch at a time. For each batch, one thread
    fills the `buffers`, calls `submit`, and later `collect`. On a nearly full GPU, entering the
    block shrinks `plan`.
    """

    def __init__(self, plan: LanePlan, salt: int, verify: bool, target: DeviceArray) -> None:
        self.plan, self._salt, self._verify, self._target = plan, salt, verify, target
        self._streams: list[Any] = []
        self._areas: list[list[Any]] = []
        self._pinned: dict[int, np.ndarray] = {}
        self._statuses: list[np.ndarray] = []
        self._finished: dict[int, tuple[Any, int]] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure, cuda.on_device(self._target.device) as cupy:
            on_failure.push(self)
            self._decoder = decoder.Decoder(self.plan.layout, self._salt, self._verify)
            # From the caller's stream, where CuPy's pool can hand it out again afterwards.
            memory = self._allocate(cupy)
            ready = (*self._target.ready, *DeviceArray.of(memory).ready)
            edges = np.cumsum([0, *self.plan.areas]).tolist()
            for lane in memory:
                self._areas.append([lane[edges[i] : edges[i + 1]] for i in range(4)])
                self._statuses.append(_pinned(cupy, edges[2] - edges[1]).view(decoder.STATUS))
                self._streams.append(cupy.cuda.Stream(non_blocking=True))
                self._wait_for_caller(self._streams[-1], ready)
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.ExitStack() as cleanup:
            for held in (self._streams, self._areas, self._pinned, self._statuses):
                cleanup.callback(held.clear)
            cleanup.enter_context(cuda.on_device(self._target.device))
            for stream in self._streams:
                cleanup.callback(self._drain, stream)

    def buffers(self, lane: int, sizes: Sequence[int]) -> list[np.ndarray]:
        """Pinned memory for the stored bytes of a batch's chunks."""
        starts, room = _starts(sizes), self.plan.areas[0]
        if starts[-1] > len(self._pinned.get(lane, ())):
            small = room // _SPARSE_SHARE
            with cuda.on_device(self._target.device) as cupy:
                self._pinned[lane] = _pinned(cupy, small if starts[-1] <= small else room)
        pinned = self._pinned[lane]
        return [pinned[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    def submit(self, lane: int, orders: Sequence[ChunkOrder]) -> None:
        """Queue the upload and the decoding of the chunks in the lane's `buffers`."""
        plan, pinned, stream = self.plan, self._pinned[lane], self._streams[lane]
        incoming, statuses, scratch, staging = self._areas[lane]
        starts = _starts([order.stored_bytes for order in orders])
        if plan.staged:
            out, targets = staging, [i * plan.decoded_room for i in range(len(orders))]
        else:
            out = _span(self._target)
            targets = [order.place.pointer - out.data.ptr for order in orders]
        pinned[: starts[0]].view(decoder.JOB)[:] = [
            (order.number, start, target, order.stored_bytes, order.decoded_bytes)
            for order, start, target in zip(orders, starts, targets, strict=False)
        ]
        verdicts = self._statuses[lane][: len(orders)]
        verdicts[:] = decoder.Fault.NOT_COVERED  # until the device says otherwise

        with cuda.on_device(self._target.device), stream:
            incoming.data.copy_from_host_async(pinned.ctypes.data, starts[-1], stream)
            self._decoder.decode(incoming[: starts[0]], incoming, out, statuses, scratch, stream)
            if plan.staged:
                for order, target in zip(orders, targets, strict=True):
                    _copy_to_place(staging.data.ptr + target, order)
            statuses.data.copy_to_host_async(verdicts.ctypes.data, verdicts.nbytes, stream)
            self._finished[lane] = stream.record(cuda.new_event()), len(orders)

    def collect(self, lane: int) -> list[bool]:
        """Wait for the lane's batch, if any, and tell which of its chunks are in place."""
        if lane not in self._finished:
            return []
        event, chunks = self._finished.pop(lane)
        with cuda.on_device(self._target.device):
            self._wait_for_batch(event)
        return (self._statuses[lane][:chunks] == 0).tolist()

    # Each wait has a method of its own, so that a test can remove it and see the damage.
    def _wait_for_caller(self, stream: Any, events: Sequence[Any]) -> None:
        for event in events:
            stream.wait_event(event)

    def _wait_for_batch(self, event: Any) -> None:
        event.synchronize()

    def _drain(self, stream: Any) -> None:
        stream.synchronize()

    def _allocate(self, cupy: Any) -> Any:
        while True:
            with contextlib.suppress(MemoryError):
                return cupy.empty((self.plan.lanes, self.plan.lane_bytes), np.uint8)
            if not (smaller := self.plan.halved()):
                raise DeviceMemoryError(
                    f'engine="gpu" needs {format_bytes(self.plan.lane_bytes)} of working memory '
                    f'on GPU {self._target.device}. Free some, or use engine="cpu".'
                )
            self.plan = smaller


def _pinned(cupy: Any, size: int) -> np.ndarray:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)


def _starts(sizes: Sequence[int]) -> list[int]:
    """A lane's input is the table of jobs and then the chunks. The last entry is its end."""
    return np.cumsum([len(sizes) * decoder.JOB.itemsize, *sizes]).tolist()


def _extent(shape: Shape, strides: Shape, item_bytes: int) -> tuple[int, int]:
    """The lowest offset that a view uses, and the end of the highest."""
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + item_bytes


def _span(array: DeviceArray) -> Any:
    """A CuPy view of every byte from the array's lowest to its highest."""
    low, end = _extent(array.shape, array.strides, array.dtype.itemsize)
    with cuda.on_device(array.device) as cupy:
        memory = cupy.cuda.UnownedMemory(array.pointer + low, end - low, array.owner, array.device)
        return cupy.ndarray(end - low, np.uint8, cupy.cuda.MemoryPointer(memory, 0))


def _words(array: DeviceArray, word: int) -> Any:
    """A CuPy view in unsigned integers of `word` bytes, with one more axis within each item."""
    lowest = _span(array).data
    shape, strides = (*array.shape, array.dtype.itemsize // word), (*array.strides, word)
    first = lowest + (array.pointer - lowest.ptr)
    return cuda.require_cupy().ndarray(shape, f"u{word}", first, strides)


def _copy_to_place(decoded: int, order: ChunkOrder) -> None:
    place = order.place
    source = place.restride(decoded + order.offset - place.pointer, place.shape, order.strides)
    word = math.gcd(8, place.dtype.itemsize, place.pointer, *place.strides)
    cuda.require_cupy().copyto(_words(place, word), _words(source, word))
