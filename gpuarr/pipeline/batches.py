"""Streaming an array's rows in order, with the next ones read while these are in use."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuarr import process
from gpuarr.devices import host, sparse_matrices
from gpuarr.devices.feed import Feed, Parcel
from gpuarr.devices.placement import Placement
from gpuarr.formats.arrays import StoredArray, fetching_ahead
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import CHUNK_BYTES
from gpuarr.layout.selection import Positions, everything
from gpuarr.pipeline import sparse
from gpuarr.threads import Scheduler, Task

_SLAB_BYTES = 4 * CHUNK_BYTES
_AHEAD_BYTES = 64 << 20

# Queues one slab's reading, and gives the function that then returns its arrays.
_Begin = Callable[[Scheduler], Callable[[], dict[str, Any]]]


def dense_batches(
    array: StoredArray, length: int, rows: int | None, placement: Placement, threads: int | None
) -> Iterator[Any]:
    """A slab holds several small batches, so that no block is decoded for each of them."""
    row_bytes = max(1, math.prod(array.shape[1:]) * array.dtype.itemsize)
    unit = rows or min((array.grain or array.grid.chunks)[0], max(1, _AHEAD_BYTES // row_bytes))
    height = unit * max(1, _SLAB_BYTES // (unit * row_bytes))

    def begin(first: int, pool: Scheduler) -> Callable[[], dict[str, Any]]:
        selection = (range(length)[first : first + height], *everything(array.shape[1:]))
        slab = host.allocate(tuple(map(len, selection)), array.dtype)
        bits = slab if slab.dtype.hasobject else slab.view(bits_dtype(slab.dtype))
        if slab.size:
            array.prepare(selection)
        most = max(1, CHUNK_BYTES // max(1, array.grid.chunk_bytes))
        pieces = array.cut(selection, most) if slab.size else ()
        reads = [pool.submit(partial(array.read, part, bits[box], True)) for part, box in pieces]

        def finish() -> dict[str, Any]:
            for read in reads:
                pool.take(read)
            return {"rows": slab}

        return finish

    slabs = (partial(begin, first) for first in range(0, length, height))
    with fetching_ahead([(array, everything((length, *array.shape[1:])))]):
        for slab in _stream(slabs, height * row_bytes, placement, _threads(array, threads)):
            yield from _cut(slab.pop("rows"), rows or height)


def sparse_batches(
    array: StoredSparse, lines: int | None, placement: Placement, threads: int | None
) -> Iterator[Any]:
    """Of rows for CSR, and of columns for CSC."""
    spec = array.spec
    every, size = range(spec.lines), array.part_bytes * (lines or 0) // max(1, spec.lines)

    def read(band: Positions) -> dict[str, Any]:
        return sparse.for_library(array.read_lines(band), placement)._asdict()

    def begin(band: Positions, pool: Scheduler) -> Callable[[], dict[str, Any]]:
        return partial(read, band)

    array.prepare(())
    bands = (
        (every[n : n + lines] for n in every[::lines]) if lines else array.bands(every, _SLAB_BYTES)
    )
    slabs = (partial(begin, band) for band in bands)
    for parts in _stream(slabs, max(size, _SLAB_BYTES), placement, _threads(array, threads)):
        band_spec = spec.with_lines(len(parts["indptr"]) - 1)
        yield sparse_matrices.put_together(*band_spec, list(parts.values()), placement)


def ragged_batches(
    array: StoredRagged, length: int, rows: int | None, placement: Placement, threads: int | None
) -> Iterator[list[Any]]:
    row_bytes = max(64, array.raw_bytes // max(1, length))
    height = (rows or 1) * max(1, CHUNK_BYTES // ((rows or 1) * row_bytes))

    def read(first: int) -> dict[str, Any]:
        starts, stops = array.spans(np.arange(first, min(first + height, length)))
        values, lengths = array.read_spans(starts, stops), stops - starts
        if array.row_kind != "array":
            return {"rows": array.split(values, lengths)}
        return {"values": values, "lengths": lengths.tolist()}

    def begin(first: int, pool: Scheduler) -> Callable[[], dict[str, Any]]:
        return partial(read, first)

    slabs = (partial(begin, first) for first in range(0, length, height))
    for slab in _stream(slabs, height * row_bytes, placement, _threads(array.values, threads)):
        yield from _cut(slab.get("rows") or array.split(*slab.values()), rows or height)


def _cut(slab: Any, rows: int) -> Iterator[Any]:
    return (slab[start : start + rows] for start in range(0, len(slab), rows))


def _threads(array: StoredArray, threads: int | None) -> int:
    return 1 if array.sequential else threads or host.available_cores()


def _stream(
    slabs: Iterable[_Begin], slab_bytes: int, placement: Placement, threads: int
) -> Iterator[dict[str, Any]]:
    depth, slabs = max(1, _AHEAD_BYTES // slab_bytes), iter(slabs)
    ahead: deque[Task[Parcel]] = deque()

    def stage(finish: Callable[[], dict[str, Any]]) -> Parcel:
        return process.as_user(feed.stage, finish())  # an exit waits for PyTorch and JAX

    def fill() -> None:
        while len(ahead) < depth and (begin := next(slabs, None)):
            ahead.append(pool.submit(partial(stage, begin(pool))))

    with Feed(placement) as feed, Scheduler(threads) as pool:
        fill()
        while ahead or feed.in_flight:
            if not feed.in_flight:
                feed.send(pool.take(ahead.popleft()))
            if placement.gpu is not None and ahead and ahead[0].done and not ahead[0].error:
                feed.send(pool.take(ahead.popleft()))  # it uploads while the last is in use
            fill()
            yield feed.receive()
