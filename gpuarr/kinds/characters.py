"""An xarray variable's text, which is stored as NetCDF has it: UTF-8 along one more axis."""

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
    encoded = np.array([item.encode(*_CODEC) for item in text.ravel().tolist()], f"S{width or ''}")
    return encoded.view("S1").reshape(*text.shape, encoded.itemsize)


def stored_labels(labels: Labels, shape: Shape, length: int) -> Labels:
    """Those of the characters, which have this shape, from those of the text."""
    attrs = labels.attrs.copy()
    attrs.setdefault("_Encoding", "utf-8")
    dims = labels.dims or (None,) * (len(shape) - 1)
    return Labels((*dims, f"string{shape[-1]}"), attrs, {**labels.xarray, "text_length": length})


def as_text(read_labels: Callable[[str], Labels] | None, name: str, array: Any) -> Any:
    """The array as text, if its labels say that it is."""
    if isinstance(array, StoredArray) and array.dtype == "S1" and read_labels is not None:
        length: Any = read_labels(name).xarray.get("text_length")
        is_possible = type(length) is int and 0 < length <= MAX_ITEM_BYTES // 4
        if is_possible and array.shape and array.shape[-1]:
            return Text(array, length)
    return array


class Text(StoredArray):
    def __init__(self, characters: StoredArray, length: int) -> None:
        shape, chunks = characters.shape[:-1], characters.grid.chunks[:-1]
        super().__init__(characters.path, characters.name, shape, np.dtype(f"U{length}"), chunks)
        self.characters, self.length, self.is_remote = characters, length, characters.is_remote

    def labels(self, stored: Labels) -> Labels:
        """Undo `stored_labels`."""
        dims = (stored.dims or ())[:-1]
        notes = {key: value for key, value in stored.xarray.items() if key != "text_length"}
        return Labels(dims if any(dims) else None, stored.attrs.without(("_Encoding",)), notes)

    def prepare(self, selection: Selection) -> None:
        self.characters.prepare(self._with_characters(selection))

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        characters = self.characters.read_new(self._with_characters(selection))
        encoded = characters.view(f"S{characters.shape[-1]}").ravel().tolist()
        try:
            text = np.array([item.decode(*_CODEC) for item in encoded])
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
