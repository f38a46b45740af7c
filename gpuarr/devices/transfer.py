"""Moving slabs between a GPU and a ring of pinned host buffers, on a stream of our own."""

import contextlib
import math
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpuarr import interrupts
from gpuarr.devices import cuda
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.packing import Axis, Packing, plan_packing
from gpuarr.layout.grid import Box, c_strides

# Past these, the copy engine is slow enough that packing with a kernel first is worth compiling it.
_MOST_COPIES = 64
_MOST_NARROW_ROWS = 4096
_NARROW_BYTES = 16


class Transfer:
    """Serves one array within a `with` block, whose end waits for every copy.

    The caller numbers the slots, and reuses one only after it is done with that slot's last slab.
    """

    def __init__(self, array: DeviceArray, slab_bytes: int) -> None:
        self._array = array
        self._slab_bytes = slab_bytes
        self._buffers: dict[int, np.ndarray] = {}
        self._uploads: dict[int, Any] = {}
        self._packed: Any = None
        self._kernels_work = True
        self._queueing = threading.Lock()

    def __enter__(self) -> Self:
        with cuda.on_device(self._array.device) as cupy:
            self._max_pitch = cupy.cuda.runtime.deviceGetAttribute(
                cupy.cuda.runtime.cudaDevAttrMaxPitch, self._array.device
            )
            self._callers_stream = cupy.cuda.get_current_stream()
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._wait_for_caller()
        # Ctrl-C must not skip the last wait: a late copy would land in memory that was freed.
        self._holding = contextlib.ExitStack()
        self._holding.enter_context(interrupts.held())
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            with self._holding, cuda.on_device(self._array.device):
                self._drain()
        finally:
            # The buffers go back to CuPy's pool, which keeps them pinned for the next transfer.
            self._buffers.clear()
            self._packed = None

    def fetch(self, slot: int, box: Box) -> Callable[[], np.ndarray]:
        """Start a download. The function returned waits for it, and gives the values."""
        packing, buffer = self._prepare(slot, box)
        arrived = self._queue(packing, buffer, upload=False)

        def values() -> np.ndarray:
            with cuda.on_device(self._array.device):
                self._wait_for_download(arrived)
            return packing.view(buffer)

        return values

    def fill(self, slot: int, box: Box, produce: Callable[[np.ndarray, bool], None]) -> None:
        """Have `produce` write the values of `box`, and start their upload."""
        packing, buffer = self._prepare(slot, box)
        if slot in self._uploads:
            with cuda.on_device(self._array.device):
                self._wait_for_upload(self._uploads[slot])
        produce(packing.view(buffer), False)
        self._uploads[slot] = self._queue(packing, buffer, upload=True)

    # Each wait has a method of its own, so that a test can remove it and see the damage.
    def _wait_for_caller(self) -> None:
        for event in self._array.ready:
            self._stream.wait_event(event)

    def _wait_for_download(self, event: Any) -> None:
        event.synchronize()

    def _wait_for_upload(self, event: Any) -> None:
        event.synchronize()

    def _wait_for_pool(self) -> None:
        self._stream.wait_event(self._callers_stream.record(cuda.new_event()))

    def _drain(self) -> None:
        self._stream.synchronize()

    def _prepare(self, slot: int, box: Box) -> tuple[Packing, np.ndarray]:
        if slot not in self._buffers:
            with cuda.on_device(self._array.device) as cupy:
                pinned = cupy.cuda.alloc_pinned_memory(self._slab_bytes)
            self._buffers[slot] = np.frombuffer(pinned, np.uint8, self._slab_bytes)
        slab = self._array[box]
        return plan_packing(slab.pointer, slab.shape, slab.strides, slab.dtype), self._buffers[slot]

    def _queue(self, packing: Packing, buffer: np.ndarray, *, upload: bool) -> Any:
        host = buffer[: packing.size].ctypes.data
        assert packing.size <= len(buffer)
        rows = packing.row_axis(self._max_pitch)
        with self._queueing, cuda.on_device(self._array.device):
            if not (_too_scattered(packing, rows) and self._copy_packed(packing, host, upload)):
                for on_device, on_host in packing.copy_offsets(rows):
                    start = packing.start + on_device
                    self._copy(start, host + on_host, packing.run_bytes, rows, upload)
            return self._stream.record(cuda.new_event())

    def _copy(self, device: int, host: int, size: int, rows: Axis | None, upload: bool) -> None:
        runtime = cuda.require_cupy().cuda.runtime
        kind = runtime.memcpyHostToDevice if upload else runtime.memcpyDeviceToHost
        if rows is None:
            ends = (device, host) if upload else (host, device)
            runtime.memcpyAsync(*ends, size, kind, self._stream.ptr)
            return
        sides = (device, rows.device_stride), (host, rows.host_stride)
        target, source = sides if upload else sides[::-1]
        runtime.memcpy2DAsync(*target, *source, size, rows.length, kind, self._stream.ptr)

    def _copy_packed(self, packing: Packing, host: int, upload: bool) -> bool:
        """Copy through a dense buffer on the GPU. False where CuPy cannot compile kernels."""
        if not self._kernels_work:
            return False
        cupy = cuda.require_cupy()
        with self._stream:
            try:
                if self._packed is None:
                    # CuPy's pool reuses memory only on the stream that took it, and ours ends.
                    with self._callers_stream:
                        self._packed = cupy.empty(self._slab_bytes, np.uint8)
                    self._wait_for_pool()
                scattered, dense = word_views(packing, self._array, self._packed)
                if upload:
                    self._copy(dense.data.ptr, host, packing.size, None, upload)
                    cupy.copyto(scattered, dense)
                else:
                    cupy.copyto(dense, scattered)
                    self._copy(dense.data.ptr, host, packing.size, None, upload)
            except cupy.cuda.runtime.CUDARuntimeError:
                raise
            except Exception:  # a missing NVRTC raises many types; plain copies always work
                self._kernels_work = False
        return self._kernels_work


def _too_scattered(packing: Packing, rows: Axis | None) -> bool:
    runs = packing.size // packing.run_bytes
    copies = runs // (rows.length if rows else 1)
    return copies > _MOST_COPIES or (packing.run_bytes < _NARROW_BYTES and runs > _MOST_NARROW_ROWS)


def word_views(packing: Packing, array: DeviceArray, dense: Any) -> tuple[Any, Any]:
    """CuPy views of the scattered bytes and of their place in `dense`, in the widest words."""
    cupy = cuda.require_cupy()
    strides = [axis.device_stride for axis in packing.axes]
    word = math.gcd(8, packing.start, packing.run_bytes, *strides)
    shape = (*(axis.length for axis in packing.axes), packing.run_bytes // word)
    span = packing.run_bytes + sum((axis.length - 1) * axis.device_stride for axis in packing.axes)
    memory = cupy.cuda.UnownedMemory(packing.start, span, array.owner, array.device)
    return (
        cupy.ndarray(shape, f"u{word}", cupy.cuda.MemoryPointer(memory, 0), (*strides, word)),
        cupy.ndarray(shape, f"u{word}", dense.data, c_strides(shape, word)),
    )
