"""Writing gpuarr's `.b2nd` files: header, chunks, chunk index, and a trailer with the manifest."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgpack
import numpy as np

from gpuarr import _native
from gpuarr.codecs.spec import ArraySpec, Compression
from gpuarr.formats import frames
from gpuarr.formats.files import Storage
from gpuarr.formats.manifest import FORMAT_VERSION, MANIFEST_NAME, Manifest
from gpuarr.formats.stored import ChunkSink
from gpuarr.layout.dtypes import bits_dtype, is_extension
from gpuarr.layout.grid import Shape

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
        "b2nd": frames.array_layer(spec.shape, spec.chunks, spec.blocks, dtype_text(spec.dtype)),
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
    for name, value in list(manifest.attrs.items())[:_MAX_MIRRORED]:
        if len(name.encode()) <= _MAX_LAYER_NAME_BYTES:
            with contextlib.suppress(OverflowError, UnicodeError):  # beyond msgpack
                layers[name] = msgpack.packb(value)
    return index + frames.trailer({**other_layers, **layers})


class B2ndBuilder:
    """Builds a new file, and is the sink of its one array."""

    holds_mappings = False
    headroom = tailroom = 0

    @staticmethod
    def encoding(shape: Shape, compression: Compression) -> str:
        return "blosc2"

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._offsets: list[int] = []
        self._header_bytes = self._end = 0

    def add(self, spec: ArraySpec) -> ChunkSink:
        self._header_bytes = self._end = len(build_header(spec))
        return self

    def frame(self, buffer: memoryview, size: int) -> memoryview:
        return buffer[:size]

    def write(self, index: int, framed: memoryview) -> None:
        self._storage.write_at(self._end, framed)
        self._offsets.append(self._end - self._header_bytes)
        self._end += len(framed)

    def finish(self, manifest: Manifest) -> None:
        footer = build_footer(manifest, self._offsets, {})
        self._storage.write_at(self._end, footer)
        sizes = self._end - self._header_bytes, self._end + len(footer)
        self._storage.write_at(0, build_header(manifest.arrays[0], *sizes))

    def close(self) -> None:
        pass
