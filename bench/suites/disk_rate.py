"""How much of the disk's own rate a flushed save and a cold load reach."""

from functools import partial
from statistics import median

from bench import disk, targets
from bench.compare import compare
from bench.contenders import OURS, named
from bench.options import COLD, WARM, Options
from bench.report import Report
from bench.results import Target
from bench.sources import staged
from bench.workloads import GENERATED


def run(options: Options, report: Report) -> None:
    """Flushed saves and cold loads against the disk's own measured rates."""
    if not disk.CAN_DROP_CACHE:
        report.note("This system cannot drop a file from its cache, so nothing was measured.")
        return
    contenders = named([OURS], options.gpu)
    for name in options.arrays or GENERATED:
        with staged(name, options.mib or targets.STATED_MIB, options.scratch) as source:
            probes = {"disk": partial(disk.rates, options.scratch, source.nbytes)}
            comparison = compare(
                source, contenders, options, report, repeats=5, caches=(WARM, COLD), probes=probes
            )
        report.add_results(comparison.results)
        warm, cold = comparison.of(OURS, WARM), comparison.of(OURS, COLD)
        if not (warm and cold):
            continue
        for step, direction, warm_seconds, seconds in (
            ("flushed save", "write", warm.save, cold.save),
            ("cold load", "read", warm.load, cold.load),
        ):
            disk_rate = median(rates[direction] for rates in comparison.probes["disk"])
            rate = cold.stored_bytes / seconds
            row = {"disk MB/s": disk_rate / 1e6, "gpuarr MB/s": rate / 1e6}
            report.add_row("Stored bytes per second", {"array": source.name, "step": step, **row})
            disk_bound = cold.stored_bytes / disk_rate > warm_seconds
            waiver = None if disk_bound else "the disk is not the bottleneck"
            title = f"{source.name}: {step}, share of the disk's rate"
            report.targets.append(Target(title, 100 * rate / disk_rate, 85, "%", waiver=waiver))
    report.note(
        "The disk's rate is the better of buffered and direct sequential I/O, measured between "
        "gpuarr's runs. The disk is the bottleneck where it needs longer for the stored bytes "
        "than gpuarr needs with a warm cache."
    )
