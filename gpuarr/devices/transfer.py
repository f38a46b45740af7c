"""Moving an array of any strides between a GPU and a pinned host buffer."""

import math
import warnings
from dataclasses import replace

import numpy as np

from gpuarr.devices import cuda
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.lane import Download, Lane
from gpuarr.devices.plain_copies import Axis, PlainCopies, plan_plain_copies
from gpuarr.layout.grid import c_strides

# Past these, the copy engine or the host is slow enough that a kernel is worth compiling.
_MOST_COPIES = 64
_MOST_NARROW_ROWS = 4096
_NARROW_BYTES = 16
_MOST_BYTES_REORDERED_ON_HOST = 256 << 10

STAGING_BYTES = 30 << 20  # the most that a call moves at once, unless a chunk is larger

_kernel_works: dict[int, bool] = {}  # by device


class Transfer:
    """Plain copies where they do; else a kernel, through C order in the lane's staging area."""

    def __init__(self, lane: Lane, array: DeviceArray) -> None:
        self._lane, self._array, self._staged = lane, array, False
        self._copies = plan_plain_copies(array.pointer, array.shape, array.strides, array.dtype)
        self._rows = None
        if self._copies.axes:
            with cuda.on_device(lane.device) as cupy:
                runtime = cupy.cuda.runtime
                pitch = runtime.deviceGetAttribute(runtime.cudaDevAttrMaxPitch, lane.device)
            self._rows = self._copies.row_axis(pitch)
        if _wants_kernel(self._copies, self._rows) and self._can_stage():
            self._staged, self._rows = True, None
            self._copies = plan_plain_copies(0, array.shape, self._staging().strides, array.dtype)

    def view(self, buffer: np.ndarray) -> np.ndarray:
        """The array's values in a buffer of their size, as `bits_dtype`."""
        return self._copies.view(buffer)

    def download(self, buffer: np.ndarray) -> None:
        self._lane.follow(self._array.ready)
        if self._staged:
            self._lane.reorder(self._array, staging := self._staging())
            self._lane.download(buffer, staging.pointer)
        else:
            self._copy(buffer, upload=False)

    def upload(self, buffer: np.ndarray) -> None:
        self._lane.follow(self._array.ready)
        if self._staged:
            self._lane.upload((staging := self._staging()).pointer, buffer)
            self._lane.reorder(staging, self._array)
        else:
            self._copy(buffer, upload=True)

    def _can_stage(self) -> bool:
        lane, nbytes = self._lane, math.prod(self._array.shape) * self._array.dtype.itemsize
        address = lane.can_reorder() and lane.reserve("staging", max(STAGING_BYTES, nbytes))
        if address and lane.device not in _kernel_works:
            _kernel_works[lane.device] = reorders_rightly(lane, address)
            if not _kernel_works[lane.device]:
                problem = f"a kernel failed its self-test on GPU {lane.device}"
                warnings.warn(f"{problem}, so strided arrays will be slow", RuntimeWarning, 2)
        return bool(address) and _kernel_works[lane.device]

    def _staging(self) -> DeviceArray:
        """It moves when a later transfer needs more."""
        strides = c_strides(self._array.shape, self._array.dtype.itemsize)
        return replace(self._array, pointer=self._lane.area("staging").start, strides=strides)

    def _copy(self, buffer: np.ndarray, *, upload: bool) -> None:
        copies, rows, stream = self._copies, self._rows, self._lane.stream.ptr
        assert copies.size <= len(buffer)
        with cuda.on_device(self._lane.device) as cupy:
            runtime, host = cupy.cuda.runtime, buffer.ctypes.data
            kind = runtime.memcpyHostToDevice if upload else runtime.memcpyDeviceToHost
            order = 1 if upload else -1  # the target comes first
            for on_device, on_host in copies.copy_offsets(rows):
                ends = copies.start + on_device, host + on_host
                if rows is None:
                    runtime.memcpyAsync(*ends[::order], copies.run_bytes, kind, stream)
                else:
                    to, off = ((ends[0], rows.device_stride), (ends[1], rows.host_stride))[::order]
                    runtime.memcpy2DAsync(*to, *off, copies.run_bytes, rows.length, kind, stream)


def reorders_rightly(lane: Lane, address: int) -> bool:
    """The kernel's self-test, in 48 KiB of working memory."""
    known = np.random.default_rng(0).integers(0, 256, 16 * 37 * 41, np.uint8)
    lane.upload_copy(address, known)
    for size in (1, 2, 4, 8, 16):
        matrix = known.view(f"V{size}").reshape(37, -1).T
        array = DeviceArray(address, matrix.shape, matrix.strides, matrix.dtype, lane.device, 0, ())
        lane.reorder(array, turned := array.restride(known.nbytes, matrix.shape, (37 * size, size)))
        if Download(lane, turned.pointer, known.nbytes).result().tobytes() != matrix.tobytes():
            return False
    return True


def _wants_kernel(copies: PlainCopies, rows: Axis | None) -> bool:
    runs = copies.size // copies.run_bytes
    if runs // (rows.length if rows else 1) > _MOST_COPIES:
        return True
    if copies.run_bytes < _NARROW_BYTES and runs > _MOST_NARROW_ROWS:
        return True
    if copies.size <= _MOST_BYTES_REORDERED_ON_HOST:
        return False
    in_order = c_strides(copies.shape, copies.dtype.itemsize)
    axes = zip(copies.shape, copies.view_strides, in_order, strict=True)
    return any(size > 1 and stride != wanted for size, stride, wanted in axes)
