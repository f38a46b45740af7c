"""Finding GPUs, and arrays in their memory. CuPy is imported only once a GPU is in play."""

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from gpuarr.errors import DeviceError
from gpuarr.layout.grid import Box, Shape, box_shape
from gpuarr.layout.sizes import format_bytes


class DeviceMemoryError(DeviceError, MemoryError):
    pass


class Worker(threading.Thread):
    """A thread of our own, which has no earlier GPU to go back to."""


@cache
def _import_cupy() -> Any:
    """CuPy, or the reason why it cannot be imported."""
    try:
        import cupy
    except ImportError as error:
        return str(error).strip()
    return cupy


def require_cupy() -> Any:
    cupy = _import_cupy()
    if isinstance(cupy, str):
        raise DeviceError(
            f"using a GPU needs CuPy ({cupy}). Install gpuarr's cuda12 or cuda13 extra, "
            'whichever matches `nvidia-smi`, or pass device="cpu".'
        )
    return cupy


def device_count() -> int:
    cupy = require_cupy()
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise DeviceError(
            f'CUDA finds no usable GPU ({error}). Check `nvidia-smi`, or pass device="cpu". '
            "A process forked after its parent used CUDA cannot use it: spawn it instead."
        ) from error


def check_device(index: int | None) -> int:
    """The index of a GPU that exists; None stands for the current one."""
    count = device_count()
    if index is None and count:
        return int(require_cupy().cuda.runtime.getDevice())
    if index is None or not 0 <= index < count:
        raise DeviceError(
            f'there is no GPU {index or 0}: this process sees {count}. Pick another, or "cpu".'
        )
    return index


def can_compute_on(dtype: np.dtype) -> bool:
    if dtype.name == "bfloat16":
        return dtype.isnative and int(require_cupy().__version__.split(".")[0]) >= 14
    return dtype.isnative and dtype.isbuiltin != 2 and dtype.char in "?bhilqBHILQefdFD"


@contextmanager
def on_device(index: int) -> Iterator[Any]:
    """Make a GPU current in this thread, and report CUDA's failures as DeviceError."""
    cupy = require_cupy()
    try:
        if isinstance(threading.current_thread(), Worker):
            # Going back to GPU 0 would create a context there, of hundreds of megabytes.
            cupy.cuda.Device(index).use()
        with cupy.cuda.Device(index):
            yield cupy
    except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        raise DeviceError(f"GPU {index} failed: {error}") from error


def compiler_advice() -> str:
    """What to install when CuPy cannot compile: it needs CUDA's headers as well as NVRTC."""
    suffix = "-cu12" if require_cupy().cuda.runtime.runtimeGetVersion() < 13000 else ""
    packages = f"nvidia-cuda-nvrtc{suffix} nvidia-cuda-runtime{suffix}"
    return f'Run `pip install {packages}`, or use engine="cpu".'


def new_event() -> Any:
    """Waiting for it sleeps, where a default event would spin a core that could be compressing."""
    return require_cupy().cuda.Event(block=True, disable_timing=True)


@dataclass(frozen=True)
class DeviceArray:
    """GPU memory to save from or load into, of any dtype and strides."""

    pointer: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype
    device: int
    owner: object  # keeps the memory alive
    ready: tuple[Any, ...]  # events that follow all earlier work on the memory

    @classmethod
    def of(cls, array: Any, dtype: np.dtype | None = None) -> Self:
        """A CuPy array, as it will be once the work queued on the current stream is done."""
        device = array.device.id
        with on_device(device) as cupy:
            ready = cupy.cuda.get_current_stream().record(new_event())
        dtype = array.dtype if dtype is None else dtype
        return cls(array.data.ptr, array.shape, array.strides, dtype, device, array, (ready,))

    def restride(self, offset: int, shape: Shape, strides: Shape) -> Self:
        return replace(self, pointer=self.pointer + offset, shape=shape, strides=strides)

    def __getitem__(self, box: Box) -> Self:
        offset = sum(part.start * stride for part, stride in zip(box, self.strides, strict=True))
        return self.restride(offset, box_shape(box), self.strides)


def is_cupy_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def allocate(shape: Shape, dtype: np.dtype, device: int) -> Any:
    with on_device(device) as cupy:
        try:
            return cupy.empty(shape, dtype)
        except MemoryError:
            free, total = cupy.cuda.runtime.memGetInfo()
    raise DeviceMemoryError(
        f"this load needs {format_bytes(math.prod(shape) * dtype.itemsize)} on GPU {device}, "
        f"which has {format_bytes(free)} free of {format_bytes(total)}. Free some, read it in "
        'parts with gpuarr.open(path), or pass device="cpu".'
    )
