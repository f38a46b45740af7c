"""Reading the rows of ragged arrays."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from gpuarr.devices import host
from gpuarr.devices.placement import Placement
from gpuarr.kinds.opening import AnyArray
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.layout.grid import CHUNK_BYTES
from gpuarr.layout.indexing import parse_index
from gpuarr.pipeline.stream import Scan, stream
from gpuarr.reading.results import Pending, Results


def place_for(array: AnyArray, placement: Placement, among_others: bool = False) -> Placement:
    """Rows of bytes and strings always stay on the host."""
    if array.row_kind in ("bytes", "str"):
        return Placement(None, placement.named)
    return placement.for_dtype(array.dtype, among_others=among_others)


def read_rows(
    array: StoredRagged, rows: np.ndarray, placement: Placement, results: Results
) -> Pending:
    """`placement` must be one that `place_for` returned."""
    starts, stops = array.spans(rows)
    lengths, values, call = stops - starts, array.values, results.call
    if not len(rows):
        return list
    if array.row_kind == "array" and (starts[1:] == stops[:-1]).all():
        unbroken = results.new(
            values, parse_index(slice(starts[0], stops[-1]), values.shape), placement
        )
        return lambda: array.split(unbroken(), lengths)

    edges = np.concatenate([[0], np.cumsum(lengths)])
    host.check_fits(int(edges[-1]) * array.step_bytes)
    joined = None
    if array.row_kind == "array":
        joined = host.allocate((int(edges[-1]), *values.shape[1:]), values.dtype)

    def read(first: int, end: int) -> tuple[list[Any], int]:
        out = None if joined is None else joined[edges[first] : edges[end]]
        out = array.read_spans(starts[first:end], stops[first:end], out)
        return array.split(out, lengths[first:end]) if joined is None else [], out.nbytes

    borders = (np.flatnonzero(np.diff(edges[:-1] * array.step_bytes // CHUNK_BYTES)) + 1).tolist()
    spans = itertools.pairwise([0, *borders, len(rows)])
    scans = (Scan(values, partial(read, *span), 3 * CHUNK_BYTES) for span in spans)
    texts: list[Any] = []
    with stream(scans, call) as found:
        for some, nbytes in found:
            texts += some
            call.advance(nbytes)
    if joined is None:
        return lambda: texts
    placed = results.place(joined, placement)
    return lambda: array.split(placed(), lengths)
