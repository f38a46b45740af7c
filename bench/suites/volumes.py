"""What storing a volume in boxes costs, and what it saves a plane."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bench import round_trips, targets
from bench.contenders import ours
from bench.options import COLD, WARM, Options
from bench.report import Report, Row
from bench.results import Target
from bench.round_trips import Case
from bench.timing import median_seconds
from bench.workloads import row_count

STATED_MIB = 512
SIDE = 512
SLOWER_GOAL = 1.15
BOXES, ROWS = "boxes", "whole rows"

Layouts = dict[str, tuple[int, ...] | None]


def scan(mib: float) -> np.ndarray:
    """A uint16 tomogram: a bright ball on a dim background, with counting noise."""
    rng = np.random.default_rng(0)
    planes = [rng.poisson(np.where(r < 0.9, 900, 100)).astype("u2") for r in _radii(mib, 2)]
    return np.stack(planes)


def field(mib: float) -> np.ndarray:
    """A smooth float32 field, as from a simulation."""
    return np.stack([(np.sin(9 * r) / (1 + r)).astype("f4") for r in _radii(mib, 4)])


def labels(mib: float) -> np.ndarray:
    """A uint8 segmentation: a few shells, and zeros around them."""
    return np.stack([np.maximum(5 - 5 * r, 0).astype("u1") for r in _radii(mib, 1)])


def _radii(mib: float, item_bytes: int) -> Iterator[np.ndarray]:
    """Plane by plane, each voxel's distance from the centre, which is 1 at the faces."""
    side = np.linspace(-1, 1, SIDE) ** 2
    depths = np.linspace(-1, 1, row_count(mib, SIDE * SIDE * item_bytes))
    return (np.sqrt(z * z + side[:, None] + side) for z in depths)


VOLUMES: dict[str, Callable[[float], np.ndarray]] = {"scan": scan, "field": field, "labels": labels}


def run(options: Options, report: Report) -> None:
    """A volume in boxes against whole rows: whole saves and loads, size, and planes, at 512 MiB."""
    from gpuarr.layout.grid import CHUNK_BYTES, plan_chunks

    for name, make in VOLUMES.items():
        x = make(options.mib or STATED_MIB)
        layouts = {BOXES: None, ROWS: plan_chunks(x.shape, x.itemsize, CHUNK_BYTES)[0]}
        for cache in (WARM, COLD):
            _measure_whole(name, x, layouts, cache, options, report)
        _measure_planes(name, x, layouts, options, report)
    report.note("Whole rows are the chunks that an array of this shape gets from a Writer.")


def _measure_whole(
    name: str, x: np.ndarray, layouts: Layouts, cache: str, options: Options, report: Report
) -> None:
    base, cases = ours(options.gpu), []
    values = __import__("cupy").asarray(x) if options.gpu else x
    for label, chunks in layouts.items():
        save = partial(base.save, chunks=chunks)
        contender = replace(base, save=save, save_flushed=partial(save, sync=True))
        cases.append(Case(label, values, contender, cache))
    results = round_trips.measure(name, cases, options.scratch, report, options.repeats or 7)
    report.add_results(list(results.values()))
    if len(results) == len(cases):
        boxes, rows = results[BOXES], results[ROWS]
        as_stated = targets.has_size(boxes, STATED_MIB)
        for way, value in {"save": boxes.save / rows.save, "load": boxes.load / rows.load}.items():
            title = f"{name}: {way}, {cache}, time against whole rows"
            report.targets.append(Target(title, value, SLOWER_GOAL, "x", True, as_stated))


def _measure_planes(
    name: str, x: np.ndarray, layouts: Layouts, options: Options, report: Report
) -> None:
    import gpuarr

    path = options.scratch / "volume.h5"
    for label, chunks in layouts.items():
        stored_bytes = gpuarr.save(x, path, chunks=chunks, sync=False, progress=False).stored_bytes
        row: Row = {"array": name, "layout": label}
        with gpuarr.open(path, device="cpu") as file:
            array = file["data"]
            for axis, length in enumerate(x.shape):
                key, before = (slice(None),) * axis + (length // 2,), _bytes_read()
                if not np.array_equal(array[key], x[key]):
                    report.fail(f"{name} in {label}: a plane has wrong values")
                row[f"axis {axis} % of file"] = 100 * (_bytes_read() - before) / stored_bytes
                seconds = median_seconds({label: partial(array.read, key)}, options.repeats or 7)
                row[f"axis {axis} ms"] = 1e3 * seconds[label]
        path.unlink()
        report.add_row("The middle plane along each axis", row)


def _bytes_read() -> int:
    """By this process so far, cached or not."""
    return int(Path("/proc/self/io").read_text().split()[1])
