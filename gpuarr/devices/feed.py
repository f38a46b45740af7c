"""Delivering a stream of batches to the host or, through a ring of pinned buffers, to a GPU.

`stage` runs on any thread. `send` and `receive` run on the consumer's, because CuPy hands freed
memory straight back to the stream that allocated it: only the consumer's stream knows whether
work on an earlier batch, at the same address, is still to come.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from gpuarr.devices import cuda, intake
from gpuarr.devices.host import HostArray
from gpuarr.devices.placement import Placement

_ALIGNMENT = 256
_PINNING_STEP = 1 << 20  # so that padded batches, whose sizes vary, seldom outgrow a buffer


@dataclass
class Parcel:
    """One batch on its way."""

    values: dict[Any, Any]
    nbytes: int = 0  # of host memory, roughly
    # The entries that are bound for the GPU, as views of `buffer`.
    staged: dict[Any, np.ndarray] = field(default_factory=dict)
    buffer: np.ndarray | None = None
    arrived: Any = None  # the event that follows the upload


class Feed:
    """Serves one pass within a `with` block, whose end waits for every copy."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._ring: deque[np.ndarray] = deque()  # buffers that no batch is using
        self._sent: deque[Parcel] = deque()
        self._stream: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self._stream is not None:
                with self._on_gpu():
                    self._drain()
        finally:
            self._sent.clear()
            self._ring.clear()

    @property
    def in_flight(self) -> int:
        return len(self._sent)

    def stage(self, batch: Mapping[Any, Any]) -> Parcel:
        """Host arrays are delivered. Lists, strings and whatever else pass as they are."""
        parcel, outbound = Parcel(dict(batch)), {}
        for name, value in batch.items():
            array = _host_array(value)
            if array is None:
                parcel.nbytes += sum(map(_size, value)) if isinstance(value, list) else 0
                continue
            parcel.nbytes += array.nbytes
            place = self._placement.for_dtype(array.dtype, among_others=True)
            if place.gpu is not None:
                outbound[name], parcel.values[name] = array, None
            elif place.framework:
                if not array.flags.writeable or min(array.strides, default=0) < 0:
                    array = array.copy()  # PyTorch takes neither
                parcel.values[name] = place.finish(array, array.dtype)
        if outbound:
            self._pin(parcel, outbound)
        return parcel

    def send(self, parcel: Parcel) -> None:
        """Start a staged batch's upload, into new memory."""
        self._sent.append(parcel)  # keeps both ends of the copies alive, whatever happens
        if not parcel.staged:
            return
        with self._on_gpu() as cupy:
            self._stream = self._stream or cupy.cuda.Stream(non_blocking=True)
            for name, array in parcel.staged.items():
                parcel.values[name] = self._placement.allocate(array.shape, array.dtype)[0]
            self._wait_for_caller()
            runtime = cupy.cuda.runtime
            for name, array in parcel.staged.items():
                if array.nbytes:
                    ends = parcel.values[name].data.ptr, array.ctypes.data
                    kind = runtime.memcpyHostToDevice
                    runtime.memcpyAsync(*ends, array.nbytes, kind, self._stream.ptr)
            parcel.arrived = self._stream.record(cuda.new_event())

    def receive(self) -> dict[Any, Any]:
        """The oldest batch sent. It is complete, so it can be used on any stream."""
        parcel = self._sent[0]
        if parcel.buffer is not None:
            with self._on_gpu():
                self._wait_for_upload(parcel.arrived)
            for name, array in parcel.staged.items():
                parcel.values[name] = self._placement.finish(parcel.values[name], array.dtype)
            self._ring.append(parcel.buffer)
        return self._sent.popleft().values

    # Each wait has a method of its own, so that a test can remove it and see the damage.
    def _wait_for_caller(self) -> None:
        cupy, torch = cuda.require_cupy(), sys.modules.get("torch")
        streams = {cupy.cuda.get_current_stream().ptr}
        if torch is not None and torch.cuda.is_initialized():
            streams.add(torch.cuda.current_stream(self._placement.gpu).cuda_stream)
        for stream in streams:
            event = cuda.new_event()
            cupy.cuda.runtime.eventRecord(event.ptr, stream)
            self._stream.wait_event(event)

    def _wait_for_upload(self, event: Any) -> None:
        event.synchronize()

    def _drain(self) -> None:
        self._stream.synchronize()

    def _on_gpu(self) -> contextlib.AbstractContextManager[Any]:
        assert self._placement.gpu is not None
        return cuda.on_device(self._placement.gpu)

    def _pin(self, parcel: Parcel, arrays: dict[Any, np.ndarray]) -> None:
        sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays.values()]
        parcel.buffer = self._take_buffer(sum(sizes))
        parcel.nbytes += len(parcel.buffer)
        start = 0
        for (name, array), size in zip(arrays.items(), sizes, strict=True):
            target = np.ndarray(array.shape, array.dtype, parcel.buffer, start)
            np.copyto(target, array)
            parcel.staged[name] = target
            start += size

    def _take_buffer(self, size: int) -> np.ndarray:
        with contextlib.suppress(IndexError):
            if len(buffer := self._ring.popleft()) >= size:
                return buffer
        # CuPy's pinned pool rounds up to a power of two in any case.
        size = 1 << (max(size, _PINNING_STEP) - 1).bit_length()
        with self._on_gpu() as cupy:
            return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)


def _host_array(value: Any) -> np.ndarray | None:
    if isinstance(value, np.ndarray):
        return value
    if hasattr(value, "__dlpack__") and isinstance(memory := intake.readable(value), HostArray):
        return memory.bits.view(memory.dtype)
    return None


def _size(value: Any) -> int:
    return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0)
