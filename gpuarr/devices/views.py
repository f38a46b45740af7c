"""Other views of the same memory, on the host or a GPU alike."""

from gpuarr.devices.intake import Memory
from gpuarr.layout.grid import Shape


def with_unit_axes(memory: Memory, shape: Shape, reversed_axes: tuple[int, ...] = ()) -> Memory:
    """View non-empty memory under a shape that differs only in axes of length one."""
    if shape == memory.shape and not reversed_axes:
        return memory
    long = (step for step, size in zip(memory.strides, memory.shape, strict=True) if size > 1)
    strides = [next(long) if size > 1 else memory.dtype.itemsize for size in shape]
    offset = sum((shape[axis] - 1) * strides[axis] for axis in reversed_axes)
    for axis in reversed_axes:
        strides[axis] *= -1
    return memory.restride(offset, shape, tuple(strides))
