"""Reading some rows of one array into memory, and picking batches from them."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gpuarr.formats.ragged import StoredRagged
from gpuarr.formats.stored import StoredArray
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import CHUNK_BYTES, Shape
from gpuarr.layout.selection import as_array, everything

Column = StoredArray | StoredRagged
Allocate = Callable[[Shape, np.dtype], np.ndarray]
Rows = range | np.ndarray  # numbers of rows in the file, in any order; an array is int64

LENGTHS_SUFFIX = "_lengths"
# Index arithmetic takes several words for each row, so it works on this many at a time.
ROWS_AT_ONCE = 1 << 18
# A read can be stopped between pieces. Ragged ones end inside a chunk, which costs a seek.
_PIECE_BYTES = 4 * CHUNK_BYTES
_RAGGED_PIECE_BYTES = 16 * CHUNK_BYTES
# From this length on, a Python step for each row costs less than an index for each item.
_LONG_ROW = 256


class Stopped(Exception):
    """Nobody wants the rows any more."""


@dataclass(frozen=True)
class Workspace:
    """Where a read gets its memory, and how it learns that it should give up."""

    allocate: Allocate = np.empty
    stopped: Callable[[], bool] = lambda: False

    def check(self) -> None:
        if self.stopped():
            raise Stopped


class Loaded(Protocol):
    """Rows in memory. What it returns is a copy."""

    def rows(self, indices: np.ndarray) -> Any:
        """A sequence with one item for each row."""

    def batch(self, indices: np.ndarray, pad: Any, allocate: Allocate) -> dict[str, Any]:
        """This array's entries in a batch. `pad` is None unless it `is_padded`."""


def is_padded(column: Column) -> bool:
    return isinstance(column, StoredRagged) and column.row_kind == "array"


def bulk(column: Column) -> StoredArray:
    """The dense array that holds a column's values."""
    return column.values if isinstance(column, StoredRagged) else column


def step_bytes(array: StoredArray) -> int:
    """Of one position along axis 0."""
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def ascends(rows: Rows) -> bool:
    if isinstance(rows, range):
        return rows.step > 0
    return bool((rows[1:] > rows[:-1]).all())


def in_groups(rows: Rows) -> Iterator[tuple[int, Rows]]:
    for first in range(0, len(rows), ROWS_AT_ONCE):
        yield first, rows[first : first + ROWS_AT_ONCE]


def load_rows(column: Column, rows: Rows, workspace: Workspace) -> Loaded:
    """Read each row once, in the file's order and in the calling thread."""
    places = None
    if not ascends(rows):
        rows, places = np.unique(as_array(rows), return_inverse=True)
    if isinstance(column, StoredRagged):
        return _RaggedRows(column, rows, places, workspace)
    return _DenseRows(column, rows, places, workspace)


def _take(bits: np.ndarray, indices: np.ndarray, allocate: Allocate) -> np.ndarray:
    out = allocate((*indices.shape, *bits.shape[1:]), bits.dtype)
    return bits.take(indices, 0, out, "wrap")  # the default mode would go through a copy


class _DenseRows:
    def __init__(
        self, array: StoredArray, rows: Rows, places: np.ndarray | None, workspace: Workspace
    ) -> None:
        self._array, self._places = array, places
        holder = array.dtype if array.dtype.hasobject else bits_dtype(array.dtype)
        self._bits = workspace.allocate((len(rows), *array.shape[1:]), holder)
        if not self._bits.size:
            return
        most_chunks = max(1, _PIECE_BYTES // array.grid.chunk_bytes)
        for first, group in in_groups(rows):
            selection = (group, *everything(array.shape[1:]))
            array.prepare(selection)
            for piece, box in array.cut(selection, most_chunks):
                workspace.check()
                array.read(piece, self._bits[first:][box])

    def rows(self, indices: np.ndarray, allocate: Allocate = np.empty) -> Any:
        if self._places is not None:
            indices = self._places[indices]
        taken = _take(self._bits, indices, allocate)
        return list(taken) if taken.dtype.hasobject else taken.view(self._array.dtype)

    def batch(self, indices: np.ndarray, pad: Any, allocate: Allocate) -> dict[str, Any]:
        return {self._array.name: self.rows(indices, allocate)}


class _RaggedRows:
    def __init__(
        self, column: StoredRagged, rows: Rows, places: np.ndarray | None, workspace: Workspace
    ) -> None:
        self._column, self._places = column, places
        starts, edges = np.empty(len(rows), np.int64), np.zeros(len(rows) + 1, np.int64)
        for first, group in in_groups(rows):
            workspace.check()
            begins, ends = column.spans(as_array(group))
            starts[first:][: len(group)], edges[first + 1 :][: len(group)] = begins, ends - begins
        self._edges = np.cumsum(edges, out=edges)

        values = column.values
        shape = (int(edges[-1]) + 1, *values.shape[1:])  # the last step is for padding
        self._bits = workspace.allocate(shape, bits_dtype(values.dtype))
        piece_steps = max(1, _RAGGED_PIECE_BYTES // max(1, column.step_bytes))
        for first, group in in_groups(starts):
            pieces = edges[first:][: len(group)] // piece_steps
            inner = np.flatnonzero(np.diff(pieces)) + first + 1
            for begin, end in itertools.pairwise([first, *inner.tolist(), first + len(group)]):
                workspace.check()
                stops = starts[begin:end] + np.diff(edges[begin : end + 1])
                column.read_spans(starts[begin:end], stops, self._bits[edges[begin] : edges[end]])

    def rows(self, indices: np.ndarray) -> list[Any]:
        starts, lengths = self._spans(indices)
        if self._is_long(lengths):
            joined = np.concatenate(list(self._slices(starts, lengths)))
        else:
            shifts = np.repeat(starts + lengths - np.cumsum(lengths), lengths)
            joined = self._bits.take(shifts + np.arange(len(shifts)), axis=0)
        return self._column.split(joined.view(self._column.values.dtype), lengths)

    def batch(self, indices: np.ndarray, pad: Any, allocate: Allocate) -> dict[str, Any]:
        name = self._column.name
        if pad is None:
            return {name: self.rows(indices)}
        starts, lengths = self._spans(indices)
        pad, longest = pad.view(self._bits.dtype), int(lengths.max())
        if self._is_long(lengths):
            padded = allocate((len(indices), longest, *self._bits.shape[1:]), pad.dtype)
            for target, row in zip(padded, self._slices(starts, lengths), strict=True):
                target[: len(row)], target[len(row) :] = row, pad
        else:
            steps = np.arange(longest)
            self._bits[-1] = pad  # every thread writes the same
            sources = np.where(steps < lengths[:, None], starts[:, None] + steps, -1)
            padded = _take(self._bits, sources, allocate)
        return {name: padded.view(self._column.dtype), name + LENGTHS_SUFFIX: lengths}

    def _spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._places is not None:
            indices = self._places[indices]
        starts = self._edges[indices]
        return starts, self._edges[indices + 1] - starts

    def _slices(self, starts: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            yield self._bits[start : start + length]

    @staticmethod
    def _is_long(lengths: np.ndarray) -> bool:
        return int(lengths.max()) >= _LONG_ROW
