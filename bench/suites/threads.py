"""Scaling: a second thread as measured, and 16 cores as the serial share allows."""

from dataclasses import replace
from functools import partial
from statistics import median

from bench import machine, serial_share, targets
from bench.compare import compare
from bench.contenders import ours
from bench.memory import limit_seconds
from bench.options import Options
from bench.report import Report
from bench.results import Result, Target
from bench.sources import staged
from bench.workloads import GENERATED

GOAL = 1.7
MANY_CORES = 16
# Within this share of the memory limit, a run is held by memory more than by its cores.
MEMORY_BOUND = 0.6


def run(options: Options, report: Report) -> None:
    """One thread against two, the serial share per chunk, and the bound it sets on 16 cores."""
    if options.gpu:
        report.note("This suite measures the CPU pipeline, so its arrays are in host memory.")
    options = replace(options, gpu=False)
    mib = options.mib or targets.STATED_MIB
    contenders = [ours(False, f"gpuarr-{n}", f"gpuarr, threads={n}", threads=n) for n in (1, 2)]
    for name in options.arrays or GENERATED:
        with staged(name, mib, options.scratch) as source:
            probes = {f"limit-{n}": partial(limit_seconds, source.make, n) for n in (1, 2)}
            comparison = compare(source, contenders, options, report, repeats=5, probes=probes)
            x, path = source.make(), options.scratch / "split.h5"
            splits = [serial_share.measure(x, path) for _ in range(options.repeats or 5)]
        report.add_results(comparison.results)
        one, two = (comparison.of(each.name) for each in contenders)
        if one and two:
            limit_one, limit_two = (median(runs) for runs in comparison.probes.values())
            _judge_two_threads(report, one, two, limit_one, limit_two)
            _judge_serial_share(
                report, one, sorted(splits, key=lambda s: s.total)[len(splits) // 2]
            )
    report.note(
        "Serial time is a one-thread save plus load, less its GIL-free native calls and its "
        "pwrite calls. The writes are a second serial stage, which overlaps the first. N cores can "
        "give at most min(N, 1 / the larger share); Amdahl's figure assumes that neither overlaps "
        "anything. Memory bandwidth is left out."
    )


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


def _judge_serial_share(report: Report, one: Result, split: serial_share.Split) -> None:
    share, writing = split.python / split.total, split.writing / split.total
    row = {
        "array": one.array,
        "chunks": split.chunks,
        "µs per chunk": split.total / split.chunks * 1e6,
        "serial µs": split.python / split.chunks * 1e6,
        "serial %": 100 * share,
        "writing %": 100 * writing,
        f"bound on {MANY_CORES} cores x": min(float(MANY_CORES), 1 / max(share, writing)),
        "by Amdahl x": 1 / (share + writing + (1 - share - writing) / MANY_CORES),
    }
    report.add_row("Serial share of a one-thread save plus load", row)
    name = f"{one.array}: serial share, to keep {MANY_CORES} cores busy"
    as_stated = targets.has_size(one, targets.STATED_MIB)
    target = Target(name, 100 * share, 100 / MANY_CORES, "%", at_most=True, as_stated=as_stated)
    report.targets.append(target)
