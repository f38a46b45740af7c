"""Finding the sparse matrices in the files of SciPy, anndata, 10x Genomics and MATLAB."""

import contextlib
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import ArrayView, Attrs, InMemoryArray, StoredArray
from gpuarr.formats.contents import Catalog, Unreadable, attempt
from gpuarr.formats.foreign.common import damaged
from gpuarr.formats.manifest import LONE_NAME
from gpuarr.formats.sparse_spec import PARTS, SparseSpec
from gpuarr.kinds.opening import AnyArray, OpenFile
from gpuarr.kinds.sparse import Lines, StoredSparse
from gpuarr.layout.selection import Selection, everything

Value = TypeVar("Value")

_MATLAB_PARTS = ("data", "ir", "jc")
_MARKS = {
    *("encoding-type", "encoding-version", "shape"),
    *("h5sparse_format", "h5sparse_shape", "MATLAB_class", "MATLAB_sparse"),
}
_SCIPY_FORMS = ("csr", "csc", "coo")
_SCIPY_NAMES = {"format", "shape", "_is_array", "coords", "row", "col", *PARTS}


class _Claim(NamedTuple):
    """What a group says of the matrix that it holds."""

    form: Any
    shape: Any
    parts: tuple[str, ...] = PARTS  # its datasets, with the values, indices and starts first


def with_sparse(file: OpenFile) -> OpenFile:
    """The same file, with each matrix in place of its parts."""
    if file.format == "npz" and {"format", "shape", "data"} <= set(file.arrays):
        return replace(file, arrays={LONE_NAME: _from_scipy(file)}, lone=True)
    return with_sparse_groups(file)


def is_scipys(file: OpenFile) -> bool:
    """Whether it is an .npz that holds a matrix which `with_sparse` assembles, and nothing else."""
    if file.format != "npz" or not {"format", "shape", "data"} <= set(file.arrays) <= _SCIPY_NAMES:
        return False
    return file.get("shape").shape == (2,) and _scipys_form(file) in _SCIPY_FORMS


def with_sparse_groups(file: OpenFile) -> OpenFile:
    """Each group that holds a matrix is listed in place of its parts, which keep their names."""
    if file.uuid is not None:
        return file
    claims: dict[str, _Claim] = {}
    for name in file.arrays:
        group, _, leaf = name.rpartition("/")
        if group and leaf in ("indptr", "jc"):
            claim = attempt(_claim_of, file, group, leaf)
            if isinstance(claim, _Claim):
                claims[group] = claim
    if not claims:
        return file
    owners = {f"{group}/{part}": group for group, claim in claims.items() for part in claim.parts}
    listed = dict.fromkeys(owners.get(name, name) for name in file.arrays)

    def open_some(names: Collection[str]) -> Iterator[tuple[str, AnyArray | Unreadable]]:
        for name in names:
            if name in claims:
                yield name, attempt(_assemble, file, name, claims[name])
            elif name in file.arrays:
                yield name, file.arrays[name]

    return replace(file, arrays=Catalog(listed.keys, open_some))


def beside_matrices(arrays: Mapping[str, Value], matrices: Container[str]) -> dict[str, Value]:
    """A new file's matrix is a group of its parts alone, so 10x's "m/barcodes" gets "m_barcodes".

    A name stays if the other is taken, and is then refused as any such name is.
    """
    moved = {}
    for name, array in arrays.items():
        new_name = name
        for at in [at for at, mark in enumerate(name) if mark == "/" and name[:at] in matrices]:
            new_name = f"{name[:at]}_{name[at + 1 :]}"
        moved[name if new_name in arrays or new_name in moved else new_name] = array
    return moved


def _claim_of(file: OpenFile, group: str, starts: str) -> _Claim | None:
    attrs = file.group_attrs(group)
    lines = sum(file.get(f"{group}/{starts}").shape) - 1
    if "MATLAB_sparse" in attrs:
        (rows,) = np.ravel(attrs["MATLAB_sparse"]).tolist()[:1] or [None]
        return _Claim("csc", (rows, lines), _MATLAB_PARTS)
    if attrs.get("encoding-type") in ("csr_matrix", "csc_matrix"):
        return _Claim(attrs["encoding-type"][:3], attrs.get("shape"))
    if "h5sparse_format" in attrs:
        return _Claim(attrs["h5sparse_format"], attrs.get("h5sparse_shape"))
    return _claim_of_10x(file, group, lines)


def _claim_of_10x(file: OpenFile, group: str, lines: int) -> _Claim | None:
    """It has no mark, and people store CSR under the same names, so a square one needs barcodes."""
    parts = (*PARTS, "shape")
    if not all(f"{group}/{part}" in file.arrays for part in parts):
        return None
    stored_shape = _part(file, group, f"{group}/shape")
    if stored_shape.shape != (2,):
        return None
    rows, columns = _read(stored_shape).tolist()
    if f"{group}/barcodes" in file.arrays or (group == "matrix" and rows != columns):
        return _Claim("csc", (rows, columns), parts) if columns == lines else None
    return None


def _assemble(file: OpenFile, name: str, claim: _Claim) -> StoredSparse:
    parts = [_part(file, name, f"{name}/{part}") for part in claim.parts[:3]]
    attrs = file.group_attrs(name)
    if attrs.get("MATLAB_class") == "logical":
        parts[0] = _Logical(parts[0], dtype=np.dtype(bool))
    spec = _spec(file, name, claim.form, claim.shape)
    matrix = _Group(file.path, name, spec, _without_spare_room(parts))
    matrix.own_attrs = attrs.without(_MARKS)
    return matrix


class _Group(StoredSparse):
    own_attrs: Attrs

    def attrs(self) -> Attrs:
        return self.own_attrs.copy()


class _Logical(ArrayView):
    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        out.view(bool)[...] = self.base.read_new(selection) != 0


def _without_spare_room(parts: list[StoredArray]) -> list[StoredArray]:
    """SciPy and MATLAB allow room after the last line's values."""
    *values, indptr = parts
    if len(indptr.shape) != 1 or not indptr.shape[0] or indptr.dtype.kind not in "iu":
        return parts
    last = (range(indptr.shape[0] - 1, indptr.shape[0]),)
    indptr.prepare(last)
    count = int(indptr.read_new(last)[0])
    cut = (
        ArrayView(part, (count,)) if len(part.shape) == 1 and 0 <= count < part.shape[0] else part
        for part in values
    )
    return [*cut, indptr]


def _from_scipy(file: OpenFile) -> StoredSparse:
    def read(name: str) -> np.ndarray:
        return _read(_part(file, LONE_NAME, name))

    form, shape = _scipys_form(file), read("shape").tolist()
    is_matrix = "_is_array" not in file.arrays
    if form not in _SCIPY_FORMS or np.shape(shape) != (2,):
        raise UnsupportedError(
            f"{file.path} holds a sparse array of the form {form!r:.20} and shape {shape!r:.60}: "
            "read it with scipy.sparse.load_npz"
        )
    spec = _spec(file, LONE_NAME, "csr" if form == "coo" else form, shape, is_matrix)
    if form != "coo":
        parts = _without_spare_room([_part(file, LONE_NAME, name) for name in PARTS])
        return StoredSparse(file.path, LONE_NAME, spec, parts)
    data = read("data")
    rows, columns = read("coords") if "coords" in file.arrays else (read("row"), read("col"))
    is_sound = rows.shape == columns.shape == data.shape and rows.dtype.kind in "iu"
    if not is_sound or (rows.size and not 0 <= rows.min() <= rows.max() < spec.lines):
        raise damaged(file.path, "its rows do not fit the matrix")
    order = np.argsort(rows, kind="stable")
    lines = Lines(data[order], columns[order], rows[order].searchsorted(np.arange(spec.lines + 1)))
    parts = [InMemoryArray(file.path, "", part) for part in lines]
    return StoredSparse(file.path, LONE_NAME, spec, parts)


def _scipys_form(file: OpenFile) -> str:
    return "".join(_read(_part(file, LONE_NAME, "format")).astype(str).ravel())


def _spec(file: OpenFile, name: str, *claim: Any) -> SparseSpec:
    with contextlib.suppress(TypeError, ValueError):
        return SparseSpec.parse(*claim)
    raise damaged(file.path, f"{name!r} claims to be {claim[:2]!r:.80}")


def _part(file: OpenFile, matrix: str, name: str) -> StoredArray:
    if name not in file.arrays:
        raise damaged(file.path, f"the sparse {matrix!r} lacks {name!r}")
    return file.get(name).values


def _read(array: StoredArray) -> np.ndarray:
    if array.raw_bytes:
        array.prepare(everything(array.grid.shape))
    return array.read_new(everything(array.grid.shape)).reshape(array.shape)
