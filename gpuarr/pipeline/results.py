"""Reading an index expression into the array that the user gets."""

import math
from collections.abc import Callable
from typing import Any

from gpuarr.devices import host, intake
from gpuarr.devices.intake import Memory
from gpuarr.devices.placement import Placement
from gpuarr.devices.views import with_unit_axes
from gpuarr.formats.stored import InMemoryArray, StoredArray
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.indexing import Index
from gpuarr.layout.selection import everything, selection_shape
from gpuarr.pipeline.read import read_selection
from gpuarr.pipeline.settings import Settings


def read_new(
    array: StoredArray,
    index: Index,
    placement: Placement,
    settings: Settings,
    advance: Callable[[int], None] = lambda count: None,
) -> Any:
    """`placement` must be one that `for_dtype` returned."""
    if array.dtype.hasobject:
        return _read_objects(array, index, advance)
    values, memory = placement.allocate(index.shape, array.dtype)
    _fill(array, index, memory, settings, advance)
    return placement.finish(values, array.dtype)


def read_into(
    array: StoredArray,
    index: Index,
    out: Any,
    placement: Placement | None,
    settings: Settings,
    advance: Callable[[int], None] = lambda count: None,
) -> Any:
    """`placement` is the place that the user named beside `out`, if any."""
    memory = intake.writable(out)
    if memory.shape != index.shape or memory.dtype != array.dtype:
        raise ValueError(
            f"out= must have shape {index.shape} and dtype {array.dtype}, "
            f"but has shape {memory.shape} and dtype {memory.dtype}"
        )
    gpu = getattr(memory, "device", None)
    if placement is not None and placement.gpu != gpu:
        place = "the host" if gpu is None else f"GPU {gpu}"
        raise ValueError(f"out= is on {place}, but device= names another place: drop device=")
    _fill(array, index, memory, settings, advance)
    return out


def _read_objects(array: StoredArray, index: Index, advance: Callable[[int], None]) -> Any:
    """Strings and sequences of any length, which have no bits to copy and stay on the host."""
    selection = index.selection or everything((1,))
    block = host.allocate(selection_shape(selection), array.dtype)
    if block.size:
        array.prepare(selection)
        array.read(selection, block)
    advance(block.nbytes)
    return block.reshape(selection_shape(index.selection))[index.rest]


def _fill(
    array: StoredArray,
    index: Index,
    memory: Memory,
    settings: Settings,
    advance: Callable[[int], None],
) -> None:
    if not math.prod(index.shape):
        return
    selection, reversed_axes = index.selection or everything((1,)), index.reversed_axes
    if reversed_axes is None:
        # Index arrays that reorder or repeat: read each element once, and arrange on the host.
        on_cpu = Settings("cpu", settings.threads)
        block = host.allocate(selection_shape(selection), bits_dtype(array.dtype))
        read_selection(array, selection, host.HostArray(block, array.dtype, True), on_cpu, advance)
        bits = block.reshape(selection_shape(index.selection))
        array = InMemoryArray(array.path, array.name, bits[index.rest])
        selection, reversed_axes = everything(array.grid.shape), ()
        settings, advance = on_cpu, lambda count: None
    target = with_unit_axes(memory, selection_shape(selection), reversed_axes)
    read_selection(array, selection, target, settings, advance)
