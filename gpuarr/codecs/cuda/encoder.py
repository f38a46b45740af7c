"""Launches the encoder's kernels on a batch of chunks. The caller owns memory and streams."""

import dataclasses
from typing import Any

import numpy as np

from gpuarr._native import ChunkLayout
from gpuarr.codecs.cuda.source import load_module

# The structures and sizes of csrc/cuda/encode_batch.cuh and encode.cu.
CHUNK_SOURCE = np.dtype([("data", "u8"), ("filled", "u8")])
_AREAS = ("codings", "stored_bytes", "block_starts", "streams", "planes", "frames", "work")
_LAYOUT = ("item_bytes", "pixel_bytes", "block_bytes", "strip_bytes", "strips")
_BATCH = np.dtype(
    [(name, "u8") for name in ("sources", *_AREAS, "out", "first_index")]
    + [(name, "u4") for name in _LAYOUT]
    + [(name, "u4") for name in ("salt", "max_streams", "plane_room", "work_room", "compress")]
)
_CODING_BYTES = _STREAM_BYTES = 12
_STREAM_SLACK = 32  # for a stream's size field, and for aligning it
_MAX_PLANES = 16
_THREADS, _STREAM_THREADS = 256, 128


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Device addresses, within the scratch, of what a batch leaves behind."""

    sizes: int  # one uint32 for each chunk
    chunks: int  # the stored chunks, one after another


class Encoder:
    """Encodes chunks of one layout on the current device, into standard Blosc2 chunks."""

    def __init__(self, layout: ChunkLayout, salt: int, *, compress: bool = True) -> None:
        self.layout = layout
        self._module = load_module("encode.cu")
        self._salt, self._compress = salt, compress
        splits = compress and layout.item_bytes <= _MAX_PLANES
        self._max_streams = layout.pixel_bytes if splits else 1
        room = layout.block_bytes + _STREAM_SLACK * self._max_streams
        self._plane_room = round_up(room, 16) if compress else 0
        # A run takes out at least 7 bytes, and its two edges take 8.
        self._work_room = round_up(room + layout.block_bytes // 8, 16) if compress else 0

    def scratch_bytes(self, chunks: int) -> int:
        """Return the device memory that a batch needs at worst, its output included."""
        return sum(self._area_sizes(chunks).values())

    def max_stored_bytes(self) -> int:
        """Return the most that one chunk can take, which is when all its streams are raw."""
        layout = self.layout
        return layout.head_bytes + layout.blocks * (layout.block_bytes + 4 * self._max_streams)

    def encode(
        self, sources: int, chunks: int, first_index: int, scratch: int, stream: Any
    ) -> Encoded:
        """Queue the work on `stream`, without waiting for anything.

        `sources` is the device address of one CHUNK_SOURCE for each chunk: where its first
        `filled` bytes lie, at any alignment. `scratch` is the device address of
        `scratch_bytes(chunks)` bytes, aligned to 16.
        """
        fields = {name: getattr(self.layout, name) for name in _LAYOUT}
        for name, size in self._area_sizes(chunks).items():
            fields[name] = scratch
            scratch += size
        fields |= {
            "sources": sources,
            "out": fields["work"],
            "first_index": first_index,
            "salt": self._salt,
            "max_streams": self._max_streams,
            "plane_room": self._plane_room,
            "work_room": self._work_room,
            "compress": self._compress,
        }
        batch = np.array([tuple(fields[name] for name in _BATCH.names or ())], _BATCH)
        blocks = chunks * self.layout.blocks
        for name, grid, threads in (
            ("choose_recipes", (chunks,), _THREADS),
            ("split_planes", (blocks,), _THREADS),
            ("encode_streams", (blocks, self._max_streams), _STREAM_THREADS),
            ("place_blocks", (chunks,), _THREADS),
            ("assemble_blocks", (blocks,), _THREADS),
            ("finish_heads", (chunks,), _THREADS),
        ):
            self._module.get_function(name)(grid, (threads,), (batch,), stream=stream)
        return Encoded(sizes=fields["stored_bytes"], chunks=fields["out"])

    def _area_sizes(self, chunks: int) -> dict[str, int]:
        blocks = chunks * self.layout.blocks
        sizes = {
            "codings": chunks * _CODING_BYTES,
            "stored_bytes": chunks * 4,
            "block_starts": blocks * 4,
            "streams": blocks * self._max_streams * _STREAM_BYTES,
            "planes": blocks * self._plane_room,
            "frames": blocks * self._plane_room,
            # The output takes over this area once the frames are written.
            "work": max(blocks * self._work_room, chunks * self.max_stored_bytes()),
        }
        return {name: round_up(size, 16) for name, size in sizes.items()}
