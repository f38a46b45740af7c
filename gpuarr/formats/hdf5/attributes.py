"""HDF5 attributes: the manifest, copies for stock readers, and what other programs wrote."""

import itertools
import json
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5s, h5t

from gpuarr.errors import GpuarrError, UnsupportedError
from gpuarr.formats import limits
from gpuarr.formats.arrays import Attrs, as_attrs, dtype_to_keep
from gpuarr.formats.group_attrs import joined_attrs, split_attrs
from gpuarr.formats.hdf5.stock_copies import Copy, group_copies
from gpuarr.formats.hdf5.structures.attributes import Value, encode
from gpuarr.formats.manifest import MANIFEST_NAME, RESERVED_PREFIX, Manifest, damaged_metadata

NameOf = Callable[[h5py.Reference], str | None]

# h5py reports bad metadata through many exception types.
COMPLAINTS = (OSError, LookupError, ValueError, RuntimeError, TypeError, OverflowError)
_TYPE_MESSAGE = b"\3\0"  # and the version of the encoding


def write_text(owner: Any, name: str, text: bytes) -> None:
    """As a fixed-length string: variable-length ones live in a heap that has no checksum."""
    _write(owner, name, text)


def _write(owner: Any, name: str, value: Value) -> None:
    encoded, length, data = encode(value)
    kind = decode_type(encoded)
    space = h5s.create(h5s.SCALAR) if length is None else h5s.create_simple((length,))
    attribute = h5a.create(owner, name.encode(), kind, space)
    if data:
        attribute.write(np.frombuffer(data, f"V{kind.get_size()}").reshape(space.shape), kind)


def decode_type(encoded: bytes) -> h5t.TypeID:
    return h5t.decode(_TYPE_MESSAGE + encoded)


def change_attrs(owner: h5py.HLObject, old: Mapping[str, Value], new: Mapping[str, Value]) -> None:
    """Those that stay the same are not touched."""
    changed = [name for name in new if name not in old or encode(old[name]) != encode(new[name])]
    for name in [*changed, *(old.keys() - new.keys())]:
        if h5a.exists(owner.id, name.encode()):
            h5a.delete(owner.id, name.encode())
    for name in changed:
        _write(owner.id, name, new[name])


def with_edits(
    owner: h5py.HLObject,
    path: str,
    file_bytes: int,
    saved: Attrs,
    copies: Mapping[str, Copy],
    hidden: Container[str] = (),
    name_of: NameOf | None = None,
) -> Attrs:
    """The saved attributes, but for those whose copy another program has set or deleted."""
    found = read_attrs(owner, path, file_bytes, name_of, hidden)
    attrs, dtypes = Attrs(), dict(found.dtypes)
    for name, value in saved.items():
        has_copy = name in copies and name not in hidden
        if has_copy and name not in owner.attrs:
            continue
        if has_copy and name in found and not _is_copy(found[name], copies[name], value):
            attrs[name] = found[name]
        else:
            attrs[name], dtypes[name] = value, saved.dtypes.get(name, "")
    attrs.update(found.without(saved))
    attrs.omissions, attrs.dtypes = found.omissions, {n: d for n, d in dtypes.items() if d}
    return attrs


def file_attrs(hdf5: h5py.File, path: str, file_bytes: int, manifest: Manifest) -> Attrs:
    owned = split_attrs(as_attrs(manifest.attrs), manifest.attr_groups)
    copies = group_copies(manifest)
    found = {
        group: with_edits(hdf5[group] if group else hdf5, path, file_bytes, saved, copies[group])
        for group, saved in owned.items()
        if not group or group in hdf5
    }
    return joined_attrs(path, found.pop(""), found)


def _is_copy(found: Any, copy: Copy, value: Any) -> bool:
    shown = plain(copy.rstrip(b"\0") if isinstance(copy, bytes) else copy, None)
    if repr(found) == repr(shown):
        return True
    # Earlier files have lists, and the largest integers, as text.
    was_text = isinstance(value, list) or (isinstance(value, int) and value >= 2**63)
    return was_text and found == json.dumps(value)


def name_in(owner: h5py.HLObject, reference: h5py.Reference) -> str | None:
    if isinstance(reference, h5py.RegionReference):
        raise UnsupportedError("it holds region references")
    return owner.file[reference].name if reference else None


def read_attrs(
    owner: h5py.HLObject,
    path: str,
    file_bytes: int,
    name_of: NameOf | None = None,
    hidden: Container[str] = (),
) -> Attrs:
    """As JSON values and complex numbers, which need no open file and no h5py."""
    attrs, used = Attrs(), 0
    attrs.dtypes = dtypes = dict[str, str]()
    for key in owner.attrs:
        name = plain(key, None)
        if name.startswith(RESERVED_PREFIX) or name in hidden:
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
