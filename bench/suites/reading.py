"""Reading part of an array, and reading another program's file."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from bench import disk, machine, targets
from bench.contenders import BLOSC2, H5PY, OURS, named
from bench.options import Options
from bench.report import Report
from bench.results import Target
from bench.timing import median_seconds
from bench.workloads import GENERATED, WORKLOADS

ROWS = 256
BAND_SHARE = 0.01
GZIP_GOAL = 1.5
# Different keys in turn, so that no run is served from the chunk cache of the one before it.
PICKS = 16

Jobs = dict[str, Callable[[Any], np.ndarray]]


def run(options: Options, report: Report) -> None:
    """Random rows, a band of columns and a gzip HDF5 load, against h5py and python-blosc2."""
    mib, repeats = options.mib or targets.STATED_MIB, options.repeats or 7
    chosen = options.arrays or GENERATED
    for name in (name for name in chosen if name in WORKLOADS):
        x = WORKLOADS[name](mib)
        cases = [_gzip(x, options.scratch, shuffle) for shuffle in (False, True)]
        if name in _SLICING:
            cases.insert(0, _SLICING[name](x, options.scratch))
        for case in cases:
            with case as (title, jobs, keys, goal):
                _measure(report, f"{name}: {title}", x, jobs, keys, repeats, goal, mib)
    report.note(
        "Reads go to the host from a warm cache. Slices come from open files, each written by its "
        "own library at its defaults. Where a peer has several ways to read, its best one counts."
    )


def _measure(
    report: Report,
    title: str,
    x: np.ndarray,
    jobs: Jobs,
    keys: list[Any],
    repeats: int,
    goal: float,
    mib: float,
) -> None:
    report.progress(title)
    for label, job in jobs.items():
        if job(keys[0]).tobytes() != x[keys[0]].tobytes():
            report.fail(f"{title}: {label} read wrong values")
            return

    def in_turn(job: Callable[[Any], np.ndarray]) -> Callable[[], object]:
        turns = iter(range(1, repeats + 2))
        return lambda: job(keys[next(turns) % len(keys)])

    seconds = median_seconds({label: in_turn(job) for label, job in jobs.items()}, repeats)
    for label, taken in seconds.items():
        row = {"read": title, "by": label, "ms": 1e3 * taken, "x gpuarr": taken / seconds[OURS]}
        report.add_row("Reading", row)
    ours = seconds.pop(OURS)
    best = min(seconds, key=seconds.__getitem__)
    as_stated = mib == targets.STATED_MIB
    target = Target(f"{title}, against {best}", seconds[best] / ours, goal, as_stated=as_stated)
    report.targets.append(target)


@contextmanager
def _default_files(x: np.ndarray, scratch: Path, names: list[str]) -> Iterator[dict[str, Any]]:
    """Each library's own file of `x`, as its open array."""
    import blosc2
    import hdf5plugin  # noqa: F401

    import gpuarr

    with ExitStack() as stack:
        arrays = {}
        for contender in named(names, gpu=False):
            path = scratch / f"reading-{contender.name}{contender.suffix}"
            contender.save(x, str(path))
            stack.callback(path.unlink)
            disk.flush(path)
            if contender.name == BLOSC2:
                arrays[BLOSC2] = blosc2.open(str(path), mode="r")
            else:
                opener = gpuarr.open if contender.name == OURS else h5py.File
                arrays[contender.name] = stack.enter_context(opener(path))["data"]
        yield arrays


def _row_by_row(array: Any, rows: np.ndarray) -> np.ndarray:
    out = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for place in np.argsort(rows).tolist():  # in file order, which suits a chunk cache
        out[place] = array[int(rows[place])]
    return out


def _sorted_list(array: Any, rows: np.ndarray) -> np.ndarray:
    """h5py takes only ascending indices."""
    ascending, places = np.unique(rows, return_inverse=True)
    return array[ascending][places]


@contextmanager
def _rows(x: np.ndarray, scratch: Path) -> Iterator[tuple[str, Jobs, list[Any], float]]:
    rng = np.random.default_rng(0)
    keys = [rng.choice(len(x), min(ROWS, len(x)), replace=False) for _ in range(PICKS)]
    with _default_files(x, scratch, [OURS, H5PY, BLOSC2]) as arrays:
        jobs = {
            OURS: arrays[OURS].__getitem__,
            "h5py + hdf5plugin, sorted list": partial(_sorted_list, arrays[H5PY]),
            "h5py + hdf5plugin, row by row": partial(_row_by_row, arrays[H5PY]),
            "python-blosc2, list": arrays[BLOSC2].__getitem__,
            "python-blosc2, row by row": partial(_row_by_row, arrays[BLOSC2]),
        }
        yield f"{ROWS} random rows", jobs, keys, 1


@contextmanager
def _band(x: np.ndarray, scratch: Path) -> Iterator[tuple[str, Jobs, list[Any], float]]:
    width = round(BAND_SHARE * x.shape[1])
    starts = np.random.default_rng(0).integers(0, x.shape[1] - width, PICKS).tolist()
    keys = [np.s_[:, start : start + width] for start in starts]
    with _default_files(x, scratch, [OURS, BLOSC2]) as arrays:
        jobs = {OURS: arrays[OURS].__getitem__, "python-blosc2": arrays[BLOSC2].__getitem__}
        yield f"a band of {BAND_SHARE:.0%} of the columns", jobs, keys, 1


@contextmanager
def _gzip(
    x: np.ndarray, scratch: Path, shuffle: bool
) -> Iterator[tuple[str, Jobs, list[Any], float]]:
    import gpuarr

    def with_h5py(key: Any) -> np.ndarray:
        with h5py.File(path) as file:
            return file["data"][key]

    path = scratch / "reading-gzip.h5"
    if x.dtype.kind == "V":  # h5py has no bfloat16
        x = x.view(f"u{x.itemsize}")
    with h5py.File(path, "x") as file:
        file.create_dataset("data", data=x, compression="gzip", shuffle=shuffle)
    try:
        disk.flush(path)
        jobs = {OURS: lambda key: gpuarr.load(path, "cpu", progress=False), "h5py": with_h5py}
        title = f"load of h5py's gzip{' + shuffle' * shuffle} file on {machine.cores()} cores"
        yield title, jobs, [...], GZIP_GOAL
    finally:
        path.unlink()


_SLICING = {"dense": _rows, "projector": _band}
