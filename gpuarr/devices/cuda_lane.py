"""Streams with memory of their own, each of which runs one batch of work at a time."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpuarr import interrupts
from gpuarr.devices import cuda
from gpuarr.devices.cuda import DeviceArray
from gpuarr.errors import DeviceError
from gpuarr.layout.grid import Shape, divide_up

# Of the promised 512 MiB; the rest is for code and the allocator.
DEVICE_BUDGET = 480 << 20

Copy = tuple[int, int, int]  # a device address, an offset in the host's buffer, and a size


class Lane:
    """Call `close` on every path. One thread at a time may use it."""

    def __init__(self, device: int, nbytes: int) -> None:
        self.device = device
        self._pinned: dict[str, np.ndarray] = {}
        with cuda.on_device(device) as cupy:
            self.stream = cupy.cuda.Stream(non_blocking=True)
            # On another stream the pool could hand out memory that queued work still uses.
            with self.stream:
                self._memory = cupy.cuda.alloc(nbytes)
        self.address: int = self._memory.ptr

    def close(self) -> None:
        with cuda.on_device(self.device) as cupy:
            try:
                self._drain()
            finally:
                self._pinned.clear()
                self._memory = None
                # The pool would keep the memory for this stream alone, which never runs again.
                cupy.get_default_memory_pool().free_all_blocks(self.stream)

    def follow(self, events: Iterable[Any]) -> None:
        """Hold later work back until these events have happened."""
        with cuda.on_device(self.device):
            for event in events:
                self.stream.wait_event(event)

    def view(self, address: int, nbytes: int) -> Any:
        """Bytes on the lane's GPU as a CuPy array, which does not keep them alive."""
        with cuda.on_device(self.device) as cupy:
            memory = cupy.cuda.UnownedMemory(address, nbytes, None, self.device)
            return cupy.ndarray(nbytes, np.uint8, cupy.cuda.MemoryPointer(memory, 0))

    def span(self, array: DeviceArray) -> Any:
        """A `view` of every byte from the array's lowest to its highest."""
        low, end = extent(array.shape, array.strides, array.dtype.itemsize)
        return self.view(array.pointer + low, end - low)

    def upload_buffer(self, nbytes: int) -> np.ndarray:
        """Pinned memory for `upload`. Ask again only after a `wait` or a `download`."""
        return self._buffer("upload", nbytes)

    def upload(self, buffer: np.ndarray) -> None:
        """Start a copy to the front of the lane's memory."""
        with cuda.on_device(self.device) as cupy:
            runtime = cupy.cuda.runtime
            kind, stream = runtime.memcpyHostToDevice, self.stream.ptr
            runtime.memcpyAsync(self.address, buffer.ctypes.data, buffer.nbytes, kind, stream)

    def scatter(self, address: int, strides: Shape, target: DeviceArray) -> None:
        """Start a copy to `target` of the elements that lie at `address` with these strides."""
        source = target.restride(address - target.pointer, target.shape, strides)
        item_bytes = target.dtype.itemsize
        word = math.gcd(8, item_bytes, address, target.pointer, *strides, *target.strides)
        with cuda.on_device(self.device) as cupy, self.stream:

            def words(array: DeviceArray) -> Any:
                lowest = self.span(array).data
                first = lowest + (array.pointer - lowest.ptr)
                shape = (*array.shape, item_bytes // word)
                return cupy.ndarray(shape, f"u{word}", first, (*array.strides, word))

            try:
                cupy.copyto(words(target), words(source))
            except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError):
                raise
            except (cupy.cuda.compiler.CompileException, RuntimeError) as error:
                raise DeviceError(
                    f"CuPy could not compile a strided copy ({error}). {cuda.compiler_advice()}"
                ) from error

    def start_download(self, nbytes: int, copies: Iterable[Copy]) -> np.ndarray:
        """The result is valid from the next `wait` until the next download."""
        buffer = self._buffer("download", nbytes)
        with cuda.on_device(self.device) as cupy:
            runtime, host = cupy.cuda.runtime, buffer.ctypes.data
            kind, stream = runtime.memcpyDeviceToHost, self.stream.ptr
            for address, offset, size in copies:
                runtime.memcpyAsync(host + offset, address, size, kind, stream)
        return buffer

    def download(self, nbytes: int, copies: Iterable[Copy]) -> np.ndarray:
        buffer = self.start_download(nbytes, copies)
        self.wait()
        return buffer

    # Each wait has a method of its own, so that a test can remove it and see the damage.
    def wait(self) -> None:
        """Sleep until the queued work is done."""
        with cuda.on_device(self.device):
            self.stream.record(cuda.new_event()).synchronize()

    def _drain(self) -> None:
        self.stream.synchronize()

    def _buffer(self, name: str, nbytes: int) -> np.ndarray:
        """Grown on demand, because pinning is slow and sparse data needs little."""
        if len(self._pinned.get(name, ())) < nbytes:
            room = 1 << (nbytes - 1).bit_length()  # what CuPy's pool takes in any case
            with cuda.on_device(self.device) as cupy:
                pinned = cupy.cuda.alloc_pinned_memory(room)
            self._pinned[name] = np.frombuffer(pinned, np.uint8, room)
        return self._pinned[name][:nbytes]


def open_lanes(
    device: int,
    lane_bytes: Callable[[int], int],
    chunks: int,
    cleanup: contextlib.ExitStack,
    *,
    most_lanes: int,
    most_in_batch: int,
) -> tuple[list[Lane], int]:
    """Return lanes for this many chunks, which `cleanup` closes, and the chunks in a batch.

    `lane_bytes` gives the memory for a batch of so many chunks, and all lanes together keep to
    DEVICE_BUDGET. A nearly full GPU gets smaller batches and fewer lanes, and a full one none.
    """
    # Ctrl-C must not skip the last wait: queued work would touch memory that was freed.
    cleanup.enter_context(interrupts.held())
    affordable = DEVICE_BUDGET // lane_bytes(1)
    batch = max(1, min(affordable // most_lanes, most_in_batch, chunks))
    lanes: list[Lane] = []
    while len(lanes) < min(most_lanes, divide_up(chunks, batch), affordable):
        try:
            lanes.append(Lane(device, lane_bytes(batch)))
        except MemoryError:
            if lanes or batch == 1:
                break
            batch //= 2
        else:
            cleanup.callback(lanes[-1].close)
    return lanes, batch


def extent(shape: Shape, strides: Shape, item_bytes: int) -> tuple[int, int]:
    """The lowest offset that a view uses, and the end of the highest."""
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + item_bytes
