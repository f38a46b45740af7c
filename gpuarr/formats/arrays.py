"""What every format gives to the read pipeline: a dense array to select from."""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpuarr.errors import CorruptFileError
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import CHUNK_BYTES, Box, Grid, Shape, plan_chunks
from gpuarr.layout.selection import Pieces, Positions, Selection, from_box, selection_shape, take
from gpuarr.storage.read_ahead import FileRange, expecting

Task = tuple[Any, Any, np.ndarray, bool]  # as `_native.decode_batch` takes them

# For gpuarr's own files. In another program's, what cannot be decoded stays so without checks.
IF_REWRITTEN = " If another program rewrote them on purpose, read the file with verify=False."

_ATTR_DTYPES = ("S", "U", *(np.dtype(code).name for code in "?bBhHiIqQefd"))


class Attrs(dict[str, Any]):
    """Attributes as plain Python values, with a sentence for each that could not be taken in."""

    omissions: tuple[str, ...] = ()
    dtypes: Mapping[str, str] = {}  # of those that were NumPy's values

    def typed(self) -> dict[str, Any]:
        """With NumPy's scalars and arrays for the values that were such."""
        typed = dict(self)
        for name in self.dtypes.keys() & self.keys():
            typed[name] = _as_numpy(self[name], self.dtypes[name])
        return typed

    def without(self, names: Container[str]) -> "Attrs":
        rest = Attrs(item for item in self.items() if item[0] not in names)
        rest.omissions, rest.dtypes = self.omissions, dict(self.dtypes)
        return rest

    def copy(self) -> "Attrs":
        return self.without(())

    def to_json(self) -> dict[str, Any]:
        dtypes = self.dtypes and {name: self.dtypes[name] for name in self if name in self.dtypes}
        return {"attrs": self, "attr_dtypes": dtypes} if dtypes else {"attrs": self}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Attrs":
        attrs = cls(entry.get("attrs", {}))
        if "attr_dtypes" in entry:
            attrs.dtypes = dict(entry["attr_dtypes"])
        return attrs

    def omit(self, path: str, name: str, why: object) -> None:
        self.omissions += (f"the attribute {name!r} in {path} is left out: {why}",)


def as_attrs(attrs: dict[str, Any]) -> Attrs:
    return attrs if isinstance(attrs, Attrs) else Attrs(attrs)


def dtype_to_keep(value: Any) -> str | None:
    """An attribute's entry in `Attrs.dtypes`."""
    if not isinstance(value, np.generic | np.ndarray) or isinstance(value, str):
        return None
    name = value.dtype.kind if value.dtype.kind in "SU" else value.dtype.name
    return name if name in _ATTR_DTYPES else None


def _as_numpy(value: Any, dtype: str) -> Any:
    """One that was changed, and no longer fits the dtype, stays as it is."""
    if dtype in _ATTR_DTYPES:
        with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            array = np.array(value, "U" if dtype == "S" else dtype)
            if repr(array.tolist()) == repr(value):
                if dtype == "S":
                    array = np.asarray(np.char.encode(array, "utf-8", "surrogateescape"))
                return array[()]
    return value


class StoredArray(ABC):
    """A dense array in an open file. Any number of threads may read it at once."""

    row_kind = "dense"
    in_other_files = False  # `split` opens them
    is_remote = False  # and so has `ranges`
    omissions: tuple[str, ...] = ()  # sentences on what is stored with it, but never read
    damage_advice = IF_REWRITTEN

    def __init__(
        self,
        path: str,
        name: str,
        shape: Shape,
        dtype: np.dtype,
        chunks: Shape | None,
        unit: Shape | None = None,
    ) -> None:
        """`chunks` is None for an array that has none. It is best read in parts of `unit`."""
        self.path, self.name, self.shape, self.dtype = path, name, shape, dtype
        self.chunks = chunks if shape else None
        # The grid that reads follow. It gives a 0-d array the shape (1,).
        unit = self.chunks or unit or plan_chunks(shape or (1,), dtype.itemsize, CHUNK_BYTES)[0]
        self.grid = Grid(shape or (1,), unit if shape else (1,), dtype.itemsize)

    @abstractmethod
    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        """Fill `out` with a non-empty selection on `grid.shape`, in the calling thread.

        `out` has the selection's shape, `bits_dtype(dtype)` and any strides. `zeroed` promises
        that it is all zero. A dtype that holds objects has no bits, so `out` has that dtype.
        """

    def read_new(self, selection: Selection) -> np.ndarray:
        """`read` into a new array of `dtype`. The selection may be empty."""
        out = np.empty(selection_shape(selection), self.dtype)
        if out.size:
            self.read(selection, out if self.dtype.hasobject else out.view(bits_dtype(self.dtype)))
        return out

    def task(self, selection: Selection, out: np.ndarray, zeroed: bool) -> Task | None:
        """The same as part of a native batch, if it can be. Should that fail, `read` says why."""
        return None

    def split(self, selection: Selection) -> Iterable[tuple["StoredArray", Selection, Box | None]]:
        """The arrays that hold a selection, each with its share and where that goes, if not all."""
        return [(self, selection, None)]

    def file_ranges(self, selection: Selection) -> Iterable[FileRange]:
        """What `read` will want of a remote source, in order. It may leave some or all out."""
        return ()

    def for_a_pass_by_rows(self) -> "StoredArray":
        """The same values, for a reader of them all in C order."""
        return self

    def for_checking(self) -> "StoredArray":
        """The array whose chunks are those in the file."""
        return self

    def unpacked(self) -> "StoredArray":
        """With the values that a NetCDF variable's stored numbers stand for."""
        return self

    @property
    def values(self) -> "StoredArray":
        """Every kind of array has a dense part that holds its values."""
        return self

    @property
    def raw_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def read_unit(self) -> Shape | None:
        """Reading less than this costs as much."""
        return self.chunks

    @property
    def sequential(self) -> bool:
        """Whether it is best read by one thread, in the order of `cut`."""
        return False

    def prepare(self, selection: Selection) -> None:  # noqa: B027
        """Called once before a selection is read in pieces, for checks that span them."""

    def cut(self, selection: Selection, most_chunks: int) -> Iterator[tuple[Selection, Box]]:
        """As `Pieces.cut`, in the order in which the file holds the pieces."""
        return Pieces(selection, self.grid.chunks).cut(most_chunks)

    def stored_chunks(self) -> np.ndarray | None:
        """Their indices in `grid`, ascending. None if there may be any. May read from the file."""
        return None

    def verify_chunk(self, index: int) -> None:
        """Check all that can be checked of one chunk of `grid`."""
        self.read_new(from_box(self.grid.box(index)))

    def attrs(self) -> Attrs:
        """Its own, as its format's library would show them. May read from the file."""
        return Attrs()

    def dims(self) -> tuple[str | None, ...] | None:
        """The names of its axes, in another program's file. May read from the file."""
        return None

    def details(self) -> dict[str, Any]:
        """Facts about how it is stored, as JSON values. May read from the file."""
        return {}

    def damage(self, index: int, what: str) -> CorruptFileError:
        rows = self.grid.box(index)[0]
        return CorruptFileError(
            f"{self.path} is damaged in {self.name!r}, rows {rows.start} to {rows.stop - 1}: "
            f"{what}. gpuarr.open can still read the other rows.{self.damage_advice}"
        )


class ArrayView(StoredArray):
    """Another array, which is read in some other way."""

    def __init__(
        self,
        base: StoredArray,
        shape: Shape | None = None,
        dtype: np.dtype | None = None,
        unit: Shape | None = None,
    ) -> None:
        """What is not given is as in `base`."""
        dtype = base.dtype if dtype is None else dtype
        super().__init__(base.path, base.name, shape or base.shape, dtype, base.chunks)
        self.base, self.is_remote = base, base.is_remote
        self.grid = Grid(self.grid.shape, unit or base.grid.chunks, dtype.itemsize)

    @property
    def sequential(self) -> bool:
        return self.base.sequential

    def prepare(self, selection: Selection) -> None:
        self.base.prepare(selection)

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        self.base.read(selection, out, zeroed)

    def file_ranges(self, selection: Selection) -> Iterable[FileRange]:
        return self.base.file_ranges(selection)

    def for_checking(self) -> StoredArray:
        return self.base.for_checking()

    def attrs(self) -> Attrs:
        return self.base.attrs()

    def dims(self) -> tuple[str | None, ...] | None:
        return self.base.dims()

    def details(self) -> dict[str, Any]:
        return self.base.details()


def fetching_ahead(
    reads: Iterable[tuple[StoredArray, Selection]],
) -> contextlib.AbstractContextManager[None]:
    """For a block that reads these, in about this order."""
    remote = [(array, selection) for array, selection in reads if array.is_remote]
    if not remote:
        return contextlib.nullcontext()
    return expecting(s for array, on in remote if all(map(len, on)) for s in array.file_ranges(on))


class WholeChunkArray(StoredArray):
    """An array whose chunks can only be decoded whole."""

    @abstractmethod
    def decode_chunk(self, index: int) -> np.ndarray:
        """A chunk as `bits_dtype`, with or without its padding."""

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        # This loop holds the GIL for each chunk, so all that it can is worked out beforehand.
        shares = map(_shares, selection, self.grid.chunks, self.grid.index_strides)
        only_slices = all(isinstance(positions, range) for positions in selection)
        origin = (0,) * len(selection)
        for share in itertools.product(*shares):
            steps, within, key, box = zip(*share, strict=True)
            chunk = self.decode_chunk(sum(steps))
            out[box] = chunk[key] if only_slices else take(chunk, origin, within)


def _shares(
    positions: Positions, extent: int, index_stride: int
) -> Iterator[tuple[int, Positions, slice | None, slice]]:
    """For each chunk along an axis: its part of the index, what it gives, and where that goes."""
    for (part,), (place,) in Pieces((positions,), (extent,)).cut(1):
        number = int(part[0]) // extent
        start = number * extent
        if isinstance(part, range):
            bounds = part.start - start, part[-1] + 1 - start, part.step
            yield number * index_stride, range(*bounds), slice(*bounds), place
        else:
            yield number * index_stride, part - start, None, place


class InMemoryArray(StoredArray):
    def __init__(self, path: str, name: str, values: np.ndarray) -> None:
        super().__init__(path, name, values.shape, values.dtype, None)
        self._bits = np.atleast_1d(values.view(bits_dtype(values.dtype)))

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        out[...] = take(self._bits, (0,) * len(selection), selection)
