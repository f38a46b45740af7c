"""Clocks and run order, for every suite."""

import gc
import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import TypeVar

T = TypeVar("T")


def timed(job: Callable[[], T]) -> tuple[float, T]:
    """Seconds that `job` took, and its result. A GPU job must synchronise before it returns."""
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def interleave(
    jobs: Mapping[str, Callable[[], T]], repeats: int | Mapping[str, int]
) -> dict[str, list[T]]:
    """Run the jobs in rounds, each starting one job later, so that drift falls on all alike."""
    names = list(jobs)
    counts = dict.fromkeys(names, repeats) if isinstance(repeats, int) else repeats
    results: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(max(counts.values(), default=0)):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            if turn < counts[name]:
                results[name].append(jobs[name]())
    return results


def median_seconds(jobs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The median time of each job over interleaved rounds, after one untimed round."""

    def clocked(job: Callable[[], object]) -> Callable[[], float]:
        return lambda: timed(job)[0]

    gc.collect()
    runs = interleave({name: clocked(job) for name, job in jobs.items()}, repeats + 1)
    return {name: median(seconds[1:]) for name, seconds in runs.items()}
