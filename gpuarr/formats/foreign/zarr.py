"""A Zarr store of version 2 or 3, as a file of arrays."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuarr import interrupts
from gpuarr.errors import UnsupportedError
from gpuarr.formats import limits
from gpuarr.formats.arrays import Attrs, StoredArray
from gpuarr.formats.contents import StoredFile, Unreadable, attempt
from gpuarr.formats.foreign.common import damaged
from gpuarr.formats.labels import Dims
from gpuarr.formats.manifest import LONE_NAME
from gpuarr.formats.zarr import fill_values
from gpuarr.formats.zarr.stores import import_zarr, is_store
from gpuarr.layout.grid import Box
from gpuarr.layout.selection import Selection, take

_MOST_CHUNKS_AT_ONCE = 256  # zarr-python makes a task for each
_OLD_DIMS = "_ARRAY_DIMENSIONS"  # xarray's attribute, since version 2 has no place for them


@dataclass
class ZarrStore(StoredFile[Any]):
    groups: Sequence[str] = ()  # without the root


def open_zarr(path: str) -> ZarrStore:
    root = _open_node(path, path)
    if not _is_group(root):
        return ZarrStore(path, "zarr", {LONE_NAME: ZarrArray(path, LONE_NAME, root)}, True)
    arrays: dict[str, StoredArray | Unreadable] = {}
    groups, omissions = dict[str, Attrs](), []
    pending = [(name, [os.path.realpath(path)]) for name in _folders_in(path, "")]
    while pending:
        name, ancestors = pending.pop()
        folder = os.path.realpath(os.path.join(path, name))
        if folder in ancestors:
            continue  # a link that loops
        if not is_store(folder):
            omissions.append(f"the folder {name!r} in {path} has no Zarr metadata, and is left out")
            continue
        node = attempt(_open_node, folder, os.path.join(path, name))
        if isinstance(node, Unreadable):
            arrays[name] = node
        elif _is_group(node):
            groups[name] = Attrs(node.attrs)
            pending += ((inner, [*ancestors, folder]) for inner in _folders_in(folder, f"{name}/"))
        else:
            arrays[name] = attempt(ZarrArray, path, name, node)
    store = ZarrStore(path, "zarr", arrays, False, lambda: Attrs(root.attrs), omissions=omissions)
    return replace(store, groups=list(groups), group_attrs=groups.__getitem__)


def _folders_in(folder: str, prefix: str) -> list[str]:
    """Last first, since they go on a stack. Hidden ones, such as .git, count only as stores."""
    with os.scandir(folder) as entries:
        folders = [entry for entry in entries if entry.is_dir()]
    names = (each.name for each in folders if is_store(each.path) or each.name[0] != ".")
    return [prefix + name for name in sorted(names, reverse=True)]


def _open_node(folder: str, shown_path: str) -> Any:
    zarr = import_zarr()
    try:
        # A consolidated copy of the metadata may be out of date.
        store = zarr.storage.LocalStore(folder, read_only=True)
        return zarr.open(store, mode="r", use_consolidated=False)
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise UnsupportedError(
            f"zarr-python cannot open {shown_path} ({error!r:.200}): its metadata is damaged, or "
            "needs a newer zarr-python or a codec's package"
        ) from None


def _is_group(node: Any) -> bool:
    return isinstance(node, import_zarr().Group)


class ZarrArray(StoredArray):
    def __init__(self, path: str, name: str, array: Any) -> None:
        codecs = (*array.filters, *array.compressors)
        if any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs):
            raise UnsupportedError(
                f"{name!r} in {path} is pickled, and reading it could run any code. If you trust "
                "it, read it with zarr.open, and save its values with gpuarr.save."
            )
        dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
        chunks = tuple(max(1, extent) for extent in array.chunks)
        limits.check_array(path, name, array.shape, dtype.itemsize)
        limits.check_chunks(path, name, array.shape, chunks, dtype.itemsize, 0)
        super().__init__(path, name, array.shape, dtype, chunks)
        self._array = array
        self._last_chunk: tuple[Box, np.ndarray] | None = None

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        values = out if self.dtype.hasobject else out.view(self.dtype)
        is_text = self.dtype.kind in "OU"
        for part, place in self.cut(selection, 1 if is_text else _MOST_CHUNKS_AT_ONCE):
            interrupts.check()
            box = tuple(slice(int(on[0]), int(on[-1]) + 1) for on in part)
            box, found = self._chunk_around(box) if is_text else (box, self._decode(box))
            values[place] = take(found, tuple(side.start for side in box), part)

    def _chunk_around(self, inner: Box) -> tuple[Box, np.ndarray]:
        """Text is read a few rows at a time, and each read would decode their whole chunk."""
        sides = zip(inner, self.grid.chunks, strict=True)
        box = tuple(slice(side.start // n * n, side.start // n * n + n) for side, n in sides)
        last = self._last_chunk  # another thread may replace it
        if last is None or last[0] != box:
            last = self._last_chunk = box, self._decode(box)
        return last

    def _decode(self, box: Box) -> np.ndarray:
        try:
            return np.atleast_1d(np.asarray(self._array[box if self.shape else ...], self.dtype))
        except Exception as error:  # each codec reports damage through types of its own
            if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno):
                raise
            raise damaged(self.path, f"a chunk cannot be decoded ({error})", self.name) from None

    def dims(self) -> Dims | None:
        if self._array.metadata.zarr_format == 3:
            names = self._array.metadata.dimension_names
        else:
            names = self._array.attrs[_OLD_DIMS] if self._has_old_dims() else None
        return tuple(name or None for name in names) if names and any(names) else None

    def attrs(self) -> Attrs:
        attrs = dict(self._array.attrs)
        if self._array.metadata.zarr_format == 3:
            return Attrs(fill_values.decoded(attrs, self.dtype))
        if self._has_old_dims():  # xarray wrote it, with its mark for missing values as the fill
            del attrs[_OLD_DIMS]
            if self._array.fill_value is not None and self.dtype.kind in "iuf":
                attrs[fill_values.NAME] = self._array.fill_value.item()
        return Attrs(attrs)

    def _has_old_dims(self) -> bool:
        names = self._array.attrs.get(_OLD_DIMS)
        return isinstance(names, list) and list(map(type, names)) == [str] * len(self.shape)
