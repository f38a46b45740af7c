"""An xarray variable's text or bytes, stored as NetCDF has them: along one more axis, as UTF-8."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import Attrs, StoredArray
from gpuarr.formats.labels import Labels
from gpuarr.layout.dtypes import MAX_ITEM_BYTES
from gpuarr.layout.grid import Shape
from gpuarr.layout.selection import Selection
from gpuarr.storage.read_ahead import FileRange

_CODEC = "utf-8", "surrogatepass"


def to_characters(text: np.ndarray, width: int | None = None) -> np.ndarray:
    """The new axis has this width, or else that of the longest."""
    items: Any = text.ravel()
    if text.dtype.kind != "S":
        items = [item.encode(*_CODEC) for item in items.tolist()]
    encoded = np.array(items, f"S{width or ''}")
    return encoded.view("S1").reshape(*text.shape, encoded.itemsize)


def stored_labels(labels: Labels, shape: Shape, length: int) -> Labels:
    """Those of the characters, which have this shape, from those of the text."""
    attrs = labels.attrs.copy()
    if not labels.xarray.get("bytes"):
        attrs.setdefault("_Encoding", "utf-8")
    dims = labels.dims or (None,) * (len(shape) - 1)
    return Labels((*dims, f"string{shape[-1]}"), attrs, {**labels.xarray, "text_length": length})


def as_text(read_labels: Callable[[str], Labels] | None, name: str, array: Any) -> Any:
    """The array as text, if its labels say that it is."""
    if isinstance(array, StoredArray) and array.dtype == "S1" and read_labels is not None:
        notes = read_labels(name).xarray
        length: Any = notes.get("text_length")
        kind, most = ("S", MAX_ITEM_BYTES) if notes.get("bytes") else ("U", MAX_ITEM_BYTES // 4)
        is_possible = type(length) is int and 0 < length <= most
        if is_possible and array.shape and array.shape[-1]:
            return Text(array, length, kind)
    return array


class Text(StoredArray):
    def __init__(self, characters: StoredArray, length: int, kind: str = "U") -> None:
        shape, chunks = characters.shape[:-1], characters.grid.chunks[:-1]
        dtype = np.dtype(f"{kind}{length}")
        super().__init__(characters.path, characters.name, shape, dtype, chunks)
        self.characters, self.length, self.is_remote = characters, length, characters.is_remote

    def labels(self, stored: Labels) -> Labels:
        """Undo `stored_labels`."""
        dims = (stored.dims or ())[:-1]
        notes = {key: value for key, value in stored.xarray.items() if key != "text_length"}
        attrs = stored.attrs.without(("_Encoding",) if self.dtype.kind == "U" else ())
        return Labels(dims if any(dims) else None, attrs, notes)

    def prepare(self, selection: Selection) -> None:
        self.characters.prepare(self._with_characters(selection))

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        characters = self.characters.read_new(self._with_characters(selection))
        encoded = characters.view(f"S{characters.shape[-1]}").ravel()
        try:
            text = encoded
            if self.dtype.kind == "U":
                text = np.array([item.decode(*_CODEC) for item in encoded.tolist()])
            out.view(self.dtype)[...] = text.astype(self.dtype, casting="safe").reshape(out.shape)
        except (UnicodeError, TypeError):
            raise UnsupportedError(
                f"{self.name!r} in {self.path} was edited, and is no longer UTF-8 text of dtype "
                f'{self.dtype}: read its bytes under mode="r+"'
            ) from None

    def file_ranges(self, selection: Selection) -> Iterable[FileRange]:
        return self.characters.file_ranges(self._with_characters(selection))

    def for_checking(self) -> StoredArray:
        return self.characters.for_checking()

    def attrs(self) -> Attrs:
        return self.characters.attrs()

    def details(self) -> dict[str, Any]:
        return self.characters.details()

    def _with_characters(self, selection: Selection) -> Selection:
        return (*selection[: len(self.shape)], range(self.characters.shape[-1]))
