"""The arrays of an open file, which are read only when they are used."""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol, cast

import numpy as np

from gpuarr.api import operators
from gpuarr.changing import records
from gpuarr.devices import intake, sparse_matrices
from gpuarr.devices.placement import Placement
from gpuarr.engines.spec import whole_number
from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import Attrs, InMemoryArray, StoredArray
from gpuarr.formats.labels import Dims, Labels
from gpuarr.kinds.opening import AnyArray, OpenFile, labels_of, warn_of
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.layout.grid import CHUNK_BYTES, Shape
from gpuarr.layout.indexing import parse_index, per_axis, split_fields, whole
from gpuarr.layout.selection import as_array
from gpuarr.layout.sizes import format_bytes
from gpuarr.pipeline.call import Call, Settings
from gpuarr.process import warn_user
from gpuarr.reading import batches, products, sparse
from gpuarr.reading.ragged import place_for, read_rows
from gpuarr.reading.results import Results, read_new


class Owner(Protocol):
    """What an array needs of its file."""

    path: str
    _placement: Placement
    _settings: Settings
    _shapes: dict[str, Shape]

    def _open(self) -> OpenFile: ...
    def _find(self, array: "Array") -> AnyArray: ...
    def _assign(self, array: "Array", key: Any, value: Any) -> None: ...
    def _attrs_of(self, array: "Array") -> dict[str, Any]: ...
    def _relabel(self, array: "Array", **labels: Any) -> None: ...


def _warning(change: Any) -> Any:
    def warn_and_change(attrs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        warn_user(
            "this changes only a copy of the attributes. To store some in gpuarr's own HDF5 file, "
            'open it with mode="r+" and set file.attrs or array.attrs. To change a copy, take '
            "dict(attrs)."
        )
        return change(attrs, *arguments, **keywords)

    return warn_and_change


class _AttrsCopy(Attrs):
    __setitem__, __delitem__ = _warning(dict.__setitem__), _warning(dict.__delitem__)
    __ior__, update, setdefault = map(_warning, (dict.__ior__, dict.update, dict.setdefault))
    pop, popitem, clear = map(_warning, (dict.pop, dict.popitem, dict.clear))

    copy: Any = dict.copy  # a plain one, which any serializer takes

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def shown(attrs: Attrs) -> dict[str, Any]:
    warn_of(attrs.omissions)
    copy = _AttrsCopy(attrs)
    copy.dtypes = attrs.dtypes  # for when they are given to another file
    return copy


class Array:
    """A stored array. Indexing it as in NumPy reads, checks and decodes only what is needed."""

    __array_priority__ = operators.PRIORITY

    def __init__(self, file: Owner, name: str) -> None:
        self._file, self.name = file, name
        stored = file._open().get(name)
        warn_of(stored.values.omissions)
        self.shape: Shape = file._shapes.get(name, stored.shape)  # the file may have grown since
        self.dtype: np.dtype = stored.dtype
        self.chunks: Shape | None = stored.chunks

    @property
    def attrs(self) -> dict[str, Any]:
        """The array's own, such as its `units`. Under mode="r+", each commit stores them."""
        return self._file._attrs_of(self)

    @attrs.setter
    def attrs(self, attrs: dict[str, Any]) -> None:
        self._file._relabel(self, attrs=attrs)

    @property
    def dims(self) -> Dims | None:
        """A name, or None, for each axis. None if no axis has a name."""
        return self._labels().dims if self.shape else ()

    @dims.setter
    def dims(self, dims: Any) -> None:
        self._file._relabel(self, dims=dims)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(
        self,
        key: Any = ...,
        device: Any = None,
        out: Any = None,
        *,
        framework: str | None = None,
        engine: str = "auto",
    ) -> Any:
        """Read `array[key]` to `device` (by default the file's), or into `out`."""
        fields, key = split_fields(key, self.dtype)
        stored, index = self._stored(), parse_index(key, self.shape)
        settings = Settings.parse(engine, self._file._settings.threads)
        if fields is not None:
            picked = records.read_fields(stored, index, fields, replace(settings, engine="cpu"))
            if picked.dtype.hasobject and out is None:
                return picked[()] if index.scalar else picked
            stored = InMemoryArray(stored.path, stored.name, picked)
            index = replace(whole(picked.shape), scalar=index.scalar)
        if out is not None:
            named = None if device is None else Placement.beside_out(device)
            with Call(settings) as call:
                results = Results(call)
                results.into(stored, index, out, named)
                results.run()
            return out
        placement = self._placement(device, framework).for_dtype(stored.dtype)
        values = read_new(stored, index, placement, settings)
        return values[()] if index.scalar and isinstance(values, np.ndarray) else values

    def __getitem__(self, key: Any) -> Any:
        return self.read(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._file._assign(self, key, value)

    def batches(
        self, rows: int | None = None, device: Any = None, framework: str | None = None
    ) -> Iterator[Any]:
        """The rows in order, `rows` at a time or about 16 MiB, with the next ones read ahead."""
        if rows is not None and (rows := whole_number(rows, "rows")) < 1:
            raise ValueError(f"rows must be at least 1, not {rows}")
        return self._batches(len(self), rows, self._placement(device, framework))

    def matvec(self, x: Any) -> Any:
        """`a @ x`, in bounded memory and on the device of `x`."""
        return self._multiply(x, on_left=False)

    def rmatvec(self, y: Any) -> Any:
        """The conjugate transpose times `y`, as SciPy's LinearOperator has it."""
        y = _operand(y).conj()
        product = self._multiply(y if y.ndim < 2 else y.T, on_left=True).conj()
        product = product.resolve_conj() if intake.is_a(product, "torch.Tensor") else product
        return product if product.ndim < 2 else product.T

    def __matmul__(self, x: Any) -> Any:
        if isinstance(x, np.matrix):
            return self._multiply(x, on_left=False).view(np.matrix)
        if products.is_operand(x) or isinstance(x, list | tuple) or intake.is_a(x, "pandas.Series"):
            return self._multiply(x, on_left=False)
        return operators.hand_back(operator.matmul, self, x, reflected=False)

    def __rmatmul__(self, y: Any) -> Any:
        if products.is_operand(y) or isinstance(y, list | tuple):
            return self._multiply(y, on_left=True)
        return operators.hand_back(operator.matmul, self, y, reflected=True)

    @operators.ForNumPyAlone
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy's matrix product is streamed. Its other functions read the whole array."""
        if ufunc is np.matmul and method == "__call__" and not options:
            on_left = inputs[1] is self
            if products.is_operand(other := inputs[not on_left]):
                return self._multiply(other, on_left)
        if any(isinstance(out, Array) for out in options.get("out", ())):
            return NotImplemented
        options = {name: _whole(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_whole, inputs), **options)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        step = self._stored().grid.chunks[0]
        for start in range(0, len(self), step):
            yield from self[start : start + step]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a stored array cannot be read without making a copy")
        return np.asarray(self.read(device="cpu"), dtype)

    def __repr__(self) -> str:
        return (
            f"<gpuarr.Array {self.name!r} {self._summary()}, {format_bytes(self.nbytes)}, "
            f"chunks {self.chunks}, in {self._file.path!r}>"
        )

    def _summary(self) -> str:
        return f"{self.dtype} {self.shape}"

    def _batches(self, length: int, rows: int | None, placement: Placement) -> Iterator[Any]:
        placement, settings = placement.for_dtype(self.dtype), self._file._settings
        return batches.dense_batches(self._stored(), length, rows, placement, settings)

    def _multiply(self, x: Any, on_left: bool) -> Any:
        x = _operand(x)
        if sparse.can_be_sparse(stored := self._stored()) and x.ndim in (1, 2):
            return products.multiply(stored, len(self), x, on_left, self._file._settings)
        if not isinstance(x, np.ndarray):
            raise ValueError(
                f"a stored matrix multiplies a vector or a matrix, but the shapes are {self.shape} "
                f"and {tuple(x.shape)}: read it first"
            )
        return x @ np.asarray(self) if on_left else np.asarray(self) @ x

    def _placement(self, device: Any, framework: str | None) -> Placement:
        if device is None:
            return replace(self._file._placement, framework=framework)
        return Placement.parse(device, framework)

    def _labels(self) -> Labels:
        self._stored()  # which says so if it was deleted
        return labels_of(self._file._open(), self.name)

    def _stored(self) -> StoredArray:
        return cast(StoredArray, self._file._find(self))


def _operand(x: Any) -> Any:
    if sparse_matrices.is_sparse(x) or intake.is_a(x, "numpy.ma.MaskedArray"):
        raise TypeError(f"a streamed product takes a plain array, not a {type(x).__name__}")
    return x if products.is_operand(x) else np.asarray(x)


def _whole(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Array) else value


operators.add_operators(Array)


class SparseArray(Array):
    """A sparse matrix. Its slices are sparse too, and keep both axes."""

    @property
    def nbytes(self) -> int:
        return self._matrix().part_bytes

    def read(
        self,
        key: Any = ...,
        device: Any = None,
        out: Any = None,
        *,
        framework: str | None = None,
        engine: str = "auto",
    ) -> Any:
        """Read the rows and columns that `key` picks. Single values, and `out`, are dense."""
        if out is not None or (axes := per_axis(key, self.shape)) is None:
            return super().read(key, device, out, framework=framework, engine=engine)
        stored, placement = self._matrix(), self._placement(device, framework)
        with Call(Settings.parse(engine, self._file._settings.threads)) as call:
            results = Results(call)
            if all(axis is None for axis in axes):
                found = sparse.read_whole(stored, placement, results)
            else:
                found = sparse.read_part(stored, axes, placement, results)
            results.run()
        return found()

    def __iter__(self) -> Iterator[Any]:
        return self.batches(1)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError(
            f"{self.name!r} is sparse: index it with [:], or load it with sparse=False for a dense "
            "array"
        )

    def _summary(self) -> str:
        return f"{self._matrix().spec.form} {super()._summary()}"

    def _batches(self, length: int, rows: int | None, placement: Placement) -> Iterator[Any]:
        if (stored := self._matrix()).spec.major:
            raise UnsupportedError(
                f"{self.name!r} is stored by columns, so each batch of rows would read all of it: "
                "slice its columns, or save matrix.tocsr()"
            )
        placement = sparse.place_for(stored, placement)
        return batches.sparse_batches(stored, rows, placement, self._file._settings)

    def _matrix(self) -> StoredSparse:
        return cast(StoredSparse, self._stored())


class RaggedArray(Array):
    """Rows of different lengths. One row is an array, bytes or a string; several are a list."""

    @property
    def nbytes(self) -> int:
        return self._rows().raw_bytes

    def read(
        self,
        key: Any = ...,
        device: Any = None,
        out: Any = None,
        *,
        framework: str | None = None,
        engine: str = "auto",
    ) -> Any:
        """Read the rows that `key` picks. Bytes and strings stay on the host."""
        if out is not None:
            raise ValueError(f"{self.name!r} is ragged, so its rows come as a list: drop out=")
        stored, index = self._rows(), parse_index(key, self.shape)
        if len(index.shape) > 1:
            raise IndexError(f"{self.name!r} is ragged: pick its rows with a flat index")
        rows = as_array(index.selection[0])[index.rest].reshape(-1)
        placement = place_for(stored, self._placement(device, framework))
        settings = Settings.parse(engine, self._file._settings.threads)
        with Call(settings) as call:
            results = Results(call)
            found = read_rows(stored, rows, placement, results)
            results.run()
        return found() if index.shape else found()[0]

    def __iter__(self) -> Iterator[Any]:
        step = max(1, min(CHUNK_BYTES * len(self) // max(1, self.nbytes), 1 << 16))
        for start in range(0, len(self), step):
            yield from self[start : start + step]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError(f"{self.name!r} is ragged: index it with [:] for a list of its rows")

    def __repr__(self) -> str:
        return (
            f"<gpuarr.Array {self.name!r} {self._summary()}, {format_bytes(self.nbytes)}, "
            f"in {self._file.path!r}>"
        )

    def _summary(self) -> str:
        kind = self._rows().row_kind
        return f"ragged {self.dtype if kind == 'array' else kind} {self.shape}"

    def _batches(self, length: int, rows: int | None, placement: Placement) -> Iterator[Any]:
        stored, settings = self._rows(), self._file._settings
        return batches.ragged_batches(stored, length, rows, place_for(stored, placement), settings)

    def _rows(self) -> StoredRagged:
        return cast(StoredRagged, self._stored())


def array_in(file: Owner, name: str) -> Array:
    stored = file._open().get(name)
    if isinstance(stored, StoredRagged):
        return RaggedArray(file, name)
    return SparseArray(file, name) if isinstance(stored, StoredSparse) else Array(file, name)
