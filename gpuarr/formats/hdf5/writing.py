"""Writing gpuarr's HDF5 files."""

import contextlib
import json
from dataclasses import replace
from typing import Any

import h5py
import hdf5plugin
import numpy as np
from h5py import h5a, h5d, h5p, h5s, h5t

from gpuarr import _native
from gpuarr.codecs.spec import ArraySpec, Compression
from gpuarr.formats import frames
from gpuarr.formats.files import Storage
from gpuarr.formats.hdf5.bridge import Bridge
from gpuarr.formats.hdf5.datatypes import hdf5_type
from gpuarr.formats.manifest import MANIFEST_NAME, Manifest
from gpuarr.formats.stored import ChunkSink
from gpuarr.layout.grid import Shape

# On every dataset: the true dtype's name, and a second sign that the file is gpuarr's.
DTYPE_ATTRIBUTE = "__gpuarr_dtype__"


def scalar_checksum(spec: ArraySpec, value: Any) -> int:
    return _native.crc32c(value) ^ _native.position_key(spec.salt, 0, 0)


class Hdf5Builder:
    """Builds a new file. Call `close` on every path, with interrupts held throughout."""

    holds_mappings = True

    @staticmethod
    def encoding(shape: Shape, compression: Compression) -> str:
        if not shape:
            return "scalar"  # HDF5 allows no filter on one
        return "deflate" if compression.codec == "gzip" else "blosc2"

    def __init__(self, storage: Storage) -> None:
        self._bridge = Bridge(storage)
        self._file = self._bridge.open("w")
        self._scalars: dict[str, _ScalarSink] = {}

    def add(self, spec: ArraySpec) -> ChunkSink:
        dataset = create_dataset(self._file, spec)
        self._bridge.check()
        if spec.encoding == "scalar":
            return self._scalars.setdefault(spec.name, _ScalarSink(spec, dataset))
        return DatasetSink(spec, dataset, self._bridge)

    def finish(self, manifest: Manifest) -> None:
        arrays = tuple(
            self._scalars[spec.name].spec if spec.name in self._scalars else spec
            for spec in manifest.arrays
        )
        write_text(self._file.id, MANIFEST_NAME, replace(manifest, arrays=arrays).encode())
        mirror_attrs(self._file, manifest.attrs)
        self._file.close()
        self._bridge.check()

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the error that led here matters more
            self._file.close()


class DatasetSink(frames.Hdf5Framing):
    def __init__(self, spec: ArraySpec, dataset: h5d.DatasetID, bridge: Bridge) -> None:
        super().__init__(spec)
        self._grid, self._dataset, self._bridge = spec.grid, dataset, bridge

    def write(self, index: int, framed: memoryview) -> None:
        self._dataset.write_direct_chunk(self._grid.origin(index), framed)
        self._bridge.check()


class _ScalarSink:
    headroom = tailroom = 0

    def __init__(self, spec: ArraySpec, dataset: h5d.DatasetID) -> None:
        self.spec, self._dataset = spec, dataset

    def frame(self, buffer: memoryview, size: int) -> memoryview:
        return buffer[:size]

    def write(self, index: int, framed: memoryview) -> None:
        value = np.frombuffer(framed, np.uint8)
        self._dataset.write(h5s.ALL, h5s.ALL, value, self._dataset.get_type())
        self.spec = replace(self.spec, checksum=scalar_checksum(self.spec, value))


def create_dataset(file: h5py.File, spec: ArraySpec) -> h5d.DatasetID:
    options = h5p.create(h5p.DATASET_CREATE)
    options.set_obj_track_times(False)
    space = h5s.create(h5s.SCALAR)
    if spec.shape:
        space = h5s.create_simple(spec.shape, (h5s.UNLIMITED, *spec.shape[1:]))
        options.set_chunk(spec.chunks)
        if spec.encoding == "deflate":
            options.set_shuffle()
            options.set_deflate(spec.compression.level)
        else:
            # The filter fills in its revision, the sizes and the chunk shape.
            codec = frames.CODEC_IDS[spec.compression.codec]
            values = (0, spec.layout.block_bytes, 0, 0, frames.stock_level(spec), 1, codec)
            options.set_filter(hdf5plugin.BLOSC2_ID, h5py.h5z.FLAG_OPTIONAL, values)
        options.set_fletcher32()
    link = h5p.create(h5p.LINK_CREATE)
    link.set_create_intermediate_group(True)
    link.set_char_encoding(h5t.CSET_UTF8)
    dataset = h5d.create(
        file.id, spec.name.encode(), hdf5_type(spec.dtype), space, dcpl=options, lcpl=link
    )
    write_text(dataset, DTYPE_ATTRIBUTE, str(spec.dtype).encode())
    return dataset


def write_text(owner: Any, name: str, text: bytes) -> None:
    """A fixed-length string: variable-length ones live in a heap that has no checksum."""
    value = np.array(text or b"\0")
    kind = h5t.C_S1.copy()
    kind.set_size(value.itemsize)
    kind.set_strpad(h5t.STR_NULLPAD)
    kind.set_cset(h5t.CSET_UTF8)
    h5a.create(owner, name.encode(), kind, h5s.create(h5s.SCALAR)).write(value, mtype=kind)


def mirror_attrs(file: h5py.File, attrs: dict[str, Any]) -> None:
    """Copies for stock readers; gpuarr reads the manifest's."""
    for name, value in attrs.items():
        if isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
            file.attrs[name] = value
        else:
            text = value if isinstance(value, str) else json.dumps(value)
            write_text(file.id, name, text.encode(errors="replace"))
