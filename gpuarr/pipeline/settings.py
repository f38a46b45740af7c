"""The options that say how work is done, and never what its result is."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from gpuarr.codecs.spec import whole_number
from gpuarr.devices.host import available_cores

Progress = bool | Callable[[int, int], object] | None

_BUFFER_BUDGET = 224 << 20
_QUIET_SECONDS = 1.0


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

    def workers(self, jobs: int, bytes_each: int = 1) -> int:
        """Unless told how many, use every core whose buffers fit in the memory budget."""
        if jobs <= 1:
            return 1
        affordable = max(2, _BUFFER_BUDGET // bytes_each)
        return min(jobs, self.threads or min(available_cores(), affordable))


def window_for(workers: int) -> int:
    """Jobs in flight: one for each worker, and enough around them to keep copies and I/O busy."""
    return workers + max(2, workers // 2)


class Meter:
    """Counts raw bytes for a progress bar or the user's callback. One thread at a time."""

    def __init__(self, progress: Progress, total: int, label: str) -> None:
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise TypeError(f"progress must be None, True, False or a function, not {progress!r}")
        self._callback = progress if callable(progress) else None
        self._total, self._label, self._done = total, label, 0
        self._bar: Any = None
        self._show_at: float | None = None
        if progress is True:
            self._show_at = 0.0
        elif progress is None and someone_is_watching():
            self._show_at = time.monotonic() + _QUIET_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int) -> None:
        self._done += count
        if self._callback:
            self._callback(self._done, self._total)
        elif self._bar is not None:
            self._bar.update(count)
        elif self._show_at is not None and time.monotonic() >= self._show_at:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label, total=self._total, initial=self._done, unit="B", unit_scale=True
            )


def someone_is_watching() -> bool:
    try:
        return "ipykernel" in sys.modules or sys.stderr.isatty()
    except (AttributeError, ValueError):  # stderr is missing or closed
        return False
