"""One public call: its settings, its progress, and the threads and memory that it borrows."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from gpuarr import interrupts, process
from gpuarr.buffers import BufferPool
from gpuarr.devices.cuda import Event
from gpuarr.devices.host import available_cores
from gpuarr.devices.lane import Lane
from gpuarr.engines.spec import whole_number
from gpuarr.layout.grid import CHUNK_BYTES, round_up
from gpuarr.scheduler import JOBS_BYTES, MEMORY_BUDGET, Job, Window, jobs_in_flight, run_in_order

Progress = bool | Callable[[int, int], object] | None

_JOB_BYTES = 4 * CHUNK_BYTES  # a larger job means less Python for each byte
_LEAST_JOB_BYTES = 1 << 20
_FEWEST_JOBS, _JOBS_PER_WORKER = 16, 2  # the first job and the last overlap nothing
_QUIET_SECONDS = 1.0

MOST_PIECES_IN_JOB = 256


@dataclass(frozen=True)
class Settings:
    engine: str = "auto"
    threads: int | None = None

    @classmethod
    def parse(cls, engine: Any, threads: Any) -> "Settings":
        if engine not in ("auto", "cpu", "gpu"):
            raise ValueError(f'engine must be "auto", "cpu" or "gpu", not {engine!r}')
        if threads is not None and (threads := whole_number(threads, "threads")) < 1:
            raise ValueError(f"threads must be at least 1, or None for all cores, not {threads}")
        return cls(engine, threads)


class Call:
    """For one thread. By the end of its `with` block, all its work on GPUs is done."""

    def __init__(
        self, settings: Settings, progress: Progress = False, total: int = 0, label: str = ""
    ) -> None:
        self.engine, self._threads = settings.engine, settings.threads
        self._meter = Meter(progress, total, label)
        self.advance = self._meter.advance
        self._lanes: dict[tuple[int, int], Lane] = {}
        self.buffers = BufferPool(MEMORY_BUDGET * 3 // 32)
        self._workers = settings.threads or 0
        self.bytes_being_written: Callable[[], int] = int  # they count in the budget

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.buffers.clear()
        try:
            if self._lanes:
                self.close_lanes()
        finally:
            self._meter.close()

    def close_lanes(self) -> None:
        with interrupts.deferred(), contextlib.ExitStack() as cleanup:
            while self._lanes:
                cleanup.callback(self._lanes.popitem()[1].close)

    @property
    def workers(self) -> int:
        self._workers = self._workers or available_cores()
        return self._workers

    @property
    def notice_after(self) -> float:
        """The seconds after which slow work should say what it is."""
        return self._meter.quiet_seconds

    def job_bytes(
        self, total: int, copies: int, is_slow: bool = False, unit: int | None = None
    ) -> int:
        """For jobs that each hold this many copies of their bytes in memory.

        Small jobs would leave a quick codec waiting for Python, so only a slow one's shrink until
        the budget has room for every thread. Jobs are made of parts of `unit` bytes. Without it,
        this is a power of two, as is the size of a pinned buffer.
        """
        if total <= _LEAST_JOB_BYTES:
            return _LEAST_JOB_BYTES
        largest, workers = _JOB_BYTES, self.workers
        if copies and is_slow:
            affordable = JOBS_BYTES // (jobs_in_flight(workers) * copies)
            largest = min(largest, max(CHUNK_BYTES, affordable))
        elif copies:
            workers = min(workers, JOBS_BYTES // (copies * largest))
        even = max(_LEAST_JOB_BYTES, total // max(_FEWEST_JOBS, _JOBS_PER_WORKER * workers))
        if unit is not None:
            return min(largest, round_up(even, unit))
        return 1 << min(largest, even).bit_length() - 1

    def run(self, jobs: Iterable[Job]) -> None:
        run_in_order(jobs, self.workers, self._budget, self.bytes_being_written)

    def window(self, ahead: bool) -> Window:
        return Window(self.workers, JOBS_BYTES if ahead else self._budget, ahead)

    @property
    def _budget(self) -> float:
        """A user who sets `threads` gets that many, whatever memory they take."""
        return math.inf if self._threads else JOBS_BYTES

    def lane(self, device: int, number: int = 0) -> Lane:
        if (device, number) not in self._lanes:
            self._lanes[device, number] = Lane(device)
        return self._lanes[device, number]

    def mark_lanes(self) -> list[Event]:
        return [lane.mark() for lane in self._lanes.values()]

    def wait_for_lanes(self) -> None:
        with contextlib.ExitStack() as waits:
            for lane in self._lanes.values():
                waits.callback(lane.wait)


class Meter:
    """Counts raw bytes for a progress bar or the user's callback. One thread at a time."""

    def __init__(self, progress: Progress, total: int, label: str) -> None:
        check_progress(progress)
        self._callback = progress if callable(progress) else None
        self._total, self._label, self._done = total, label, 0
        self._bar: Any = None
        self.quiet_seconds = math.inf  # before a bar appears
        if progress is True:
            self.quiet_seconds = 0.0
        elif progress is None and someone_is_watching():
            self.quiet_seconds = _QUIET_SECONDS
        self._started = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int, chunks: int = 1) -> None:
        self._done += count
        if self._callback:
            for left in reversed(range(min(chunks, count))):
                self._callback(self._done - count * left // min(chunks, count), self._total)
        elif self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() >= self._started + self.quiet_seconds:
            with process.no_fork:
                from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label, total=self._total, initial=self._done, unit="B", unit_scale=True
            )


def check_progress(progress: Progress) -> None:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be None, True, False or a function, not {progress!r}")


def someone_is_watching() -> bool:
    try:
        return "ipykernel" in sys.modules or sys.stderr.isatty()
    except (AttributeError, ValueError):  # stderr is missing or closed
        return False
