"""Arrays unlike the reference ones, to show that recipes are chosen from the data."""

from bench import targets
from bench.compare import compare
from bench.contenders import BLOSC2, OURS, named
from bench.options import Options
from bench.report import Report
from bench.sources import staged
from bench.workloads import OTHERS

TOLERANCE = 1.1


def run(options: Options, report: Report) -> None:
    """Scattered, constant, repeated, float16, id and mask arrays against python-blosc2."""
    contenders = named(options.contenders or [OURS, BLOSC2], options.gpu)
    mib = options.mib or targets.STATED_MIB
    for name in options.arrays or OTHERS:
        with staged(name, mib, options.scratch) as source:
            comparison = compare(source, contenders, options, report, repeats=5)
        report.add_results(comparison.results)
        ours, blosc2 = comparison.of(OURS), comparison.of(BLOSC2)
        as_stated = mib == targets.STATED_MIB
        targets.faster(report, ours, blosc2, 1 / TOLERANCE, as_stated)
        targets.smaller(report, ours, blosc2, TOLERANCE, as_stated)
