"""How an array is cut into chunks, and a chunk into blocks."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuarr.caching import cached_property

Shape = tuple[int, ...]
Box = tuple[slice, ...]

MAX_RANK = 16
BLOCK_BYTES = 128 << 10
CHUNK_BYTES = 4 << 20
LINE_BYTES = 64  # of a cache, on the host and on a GPU
MAX_CHUNK_BYTES = 1 << 30
MAX_ARRAY_BYTES = 1 << 50  # counting an empty axis as one
_LEAST_BLOCK_BYTES = 8 << 10  # of one that is cut small to avoid padding
# A volume is at least this large, and this long on each of its last three axes.
VOLUME_BYTES, LONG_AXIS = 32 << 20, 64
BOX_PARTS = 6  # along an axis, so that even the middle one holds under a quarter of a ball
LAYER_BYTES = 30 << 20  # of boxes side by side, which appending and converting hold in memory
LEAST_RUN_BYTES, _LONG_RUN_BYTES = 32, 512  # of a box along the last axis
_SMALL_PICTURE_BYTES = 256 << 10
_MOST_TRIES = 10_000  # an empty array's other axes can be of any length


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def c_strides(shape: Shape, item_bytes: int = 1) -> Shape:
    return tuple(item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def box_shape(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def lead_axis(extents: Shape) -> int:
    """The first axis along which a chunk or block is longer than one."""
    return next((axis for axis, extent in enumerate(extents) if extent > 1), len(extents) - 1)


def line_extents(shape: Shape, strides: Shape) -> Shape:
    """The smallest box that uses a whole cache line of memory with these strides."""
    moving = [(abs(step), axis) for axis, step in enumerate(strides) if step and shape[axis] > 1]
    step, fastest = min(moving, default=(LINE_BYTES, 0))
    return tuple(divide_up(LINE_BYTES, step) if a == fastest else 1 for a in range(len(shape)))


class Stack(NamedTuple):
    """Chunks that are neighbours along one axis, or several whole rows of such chunks."""

    axis: int
    indices: range
    box: Box


@dataclass(frozen=True)
class Grid:
    """Chunks are numbered in C order, so growing axis 0 renumbers none. Its rank is at least 1."""

    shape: Shape
    chunks: Shape
    item_bytes: int

    @cached_property
    def counts(self) -> Shape:
        return tuple(map(divide_up, self.shape, self.chunks))

    @cached_property
    def count(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.item_bytes

    @cached_property
    def lead_axis(self) -> int:
        return lead_axis(self.chunks)

    @cached_property
    def linear(self) -> bool:
        """Whether each chunk is one unbroken range of the array in C order."""
        return self.chunks[self.lead_axis + 1 :] == self.shape[self.lead_axis + 1 :]

    @cached_property
    def index_strides(self) -> Shape:
        return c_strides(self.counts)

    @property
    def layer_count(self) -> int:
        """The chunks in a layer, the fewest that form one unbroken range of the array."""
        return self.index_strides[self.lead_axis]

    @cached_property
    def byte_strides(self) -> Shape:
        """Within a chunk."""
        return c_strides(self.chunks, self.item_bytes)

    @cached_property
    def _inner_box(self) -> Box | None:
        """The box beyond axis 0, where all chunks share it. A shortcut for the common case."""
        if self.index_strides[0] != 1:
            return None
        return tuple(slice(0, size) for size in self.shape[1:])

    def origin(self, index: int) -> Shape:
        origin = []
        for stride, extent in zip(self.index_strides, self.chunks, strict=True):
            position, index = divmod(index, stride)
            origin.append(position * extent)
        return tuple(origin)

    def index_of(self, position: Shape) -> int:
        axes = zip(position, self.chunks, self.index_strides, strict=True)
        return sum(at // extent * stride for at, extent, stride in axes)

    def box(self, index: int) -> Box:
        """The part of the array that a chunk holds."""
        if self._inner_box is not None:
            first = index * self.chunks[0]
            return (slice(first, min(first + self.chunks[0], self.shape[0])), *self._inner_box)
        axes = zip(self.origin(index), self.chunks, self.shape, strict=True)
        return tuple(slice(start, min(start + extent, size)) for start, extent, size in axes)

    def stacking(self, read_unit: Shape | None = None) -> tuple[int, int]:
        """The axis along which to stack chunks, and how many it takes to cover `read_unit`.

        Where one is enough, the stacks come in the chunks' own order.
        """
        if self.count == 1:
            return self.lead_axis, 1
        heights = map(divide_up, map(min, read_unit or self.chunks, self.shape), self.chunks)
        height, _, axis = max(zip(heights, (count > 1 for count in self.counts), itertools.count()))
        return axis, height

    def stacks(self, axis: int, height: int) -> Iterator[Stack]:
        """Every chunk, in stacks of up to `height`."""
        spans, offsets, step = [], [], self.index_strides[axis]
        for on, (size, extent) in enumerate(zip(self.shape, self.chunks, strict=True)):
            stride, chunks = self.index_strides[on], height if on == axis else 1
            if self.lead_axis <= on < axis and step == 1:
                chunks = max(1, height // stride)
            edges = [*range(0, size, chunks * extent), size]
            spans.append(map(slice, edges, edges[1:]))
            offsets.append(range(0, self.counts[on] * stride, chunks * stride))
        for box, parts in zip(itertools.product(*spans), itertools.product(*offsets), strict=True):
            first, count = sum(parts), math.prod(map(divide_up, box_shape(box), self.chunks))
            yield Stack(axis, range(first, first + count * step, step), box)

    def lies_in_place(self, strides: Shape) -> bool:
        """Whether every chunk of an array with these strides is already in C order."""
        axes = zip(self.shape, self.chunks, strides, self.byte_strides, strict=True)
        return self.linear and all(
            stride == wanted or min(size, extent) == 1 for size, extent, stride, wanted in axes
        )

    def whole_chunks(self, limit: int) -> Shape:
        """The largest box of whole chunks within `limit` bytes, grown from the last axis first."""
        extents = [min(n, max(1, size)) for n, size in zip(self.chunks, self.shape, strict=True)]
        for axis in reversed(range(len(extents))):
            factor = max(1, limit // (math.prod(extents) * self.item_bytes))
            extents[axis] = max(1, min(extents[axis] * factor, self.shape[axis]))
        return tuple(extents)

    def filled_bytes(self, index: int) -> int:
        """How much of a chunk comes before the padding at its end."""
        return box_shape(self.box(index))[self.lead_axis] * self.byte_strides[self.lead_axis]


def slabs(shape: Shape, item_bytes: int, limit: int) -> Iterator[Box]:
    """Ranges of up to `limit` bytes that cover an array in C order."""
    cells = Grid(shape, (1,) * len(shape), item_bytes)
    grid = Grid(shape, cells.whole_chunks(limit), item_bytes)
    return map(grid.box, range(grid.count))


class Patch(NamedTuple):
    """The same part of each of several chunks, as a view whose first axes count the chunks."""

    shape: Shape
    in_array: tuple[int, Shape]  # the view's offset and strides
    in_chunks: tuple[int, Shape]


def patches(grid: Grid, box: Box, strides: Shape, pitch: int) -> Iterator[Patch]:
    """A few views that map a box with these strides to its chunks, laid out `pitch` bytes apart.

    Along each axis, a box has the end of a chunk, whole chunks, and the start of another.
    """
    sides, counts = [], []
    for side, extent in zip(box, grid.chunks, strict=True):
        length, skipped = side.stop - side.start, side.start % extent
        head = min(-skipped % extent, length)
        whole, tail = divmod(length - head, extent)
        parts = (0, 1, head), (head, whole, extent), (length - tail, 1, tail)
        sides.append([(at, *divmod(skipped + at, extent), n, m) for at, n, m in parts if n and m])
        counts.append(divide_up(skipped + length, extent))
    steps = (*map(operator.mul, grid.chunks, strides), *strides)
    pitches = (*c_strides(tuple(counts), pitch), *grid.byte_strides)
    for chosen in itertools.product(*sides):
        corner, chunk, within, repeats, extents = zip(*chosen, strict=True)
        in_array = sum(map(operator.mul, corner, strides)), steps
        in_chunks = sum(map(operator.mul, chunk + within, pitches)), pitches
        yield Patch(repeats + extents, in_array, in_chunks)


def _even_part(extent: int, longest: int) -> int:
    """A part of at most `longest` that wastes little or no padding on `extent`."""
    fewest = divide_up(extent, longest)
    most = fewest + min(fewest // 3, _MOST_TRIES)
    exact = (parts for parts in range(fewest, most + 1) if extent % parts == 0)
    return divide_up(extent, next(exact, fewest))


def _cut(extents: Shape, item_bytes: int, limit: int, *, open_ended: bool) -> Shape:
    """The shape of a contiguous piece of at most `limit` bytes, or else of one item."""
    inner = item_bytes
    for axis in reversed(range(len(extents))):
        longest = max(1, limit // inner)
        if open_ended and axis == 0:
            return (longest, *extents[1:])
        if extents[axis] > longest:
            return (1,) * axis + (_even_part(extents[axis], longest), *extents[axis + 1 :])
        inner *= extents[axis]
    return extents


def pads_inside(chunks: Shape, blocks: Shape) -> bool:
    """Whether values follow the padding of a block, which hdf5plugin before 4.4 misreads."""
    axis = lead_axis(blocks)
    return chunks[axis] % blocks[axis] != 0 and math.prod(chunks[:axis]) > 1


def plan_blocks(shape: Shape, chunks: Shape, item_bytes: int) -> Shape:
    """For chosen chunks. One that has a neighbour cannot be widened, so its blocks should fit."""
    blocks = _cut(chunks, item_bytes, BLOCK_BYTES, open_ended=False)
    axis = lead_axis(blocks)
    if not pads_inside(chunks, blocks) or chunks[axis] >= shape[axis]:
        return blocks
    shortest = divide_up(_LEAST_BLOCK_BYTES, math.prod(blocks[axis + 1 :]) * item_bytes)
    fitting = (n for n in range(blocks[axis], shortest - 1, -1) if chunks[axis] % n == 0)
    return with_extent(blocks, axis, next(fitting, blocks[axis]))


def trim_to_blocks(shape: Shape, chunks: Shape, item_bytes: int) -> Shape:
    """Chunks close to these, for which `plan_blocks` needs no padding inside."""
    blocks = plan_blocks(shape, chunks, item_bytes)
    axis = lead_axis(blocks)
    if not pads_inside(chunks, blocks) or chunks[axis] >= shape[axis]:
        return chunks
    count = divide_up(chunks[axis], blocks[axis])
    return with_extent(chunks, axis, chunks[axis] - chunks[axis] % count)


def plan_chunks(shape: Shape, item_bytes: int, limit: int) -> tuple[Shape, Shape]:
    """Chunk and block shapes. They ignore the length of axis 0, which may grow."""
    extents = tuple(max(1, extent) for extent in shape)
    chunks = list(_cut(extents, item_bytes, limit, open_ended=True))
    blocks = _cut(extents, item_bytes, min(limit, BLOCK_BYTES), open_ended=True)
    axis = lead_axis(blocks)
    if axis == 0 or chunks[axis] < extents[axis]:
        chunks[axis] = max(1, chunks[axis] // blocks[axis]) * blocks[axis]
    return tuple(chunks), blocks


def is_volume(shape: Shape, item_bytes: int) -> bool:
    """Whether its last three axes are so long that planes along any of them will be wanted."""
    if len(shape) < 3 or math.prod(shape) * item_bytes < VOLUME_BYTES:
        return False
    depth, height, width = shape[-3:]
    if min(depth, height, width) < LONG_AXIS or width * item_bytes < BOX_PARTS * LEAST_RUN_BYTES:
        return False
    # A stack of small volumes or of small pictures is read a sample at a time.
    plane_bytes = height * width * item_bytes
    are_pictures = depth > 4 * max(height, width) and plane_bytes <= _SMALL_PICTURE_BYTES
    return depth * plane_bytes >= VOLUME_BYTES // 2 and not are_pictures


def plan_boxes(shape: Shape, item_bytes: int, limit: int, step: int = 1) -> Shape:
    """A volume's chunks. They keep to `limit` bytes, unless a depth of `step` takes more."""
    depth, height, width = shape[-3:]
    columns = divide_up(width, BOX_PARTS)
    if columns * item_bytes > _LONG_RUN_BYTES:  # or else longer runs matter more than padding
        columns = _even_part(width, columns)
    run, across = columns * item_bytes, divide_up(width, columns)
    longest = min(divide_up(height, BOX_PARTS), min(limit, LAYER_BYTES // across) // run)
    rows = _even_part(height, max(1, longest))
    blocks_in_face = divide_up(rows, max(1, BLOCK_BYTES // run))
    rows = round_up(rows, blocks_in_face)  # so that no block is padded
    face, layer = rows * run, round_up(height, rows) * across * run
    # Other programs read whole chunks, so those too stay under a quarter of the depth.
    planes = max(1, min(depth // 5, limit // face, LAYER_BYTES // layer))
    planes -= planes % min(planes, max(1, BLOCK_BYTES // face))
    return (*(1,) * (len(shape) - 3), max(step, planes - planes % step), rows, columns)


def shorten(chunks: Shape, blocks: Shape, rows: int) -> tuple[Shape, Shape]:
    """Planned chunks and blocks, with no more room along axis 0 than these rows need."""
    if rows >= chunks[0]:
        return chunks, blocks
    count = divide_up(rows, blocks[0])
    height = divide_up(rows, count)
    return (height * count, *chunks[1:]), (height, *blocks[1:])


def check_chunks(chunks: Any, shape: Shape, item_bytes: int) -> Shape:
    """The user's `chunks`: a number of rows, or an extent for each axis (None for all of it)."""
    if not isinstance(chunks, tuple | list):
        chunks = (chunks,) + (None,) * (len(shape) - 1)
    if len(chunks) != len(shape):
        raise ValueError(
            f"chunks={tuple(chunks)} has {len(chunks)} axes, but the array has shape {shape}: "
            "give one extent for each axis, or a number of rows"
        )
    extents = []
    for axis, (wanted, size) in enumerate(zip(chunks, shape, strict=True)):
        if isinstance(wanted, bool) or not (wanted is None or hasattr(wanted, "__index__")):
            raise TypeError(f"chunks takes whole numbers or None, not {wanted!r}")
        extent = max(1, size) if wanted is None else operator.index(wanted)
        if extent < 1:
            raise ValueError(f"a chunk's extents must be at least 1, not {extent}")
        extents.append(extent if axis == 0 else min(extent, max(1, size)))
    if math.prod(extents) * item_bytes > MAX_CHUNK_BYTES:
        raise ValueError(f"chunks={tuple(extents)} are over 1 GiB each: choose smaller ones")
    return tuple(extents)
