"""Selections: for each axis, the ascending positions wanted. They select a box-shaped result."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuarr.layout.grid import Box, Grid, Shape

Positions = range | np.ndarray  # ascending, no repeats; an array is int64
Selection = tuple[Positions, ...]

# Reading one more byte range costs about as much as copying this many bytes.
_RANGE_COST_BYTES = 128


def everything(shape: Shape) -> Selection:
    return tuple(range(size) for size in shape)


def from_box(box: Box) -> Selection:
    return tuple(range(part.start, part.stop) for part in box)


def selection_shape(selection: Selection) -> Shape:
    return tuple(len(positions) for positions in selection)


def as_array(positions: Positions) -> np.ndarray:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)
    return positions


def is_unbroken(positions: Positions) -> bool:
    return int(positions[-1]) - int(positions[0]) + 1 == len(positions)


def _shifted(positions: Positions, start: int) -> Any:
    """The NumPy index of positions on one axis, in a block that begins at `start`."""
    if isinstance(positions, range):
        return slice(positions[0] - start, positions[-1] - start + 1, positions.step)
    return positions - start


def take(block: np.ndarray, origin: Shape, selection: Selection) -> np.ndarray:
    """Select from a block of an array whose first element lies at `origin`."""
    for axis, key in enumerate(map(_shifted, selection, origin)):
        block = block[(slice(None),) * axis + (key,)]
    return block


def within(origin: Shape, selection: Selection) -> tuple[Any, ...]:
    """The NumPy index of a selection, in a block whose first element lies at `origin`."""
    if sum(not isinstance(positions, range) for positions in selection) > 1:
        return np.ix_(*map(_shifted, map(as_array, selection), origin))
    return tuple(map(_shifted, selection, origin))


def coalesce(starts: np.ndarray, ends: np.ndarray, gap: int, window: int = 0) -> np.ndarray:
    """Group ranges into runs: the index at which each run starts, and then the number of ranges.

    A range joins the one before if it starts from 0 to `gap` after that one's end, and on the same
    side of every multiple of `window`.
    """
    gaps = starts[1:] - ends[:-1]
    apart = (gaps < 0) | (gaps > gap)
    if window:
        apart |= starts[1:] // window > ends[:-1] // window
    return np.flatnonzero(np.concatenate([[True], apart, [True]]))


def chunk_edges(positions: Positions, extent: int) -> list[int]:
    """Where in `positions` each chunk's share starts, and where the last one ends."""
    if not isinstance(positions, range):
        inner = (np.flatnonzero(np.diff(positions // extent)) + 1).tolist()
    elif positions.step >= extent:
        inner = list(range(1, len(positions)))
    else:
        borders = range((positions[0] // extent + 1) * extent, positions[-1] + 1, extent)
        inner = [-((positions[0] - border) // positions.step) for border in borders]
    return [0, *inner, len(positions)]


class Pieces:
    """A non-empty selection, to be cut on chunk borders."""

    def __init__(self, selection: Selection, chunks: Shape) -> None:
        self._selection = selection
        self._edges = list(map(chunk_edges, selection, chunks))
        self.chunk_count = math.prod(len(edges) - 1 for edges in self._edges)

    def cut(self, most_chunks: int) -> Iterator[tuple[Selection, Box]]:
        """Each piece's selection, and the box that it fills in the whole result."""
        spans: list[list[slice]] = []
        for edges in reversed(self._edges):
            kept = [*edges[:-1:most_chunks], edges[-1]]
            spans.insert(0, list(itertools.starmap(slice, itertools.pairwise(kept))))
            most_chunks = max(1, most_chunks // (len(edges) - 1))
        for box in itertools.product(*spans):
            yield tuple(axis[span] for axis, span in zip(self._selection, box, strict=True)), box


def _run_axis(grid: Grid, selection: Selection) -> int:
    """The last axis that is not selected as exactly one whole chunk, which ends each byte range."""
    for axis in range(len(selection) - 1, 0, -1):
        positions, extent = selection[axis], grid.chunks[axis]
        if len(positions) != extent or positions[0] % extent or not is_unbroken(positions):
            return axis
    return 0


def widen(grid: Grid, selection: Selection) -> tuple[Selection, tuple[Any, ...]] | None:
    """A superset that is cheaper to read, with fewer ranges, and the index of the part wanted."""
    axis = _run_axis(grid, selection)
    positions, extent = selection[axis], grid.chunks[axis]
    start, stop = int(positions[0]), int(positions[-1]) + 1
    if axis > grid.lead_axis:
        start, stop = start - start % extent, stop + -stop % extent
    ranges = 1 if is_unbroken(positions) else len(positions)
    if stop - start == len(positions):
        return None
    if (stop - start) * grid.byte_strides[axis] > ranges * _RANGE_COST_BYTES:
        return None
    wider = (*selection[:axis], range(start, stop), *selection[axis + 1 :])
    return wider, (slice(None),) * axis + (_shifted(positions, start),)


def byte_ranges(grid: Grid, selection: Selection) -> np.ndarray:
    """Rows of (start in the chunks laid end to end, size, start in the C-ordered result)."""
    axis = _run_axis(grid, selection)
    unit, run = grid.byte_strides[axis], selection[axis]

    def offsets(on: int, positions: Any) -> Any:
        chunk, within = divmod(positions, grid.chunks[on])
        return chunk * (grid.index_strides[on] * grid.chunk_bytes) + within * grid.byte_strides[on]

    base = sum(offsets(on, int(selection[on][0])) for on in range(axis + 1, len(selection)))
    if not is_unbroken(run):
        starts, sizes = offsets(axis, as_array(run)), np.full(len(run), unit)
    elif axis == 0 and grid.index_strides[0] == 1:
        return np.array([[base + offsets(0, int(run[0])), len(run) * unit, 0]], np.int64)
    else:
        edges = np.array(chunk_edges(run, grid.chunks[axis]))
        starts, sizes = offsets(axis, edges[:-1] + run[0]), np.diff(edges) * unit
    outer = np.array([base])
    for on in range(axis):
        outer = np.add.outer(outer, offsets(on, as_array(selection[on]))).ravel()
    ranges = np.empty((len(outer) * len(starts), 3), np.int64)
    ranges[:, 0] = np.add.outer(outer, starts).ravel()
    ranges[:, 1] = np.tile(sizes, len(outer))
    ranges[:, 2] = np.cumsum(ranges[:, 1]) - ranges[:, 1]
    return ranges
