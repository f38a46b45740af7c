"""Writing gpuarr's `.b2nd` files: header, chunks, chunk index, and a trailer with the manifest."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgpack
import numpy as np

from gpuarr import _native
from gpuarr.engines.spec import ArraySpec
from gpuarr.formats import frames
from gpuarr.formats.manifest import FORMAT_VERSION, MANIFEST_NAME, Manifest
from gpuarr.layout.dtypes import bits_dtype, is_extension
from gpuarr.storage.source import Storage

# In the header: a second sign, beside the manifest, that the file is gpuarr's.
OWNER_LAYER = "gpuarr"
# All that an append changes in the header lies in one disk sector, which is written atomically.
CHANGING_HEADER_BYTES = 512
# Blosc2's limits on the layers that mirror attributes.
_MAX_LAYER_NAME_BYTES = 31
_MAX_MIRRORED = 1000


def dtype_text(dtype: np.dtype) -> str:
    """Loading compares this text, so it cannot be NumPy's own, which varies between versions."""
    if is_extension(dtype):
        return str([(dtype.name, bits_dtype(dtype).str)])
    return dtype.str if dtype.names is None else ascii(_describe(dtype))


def _describe(dtype: np.dtype) -> Any:
    if dtype.subdtype is not None:
        return _describe(dtype.base), dtype.shape
    if dtype.names is None:
        return (bits_dtype(dtype) if is_extension(dtype) else dtype).str
    assert dtype.fields is not None
    return {
        "names": [str(name) for name in dtype.names],  # a NumPy string would print as a call
        "formats": [_describe(dtype[name]) for name in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
    }


def build_header(spec: ArraySpec, chunks_bytes: int = 0, frame_bytes: int = 0) -> bytearray:
    """Its length does not depend on the sizes."""
    layers = {
        "b2nd": frames.array_layer(
            spec.shape, spec.declared_chunks, spec.blocks, dtype_text(spec.dtype)
        ),
        OWNER_LAYER: msgpack.packb(FORMAT_VERSION),
    }
    header = frames.header(spec, layers, has_attrs=True)
    raw_bytes = spec.grid.count * spec.layout.blocks * spec.layout.block_bytes
    frames.set_sizes(header, frame_bytes, raw_bytes, chunks_bytes)
    return header


def build_footer(manifest: Manifest, offsets: Any, other_layers: Mapping[str, bytes]) -> bytes:
    """The chunk index and the trailer. Offsets count from the end of the header."""
    table = np.asarray(offsets, "<i8").tobytes()
    index = frames.copied_chunk(table) if table else b""
    (spec,) = manifest.arrays
    manifest = replace(manifest, arrays=(replace(spec, checksum=_native.crc32c(index)),))
    layers = {MANIFEST_NAME: msgpack.packb(manifest.encode().decode())}
    return index + frames.trailer({**layers, **mirror_layers(manifest), **other_layers})


def mirror_layers(manifest: Manifest) -> dict[str, bytes]:
    """Copies for stock readers, of the file's attributes and then of its array's."""
    layers, attrs = {}, dict(manifest.attrs)
    for labels in manifest.labels.values():
        attrs |= labels.attrs.without(attrs)
    for name, value in list(attrs.items())[:_MAX_MIRRORED]:
        if len(name.encode()) <= _MAX_LAYER_NAME_BYTES:
            with contextlib.suppress(OverflowError, UnicodeError):  # beyond msgpack
                layers[name] = msgpack.packb(value)
    return layers


class B2ndBuilder:
    """A `Builder`."""

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._storage, self._manifest = storage, manifest
        (self._spec,) = manifest.arrays
        self._offsets = np.full(self._spec.grid.count, -1, np.int64)
        self._header_bytes = self._end = len(build_header(self._spec))

    def framing(self, spec: ArraySpec) -> _native.Framing:
        return frames.NO_FRAMING

    def write(
        self, spec: ArraySpec, indices: range, data: memoryview, edges: Sequence[int]
    ) -> None:
        self._storage.write_at(self._end, data[edges[0] : edges[-1]])
        self._offsets[indices] = np.add(edges[:-1], self._end - self._header_bytes - edges[0])
        self._end += edges[-1] - edges[0]

    def finish(self) -> None:
        footer = build_footer(self._manifest, self._offsets, {})
        self._storage.write_at(self._end, footer)
        sizes = self._end - self._header_bytes, self._end + len(footer)
        self._storage.write_at(0, build_header(self._spec, *sizes))
