"""Fixed costs, which decide the time for a small array."""

from bench import targets
from bench.compare import compare
from bench.contenders import H5PY, OURS, named
from bench.options import Options
from bench.report import Report
from bench.sources import staged
from bench.workloads import GENERATED

STATED_MIB = 1


def run(options: Options, report: Report) -> None:
    """1 MiB arrays against h5py + hdf5plugin."""
    contenders = named(options.contenders or [OURS, H5PY], options.gpu)
    mib = options.mib or STATED_MIB
    for name in options.arrays or GENERATED:
        with staged(name, mib, options.scratch) as source:
            comparison = compare(source, contenders, options, report, repeats=51)
        report.add_results(comparison.results)
        targets.faster(report, comparison.of(OURS), comparison.of(H5PY), 1, mib == STATED_MIB)
