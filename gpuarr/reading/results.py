"""Reading index expressions into the arrays that the user gets."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuarr import interrupts
from gpuarr.devices import host, intake
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import Addressable, with_unit_axes
from gpuarr.devices.placement import Placement
from gpuarr.formats.arrays import InMemoryArray, StoredArray
from gpuarr.layout.dtypes import as_bytes, as_complex, bits_dtype
from gpuarr.layout.grid import Shape, slabs
from gpuarr.layout.indexing import Index, whole
from gpuarr.layout.selection import Selection, everything, from_box, selection_shape
from gpuarr.pipeline import engine_choice
from gpuarr.pipeline.call import Call, Settings
from gpuarr.pipeline.parts import Read
from gpuarr.pipeline.stream import read_all
from gpuarr.reading import points
from gpuarr.scheduler import AHEAD_BYTES

Pending = Callable[[], Any]  # gives a result, once `run` has returned and the call has ended

STREAMED_BYTES = AHEAD_BYTES // 2


class Results:
    """Collects what a call reads, so that `run` can read it all as one stream."""

    def __init__(self, call: Call, host_allowed: bool = False) -> None:
        """With `host_allowed`, engine="gpu" is only for the arrays that go to a GPU."""
        self.call, self.host_allowed = call, host_allowed
        self._reads: list[Read] = []
        self._placements: set[Placement] = set()

    def new(
        self,
        array: StoredArray,
        index: Index,
        placement: Placement,
        counted: bool = True,
        order: tuple[int, ...] = (),
    ) -> Pending:
        """`placement` must be one that `for_dtype` returned. `order` has the slowest axis first."""
        if array.dtype.hasobject:
            objects = self._read_objects(array, index)
            return lambda: objects
        shape = tuple(index.shape[axis] for axis in order) or index.shape
        values, memory = placement.allocate(shape, array.dtype)
        if placement.gpu is not None:
            self._placements.add(placement)
        if order:
            back = np.argsort(order).tolist()
            memory = memory.restride(0, index.shape, tuple(memory.strides[axis] for axis in back))
            values = values.permute(back) if hasattr(values, "permute") else values.transpose(back)
        self.fill(array, index, memory, counted)
        return partial(placement.finish, values)

    def place(self, values: np.ndarray, placement: Placement) -> Pending:
        """The same for values that are on the host already."""
        if placement.gpu is None:
            return partial(placement.finish, values.view(placement.result_dtype(values.dtype)))
        return self.new(InMemoryArray("", "", values), whole(values.shape), placement, False)

    def into(self, array: StoredArray, index: Index, out: Any, named: Placement | None) -> None:
        """`named` is the place that the user named beside `out`, if any."""
        memory = intake.writable(out)
        check_out(memory, array, index.shape, named)
        self.fill(array, index, memory)

    def run(self) -> None:
        for placement in self._placements:
            placement.wait_for_reuse()
        read_all(self._reads, self.call)

    def _read_objects(self, array: StoredArray, index: Index) -> Any:
        """Strings and sequences of any length, which have no bits to copy and stay on the host."""
        selection = index.selection or everything((1,))
        block = host.allocate(selection_shape(selection), array.dtype)
        if block.size:
            array.prepare(selection)
            array.read(selection, block)
        self.call.advance(block.nbytes)
        return block.reshape(selection_shape(index.selection))[index.rest]

    def fill(
        self, array: StoredArray, index: Index, memory: Addressable, counted: bool = True
    ) -> None:
        if not math.prod(index.shape):
            return
        selection, reversed_axes = index.selection or everything((1,)), index.reversed_axes
        if reversed_axes is None:
            array = InMemoryArray(array.path, array.name, self._arranged(array, index))
            selection, reversed_axes, counted = everything(array.grid.shape), (), False
        elif counted and not self.host_allowed:
            engine_choice.check_target(array, memory, self.call)
        target = with_unit_axes(memory, selection_shape(selection), reversed_axes)
        self._reads.append(Read(array, selection, target, counted))

    def _arranged(self, array: StoredArray, index: Index) -> np.ndarray:
        """For index arrays that reorder or repeat: read each element once, then arrange them."""
        if points.are_scattered(index):
            return points.read_points(array, index, self.call)
        block = read_bits(array, index.selection or everything((1,)), self.call)
        return np.asarray(block.reshape(selection_shape(index.selection))[index.rest])


def check_out(
    memory: Addressable, array: StoredArray, shape: Shape, named: Placement | None
) -> None:
    if memory.shape != shape or memory.dtype not in (array.dtype, as_complex(array.dtype)):
        raise ValueError(
            f"out= must have shape {shape} and dtype {array.dtype}, "
            f"but has shape {memory.shape} and dtype {memory.dtype}"
        )
    if named is not None and named.gpu != memory.device:
        place = "the host" if memory.device is None else f"GPU {memory.device}"
        raise ValueError(f"out= is on {place}, but device= names another place: drop device=")


def stream_bytes(array: StoredArray, call: Call) -> Iterator[np.ndarray]:
    """The array's bytes in C order, a part at a time."""
    for box in slabs(array.grid.shape, array.dtype.itemsize, STREAMED_BYTES):
        interrupts.check()
        yield as_bytes(read_bits(array, from_box(box), call))


def read_bits(array: StoredArray, selection: Selection, call: Call) -> np.ndarray:
    bits = host.allocate(selection_shape(selection), bits_dtype(array.dtype))
    read_all([Read(array, selection, HostArray(bits, array.dtype, True))], call)
    return bits


def read_new(array: StoredArray, index: Index, placement: Placement, settings: Settings) -> Any:
    with Call(settings) as call:
        results = Results(call)
        result = results.new(array, index, placement)
        results.run()
    return result()
