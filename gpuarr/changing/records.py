"""Reading and assigning some fields of an array of records, a few chunks at a time."""

import math
from collections.abc import Iterator

import numpy as np

from gpuarr.changing import broadcasting, casting
from gpuarr.changing.edits import Draft, Edits
from gpuarr.devices.host import HostArray
from gpuarr.devices.placement import Placement
from gpuarr.formats.arrays import StoredArray
from gpuarr.layout.grid import Box
from gpuarr.layout.indexing import Fields, Index
from gpuarr.layout.selection import Pieces, Selection, everything, selection_shape
from gpuarr.pipeline.call import Call, Settings
from gpuarr.reading.results import STREAMED_BYTES, read_bits, read_new


def read_fields(array: StoredArray, index: Index, fields: Fields, settings: Settings) -> np.ndarray:
    """`array[key][fields]`, on the host."""
    result = np.zeros(index.shape, array.dtype[fields])
    if not _is_streamed(index) or array.dtype.hasobject:
        result[...] = read_new(array, index, Placement.parse("cpu"), settings)[fields]
        return result
    with Call(settings) as call:
        for part, box in _pieces(array, index.selection):
            records = read_bits(array, part, call).view(array.dtype)
            _by_selection(result, index)[box] = records[fields]
    return result


def field_values(
    value: np.ndarray, index: Index, fields: Fields, records: np.dtype
) -> dict[str, np.ndarray]:
    """For each field, what is to be stored in it. As in NumPy, records are matched by position."""
    names = [fields] if isinstance(fields, str) else fields
    if isinstance(fields, str):
        columns = [value]
    elif value.dtype.names is None:
        columns = [_over_items(value, value.ndim, records[name]) for name in names]
    elif len(value.dtype.names) == len(names):
        pairs = zip(value.dtype.names, names, strict=True)
        columns = [_over_items(value[own], value.ndim, records[name]) for own, name in pairs]
    else:
        raise TypeError(f"records of {list(value.dtype.names)} cannot fill the fields {names}")
    values = {}
    for name, column in zip(names, columns, strict=True):
        shape = index.shape + records[name].shape
        broadcasting.check_broadcasts(column.shape, shape)
        column = casting.cast_exactly(column, records[name].base)
        column = column.reshape(column.shape[max(0, column.ndim - len(shape)) :])
        values[name] = np.broadcast_to(column, shape)
    return values


def assign_fields(
    edits: Edits, draft: Draft, index: Index, values: dict[str, np.ndarray], call: Call
) -> None:
    """`values` is from `field_values`, and the index picks at least one record."""
    if not _is_streamed(index):
        selection = index.selection or everything((1,))
        records = read_bits(draft, selection, call).view(draft.dtype)
        for name, column in values.items():
            items = (slice(None),) * draft.dtype[name].ndim
            records.reshape(selection_shape(index.selection))[name][index.rest + items] = column
        edits.assign(draft.name, selection, HostArray.of(records), call)
        return
    for part, box in _pieces(draft, index.selection):
        records = read_bits(draft, part, call).view(draft.dtype)
        for name, column in values.items():
            records[name] = _by_selection(column, index)[box]
        edits.assign(draft.name, part, HostArray.of(records), call)


def _is_streamed(index: Index) -> bool:
    return index.reversed_axes is not None and bool(index.selection) and math.prod(index.shape) > 0


def _by_selection(values: np.ndarray, index: Index) -> np.ndarray:
    """A view of what has the index's shape, and then a field's, with the selection's axes."""
    shape = selection_shape(index.selection) + values.shape[len(index.shape) :]
    return np.flip(values.reshape(shape), index.reversed_axes)


def _over_items(column: np.ndarray, rank: int, field: np.dtype) -> np.ndarray:
    """With axes after the first `rank`, so that each record's value fills that record's field."""
    missing = max(0, field.ndim - (column.ndim - rank))
    return np.expand_dims(column, tuple(range(rank, rank + missing)))


def _pieces(array: StoredArray, selection: Selection) -> Iterator[tuple[Selection, Box]]:
    most = max(1, STREAMED_BYTES // array.grid.chunk_bytes)
    return Pieces(selection, array.grid.chunks).cut(most)
