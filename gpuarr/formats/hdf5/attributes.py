"""HDF5 attributes: the manifest, copies for stock readers, and what other programs wrote."""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5s, h5t

from gpuarr.errors import GpuarrError, UnsupportedError
from gpuarr.formats import limits
from gpuarr.formats.arrays import Attrs, dtype_to_keep
from gpuarr.formats.hdf5.structures.attributes import Value, stock_copy
from gpuarr.formats.manifest import MANIFEST_NAME, RESERVED_PREFIX, Manifest, damaged_metadata

NameOf = Callable[[h5py.Reference], str | None]

# h5py reports bad metadata through many exception types.
COMPLAINTS = (OSError, LookupError, ValueError, RuntimeError, TypeError, OverflowError)


def write_text(owner: Any, name: str, text: bytes) -> None:
    """As a fixed-length string: variable-length ones live in a heap that has no checksum."""
    value, kind = np.array(text or b"\0"), h5t.C_S1.copy()
    kind.set_size(value.itemsize)
    kind.set_strpad(h5t.STR_NULLPAD)
    kind.set_cset(h5t.CSET_UTF8)
    h5a.create(owner, name.encode(), kind, h5s.create(h5s.SCALAR)).write(value, kind)


def write_attrs(owner: h5py.Group, values: Mapping[str, Value]) -> None:
    for name, value in values.items():
        if isinstance(value, bytes):
            write_text(owner.id, name, value)
        else:
            owner.attrs[name] = value


def with_edits(hdf5: h5py.File, path: str, file_bytes: int, saved: dict[str, Any]) -> Attrs:
    """The saved attributes, but for those that another program has since set or deleted."""
    found = read_attrs(hdf5, path, file_bytes)
    attrs = Attrs({name: found.get(name) for name in saved if name in hdf5.attrs} | found)
    attrs.omissions = found.omissions
    for name, value in saved.items():
        copy: Any = stock_copy(value)
        if isinstance(copy, bytes):
            copy = copy.rstrip(b"\0").decode()
        if name in attrs and (name not in found or repr(found[name]) == repr(copy)):
            attrs[name] = value
    return attrs


def read_attrs(
    owner: h5py.HLObject, path: str, file_bytes: int, name_of: NameOf | None = None
) -> Attrs:
    """As JSON values and complex numbers, which need no open file and no h5py."""
    attrs, used = Attrs(), 0
    attrs.dtypes = dtypes = dict[str, str]()
    for key in owner.attrs:
        if (name := plain(key, None)).startswith(RESERVED_PREFIX):
            continue
        try:
            stored = owner.attrs.get_id(key)
            # An empty axis must not hide the lists for the others.
            shape = [extent or 1 for extent in (stored.shape or ()) + stored.dtype.shape]
            cost = limits.OBJECT_BYTES * sum(itertools.accumulate(shape, operator.mul))
            limits.check_room("it", "values", used + cost, file_bytes)
            value = owner.attrs[key]
            attrs[name], used = plain(value, name_of), used + cost
            if stored.dtype.kind in "biuf" and dtype_to_keep(value):
                dtypes[name] = value.dtype.name
        except (GpuarrError, *COMPLAINTS) as error:
            if isinstance(error, OSError) and error.errno:  # from the system, not from HDF5
                raise
            attrs.omit(path, name, error)
    return attrs


def plain(value: Any, name_of: NameOf | None) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.char in "gG":  # Python has no long double
            value = value.astype(complex if value.dtype.kind == "c" else float)
        if value.dtype.kind in "mM":
            value = value.astype(str)
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item, name_of) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, h5py.Reference):
        if name_of is None:
            raise UnsupportedError("it holds references, so read it with h5py")
        return name_of(value)
    return None if isinstance(value, h5py.Empty) else value


def read_manifest(hdf5: h5py.File, path: str) -> Manifest | None:
    text = manifest_text(hdf5, path)
    return None if text is None else Manifest.decode(text, path)


def manifest_text(hdf5: h5py.File, path: str) -> bytes | None:
    if not h5a.exists(hdf5.id, MANIFEST_NAME.encode()):
        return None
    attribute = h5a.open(hdf5.id, MANIFEST_NAME.encode())
    kind = attribute.get_type()
    if kind.get_class() != h5t.STRING or kind.is_variable_str() or attribute.shape != ():
        raise damaged_metadata(path, "its manifest is not a fixed-length string")
    text = np.empty((), f"S{kind.get_size()}")
    attribute.read(text, mtype=kind)
    return text.tobytes().rstrip(b" ")
