"""Other programs' variable-length items: a flat list is ragged, and other text gets a width."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuarr import interrupts
from gpuarr.errors import UnsupportedError
from gpuarr.formats import limits
from gpuarr.formats.arrays import ArrayView, InMemoryArray, StoredArray
from gpuarr.kinds.characters import Text, to_characters
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.layout.grid import slabs
from gpuarr.layout.selection import Selection, as_array, everything, from_box, take

_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 17  # in which a string of variable length counts as its pointer


Field = tuple[str, ...]  # the names that lead to a part of a record


def without_objects(array: StoredArray) -> StoredArray | StoredRagged:
    """In a form that a file can hold. The array is read twice: first for the lengths."""
    if len(array.shape) == 1 and not array.dtype.names:
        return as_ragged(array)
    return FixedWidth(array, dtype=_fixed_dtype(array))


def as_ragged(array: StoredArray) -> StoredRagged:
    """A flat list of variable-length strings or arrays."""
    offsets = np.zeros(array.shape[0] + 1, "<i8")
    for start in range(0, array.shape[0], _ROWS_AT_ONCE):
        rows = _read_rows(array, start, start + _ROWS_AT_ONCE)
        offsets[start + 1 :][: len(rows)] = [len(_values(array, row)) for row in rows]
    np.cumsum(offsets, out=offsets)
    first = next(iter(_read_rows(array, 0, 1)), b"")
    kind = "array" if isinstance(first, np.ndarray) else type(first).__name__
    values = _Joined(array, offsets, _values(array, first).dtype)
    stored_offsets = InMemoryArray(array.path, array.name, offsets)
    return StoredRagged(array.path, array.name, kind, values, stored_offsets)


class _Joined(StoredArray):
    """The rows' values, end to end."""

    sequential = True

    def __init__(self, rows: StoredArray, offsets: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(rows.path, rows.name, (int(offsets[-1]),), dtype, None)
        self._rows, self._offsets = rows, offsets

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        (positions,) = selection
        first, end = np.searchsorted(self._offsets, [positions[0], positions[-1]], "right")
        rows = [_values(self, row) for row in _read_rows(self._rows, first - 1, end)]
        joined = np.concatenate(rows, dtype=self.dtype).view(out.dtype)
        out[...] = take(joined, (int(self._offsets[first - 1]),), selection)


def _read_rows(array: StoredArray, start: int, stop: int) -> np.ndarray:
    return array.read_new((range(array.shape[0])[start:stop],))


def _values(array: StoredArray, row: Any) -> np.ndarray:
    if row is None:
        raise _cannot_store(array, "a null reference")
    try:
        row = row.encode() if isinstance(row, str) else row
    except UnicodeEncodeError:
        raise _cannot_store(array, "text that is marked as UTF-8 but is not") from None
    return np.frombuffer(row, np.uint8) if isinstance(row, bytes) else row


def as_characters(array: StoredArray) -> Text | None:
    """Strings in the form that NetCDF's readers take. None unless they can all be padded."""
    width, length, text_bytes = 1, 1, 0
    for values in _in_parts(array):
        items = values.ravel().tolist()
        if not all(isinstance(item, str) and not item.endswith("\0") for item in items):
            return None
        sizes = [len(item.encode(errors="surrogatepass")) for item in items]
        width, length = max(width, *sizes), max(length, *map(len, items))
        text_bytes += sum(sizes)
    if 4 * width * math.prod(array.shape) > limits.room(array.raw_bytes + text_bytes):
        return None
    return Text(_Characters(array, width), max(length, _fixed_length(array.dtype)))


def _fixed_length(dtype: np.dtype) -> int:
    return dtype.itemsize // 4 if dtype.kind == "U" else 0


class _Characters(StoredArray):
    sequential = True

    def __init__(self, text: StoredArray, width: int) -> None:
        super().__init__(text.path, text.name, (*text.shape, width), np.dtype("S1"), None)
        self._text = text

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        text = self._text.read_new(selection[:-1] or (range(1),))
        characters = to_characters(text, self.shape[-1])[..., as_array(selection[-1])]
        out.view(self.dtype)[...] = characters.reshape(out.shape)


class FixedWidth(ArrayView):
    """With each string padded to the longest in its field."""

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        out.view(self.dtype)[...] = self.base.read_new(selection)


def _fixed_dtype(array: StoredArray) -> np.dtype:
    widest: dict[Field, np.dtype] = {}
    text_bytes = 0
    for values in _in_parts(array):
        for field, items in _objects(values, ()):
            if not all(isinstance(item, str | bytes) for item in items):
                what = "arrays of different lengths, or null references, in a table"
                raise _cannot_store(array, what)
            if any(item[-1:] in ("\0", b"\0") for item in items):
                raise _cannot_store(array, "text that ends in NUL, which padding would lose")
            kind = "U" if isinstance(items[0], str) else "S"
            needed = np.dtype(f"{kind}{max(1, *map(len, items))}")
            widest[field] = np.promote_types(widest.get(field, needed), needed)
            text_bytes += sum(map(len, items))
    dtype = _with_widths(array.dtype, (), widest)
    if math.prod(array.shape) * dtype.itemsize > limits.room(array.raw_bytes + text_bytes):
        raise _cannot_store(array, "a table of text that padding would make over 64 times larger")
    return dtype


def _in_parts(array: StoredArray) -> Iterator[np.ndarray]:
    if array.raw_bytes:
        array.prepare(everything(array.grid.shape))
        for box in slabs(array.grid.shape, array.dtype.itemsize, _BYTES_AT_ONCE):
            interrupts.check()
            yield array.read_new(from_box(box))


def _objects(values: np.ndarray, field: Field) -> Iterator[tuple[Field, list[Any]]]:
    if values.dtype.names:
        for name in values.dtype.names:
            yield from _objects(values[name], (*field, name))
    elif values.dtype.hasobject:
        yield field, values.ravel().tolist()


def _with_widths(dtype: np.dtype, field: Field, widest: dict[Field, np.dtype]) -> np.dtype:
    if not dtype.hasobject:
        return dtype
    if dtype.subdtype:
        return np.dtype((_with_widths(dtype.base, field, widest), dtype.shape))
    if dtype.names:
        return np.dtype([(n, _with_widths(dtype[n], (*field, n), widest)) for n in dtype.names])
    return widest.get(field, np.dtype("U1"))


def _cannot_store(array: StoredArray, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{array.name!r} in {array.path} holds {what}. gpuarr cannot store that: copy the other "
        "arrays with `gpuarr convert --name`"
    )
