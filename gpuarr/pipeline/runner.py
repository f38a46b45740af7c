"""Running jobs on threads, with their results delivered in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from gpuarr import interrupts
from gpuarr.devices.cuda import Worker

Result = TypeVar("Result")


def run_in_order(
    jobs: Iterator[Callable[[], Result]],
    deliver: Callable[[Result], None],
    *,
    workers: int,
    window: int,
) -> None:
    """Run three overlapping stages: drawing a job, calling it, and delivering its result.

    Drawing and delivering go one job at a time and in order. Job `n` is drawn as soon as job
    `n - window` has been delivered, so it may reuse that job's buffers. The calling thread is one
    of the workers. On any error, or Ctrl-C, this returns only when all of them have stopped.
    """
    run = _Run(jobs, deliver, window)
    threads = []
    with interrupts.held():
        try:
            for _ in range(workers - 1):
                thread = Worker(target=run.work, name="gpuarr")
                try:
                    thread.start()
                except RuntimeError:  # no more threads, or the interpreter is shutting down
                    break
                threads.append(thread)
            run.work()
        except BaseException as error:
            run.fail(error)
        finally:
            for thread in threads:
                thread.join()
    run.raise_failure()


class _Run(Generic[Result]):
    """Whichever worker finds nobody delivering takes that on, so no thread sits idle for it."""

    def __init__(
        self, jobs: Iterator[Callable[[], Result]], deliver: Callable[[Result], None], window: int
    ) -> None:
        self._jobs, self._deliver, self._window = jobs, deliver, window
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[tuple[int, Callable[[], Result]]] = deque()
        self._results: dict[int, Result] = {}
        self._drawn = self._delivered = 0
        self._exhausted = self._delivering = False
        self._failures: list[BaseException] = []

    def work(self) -> None:
        try:
            while taken := self._take():
                number, job = taken
                self._complete(number, job())
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self._failures.append(error)
            self._changed.notify_all()

    def raise_failure(self) -> None:
        self._waiting.clear()
        self._results.clear()
        if self._failures:
            # Ctrl-C outranks an ordinary error. No local may hold the error: its traceback would
            # keep this frame, and every buffer, alive until the next garbage collection.
            self._failures.sort(key=lambda error: isinstance(error, Exception))
            del self._failures[1:]
            raise self._failures.pop()

    def _draw(self) -> None:
        while not self._exhausted and self._drawn - self._delivered < self._window:
            job = next(self._jobs, None)
            if job is None:
                self._exhausted = True
                self._changed.notify_all()
            else:
                self._waiting.append((self._drawn, job))
                self._drawn += 1
                self._changed.notify()

    def _take(self) -> tuple[int, Callable[[], Result]] | None:
        with self._lock:
            while not self._failures:
                interrupts.check()
                self._draw()
                if self._waiting:
                    return self._waiting.popleft()
                if self._exhausted:
                    break
                self._changed.wait(0.1)  # wakes to look for Ctrl-C
        return None

    def _complete(self, number: int, result: Result) -> None:
        with self._lock:
            self._results[number] = result
            if self._delivering or self._failures or self._delivered not in self._results:
                return
            self._delivering = True
        while True:
            interrupts.check()
            self._deliver(self._results.pop(self._delivered))
            with self._lock:
                self._delivered += 1
                if self._failures or self._delivered not in self._results:
                    self._delivering = False
                    return
                self._draw()
