"""Opening gpuarr's `.b2nd` files."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgpack
import numpy as np

from gpuarr import _native
from gpuarr.engines.cpu import stock
from gpuarr.engines.spec import ArraySpec
from gpuarr.errors import CorruptFileError
from gpuarr.formats import frames, limits
from gpuarr.formats.arrays import Attrs, as_attrs
from gpuarr.formats.b2nd.writing import (
    CHANGING_HEADER_BYTES,
    OWNER_LAYER,
    build_header,
    mirror_layers,
)
from gpuarr.formats.contents import DenseFile
from gpuarr.formats.labels import no_labels
from gpuarr.formats.manifest import (
    MANIFEST_NAME,
    MAX_ATTRS_BYTES,
    Manifest,
    damaged_metadata,
)
from gpuarr.formats.own_arrays import Blosc2Array, ChunkIndex
from gpuarr.storage.source import ByteSource

_TRAILER_END_BYTES = 23
# Stock Blosc2 rewrites the thread counts when it adds an attribute.
_THREAD_FIELDS = slice(62, 68)
_COPIED_FLAG = 0x02
_SHUFFLE_ALONE = bytes([0, 0, 0, 0, 0, 1])


@dataclass(frozen=True)
class Frame:
    header: bytes
    frame_bytes: int  # an interrupted append can leave more bytes than this in the file
    chunks_bytes: int
    layers: dict[bytes, bytes]
    trailer_layers: dict[bytes, bytes]  # each a Blosc2 chunk


def read_frame(file: ByteSource) -> Frame:
    def read(offset: int, size: int) -> bytes:
        if (
            not 0 <= offset <= offset + size <= file.size()
            or size > limits.MAX_FRAME_METADATA_BYTES
        ):
            raise ValueError("it is cut short, or a size in it is wrong")
        return file.read_at(offset, size)

    try:
        header = read(0, struct.unpack(">i", read(11, 4))[0])
        fields = msgpack.unpackb(header, raw=True)
        frame_bytes, chunks_bytes = fields[2], fields[5]
        (trailer_bytes,) = struct.unpack_from(">xI", read(frame_bytes - _TRAILER_END_BYTES, 5))
        trailer = msgpack.unpackb(read(frame_bytes - trailer_bytes, trailer_bytes), raw=True)
        layers = [dict(zip(part[1], part[2], strict=True)) for part in (fields[13], trailer[1])]
        if not 0 <= chunks_bytes <= frame_bytes:
            raise ValueError("its chunks do not fit in it")
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise damaged_metadata(file.path, f"its Blosc2 frame is invalid ({error})") from error
    return Frame(header, frame_bytes, chunks_bytes, *layers)


def unpack_chunk(chunk: object, most_bytes: int) -> bytes | None:
    """The contents of a small Blosc2 chunk, or None if it is invalid."""
    if not isinstance(chunk, bytes) or len(chunk) < frames.CHUNK_HEADER_BYTES:
        return None
    if chunk[2] & 2:
        return chunk[frames.CHUNK_HEADER_BYTES :]
    size = int.from_bytes(chunk[4:8], "little")
    if size > most_bytes:
        return None
    contents = np.zeros(size, np.uint8)  # takes no memory until it is written
    return bytes(contents) if stock.decompress_into(chunk, contents) else None


def read_manifest(frame: Frame, path: str) -> Manifest | None:
    stored = frame.trailer_layers.get(MANIFEST_NAME.encode())
    if stored is None and OWNER_LAYER.encode() not in frame.layers:
        return None
    try:
        packed = unpack_chunk(stored, 2 * MAX_ATTRS_BYTES + frame.frame_bytes)
        text = msgpack.unpackb(packed or b"", raw=True, max_array_len=0, max_map_len=0)
    except (ValueError, msgpack.UnpackException):
        text = None
    if not isinstance(text, bytes):
        raise damaged_metadata(path, "its manifest is missing")
    manifest = Manifest.decode(text, path)
    if len(manifest.arrays) != 1 or manifest.arrays[0].encoding != "blosc2":
        raise damaged_metadata(path, "its manifest does not describe one Blosc2 array")
    return manifest


def read_offsets(file: ByteSource, frame: Frame, manifest: Manifest) -> np.ndarray | None:
    """Check the header and the chunk index, and return offsets from the end of the header.

    None if stock Blosc2 has encoded every chunk anew, and only copied the manifest.
    """
    (spec,) = manifest.arrays
    start = len(frame.header) + frame.chunks_bytes
    size = frames.CHUNK_HEADER_BYTES + 8 * spec.grid.count if spec.grid.count else 0
    index = file.read_at(start, size) if start + size <= frame.frame_bytes else None
    if index is not None and _native.crc32c(index) == spec.checksum:
        offsets = np.frombuffer(index[frames.CHUNK_HEADER_BYTES :], "<i8")
    else:
        offsets = _read_stock_index(file, frame)
        ours = {_looks_ours(file, frame, offset, spec) for offset in np.unique(offsets).tolist()}
        if ours == {False}:
            return None
        if ours != {True} or len(offsets) != spec.grid.count:
            raise damaged_metadata(file.path, "its chunk index does not match its checksum")
    expected = build_header(spec, frame.chunks_bytes, frame.frame_bytes)
    expected[_THREAD_FIELDS] = frame.header[_THREAD_FIELDS]
    if frame.header != expected:
        raise damaged_metadata(file.path, "its header disagrees with its manifest")
    return offsets


def _read_stock_index(file: ByteSource, frame: Frame) -> np.ndarray:
    """Empty unless stock Blosc2 wrote it: that names a filter, and gpuarr never does."""
    start = len(frame.header) + frame.chunks_bytes
    head, table = file.read_at(start, frames.CHUNK_HEADER_BYTES), b""
    size = int.from_bytes(head[12:16], "little")
    if head[16:22] == _SHUFFLE_ALONE and start + size <= frame.frame_bytes:
        table = unpack_chunk(file.read_at(start, size), limits.room(frame.frame_bytes)) or b""
    return np.frombuffer(table, "<i8", len(table) // 8)


def _looks_ours(file: ByteSource, frame: Frame, offset: int, spec: ArraySpec) -> bool:
    """By either of two signs, so that damage to one leaves the other. Reading checks the rest."""
    if not 0 <= offset < frame.chunks_bytes:
        return False
    layout, mark = spec.layout, frames.CHUNK_HEADER_BYTES + 4 * spec.layout.blocks
    head = file.read_at(len(frame.header) + offset, mark + 3)
    if len(head) < mark + 3:
        return False
    # Stock chunks may have more blocks, blocks in any order, or values in the table's place.
    starts = np.frombuffer(head[frames.CHUNK_HEADER_BYTES : mark], "<u4")
    sizes = struct.pack("<II", layout.blocks * layout.block_bytes, layout.block_bytes)
    has_table = head[4:12] == sizes and not head[2] & _COPIED_FLAG
    return (has_table and starts.min() == layout.head_bytes) or head[mark:] == b"GA\1"


def open_array(
    file: ByteSource, spec: ArraySpec, offsets: Any, header_bytes: int, verify: bool
) -> Blosc2Array:
    return Blosc2Array(file, spec, ChunkIndex(np.asarray(offsets, np.int64) + header_bytes), verify)


def open_own(
    file: ByteSource, verify: bool, tolerate: Callable[[Blosc2Array], None]
) -> DenseFile | None:
    """None if the file is another program's."""
    while True:
        start = file.read_at(0, CHANGING_HEADER_BYTES)
        try:
            return _open_own(file, verify, tolerate)
        except CorruptFileError:
            # A read that meets a Writer's commit can see half of the new header.
            if file.read_at(0, len(start)) == start:
                raise


def _open_own(
    file: ByteSource, verify: bool, tolerate: Callable[[Blosc2Array], None]
) -> DenseFile | None:
    frame = read_frame(file)
    manifest = read_manifest(frame, file.path)
    if manifest is None or (offsets := read_offsets(file, frame, manifest)) is None:
        return None
    (spec,) = manifest.arrays
    array = open_array(file, spec, offsets, len(frame.header), verify)
    if not verify:
        tolerate(array)
    attrs = partial(_saved_attrs, file.path, frame, manifest)
    opened = DenseFile(
        file.path, "b2nd", {spec.name: array}, True, attrs, manifest.uuid, file.close
    )
    opened.read_labels = lambda name: manifest.labels.get(name) or no_labels()
    opened.xarray = manifest.xarray
    return opened


def _saved_attrs(path: str, frame: Frame, manifest: Manifest) -> Attrs:
    """The copies for stock readers have no checksum, so a change to one may as well be damage."""
    attrs, copies = as_attrs(manifest.attrs).copy(), mirror_layers(manifest)
    found = {
        key.decode(errors="replace") if isinstance(key, bytes) else repr(key): chunk
        for key, chunk in frame.trailer_layers.items()
    }
    for name in sorted((copies.keys() | found.keys()) - {MANIFEST_NAME}):
        if name not in copies or unpack_chunk(found.get(name), len(copies[name])) != copies[name]:
            attrs.omissions += (
                f"the attribute {name!r} in {path} was changed after gpuarr saved the file, and "
                "gpuarr shows what it saved: read the change with blosc2.open",
            )
    return attrs
