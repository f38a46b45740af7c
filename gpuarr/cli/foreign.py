"""What other programs' HDF5 files hold and gpuarr's do not, in the nearest form that they do."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuarr.devices.placement import Placement
from gpuarr.errors import UnsupportedError
from gpuarr.formats.files import OpenFile
from gpuarr.formats.foreign.hdf5.source import Source
from gpuarr.formats.foreign.hdf5.values import read_attrs
from gpuarr.formats.ragged import StoredRagged
from gpuarr.formats.stored import InMemoryArray, StoredArray, StoredFile
from gpuarr.layout.indexing import parse_index
from gpuarr.layout.selection import Selection, take
from gpuarr.pipeline.results import read_new
from gpuarr.pipeline.settings import Settings

_ROWS_AT_ONCE = 256


def all_attrs(file: StoredFile) -> dict[str, Any]:
    """The file's, with those of its arrays and their groups under names such as "x/units"."""
    attrs = dict(file.attrs)
    own = [name for name in file.arrays if file.uuid is not None and name not in file.added]
    others = (name for name in file.arrays if file.uuid is None or name in file.added)
    owners = {name: file.get(name).details().get("attrs", {}) for name in others}
    with contextlib.closing(Source(OpenFile.for_reading(file.path), True)) as source:
        if file.uuid is not None:  # another program may have added some
            with source.guard("the attributes"):
                in_root = read_attrs(source, source.hdf5)
            attrs |= {name: value for name, value in in_root.items() if name not in attrs}
        for name in (*own, *_groups(file.arrays)):
            with source.guard(repr(name)):
                if (found := source.hdf5.get(name)) is not None:
                    owners[name] = read_attrs(source, found)
    for owner, its_attrs in owners.items():
        for name, value in its_attrs.items():
            if (full_name := f"{owner}/{name}") in attrs:
                raise UnsupportedError(f"two attributes would be {full_name!r}: pass --drop-attrs")
            attrs[full_name] = value
    return attrs


def _groups(names: Iterable[str]) -> list[str]:
    return sorted({name[:at] for name in names for at, mark in enumerate(name) if mark == "/"})


def as_ragged(array: StoredArray) -> StoredRagged:
    """A list of variable-length strings or arrays. It is read twice: first for the lengths."""
    if len(array.shape) != 1 or array.dtype.names:
        raise UnsupportedError(
            f"{array.name!r} holds items of variable length in the shape {array.shape}, and gpuarr "
            "stores only a flat list of them: pick the other arrays with --name"
        )
    offsets = np.zeros(array.shape[0] + 1, "<i8")
    for start in range(0, array.shape[0], _ROWS_AT_ONCE):
        rows = _read_rows(array, start, start + _ROWS_AT_ONCE)
        offsets[start + 1 :][: len(rows)] = [len(_values(row)) for row in rows]
    np.cumsum(offsets, out=offsets)
    first = next(iter(_read_rows(array, 0, 1)), b"")
    kind = "array" if isinstance(first, np.ndarray) else type(first).__name__
    values = _Joined(array, offsets, _values(first).dtype)
    stored_offsets = InMemoryArray(array.path, array.name, offsets)
    return StoredRagged(array.path, array.name, kind, values, stored_offsets)


class _Joined(StoredArray):
    """The rows' values, end to end."""

    def __init__(self, rows: StoredArray, offsets: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(rows.path, rows.name, (int(offsets[-1]),), dtype, None)
        self._rows, self._offsets = rows, offsets

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        (positions,) = selection
        first, end = np.searchsorted(self._offsets, [positions[0], positions[-1]], "right")
        rows = [_values(row) for row in _read_rows(self._rows, first - 1, end)]
        joined = np.concatenate(rows, dtype=self.dtype).view(out.dtype)
        out[...] = take(joined, (int(self._offsets[first - 1]),), selection)


def _read_rows(array: StoredArray, start: int, stop: int) -> np.ndarray:
    index = parse_index(slice(start, stop), array.shape)
    return read_new(array, index, Placement(None, True), Settings("cpu", 1))


def _values(row: Any) -> np.ndarray:
    if isinstance(row, str):
        row = row.encode()
    return np.frombuffer(row, np.uint8) if isinstance(row, bytes) else row
