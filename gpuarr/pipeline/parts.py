"""What a call has to write or read, and the parts into which its jobs cut that."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from gpuarr.devices.memory import Addressable, Memory
from gpuarr.engines.spec import ArraySpec
from gpuarr.formats.arrays import StoredArray
from gpuarr.layout.grid import Grid, Stack
from gpuarr.layout.selection import Selection

Item = TypeVar("Item")


class Write(NamedTuple):
    source: Memory  # with an axis, even for a 0-d array
    spec: ArraySpec
    first_chunk: int = 0  # `source` is a box of whole chunks, of which this is the first

    @property
    def memory(self) -> Memory:
        return self.source

    @property
    def grid(self) -> Grid:
        grid = self.spec.grid
        if self.source.shape == grid.shape:
            return grid
        return Grid(self.source.shape, grid.chunks, grid.item_bytes)

    def stacks(self, axis: int, height: int) -> Iterator[tuple[Stack, Memory]]:
        """With the chunks' indices in the whole array, and their values."""
        grid, shift = self.grid, self.first_chunk
        if grid.count == 1:
            yield Stack(axis, range(shift, shift + 1), grid.box(0)), self.source
            return
        whole = self.spec.grid
        same_numbering = grid.index_strides == whole.index_strides
        if not same_numbering:  # then its rows of chunks do not follow each other
            height = min(height, grid.counts[axis])
        for stack in grid.stacks(axis, height):
            if shift or not same_numbering:
                first = shift + whole.index_of(grid.origin(stack.indices.start))
                step = whole.index_strides[axis]
                stack = Stack(
                    axis, range(first, first + len(stack.indices) * step, step), stack.box
                )
            yield stack, self.source[stack.box]


class Read(NamedTuple):
    array: StoredArray
    selection: Selection  # not empty
    target: Addressable  # of the selection's shape
    counted: bool = True  # in the progress

    @property
    def memory(self) -> Memory:
        return self.target


def grouped(
    items: Iterable[tuple[Item, int]],
    limit: int,
    most: float,
    apart: Callable[[Item], object] | None = None,
) -> Iterator[tuple[list[Item], int]]:
    """Group items, each given with its cost. Neighbours on which `apart` differs are not joined."""
    batch: list[Item] = []
    total = 0
    for item, cost in items:
        is_full = total + cost > limit or len(batch) >= most
        if batch and (is_full or (apart is not None and apart(item) != apart(batch[0]))):
            yield batch, total
            batch, total = [], 0
        batch.append(item)
        total += cost
    if batch:
        yield batch, total
