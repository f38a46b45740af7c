"""A box of a stored array, as an array of its own."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpuarr.formats.arrays import StoredArray
from gpuarr.layout.grid import Box, box_shape
from gpuarr.layout.selection import Selection, selection_shape
from gpuarr.storage.read_ahead import FileRange


def box_of(array: StoredArray, box: Box) -> StoredArray:
    """Reading it touches only the chunks under the box, with either engine."""
    return array if box_shape(box) == array.shape else _Window(array, box)


class _Window(StoredArray):
    in_other_files = True  # so that a GPU asks `split`

    def __init__(self, base: StoredArray, box: Box) -> None:
        shape, unit = box_shape(box), base.grid.chunks
        super().__init__(base.path, base.name, shape, base.dtype, base.chunks, unit)
        self._base, self._origin = base, tuple(side.start for side in box)
        self.is_remote = base.is_remote

    @property
    def sequential(self) -> bool:
        return self._base.sequential

    def prepare(self, selection: Selection) -> None:
        self._base.prepare(self._in_base(selection))

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        self._base.read(self._in_base(selection), out, zeroed)

    def split(self, selection: Selection) -> Iterator[tuple[StoredArray, Selection, Box]]:
        all_of_it = tuple(slice(0, length) for length in selection_shape(selection))
        for array, share, place in self._base.split(self._in_base(selection)):
            yield array, share, place or all_of_it

    def file_ranges(self, selection: Selection) -> Iterable[FileRange]:
        return self._base.file_ranges(self._in_base(selection))

    def _in_base(self, selection: Selection) -> Selection:
        return tuple(
            range(part.start + by, part.stop + by, part.step)
            if isinstance(part, range)
            else part + by
            for part, by in zip(selection, self._origin, strict=True)
        )
