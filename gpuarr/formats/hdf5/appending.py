"""Appending to an HDF5 file, inside a journal's transaction."""

import contextlib
import json
import weakref
from collections.abc import Iterator

import h5py
import hdf5plugin
import numpy as np
from h5py import h5a, h5d, h5s, h5z

from gpuarr.codecs.spec import ArraySpec
from gpuarr.formats.appending import cannot_continue
from gpuarr.formats.hdf5 import journal, reading
from gpuarr.formats.hdf5.bridge import Bridge
from gpuarr.formats.hdf5.datatypes import hdf5_type
from gpuarr.formats.hdf5.last_chunks import hold_in_memory
from gpuarr.formats.hdf5.snapshot import Snapshot
from gpuarr.formats.hdf5.writing import DatasetSink, create_dataset, mirror_attrs, write_text
from gpuarr.formats.holding import HeldFile
from gpuarr.formats.manifest import MANIFEST_NAME, Manifest
from gpuarr.formats.stored import ChunkSink, StoredArray

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SPARE_MANIFEST_BYTES = 64
_FILTERS = {"blosc2": [hdf5plugin.BLOSC2_ID], "deflate": [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE]}


class Hdf5Appender:
    """An `Appender`. HDF5 has the file open from the first edit until the commit."""

    format = "hdf5"

    def __init__(self, held: HeldFile) -> None:
        self._held = held
        self._closer: weakref.finalize | None = None
        self._datasets: dict[str, h5d.DatasetID] = {}
        self._manifest_text: bytes | None = None
        self.manifest = None if held.is_new else self._recover()
        self._next = self.manifest
        self._created = {spec.name for spec in self.manifest.arrays} if self.manifest else set()
        self._transaction = journal.Transaction(held)

    def _recover(self) -> Manifest:
        """Nothing is changed until the file is known to be gpuarr's, and sound."""
        path, superblock = self._held.path, self._held.read_at(0, journal.SUPERBLOCK_BYTES)
        if not superblock.startswith(_SIGNATURE) or journal.declared_size(superblock) is None:
            raise cannot_continue(path)
        with reading.opened(Snapshot(self._held.file)) as (hdf5, manifest):
            if manifest is None:
                raise cannot_continue(path)
            if manifest.sharded:
                raise cannot_continue(path, "keeps its data in shards")
            for spec in manifest.arrays:
                if not _is_as_created(reading.open_dataset(path, hdf5, spec), spec):
                    raise cannot_continue(path, f"has had {spec.name!r} rebuilt by another program")
            self._manifest_text = reading.manifest_text(hdf5, path)
        self.roll_back()
        return manifest

    def last_rows(self, spec: ArraySpec) -> StoredArray:
        assert self.manifest is not None
        chunks = reading.fetch_unfilled(self._held.file, self.manifest.uuid, spec)
        return hold_in_memory(self._held.path, spec, chunks.items(), True)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        self._held.check_undisturbed()
        try:
            if self._closer is None:
                self._open()
            yield
        except Exception:
            self._bridge.check()  # after a failed write, HDF5's complaints are only echoes
            raise
        self._bridge.check()

    def _open(self) -> None:
        self._bridge = Bridge(self._transaction)
        self._hdf5 = self._bridge.open("r+" if self._transaction.size() else "w")
        # HDF5 crashes if it has to close the file after Python has shut down.
        self._closer = weakref.finalize(self, _abandon, self._hdf5, self._transaction)
        # A commit by a rival whose lock does not show here can leave the file's size as it was.
        if reading.manifest_text(self._hdf5, self._held.path) != self._manifest_text:
            raise self._held.disturbed()

    def resize(self, spec: ArraySpec) -> ChunkSink:
        if spec.name in self._created:
            if spec.name not in self._datasets:
                self._datasets[spec.name] = h5d.open(self._hdf5.id, spec.name.encode())
            self._datasets[spec.name].set_extent(spec.shape)
        else:
            self._datasets[spec.name] = create_dataset(self._hdf5, spec)
            self._created.add(spec.name)
        return DatasetSink(spec, self._datasets[spec.name], self._bridge)

    def describe(self, manifest: Manifest) -> None:
        self._manifest_text = manifest.encode()
        _write_manifest(self._hdf5, self._manifest_text)
        old = self.manifest.attrs if self.manifest else {}
        changed = {
            name: value
            for name, value in manifest.attrs.items()
            if name not in old or json.dumps(old[name]) != json.dumps(value)
        }
        for name in [*changed, *(old.keys() - manifest.attrs.keys())]:
            if h5a.exists(self._hdf5.id, name.encode()):
                h5a.delete(self._hdf5.id, name.encode())
        mirror_attrs(self._hdf5, changed)
        self._next = manifest

    def commit(self) -> None:
        with self.editing():
            self._datasets.clear()
            self._hdf5.close()
        assert self._next is not None and self._closer is not None
        self._closer.detach()
        self._closer = None
        self._transaction.commit(self._next.uuid)
        self.manifest = self._next

    def roll_back(self) -> None:
        if self._closer is not None:
            self._closer()
        if not self._held.is_new:
            journal.roll_back(self._held)


def _is_as_created(dataset: h5d.DatasetID, spec: ArraySpec) -> bool:
    """Under another type or other filters, stock readers would misread the chunks that we add."""
    if spec.encoding == "scalar":
        return True
    options = dataset.get_create_plist()
    filters = [options.get_filter(number)[0] for number in range(options.get_nfilters())]
    return (
        filters == [*_FILTERS[spec.encoding], h5z.FILTER_FLETCHER32]
        and dataset.get_type() == hdf5_type(spec.dtype)
        and dataset.get_space().get_simple_extent_dims(True)[0] == h5s.UNLIMITED
    )


def _abandon(hdf5: h5py.File, transaction: journal.Transaction) -> None:
    transaction.abandoned = True
    with contextlib.suppress(Exception):
        hdf5.close()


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
