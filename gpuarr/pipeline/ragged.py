"""Reading and checking the rows of ragged arrays, on several threads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuarr.devices import host
from gpuarr.devices.placement import Placement
from gpuarr.errors import CorruptFileError
from gpuarr.formats.ragged import StoredRagged
from gpuarr.formats.stored import InMemoryArray
from gpuarr.layout.grid import CHUNK_BYTES
from gpuarr.layout.indexing import parse_index
from gpuarr.pipeline.read import find_damage
from gpuarr.pipeline.results import read_new
from gpuarr.pipeline.runner import run_in_order
from gpuarr.pipeline.settings import Settings

_ROWS_CHECKED_AT_ONCE = 1 << 19


def place_rows(array: StoredRagged, placement: Placement, among_others: bool = False) -> Placement:
    """Bytes and strings always stay on the host."""
    if array.row_kind != "array":
        return Placement(None, placement.named)
    return placement.for_dtype(array.dtype, among_others=among_others)


def read_rows(
    array: StoredRagged,
    rows: np.ndarray,
    placement: Placement,
    settings: Settings,
    advance: Callable[[int], None] = lambda count: None,
) -> list[Any]:
    """`placement` must be one that `place_rows` returned."""
    starts, stops = array.spans(rows)
    lengths, values = stops - starts, array.values
    if not len(rows):
        return []
    if array.row_kind == "array" and (starts[1:] == stops[:-1]).all():
        index = parse_index(slice(starts[0], stops[-1]), values.shape)
        return array.split(read_new(values, index, placement, settings, advance), lengths)

    edges = np.concatenate([[0], np.cumsum(lengths)])
    host.check_fits(int(edges[-1]) * array.step_bytes)
    joined = None
    if array.row_kind == "array":
        joined = host.allocate((int(edges[-1]), *values.shape[1:]), values.dtype)
    result: list[Any] = []

    def read(first: int, end: int) -> tuple[list[Any], int]:
        out = None if joined is None else joined[edges[first] : edges[end]]
        out = array.read_spans(starts[first:end], stops[first:end], out)
        return array.split(out, lengths[first:end]) if joined is None else [], out.nbytes

    def collect(done: tuple[list[Any], int]) -> None:
        result.extend(done[0])
        advance(done[1])

    borders = (np.flatnonzero(np.diff(edges[:-1] * array.step_bytes // CHUNK_BYTES)) + 1).tolist()
    jobs = list(map(partial(partial, read), [0, *borders], [*borders, len(rows)]))
    workers = settings.workers(len(jobs), 3 * CHUNK_BYTES)
    run_in_order(iter(jobs), collect, workers=workers, window=2 * workers)
    if joined is None:
        return result
    if placement.gpu is not None or placement.framework:
        gathered = InMemoryArray(array.path, array.name, joined)
        index = parse_index(..., joined.shape)
        joined = read_new(gathered, index, placement, Settings("cpu", settings.threads))
    return array.split(joined, lengths)


def find_damaged_rows(
    array: StoredRagged, settings: Settings, advance: Callable[[int], None]
) -> list[range]:
    """As `find_damage`, in rows of the ragged array."""
    (count,) = array.shape
    bad_values = find_damage(array.values, settings, advance)
    damaged = [
        range(max(0, bad.start - 1), min(bad.stop, max(1, count)))
        for bad in find_damage(array.offsets, settings, lambda count: None)
    ]
    for first in range(0, count, _ROWS_CHECKED_AT_ONCE):
        end = min(first + _ROWS_CHECKED_AT_ONCE, count)
        try:
            starts, stops = array.spans(np.arange(first, end))
        except CorruptFileError:
            if bad_values or not damaged:
                damaged.append(range(first, end))
            continue
        for bad in bad_values:
            low, high = (
                np.searchsorted(stops, bad.start, "right"),
                np.searchsorted(starts, bad.stop),
            )
            damaged.append(range(first + low, first + high))
    merged: list[range] = []
    for rows in sorted(filter(None, damaged), key=lambda rows: rows.start):
        if merged and merged[-1].stop >= rows.start:
            rows = range(merged[-1].start, max(merged.pop().stop, rows.stop))
        merged.append(rows)
    return merged
