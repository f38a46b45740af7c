"""Virtual datasets, through which stock readers see sharded arrays whole."""

import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from gpuarr import interrupts
from gpuarr.formats.hdf5.structures.attributes import Value, write_attributes
from gpuarr.formats.hdf5.structures.headers import (
    UNDEFINED,
    Output,
    message,
    object_header,
    sealed,
)
from gpuarr.formats.hdf5.structures.references import (
    LEAST_COLLECTION_BYTES,
    collection,
    heap_object,
)
from gpuarr.formats.hdf5.structures.types import encode_type
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE
from gpuarr.formats.sharded_spec import ShardedSpec
from gpuarr.layout.grid import Box

_SPACE, _TYPE, _FILL, _LAYOUT, _CONSTANT = 1, 3, 5, 8, 1  # messages, and their flag
_SELECT_ALL = struct.pack("<II8x", 3, 1)


def write_mappings(out: Output, specs: Sequence[ShardedSpec]) -> dict[str, tuple[int, int]]:
    """Returns their places in the heap. They come first, so the file starts with their folder."""
    filled = {spec.name: spec for spec in specs if spec.shards}
    places = dict(zip(filled, _write_to_heap(out, map(_mappings, filled.values())), strict=True))
    return {spec.name: places.get(spec.name, (UNDEFINED, 0)) for spec in specs}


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
        if len(waiting) >= LEAST_COLLECTION_BYTES:
            out.write(collection(bytes(waiting)))
            waiting, count = bytearray(), 0
        count += 1
        waiting += heap_object(count, data)
        yield out.end, count
    if waiting:
        out.write(collection(bytes(waiting)))


def write_virtual_dataset(
    out: Output, spec: ShardedSpec, mappings: tuple[int, int], attrs: Mapping[str, Value]
) -> int:
    rank, fill = len(spec.shape), b"\3\x0b"
    if spec.dtype.char in "efd":  # what other readers get for a missing shard, rather than zeros
        nan = np.array(np.nan, spec.dtype).tobytes()
        fill = b"\3\x2b" + struct.pack("<I", len(nan)) + nan
    messages = [
        message(_SPACE, struct.pack(f"<4B{rank}Q", 2, rank, 0, min(rank, 1), *spec.shape)),
        message(_FILL, fill, _CONSTANT),
        message(_TYPE, encode_type(spec.dtype), _CONSTANT),
        write_attributes(out, {DTYPE_ATTRIBUTE: str(spec.dtype).encode(), **attrs}),
        message(_LAYOUT, struct.pack("<BBQI", 4, 3, *mappings)),
    ]
    return out.write(object_header(b"".join(messages)))
