"""The named suites. To add one, write a `run(options, report)` and give it a line in SUITES.

Its docstring is its help. `compare` measures checked round trips, `timing.median_seconds`
times anything else, `Report.add_row` makes tables and `Report.targets` takes verdicts.
"""

from collections.abc import Callable

from bench.options import Options
from bench.report import Report
from bench.suites import (
    append,
    checkpoint,
    cloud,
    dask,
    disk_rate,
    distributed,
    footprint,
    full,
    gpu,
    growth,
    keep_bits,
    limit,
    main,
    many,
    matrix,
    orders,
    others,
    pack,
    reading,
    small,
    threads,
    training,
    volumes,
)

SUITES: dict[str, Callable[[Options, Report], None]] = {
    "main": main.run,
    "reference": main.run_reference,
    "limit": limit.run,
    "disk": disk_rate.run,
    "threads": threads.run,
    "small": small.run,
    "many": many.run,
    "checkpoint": checkpoint.run,
    "distributed": distributed.run,
    "cloud": cloud.run,
    "memory": footprint.run,
    "growth": growth.run,
    "others": others.run,
    "orders": orders.run,
    "volumes": volumes.run,
    "keep-bits": keep_bits.run,
    "append": append.run,
    "full": full.run,
    "matrix": matrix.run,
    "reading": reading.run,
    "pack": pack.run,
    "training": training.run,
    "dask": dask.run,
    "gpu": gpu.run,
}

# The optional packages without which a whole suite is left out.
SUITE_NEEDS = {
    "many": ("torch",),
    "checkpoint": ("torch",),
    "distributed": ("torch",),
    "cloud": ("obstore", "zarr"),
    "matrix": ("scipy",),
    "pack": ("torch",),
    "training": ("torch", "PIL"),
    "dask": ("dask", "distributed"),
}

# What `python -m bench targets` runs.
TARGET_SUITES = (
    "reference",
    "limit",
    "disk",
    "threads",
    "small",
    "many",
    "memory",
    "growth",
    "others",
    "orders",
    "append",
    "reading",
)
