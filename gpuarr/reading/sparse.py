"""Checking sparse matrices on their way in, and reading them whole or in part."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from gpuarr.devices import sparse_matrices
from gpuarr.devices.memory import Memory, rows_of
from gpuarr.devices.placement import Placement
from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.sparse_spec import SparseSpec
from gpuarr.kinds.opening import AnyArray
from gpuarr.kinds.sparse import Lines, StoredSparse, index_dtype, join_lines
from gpuarr.layout.dtypes import as_complex, is_extension
from gpuarr.layout.grid import CHUNK_BYTES
from gpuarr.layout.indexing import whole
from gpuarr.layout.selection import Positions
from gpuarr.pipeline.call import Call, Settings
from gpuarr.pipeline.fetching import to_host
from gpuarr.pipeline.stream import Scan, gather
from gpuarr.reading.nonzeros import compress_rows
from gpuarr.reading.results import Pending, Results

_HOST = Placement(None, True)


def check_parts(spec: SparseSpec, parts: list[Memory]) -> None:
    """Of a matrix to save. Libraries let invalid ones be made, which could not be loaded."""
    data, indices, indptr = parts
    problem = None
    if (indices.shape, indptr.shape) != (data.shape, (spec.lines + 1,)) or len(data.shape) != 1:
        problem = "its parts do not fit its shape"
    else:
        last = 0
        for number, edges in enumerate(_on_host(indptr)):
            if edges[0] < last or (edges[0] and not number) or (edges[1:] < edges[:-1]).any():
                problem = "its indptr does not rise from 0"
            last = int(edges[-1])
        if last != data.shape[0]:
            problem = "its indptr does not end at its number of values"
        if any(not 0 <= some.min() <= some.max() < spec.width for some in _on_host(indices)):
            problem = "an index lies outside it"
    if problem:
        raise ValueError(f"this sparse matrix is invalid, as {problem}: build it again")


def check_no_duplicates(name: str, parts: list[Memory]) -> None:
    """Of a matrix to round. Values at one place are added up, and so would their errors be."""
    with Call(Settings("cpu")) as call:
        indptr = to_host(parts[2], call).astype(np.int64)
        firsts = indptr.searchsorted(range(0, indptr[-1], CHUNK_BYTES // 8))
        for first, end in itertools.pairwise(np.unique([*firsts, len(indptr) - 1])):
            edges = indptr[first : end + 1]
            indices = to_host(rows_of(parts[1], *edges[[0, -1]].tolist()), call).astype(np.int64)
            if len(Lines(indices, indices, edges - edges[0]).canonical().data) < len(indices):
                raise ValueError(
                    f"{name!r} has several values at one place, whose errors would add up to more "
                    "than abs_error: call sum_duplicates() on the matrix first"
                )


def _on_host(memory: Memory) -> Iterator[np.ndarray]:
    """A range at a time."""
    step = CHUNK_BYTES // memory.dtype.itemsize
    with Call(Settings("cpu")) as call:
        for start in range(0, memory.shape[0], step):
            yield to_host(rows_of(memory, start, min(start + step, memory.shape[0])), call)


def can_be_sparse(array: AnyArray) -> bool:
    is_number = as_complex(array.dtype).kind in "biufc" or is_extension(array.dtype)
    return isinstance(array, StoredArray) and len(array.shape) == 2 and is_number


def place_for(array: StoredArray, placement: Placement) -> Placement:
    indices = index_dtype(getattr(array, "count", 0), *array.shape)
    return sparse_matrices.place_for(array.name, array.dtype, indices, placement)[0]


def read_whole(array: AnyArray, placement: Placement, results: Results) -> Pending:
    if not can_be_sparse(array):
        raise UnsupportedError(
            f"sparse=True needs a matrix of numbers, but {array.name!r} is {array.dtype} of shape "
            f"{array.shape}"
        )
    array, call = array.values, results.call
    placement = place_for(array, placement)
    if not isinstance(array, StoredSparse):
        lines = compress_rows(array, placement.gpu, call)
        return place(array.name, SparseSpec.parse("csr", array.shape), lines, placement, results)
    array.parts[2].prepare((range(1),))
    indptr = array.read_indptr()
    call.advance(array.parts[2].raw_bytes + array.parts[1].raw_bytes - array.indices.raw_bytes)
    if placement.framework or not array.dtype.isnative or array.dtype.names:
        inner = Results(call, host_allowed=True)
        found = [inner.new(part, whole(part.shape), _HOST) for part in (array.data, array.indices)]
        inner.run()
        lines = Lines(found[0](), found[1](), indptr)
        return place(array.name, array.spec, lines, placement, results)
    found = [results.new(p, whole(p.shape), placement) for p in (array.data, array.indices)]
    found.append(results.place(indptr, placement))
    return lambda: sparse_matrices.put_together(*array.spec, [f() for f in found], placement)


def read_part(
    array: StoredSparse, key: list[Positions | None], placement: Placement, results: Results
) -> Pending:
    """`key` has, for each axis, the positions in any order, or None for all."""
    spec = array.spec
    lines, across = key[spec.major], key[1 - spec.major]
    lines = range(spec.lines) if lines is None else lines
    placement = place_for(array, placement)
    picker = None if across is None else _Picker(across)

    def read(band: Positions) -> Lines:
        found = array.read_lines(band)
        return found if picker is None else picker.pick(found)

    array.prepare(())
    bands = array.bands(lines, CHUNK_BYTES)
    parts = gather((Scan(array, partial(read, b), 4 * CHUNK_BYTES) for b in bands), results.call)
    spec = spec.with_lines(len(lines), None if across is None else len(across))
    joined = join_lines(parts or [array.read_lines(range(0))], max(spec.shape))
    return place(array.name, spec, joined, placement, results)


class _Picker:
    """Keeps some positions of each line, which may come in any order and repeat."""

    def __init__(self, positions: Positions) -> None:
        self._positions = positions
        if not isinstance(positions, range):
            self._order = np.argsort(positions, kind="stable")
            self._rising = positions[self._order]

    def pick(self, lines: Lines) -> Lines:
        if isinstance(wanted := self._positions, range):  # which may be too long to list
            step = wanted.step if len(wanted) > 1 else 1
            places, rest = np.divmod(lines.indices - np.int64(wanted.start), step)
            counts = (rest == 0) & (places >= 0) & (places < len(wanted))
            edges, places = np.concatenate([[0], np.cumsum(counts)]), places[counts]
        else:
            firsts = self._rising.searchsorted(lines.indices)
            counts = self._rising.searchsorted(lines.indices, "right") - firsts
            edges = np.concatenate([[0], np.cumsum(counts)])
            places = self._order[np.repeat(firsts - edges[:-1], counts) + np.arange(edges[-1])]
        picked = Lines(np.repeat(lines.data, counts), places, edges[lines.indptr])
        return picked.canonical()


def for_library(lines: Lines, placement: Placement) -> Lines:
    """With values that it can compute on, and in the order that it relies on."""
    data = lines.data.view(as_complex(lines.data.dtype))
    if not data.dtype.isnative:
        data = data.astype(data.dtype.newbyteorder("="))
    lines = lines._replace(data=data, indptr=lines.indptr.astype(lines.indices.dtype, copy=False))
    return lines.canonical() if placement.framework else lines


def place(
    name: str, spec: SparseSpec, lines: Lines, placement: Placement, results: Results
) -> Pending:
    lines = for_library(lines, placement)
    sparse_matrices.place_for(name, lines.data.dtype, lines.indices.dtype, placement)
    found = [results.place(part, placement) for part in lines]
    return lambda: sparse_matrices.put_together(*spec, [part() for part in found], placement)
