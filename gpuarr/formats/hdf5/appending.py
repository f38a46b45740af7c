"""Appending to an HDF5 file, inside a journal's transaction."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import h5py
import numpy as np
from h5py import h5a, h5d, h5s

from gpuarr.engines.spec import ArraySpec
from gpuarr.formats.arrays import Attrs, StoredArray
from gpuarr.formats.frames import hdf5_framing
from gpuarr.formats.hdf5 import journal, reading
from gpuarr.formats.hdf5.attributes import change_attrs, file_attrs, manifest_text, write_text
from gpuarr.formats.hdf5.bridge import Bridge
from gpuarr.formats.hdf5.declaration import create_dataset
from gpuarr.formats.hdf5.editions import mask_for
from gpuarr.formats.hdf5.last_chunks import hold_in_memory
from gpuarr.formats.hdf5.library import opened
from gpuarr.formats.hdf5.manifest_text import ManifestText
from gpuarr.formats.hdf5.provenance import is_as_created, own_manifest
from gpuarr.formats.hdf5.snapshot import Snapshot
from gpuarr.formats.hdf5.stock_copies import group_copies
from gpuarr.formats.hdf5.stock_labels import StockLabels
from gpuarr.formats.hdf5.superblock import SIGNATURE, SUPERBLOCK_BYTES, declared_size
from gpuarr.formats.manifest import MANIFEST_NAME, Manifest, check_attrs, same_attrs
from gpuarr.formats.own_arrays import scalar_checksum
from gpuarr.formats.writing import cannot_continue
from gpuarr.storage.locked_file import LockedFile

_SPARE_MANIFEST_BYTES = 64
_MOST_OPEN_DATASETS = 256  # HDF5 takes 80 KiB for each


class Hdf5Appender:
    """An `Appender`. HDF5 has the file open from the first edit until the commit."""

    framing = staticmethod(hdf5_framing)
    _action = "append to"

    def __init__(self, locked: LockedFile) -> None:
        self._locked = locked
        self._bridge: Bridge | None = None
        self._datasets: dict[str, h5d.DatasetID] = {}
        self._manifest_text: bytes | None = None
        self.manifest = None if locked.is_new else self._recover()
        self._next = self.manifest or Manifest((), False, {})
        self._edition, self._created = self._next.edition, self._next.names
        self._arrays = ManifestText()
        self._arrays.update(self._next)
        self._labels = StockLabels(self._next)
        self._storage = journal.JournaledStorage(locked)

    def _recover(self) -> Manifest:
        """Nothing is changed until the file is known to be gpuarr's, and sound."""
        path, superblock = self._locked.path, self._locked.read_at(0, SUPERBLOCK_BYTES)
        refusal = partial(cannot_continue, path, action=self._action)
        if not superblock.startswith(SIGNATURE) or declared_size(superblock) is None:
            raise refusal()
        with opened(Snapshot(self._locked.file)) as hdf5:
            if (manifest := own_manifest(hdf5, path)) is None:
                if MANIFEST_NAME in hdf5.attrs:
                    raise refusal("was copied or rebuilt by another program")
                raise refusal()
            if manifest.sharded:
                raise refusal("keeps its data in shards")
            for spec in manifest.arrays:
                if not is_as_created(reading.open_dataset(path, hdf5, spec), spec):
                    why = f"has had {spec.name!r} rebuilt by another program"
                    raise refusal(why, command="gpuarr convert --no-verify")
            self._manifest_text = manifest_text(hdf5, path)
            current = file_attrs(hdf5, path, self._locked.file.size(), manifest)
        self.roll_back()
        # Another program's change to one stands, and so must not be taken for the saved value.
        return replace(manifest, attrs=storable(current.without(current.keys() - manifest.attrs)))

    def last_rows(self, specs: Sequence[ArraySpec]) -> list[StoredArray]:
        assert self.manifest is not None
        found = reading.Commit(self.manifest.uuid, self._edition).refetch(self._locked.file, specs)
        return [hold_in_memory(self._locked.path, spec, found[spec.name], True) for spec in specs]

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        self._locked.check_undisturbed()
        bridge = self._bridge or Bridge(self._storage)
        try:
            if self._bridge is None:
                self._open(bridge)
                self._bridge = bridge
            yield
        except Exception:
            bridge.check()  # after a failed write, HDF5's complaints are only echoes
            raise
        finally:
            if self._bridge is None:  # it failed to open
                bridge.abandon()
        bridge.check()

    def _open(self, bridge: Bridge) -> None:
        self._hdf5 = bridge.open("r+" if self._storage.size() else "w")
        # A commit by a rival whose lock does not show here can leave the file's size as it was.
        if manifest_text(self._hdf5, self._locked.path) != self._manifest_text:
            raise self._locked.disturbed()

    def _dataset(self, name: str) -> h5d.DatasetID:
        if name not in self._datasets:
            if len(self._datasets) == _MOST_OPEN_DATASETS:
                self._datasets.clear()
            self._datasets[name] = h5d.open(self._hdf5.id, name.encode())
        return self._datasets[name]

    def add(self, more: Manifest) -> None:
        """Arrays at their full size, whose chunks are all still to be written."""
        for spec in more.arrays:
            self.resize(spec)
        self._labels.take_in(more)
        self._arrays.update(more)

    def resize(self, spec: ArraySpec) -> None:
        if spec.name in self._created:
            self._dataset(spec.name).set_extent(spec.shape)
        else:
            create_dataset(self._hdf5.id, spec)
            self._created.add(spec.name)

    def write(
        self, spec: ArraySpec, indices: range, data: memoryview, edges: Sequence[int]
    ) -> None:
        assert self._bridge is not None
        dataset, mask = self._dataset(spec.name), mask_for(self._edition)
        if spec.encoding == "scalar":
            self._write_scalar(spec, data[edges[0] : edges[1]])
        else:
            for index, (start, end) in zip(indices, itertools.pairwise(edges), strict=True):
                dataset.write_direct_chunk(spec.grid.origin(index), data[start:end], mask)
        self._bridge.check()

    def _write_scalar(self, spec: ArraySpec, data: memoryview) -> ArraySpec:
        """Returns the spec with its checksum."""
        dataset, value = self._dataset(spec.name), np.frombuffer(data, np.uint8)
        dataset.write(h5s.ALL, h5s.ALL, value, dataset.get_type())
        spec = spec.copy(spec.name, spec.salt, scalar_checksum(spec, value))
        self._arrays.update(Manifest((spec,), False, {}))
        return spec

    def describe(self, manifest: Manifest) -> None:
        self._arrays.update(manifest)
        self._labels.take_in(manifest)
        manifest = replace(manifest, scales=self._labels.update(self._hdf5, manifest.labels))
        manifest = manifest.with_attr_groups(g for g in self._next.attr_groups if g in self._hdf5)
        self._manifest_text = self._arrays.encode(manifest)
        _write_manifest(self._hdf5, self._manifest_text)
        self._copy_attrs(self.manifest or replace(manifest, attrs={}), manifest)
        self._next = manifest

    def _copy_attrs(self, old: Manifest, new: Manifest) -> None:
        if same_attrs(old.attrs, new.attrs) and old.attr_groups == new.attr_groups:
            return
        new_copies = group_copies(new)
        for group, copies in reversed(group_copies(old).items()):  # inner groups first
            if f"/{group}" in self._hdf5:
                owner = self._hdf5[f"/{group}"]
                change_attrs(owner, copies, new_copies.get(group, {}))
                if group not in new_copies and not (len(owner) or len(owner.attrs)):
                    del self._hdf5[group]

    def commit(self, is_edit: bool = False) -> None:
        with self.editing():
            self._datasets.clear()
            self._hdf5.close()
        self._bridge = None
        try:
            self._storage.commit(self._next.uuid, is_edit)
        finally:
            self._storage.close()
        self.manifest = self._next

    def roll_back(self) -> None:
        if self._bridge is not None:
            self._bridge.abandon()
            self._storage.close()
        if not self._locked.is_new:
            journal.roll_back(self._locked)


def storable(attrs: Attrs) -> Attrs:
    """Without those of another program's that a manifest cannot hold."""
    refused = set()
    for name, value in attrs.items():
        try:
            check_attrs({name: value})
        except (TypeError, ValueError):
            refused.add(name)
    return attrs.without(refused)


def _write_manifest(hdf5: h5py.File, text: bytes) -> None:
    """Padded, so that most commits rewrite it where it is and leave no gap in the file."""
    name = MANIFEST_NAME.encode()
    if h5a.exists(hdf5.id, name):
        attribute = h5a.open(hdf5.id, name)
        kind = attribute.get_type()
        if len(text) <= kind.get_size():
            attribute.write(np.array(text.ljust(kind.get_size())), mtype=kind)
            return
        attribute.close()
        h5a.delete(hdf5.id, name)
    write_text(hdf5.id, MANIFEST_NAME, text.ljust(len(text) * 5 // 4 + _SPARE_MANIFEST_BYTES))
