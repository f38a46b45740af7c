"""Virtual datasets, through which stock readers see sharded arrays whole."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gpuarr import interrupts
from gpuarr.formats.hdf5.structures.attributes import write_attributes
from gpuarr.formats.hdf5.structures.headers import (
    UNDEFINED,
    Output,
    message,
    object_header,
    sealed,
)
from gpuarr.formats.hdf5.structures.types import encode_type
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE
from gpuarr.formats.sharded_spec import ShardedSpec
from gpuarr.layout.grid import Box, round_up

_SPACE, _TYPE, _FILL, _LAYOUT, _CONSTANT = 1, 3, 5, 8, 1  # messages, and their flag
_SELECT_ALL = struct.pack("<II8x", 3, 1)
_COLLECTION = struct.Struct("<4sB3xQ")  # of the global heap
_OBJECT = struct.Struct("<H6xQ")  # its index and size
_LEAST_COLLECTION_BYTES = 4096


def write_virtual_datasets(out: Output, specs: Sequence[ShardedSpec]) -> dict[str, int]:
    """Returns their addresses. The mappings come first, so the file starts with their folder."""
    mappings = {spec.name: _mappings(spec) for spec in specs if spec.shards}
    places = dict(zip(mappings, _write_to_heap(out, mappings.values()), strict=True))
    return {
        spec.name: _write_header(out, spec, *places.get(spec.name, (UNDEFINED, 0)))
        for spec in specs
    }


def _mappings(spec: ShardedSpec) -> bytes:
    interrupts.check()
    parts = [struct.pack("<BQ", 0, len(spec.shards))]
    for number, shard in enumerate(spec.shards):
        names = os.fsencode(f"{spec.folder}/{shard.file}"), spec.name_in_shard(number).encode()
        parts += (name.replace(b"%", b"%%") + b"\0" for name in names)  # they are printf formats
        parts += _SELECT_ALL, _select(spec.box(number))
    return sealed(b"".join(parts))


def _select(box: Box) -> bytes:
    if not box:
        return _SELECT_ALL
    sides = b"".join(struct.pack("<4Q", side.start, 1, 1, side.stop - side.start) for side in box)
    return struct.pack("<IIBII", 2, 2, 1, 4 + len(sides), len(box)) + sides  # a regular hyperslab


def _write_to_heap(out: Output, objects: Iterable[bytes]) -> Iterator[tuple[int, int]]:
    """Gives each one's collection and index."""
    waiting, count = bytearray(), 0
    for data in objects:
        if len(waiting) >= _LEAST_COLLECTION_BYTES:
            _write_collection(out, waiting)
            waiting, count = bytearray(), 0
        count += 1
        waiting += _OBJECT.pack(count, len(data)) + data.ljust(round_up(len(data), 8), b"\0")
        yield out.end, count
    if waiting:
        _write_collection(out, waiting)


def _write_collection(out: Output, objects: bytearray) -> None:
    used = _COLLECTION.size + len(objects)
    size = max(used + _OBJECT.size, _LEAST_COLLECTION_BYTES)
    free_space = _OBJECT.pack(0, size - used).ljust(size - used, b"\0")
    out.write(_COLLECTION.pack(b"GCOL", 1, size) + objects + free_space)


def _write_header(out: Output, spec: ShardedSpec, collection: int, index: int) -> int:
    rank, fill = len(spec.shape), b"\3\x0b"
    if spec.dtype.char in "efd":  # what other readers get for a missing shard, rather than zeros
        nan = np.array(np.nan, spec.dtype).tobytes()
        fill = b"\3\x2b" + struct.pack("<I", len(nan)) + nan
    messages = [
        message(_SPACE, struct.pack(f"<4B{rank}Q", 2, rank, 0, min(rank, 1), *spec.shape)),
        message(_FILL, fill, _CONSTANT),
        message(_TYPE, encode_type(spec.dtype), _CONSTANT),
        write_attributes(out, {DTYPE_ATTRIBUTE: str(spec.dtype).encode()}),
        message(_LAYOUT, struct.pack("<BBQI", 4, 3, collection, index)),
    ]
    return out.write(object_header(b"".join(messages)))
