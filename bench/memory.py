"""Peak memory of this process and of the GPU, and the speed limit that host memory sets."""

import ctypes
import mmap
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from bench.timing import timed


class HostPeak:
    """The kernel's high-water mark of resident memory, above the level at construction.

    Buffers that a library keeps between calls therefore count every time.
    """

    def __init__(self) -> None:
        self._baseline = self._status("VmRSS")

    @classmethod
    def if_supported(cls) -> Self | None:
        try:
            cls.reset()
            return cls()
        except OSError:
            return None

    @staticmethod
    def reset() -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        return self._status("VmHWM") - self._baseline

    @staticmethod
    def _status(field: str) -> int:
        text = Path("/proc/self/status").read_text()
        return int(text.partition(f"{field}:")[2].split()[0]) * 1024


def resident_bytes(x: np.ndarray) -> int:
    """How much of `x` is in memory. Pages never written are not, and must not hide other use."""
    low, high = np.lib.array_utils.byte_bounds(x)
    low -= low % mmap.PAGESIZE
    pages = np.zeros(-(-(high - low) // mmap.PAGESIZE), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mincore(
        ctypes.c_void_p(low), ctypes.c_size_t(high - low), ctypes.c_void_p(pages.ctypes.data)
    ):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return min(x.nbytes, int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE)


class DevicePeak:
    """The most GPU memory taken inside a `with` block, by any allocator or process.

    The driver keeps no high-water mark, so its free count is polled every 2 ms. Call `sample`
    before emptying CuPy's pool, which holds on to the peak of what went through it.
    """

    def __init__(self) -> None:
        import cupy

        self._free = lambda: cupy.cuda.runtime.memGetInfo()[0]
        self._baseline = self._free()
        self._samples = [self._baseline]
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()

    def sample(self) -> None:
        self._samples.append(self._free())

    def peak(self) -> int:
        return self._baseline - min(self._samples)

    def _poll(self) -> None:
        while not self._stop.wait(0.002):
            self.sample()


def limit_seconds(make: Callable[[], np.ndarray], threads: int) -> float:
    """The time for `threads` threads to read an array once and to fill a new one once.

    As in a contender's trial, the source is freed in between, off the clock. NumPy releases
    the GIL for both steps: a vectorised maximum, and a memset.
    """

    def fill(part: np.ndarray) -> None:
        np.copyto(part, np.uint8(1))

    def seconds_in_threads(step: Callable[[np.ndarray], object], x: np.ndarray) -> float:
        parts = np.array_split(x.reshape(-1).view(np.uint8), threads)
        return timed(lambda: list(pool.map(step, parts)))[0]

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(threading.Barrier(threads).wait, [None] * threads))  # Starts every thread.
        source = make()
        nbytes, reading = source.nbytes, seconds_in_threads(np.max, source)
        del source
        return reading + seconds_in_threads(fill, np.empty(nbytes, np.uint8))
