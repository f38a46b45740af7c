"""Launches the encoder's kernels on a batch of chunks. The caller owns memory and streams."""

from typing import Any

import numpy as np

from gpuarr._native import MAX_STREAM_BYTES, ChunkLayout
from gpuarr.devices.kernels import launch
from gpuarr.engines.cuda.batches import ALIGNMENT, MAX_PLANES, Kind, describe, fields
from gpuarr.engines.rounding import Rounding
from gpuarr.layout.grid import divide_up, round_up

_STREAM_SLACK = 32  # for a stream's size field, and for aligning it
_SAMPLE_WINDOWS, _CANDIDATES = 8, 4
_THREADS, _STREAM_THREADS = 256, 128
_MOST_ROUNDING_BLOCKS, _LEAST_BYTES_ROUNDED = 2048, 16 << 10


def round_floats(address: int, nbytes: int, rounding: Rounding, stream: Any) -> None:
    """Queue ArraySpec's `rounding`, in place, of whole 16-byte vectors."""
    blocks = min(_MOST_ROUNDING_BLOCKS, divide_up(nbytes, _LEAST_BYTES_ROUNDED))
    arguments = (np.uint64(address), np.uint64(address), *map(np.uint32, (nbytes, *rounding)))
    launch("encode.cu", "round_floats", (blocks,), _THREADS, stream, *arguments)


def kind_of(layout: ChunkLayout, most_bytes: int, *, compress: bool = True) -> Kind:
    """For chunks that are padding after at most `most_bytes`."""
    used, block, blocks = layout.block_of(most_bytes - 1) + 1, layout.block_bytes, layout.blocks
    streams, planes, room = 1, 0, 0
    if compress and block <= MAX_STREAM_BYTES:
        streams = layout.pixel_bytes if layout.item_bytes <= MAX_PLANES else 1
        planes = round_up(block + _STREAM_SLACK * streams, ALIGNMENT)
        # Planes, frames, and literals with their runs. A run takes out 7 bytes or more and adds 8.
        room = 3 * planes + round_up(block // 8, ALIGNMENT)
    stored = layout.head_bytes + used * block + blocks * 4 * streams  # if every stream is raw
    return Kind(fields(layout), most_bytes, blocks, streams, planes, room, used * room, stored)


def encode(jobs: np.ndarray, table: int, spans: int, scratch: range, out: int, stream: Any) -> None:
    """Queue seven launches for the jobs, of which a copy is at the device address `table`.

    The standard Blosc2 chunks follow one another from `out`. Each has a gap of its job's
    `framing_bytes`, with `headroom` of them before it, and gets a RESULT at `spans`: its size with
    the gap. `out` needs room for every job's `max_stored_bytes` and `framing_bytes`.
    """
    batch, blocks, streams = describe(jobs, table, spans, scratch, out)
    for name, grid, threads in (
        ("place_samples", (len(jobs), _SAMPLE_WINDOWS), _THREADS),
        ("cost_recipes", (len(jobs), _CANDIDATES), _THREADS),
        ("split_planes", (blocks,), _THREADS),
        ("encode_streams", (blocks, streams), _STREAM_THREADS),
        ("place_blocks", (len(jobs),), _THREADS),
        ("assemble_blocks", (blocks,), _THREADS),
        ("finish_heads", (len(jobs),), _THREADS),
    ):
        launch("encode.cu", name, grid, threads, stream, batch)
