"""Changing the arrays of an HDF5 file in place, inside a journal's transaction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from h5py import h5d

from gpuarr.engines.spec import ArraySpec
from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.hdf5 import editions
from gpuarr.formats.hdf5.appending import Hdf5Appender, storable
from gpuarr.formats.hdf5.attributes import change_attrs
from gpuarr.formats.hdf5.bridge import Bridge
from gpuarr.formats.hdf5.declaration import create_dataset, read_scalar
from gpuarr.formats.hdf5.free_space import keep_free_space, reserve_for_metadata
from gpuarr.formats.hdf5.last_chunks import hold_one
from gpuarr.formats.hdf5.library import reporting_damage
from gpuarr.formats.hdf5.scales import RESERVED_ATTRS
from gpuarr.formats.hdf5.stock_copies import SPARSE_MARKS, sparse_marks
from gpuarr.formats.labels import Labels, no_labels
from gpuarr.formats.manifest import LONE_NAME, Manifest, ragged_parts
from gpuarr.formats.own_arrays import open_scalar
from gpuarr.formats.sparse_spec import sparse_parts
from gpuarr.storage.locked_file import LockedFile

_LEAST_METADATA_BYTES = 4096


class Hdf5Editor(Hdf5Appender):
    """Adds, removes and rewrites arrays. All but `spec`, `parts` and `finish` need `editing`."""

    _action = "change"

    def __init__(self, locked: LockedFile) -> None:
        super().__init__(locked)
        self._specs: dict[str, ArraySpec] = {}  # with their salts in edition 0
        self._ragged: set[str] = set()
        self._sparse: set[str] = set()
        self._take_in(self._next)
        self._first_names = set(self._arrays.entries)
        self.next_labels = dict(self._next.labels)  # for the caller to change
        self.next_xarray = dict(self._next.xarray)
        self._begin()

    def _take_in(self, more: Manifest) -> None:
        self._specs |= {spec.name: _shifted(spec, more.edition) for spec in more.arrays}
        self._ragged.update(more.ragged)
        self._sparse.update(more.sparse)

    def _begin(self) -> None:
        last = self._next
        self._edition = 0 if self.manifest is None else last.edition + 1
        if self._edition > editions.LAST_EDITION:
            raise UnsupportedError(
                f"{self._locked.path} has had {last.edition:,} commits, the most that a file can: "
                "copy it with `gpuarr convert`"
            )
        self._reserve: list[h5d.DatasetID] = []
        self._new: dict[str, ArraySpec] = {}  # in this transaction
        self._written: dict[str, np.ndarray] = {}  # whether each chunk was, in this transaction

    def _open(self, bridge: Bridge) -> None:
        if self._storage.size():
            keep_free_space(self._storage)
        super()._open(bridge)

    def spec(self, name: str) -> ArraySpec:
        """Of a dense array, for writing it before the next commit."""
        return _shifted(self._specs[name], self._edition)

    def obstacle(self, name: str) -> str | None:
        """What stands in the way of an array of this name, other than the one that it replaces."""
        steps = name.split("/")
        for depth in range(1, len(steps) + 1):
            path = "/".join(steps[:depth])
            if path not in self._hdf5 or self._labels.is_bare(self._hdf5, path):
                return None
            is_array = path in self._specs or path in self._arrays.entries
            if is_array or path == name or not hasattr(self._hdf5[path], "keys"):
                return None if is_array and path == name else path
        return None

    def parts(self, name: str) -> Sequence[str]:
        if name in self._ragged:
            return ragged_parts(name)
        return sparse_parts(name) if name in self._sparse else [name]

    def lost_by_replacing(self, name: str, more: Manifest) -> str | None:
        """In words, something that another program added and the new array has no place for."""
        parts = self.parts(name)
        for part in parts:
            ours = self._labels.own_attrs(part)
            for attribute in self._hdf5[part].attrs:
                if attribute not in ours:
                    return f"the attribute {attribute!r} of {part!r}"
        if name in parts:
            return None
        group, keeps_group = self._hdf5[name], bool(more.ragged or more.sparse)
        for link in (f"{name}/{leaf}" for leaf in group):
            if link not in parts and (link in more.names or not keeps_group):
                return repr(link)
        ours = self._labels.own_attrs(name)
        needed = SPARSE_MARKS if more.sparse else ()
        for attribute in group.attrs:
            if attribute not in ours and (attribute in needed or not keeps_group):
                return f"the attribute {attribute!r} of {name!r}"
        return None

    def labels(self, name: str) -> Labels:
        """As the file has them. From now on, what other programs changed counts as saved."""
        path, saved = self._locked.path, self._labels.copied.get(name, no_labels())
        with reporting_damage(path, f"the attributes of {name!r}"):
            found = self._labels.read(self._hdf5, name, path, self._storage.size())
        attrs = storable(found.without(set(RESERVED_ATTRS) - saved.attrs.keys()))
        self._labels.copied[name] = labels = saved._replace(attrs=attrs)
        return labels

    def add(self, more: Manifest) -> None:
        for spec in more.arrays:
            self._labels.make_room(self._hdf5, spec.name)
            create_dataset(self._hdf5.id, spec)
            self._new[spec.name] = spec
        for name, sparse in more.sparse.items():
            change_attrs(self._hdf5[name], {}, sparse_marks(sparse))
        more = replace(more, edition=self._edition)
        self._take_in(more)
        self._labels.take_in(more)
        self.next_xarray |= more.xarray
        if not more.shapes.keys() <= self._first_names:
            self.next_xarray.pop("main", None)  # or `load` would hide the new array
        self._arrays.update(more)

    def remove(self, name: str, keep_group: bool) -> None:
        """Without `keep_group`, its group stays only if another program put something in it."""
        self._labels.forget(self._hdf5, name)
        for part in self.parts(name):
            del self._specs[part]
            self._new.pop(part, None)
            self._written.pop(part, None)
            self._datasets.pop(part, None)  # HDF5 frees a dataset only once it is closed
            del self._hdf5[part]
        del self._arrays.entries[name]
        self._ragged.discard(name)
        if name in self._sparse:
            self._sparse.remove(name)
            for attribute in self._hdf5[name].attrs.keys() & SPARSE_MARKS:
                del self._hdf5[name].attrs[attribute]
        if name in self._hdf5 and not (keep_group or len(self._hdf5[name])):
            del self._hdf5[name]
        while name := name.rpartition("/")[0]:
            self._labels.clear_group(self._hdf5, name)
            if len(self._hdf5[name]) or len(self._hdf5[name].attrs):
                break
            del self._hdf5[name]

    def write(
        self, spec: ArraySpec, indices: range, data: memoryview, edges: Sequence[int]
    ) -> None:
        dataset, written = self._dataset(spec.name), self._written_of(spec)
        if spec.encoding == "scalar":
            self._specs[spec.name] = self._write_scalar(spec, data[edges[0] : edges[1]])
        else:
            metadata_bytes = _LEAST_METADATA_BYTES + 2 * len(self._manifest_text or b"")
            if not self._reserve and edges[1] - edges[0] > metadata_bytes:
                self._reserve = reserve_for_metadata(self._hdf5, metadata_bytes)
            for index in indices:
                if not (written[index] or spec.name in self._new):
                    # Over a chunk of the same size, HDF5 would keep the old filter mask.
                    dataset.write_direct_chunk(spec.grid.origin(index), b"\0")
            super().write(spec, indices, data, edges)
        written[indices.start : indices.stop : indices.step] = True

    def stored(self, name: str, index: int) -> StoredArray | None:
        """A dense array, of which only this chunk can be read. None if it was never written."""
        spec, path = self._specs[name], self._locked.path
        if spec.encoding == "scalar" and self._has_chunk(spec, 0):
            return open_scalar(path, spec, read_scalar(self._dataset(name), spec), True)
        chunk = self.stored_chunk(name, index)
        return hold_one(path, spec, index, *chunk) if chunk else None

    def stored_chunk(self, name: str, index: int) -> tuple[bytes, int] | None:
        """The same chunk's bytes and salt."""
        spec = self._specs[name]
        if not self._has_chunk(spec, index):
            return None
        with reporting_damage(self._locked.path, repr(name)):
            mask, data = self._dataset(name).read_direct_chunk(spec.grid.origin(index))
        if self._written_of(spec)[index]:  # HDF5's cache can still have the mask from before
            mask = editions.mask_for(self._edition)
        return data, editions.salt_for(spec.salt, 0, mask)

    def unwritten(self) -> Iterator[tuple[ArraySpec, np.ndarray]]:
        """The indices of the chunks that must still be written before `finish`."""
        for spec in self._new.values():
            yield spec, np.flatnonzero(~self._written_of(spec))

    def finish(self, attrs: dict[str, Any]) -> None:
        lone = self._next.lone and self._arrays.entries.keys() == {LONE_NAME}
        with self.editing():
            self._reserve.clear()
            manifest = Manifest((), lone, attrs, self._next.uuid, self._edition)
            self.describe(
                replace(manifest, labels=dict(self.next_labels), xarray=dict(self.next_xarray))
            )
        self.commit(is_edit=True)
        self._begin()

    def _has_chunk(self, spec: ArraySpec, index: int) -> bool:
        return spec.name not in self._new or bool(self._written_of(spec)[index])

    def _written_of(self, spec: ArraySpec) -> np.ndarray:
        if spec.name not in self._written:
            self._written[spec.name] = np.zeros(spec.grid.count, bool)
        return self._written[spec.name]


def _shifted(spec: ArraySpec, edition: int) -> ArraySpec:
    """From its salt in an edition to that in edition 0, or back."""
    return spec.copy(spec.name, spec.salt ^ edition) if spec.shape and edition else spec
