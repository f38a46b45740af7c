"""A stream with memory of its own, on which one batch of work runs at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuarr.devices import cuda


class Lane:
    """Call `close` on every path. One thread at a time may use it."""

    def __init__(self, device: int, nbytes: int) -> None:
        self._device = device
        self._pinned: dict[str, np.ndarray] = {}
        with cuda.on_device(device) as cupy:
            self.stream = cupy.cuda.Stream(non_blocking=True)
            # On another stream the pool could hand out memory that queued work still uses.
            with self.stream:
                self._memory = cupy.cuda.alloc(nbytes)
        self.address: int = self._memory.ptr

    def close(self) -> None:
        with cuda.on_device(self._device) as cupy:
            try:
                self._drain()
            finally:
                self._pinned.clear()
                self._memory = None
                # The pool would keep the memory for this stream alone, which never runs again.
                cupy.get_default_memory_pool().free_all_blocks(self.stream)

    def follow(self, events: Iterable[Any]) -> None:
        """Hold later work back until these events have happened."""
        with cuda.on_device(self._device):
            for event in events:
                self.stream.wait_event(event)

    def upload_buffer(self, nbytes: int) -> np.ndarray:
        """Pinned memory for `upload`. Ask again only after a `download`."""
        return self._buffer("upload", nbytes)

    def upload(self, buffer: np.ndarray) -> None:
        """Start a copy to the front of the lane's memory."""
        with cuda.on_device(self._device) as cupy:
            runtime = cupy.cuda.runtime
            kind, stream = runtime.memcpyHostToDevice, self.stream.ptr
            runtime.memcpyAsync(self.address, buffer.ctypes.data, buffer.nbytes, kind, stream)

    def download(self, nbytes: int, copies: Iterable[tuple[int, int, int]]) -> np.ndarray:
        """Wait for the queued work and for copies of (device address, offset in the result, size).

        The result is valid until the next download.
        """
        buffer = self._buffer("download", nbytes)
        with cuda.on_device(self._device) as cupy:
            runtime, host = cupy.cuda.runtime, buffer.ctypes.data
            kind, stream = runtime.memcpyDeviceToHost, self.stream.ptr
            for address, offset, size in copies:
                runtime.memcpyAsync(host + offset, address, size, kind, stream)
            self._wait_for_download()
        return buffer

    # Each wait has a method of its own, so that a test can remove it and see the damage.
    def _wait_for_download(self) -> None:
        self.stream.record(cuda.new_event()).synchronize()

    def _drain(self) -> None:
        self.stream.synchronize()

    def _buffer(self, name: str, nbytes: int) -> np.ndarray:
        """Grown on demand, because pinning is slow and sparse data needs little."""
        if len(self._pinned.get(name, ())) < nbytes:
            room = 1 << (nbytes - 1).bit_length()  # what CuPy's pool takes in any case
            with cuda.on_device(self._device) as cupy:
                pinned = cupy.cuda.alloc_pinned_memory(room)
            self._pinned[name] = np.frombuffer(pinned, np.uint8, room)
        return self._pinned[name][:nbytes]
