"""Launches the kernels of csrc/cuda/encode_staging.cuh, which make chunks ready to encode.

Each takes the device addresses of two tables with a row for each chunk. The targets are
CHUNK_SOURCE rows that point at aligned memory with room for a multiple of 16 bytes.
"""

import math
from typing import Any

import numpy as np

from gpuarr.codecs.cuda.source import load_module
from gpuarr.layout.grid import MAX_RANK, Box, Grid, Shape

_MAX_AXES = MAX_RANK + 1
_GATHER_AXES = np.dtype(
    [
        ("strides", "i8", _MAX_AXES),
        ("extents", "u4", _MAX_AXES),
        ("edge_extents", "u4", _MAX_AXES),
        ("count", "u4"),
        ("word_bytes", "u4"),
    ]
)
_THREADS = 256
_MOST_THREAD_BLOCKS = 2048  # enough to fill a large GPU
_LEAST_BYTES_EACH = 16 << 10


def _launch(name: str, chunks: int, chunk_bytes: int, arguments: tuple, stream: Any) -> None:
    sharing = max(1, min(_MOST_THREAD_BLOCKS // chunks, chunk_bytes // _LEAST_BYTES_EACH))
    kernel = load_module("encode.cu").get_function(name)
    kernel((chunks, sharing), (_THREADS,), arguments, stream=stream)


def round_floats(
    sources: int,
    targets: int,
    chunks: int,
    chunk_bytes: int,
    rounding: tuple[int, int, int],
    stream: Any,
) -> None:
    """Queue a rounded copy of each chunk. `rounding` is ArraySpec's. The tables may be the same."""
    arguments = (np.uint64(sources), np.uint64(targets), *map(np.uint32, rounding))
    _launch("round_floats", chunks, chunk_bytes, arguments, stream)


def lies_in_place(grid: Grid, strides: Shape) -> bool:
    """Return whether every chunk of an array with these strides is already in C order."""
    axes = zip(grid.shape, grid.chunks, strides, grid.byte_strides, strict=True)
    return grid.linear and all(
        stride == wanted or min(size, extent) == 1 for size, extent, stride, wanted in axes
    )


class Gather:
    """Copies the chunks of a strided array into C order, with zeros for padding."""

    def __init__(self, grid: Grid, pointer: int, strides: Shape) -> None:
        self._grid = grid
        # (the array's axis, stride, extent, extent in the last chunk), innermost first
        axes = [
            (axis, strides[axis], extent, (grid.shape[axis] - 1) % extent + 1)
            for axis, extent in reversed(list(enumerate(grid.chunks)))
            if extent > 1
        ]
        item = grid.item_bytes
        steps = dict(enumerate(strides))
        axis, run, edge_run = 0, item, item  # the bytes that are contiguous on both sides
        if axes and axes[0][1] == item:
            axis, _, extent, edge_extent = axes.pop(0)
            run, edge_run = extent * item, edge_extent * item
            steps[axis] = run
        word = math.gcd(16, pointer, run, edge_run, *steps.values())
        axes.insert(0, (axis, word, run // word, edge_run // word))

        self._array_axes, *columns = zip(*axes, strict=True)
        padded = [column + (0,) * (_MAX_AXES - len(axes)) for column in columns]
        self._axes = np.array([(*padded, len(axes), word)], _GATHER_AXES)

    def edges(self, box: Box) -> int:
        """Return the second field of a chunk's source row. The first is the box's address."""
        shape = self._grid.shape
        return sum((box[a].stop == shape[a]) << bit for bit, a in enumerate(self._array_axes))

    def run(self, sources: int, targets: int, chunks: int, stream: Any) -> None:
        arguments = (np.uint64(sources), np.uint64(targets), self._axes)
        _launch("gather_chunks", chunks, self._grid.chunk_bytes, arguments, stream)
