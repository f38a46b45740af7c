"""Scaling: a second thread as measured, and 16 cores as the serial share allows."""

import itertools
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import h5py
import numpy as np

from bench import machine, targets
from bench.compare import compare
from bench.contenders import ours
from bench.memory import limit_seconds
from bench.options import Options
from bench.report import Report
from bench.results import Result, Target
from bench.sources import Source, staged
from bench.timing import median_seconds
from bench.workloads import GENERATED

GOAL = 1.7
MANY_CORES = 16
TINY_CHUNK = (1, 256)
# Within this share of the memory limit, a run is held by memory more than by its cores.
MEMORY_BOUND = 0.6


def run(options: Options, report: Report) -> None:
    """One thread against two, the serial share per chunk, and the bound it sets on 16 cores."""
    if options.gpu:
        report.note("This suite measures the CPU pipeline, so its arrays are in host memory.")
    options = replace(options, gpu=False)
    mib = options.mib or targets.STATED_MIB
    contenders = [ours(False, f"gpuarr-{n}", f"gpuarr, threads={n}", threads=n) for n in (1, 2)]
    per_chunk = seconds_per_chunk(options.scratch, max(16, int(2 * mib)), options.repeats or 5)
    for name in options.arrays or GENERATED:
        with staged(name, mib, options.scratch) as source:
            probes = {f"limit-{n}": partial(limit_seconds, source.make, n) for n in (1, 2)}
            comparison = compare(source, contenders, options, report, repeats=5, probes=probes)
            chunks = _default_chunk_count(source, options.scratch)
        report.add_results(comparison.results)
        one, two = (comparison.of(each.name) for each in contenders)
        if one and two:
            limit_one, limit_two = (median(runs) for runs in comparison.probes.values())
            _judge_two_threads(report, one, two, limit_one, limit_two)
            _judge_serial_share(report, one, chunks, per_chunk)
    report.note(
        "Serial time per chunk is what one more 1 KiB chunk adds to a one-thread save plus load, "
        "all counted as holding the GIL or a lock. It leaves out locks held in proportion to a "
        "chunk's size, such as the kernel's on a file being written. N cores can give at most "
        "min(N, 1 / serial share); Amdahl's figure assumes that serial work overlaps nothing."
    )


def seconds_per_chunk(scratch: Path, count: int, repeats: int) -> float:
    """The slope of round-trip time from `count` to three times as many tiny chunks."""
    import gpuarr

    # Noise, because a chunk of zeros may skip the work that is to be measured.
    x = np.random.default_rng(0).standard_normal((3 * count, TINY_CHUNK[1]), np.float32)
    paths = (scratch / f"chunks-{n}.h5" for n in itertools.count())

    def round_trip(rows: int) -> None:
        path = next(paths)
        gpuarr.save(x[:rows], path, chunks=TINY_CHUNK, threads=1, progress=False)
        gpuarr.load(path, device="cpu", threads=1, progress=False)

    jobs = {"few": partial(round_trip, count), "many": partial(round_trip, 3 * count)}
    seconds = median_seconds(jobs, repeats)
    slope = (seconds["many"] - seconds["few"]) / (2 * count)
    return slope if slope > 0 else seconds["many"] / (3 * count)  # Noise: take the upper bound.


def _default_chunk_count(source: Source, scratch: Path) -> int:
    import gpuarr

    path = scratch / "default-chunks.h5"
    gpuarr.save(source.make(), path, progress=False)
    with h5py.File(path) as file:
        shape, chunk = file["data"].shape, file["data"].chunks
    path.unlink()
    return math.prod(math.ceil(n / c) for n, c in zip(shape, chunk or shape, strict=True))


def _judge_two_threads(
    report: Report, one: Result, two: Result, limit_one: float, limit_two: float
) -> None:
    speedup, memory_speedup = one.seconds / two.seconds, limit_one / limit_two
    share = limit_two / two.seconds
    row = {
        "array": one.array,
        "save x": one.save / two.save,
        "load x": one.load / two.load,
        "both x": speedup,
        "memory limit x": memory_speedup,
        "% of the memory limit": 100 * share,
    }
    report.add_row("Two threads against one", row)
    waiver = None
    if machine.cores() < 2:
        waiver = "this machine has one core"
    elif share >= MEMORY_BOUND and memory_speedup < GOAL:
        waiver = f"at {share:.0%} of the memory limit, which itself gains {memory_speedup:.2f}x"
    name = f"{one.array}: two threads against one"
    as_stated = targets.has_size(one, targets.STATED_MIB)
    report.targets.append(Target(name, speedup, GOAL, as_stated=as_stated, waiver=waiver))


def _judge_serial_share(report: Report, one: Result, chunks: int, per_chunk: float) -> None:
    share = min(1.0, chunks * per_chunk / one.seconds)
    row = {
        "array": one.array,
        "chunks": chunks,
        "µs per chunk": one.seconds / chunks * 1e6,
        "serial µs": per_chunk * 1e6,
        "serial %": 100 * share,
        f"bound on {MANY_CORES} cores x": min(float(MANY_CORES), 1 / share),
        "by Amdahl x": 1 / (share + (1 - share) / MANY_CORES),
    }
    report.add_row("Serial share of a one-thread save plus load", row)
    name = f"{one.array}: serial share, to keep {MANY_CORES} cores busy"
    as_stated = targets.has_size(one, targets.STATED_MIB)
    target = Target(name, 100 * share, 100 / MANY_CORES, "%", at_most=True, as_stated=as_stated)
    report.targets.append(target)
