"""Reading some rows of one array into memory, and picking batches from them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np

from gpuarr import _native
from gpuarr.datasets.decoding import Piece, check_wanted, read_pieces
from gpuarr.datasets.joined import Column, Rows, ascends, model_of, scan_bytes, segments
from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import StoredArray
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import CHUNK_BYTES, Shape
from gpuarr.layout.selection import Selection, as_array, everything
from gpuarr.layout.sizes import format_bytes
from gpuarr.pipeline.call import Call

Allocate = Callable[[Shape, np.dtype], np.ndarray]

LENGTHS_SUFFIX = "_lengths"
# Index arithmetic takes several words for each row, so it works on this many at a time.
ROWS_AT_ONCE = 1 << 18
# From this length on, a Python step for each row costs less than an index for each item.
_LONG_ROW = 256
_NO_LIMIT = 1 << 62
_MOST_SCAN_BYTES = 16 << 20


def step_bytes(array: StoredArray) -> int:
    """Of one position along axis 0."""
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def in_groups(rows: Rows) -> Iterator[tuple[int, Rows]]:
    for first in range(0, len(rows), ROWS_AT_ONCE):
        yield first, rows[first : first + ROWS_AT_ONCE]


def check_row_reads(column: Column, bytes_at_once: int = 0) -> None:
    """Reading a CSC matrix a few rows at a time would take time that grows as its size squared."""
    size = scan_bytes(column)
    if size > max(_MOST_SCAN_BYTES, bytes_at_once):
        raise UnsupportedError(
            f"{column.name!r} is stored by columns, so each read of rows would go through all its "
            f"{format_bytes(size)}: save matrix.tocsr(), or use a gpuarr.Loader with "
            f"buffer={size} or more"
        )


def load_rows(
    column: Column, rows: Rows, call: Call | None = None, allocate: Allocate = np.empty
) -> "Loaded":
    """Read each row once, in the file's order. With a `call`, its threads decode them."""
    kind = _DenseRows if column.row_kind == "dense" else _RaggedRows
    return kind(column, rows, call, allocate)


def _distinct(rows: Rows) -> tuple[Rows, np.ndarray | None]:
    """The rows once each and ascending, and the place of each among those, if that differs."""
    if ascends(rows):
        return rows, None
    return np.unique(as_array(rows), return_inverse=True)


def _read_text(array: StoredArray, selection: Selection, out: np.ndarray) -> None:
    """Into room for another file's longer strings."""
    narrow = array.read_new(selection)
    out.view(f"S{out.itemsize}")[...] = narrow.view(f"S{narrow.itemsize}")


class _DenseRows:
    def __init__(self, column: Column, rows: Rows, call: Call | None, allocate: Allocate) -> None:
        rows, self._places = _distinct(rows)
        self._array = column
        holder = column.dtype if column.dtype.hasobject else bits_dtype(column.dtype)
        self._bits = allocate((len(rows), *model_of(column).shape[1:]), holder)
        if self._bits.size:
            piece_bytes = CHUNK_BYTES if call else 4 * CHUNK_BYTES
            pieces = (
                piece
                for _, part, within, places in segments(column, rows)
                for piece in self._pieces(part.values, within, self._bits[places], piece_bytes)
            )
            read_pieces(pieces, call)

    @staticmethod
    def _pieces(array: StoredArray, rows: Rows, out: np.ndarray, size: int) -> Iterator[Piece]:
        fill: Any = (
            partial(_read_text, array) if array.dtype.itemsize < out.itemsize else array.read
        )
        for first, group in in_groups(rows):
            selection = (group, *everything(array.shape[1:]))
            array.prepare(selection)
            for part, box in array.cut(selection, max(1, size // array.grid.chunk_bytes)):
                yield Piece(array, part, len(part[0]), partial(fill, part, out[first:][box]))

    def rows(self, indices: np.ndarray, allocate: Allocate = np.empty) -> Any:
        if self._places is not None:
            indices = self._places[indices]
        taken = allocate((len(indices), *self._bits.shape[1:]), self._bits.dtype)
        self._bits.take(indices, 0, taken, "wrap")  # the default mode would go through a copy
        return list(taken) if taken.dtype.hasobject else taken.view(self._array.dtype)

    def batch(self, indices: np.ndarray, pad: Any, allocate: Allocate) -> dict[str, Any]:
        return {self._array.name: self.rows(indices, allocate)}


class _RaggedRows:
    def __init__(self, column: Column, rows: Rows, call: Call | None, allocate: Allocate) -> None:
        rows, self._places = _distinct(rows)
        self._column, self._longest = cast(StoredRagged, model_of(column)), 0
        starts, edges = np.empty(len(rows), np.int64), np.zeros(len(rows) + 1, np.int64)
        for _, part, within, here in segments(column, rows):
            for first, group in in_groups(within):
                check_wanted()
                begins, ends = cast(StoredRagged, part).spans(as_array(group))
                span = slice(first, first + len(group))
                starts[here][span], edges[1:][here][span] = begins, ends - begins
        self._edges = np.cumsum(edges, out=edges)

        values = self._column.values
        self._bits = allocate((int(edges[-1]), *values.shape[1:]), bits_dtype(values.dtype))
        pieces = (
            piece
            for _, part, _, here in segments(column, rows)
            for piece in self._pieces(cast(StoredRagged, part), starts, cast(slice, here), call)
        )
        read_pieces(pieces, call)

    def _pieces(
        self, part: StoredRagged, all_starts: np.ndarray, here: slice, call: Call | None
    ) -> Iterator[Piece]:
        """The values of the rows `here`, cut where chunks end, even inside a row."""
        grid, filled = part.values.grid, int(self._edges[here.start])
        height = grid.chunks[0] * max(1, CHUNK_BYTES // max(1, grid.chunk_bytes))
        height = height if call else _NO_LIMIT
        for first in range(here.start, here.stop, ROWS_AT_ONCE):
            starts = all_starts[first : here.stop][:ROWS_AT_ONCE]
            stops = starts + np.diff(self._edges[first:][: len(starts) + 1])
            row = high = 0
            while row < len(starts):
                low = max(high, int(starts[row]))
                high = low - low % height + height
                rows = slice(row, starts.searchsorted(high))
                begins, ends = np.maximum(starts[rows], low), np.minimum(stops[rows], high)
                size = int((ends - begins).sum())
                if size:
                    read = partial(part.read_spans, begins, ends, self._bits[filled:][:size])
                    between = (range(low, ends[-1]), *everything(grid.shape[1:]))
                    yield Piece(part.values, between, size, read)
                row, filled = int(stops.searchsorted(high, "right")), filled + size

    def rows(self, indices: np.ndarray) -> list[Any]:
        starts, lengths = self._spans(indices)
        if lengths.max() >= _LONG_ROW:
            spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            joined = np.concatenate([self._bits[start:stop] for start, stop in spans])
        else:
            shifts = np.repeat(starts + lengths - np.cumsum(lengths), lengths)
            joined = self._bits.take(shifts + np.arange(len(shifts)), axis=0)
        return self._column.split(joined.view(self._column.values.dtype), lengths)

    def batch(self, indices: np.ndarray, pad: Any, allocate: Allocate) -> dict[str, Any]:
        """`pad` is None for bytes and strings, which come as a list."""
        name = self._column.name
        if pad is None:
            return {name: self.rows(indices)}
        starts, lengths = self._spans(indices)
        count, longest, inner = len(indices), int(lengths.max()), self._bits.shape[1:]
        # Room for the longest batch so far lets any buffer be reused. Untouched pages cost nothing.
        self._longest = max(self._longest, longest)
        room = allocate((count * min(self._longest, 3 * longest), *inner), self._bits.dtype)
        padded = room[: count * longest].reshape(count, longest, *inner)
        pad_bytes, pad = pad.tobytes(), pad.view(padded.dtype)
        _native.pad_rows(self._bits, starts, lengths, self._column.step_bytes, pad_bytes[0], padded)
        if len(set(pad_bytes)) > 1:  # unlike 0 and -1
            for row, length in zip(padded, lengths.tolist(), strict=True):
                row[length:] = pad
        return {name: padded.view(self._column.dtype), name + LENGTHS_SUFFIX: lengths}

    def _spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._places is not None:
            indices = self._places[indices]
        starts = self._edges[indices]
        return starts, self._edges[indices + 1] - starts


# Rows in memory. `rows` gives copies of some, and `batch` this array's entries in a batch.
Loaded = _DenseRows | _RaggedRows
