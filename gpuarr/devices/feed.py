"""Delivering a stream of batches to the host or, through pinned buffers, to a GPU.

`stage` runs on any thread. `send` and `receive` run on the consumer's, because CuPy and PyTorch
hand freed memory straight back to the stream that allocated it: only the consumer's stream knows
whether work on an earlier batch, at the same address, is still to come.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from gpuarr import interrupts
from gpuarr.devices import cuda, gather, intake, jax_arrays
from gpuarr.devices.cuda import DeviceArray, Event
from gpuarr.devices.host import HostArray
from gpuarr.devices.lane import Lane
from gpuarr.devices.memory import nbytes_of
from gpuarr.devices.placement import Placement


class PickedRows(NamedTuple):
    """An entry of a batch whose rows are on the GPU already."""

    source: DeviceArray
    places: np.ndarray  # int64


@dataclass
class StagedBatch:
    """One batch on its way."""

    values: dict[Any, Any]
    nbytes: int = 0  # of host memory, roughly
    pinned: dict[Any, np.ndarray] = field(default_factory=dict)  # the entries bound for the GPU
    sources: dict[Any, DeviceArray] = field(default_factory=dict)  # `pinned` has places in these
    targets: dict[Any, DeviceArray] = field(default_factory=dict)
    arrived: Event | None = None


class Feed:
    """Serves one pass within a `with` block, whose end waits for every copy."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._sent: deque[StagedBatch] = deque()
        self._lane: Lane | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with interrupts.deferred():
            try:
                if self._lane is not None:
                    self._lane.close()
            finally:
                self._sent.clear()

    @property
    def in_flight(self) -> int:
        return len(self._sent)

    def stage(self, batch: Mapping[Any, Any]) -> StagedBatch:
        """Host arrays are delivered. Lists, strings and whatever else pass as they are."""
        staged = StagedBatch(dict(batch))
        for name, value in batch.items():
            if isinstance(value, PickedRows):
                staged.sources[name] = value.source
                _pin(staged, name, value.places, value.source.device)
                if self.placement.framework == "jax":  # it waits for XLA, as the consumer must not
                    staged.targets[name] = self._allocate(staged, name)
                    staged.nbytes += nbytes_of(staged.targets[name])
                continue
            array = _host_array(value)
            if array is None:
                staged.nbytes += sum(map(_size, value)) if isinstance(value, list) else 0
                continue
            staged.nbytes += array.nbytes
            if self.placement.framework == "jax":
                array = jax_arrays.narrowed(array, name)
            place = self.placement.for_dtype(array.dtype, among_others=True)
            if array.dtype.names:
                array = array.view(place.result_dtype(array.dtype))
            if place.gpu is not None and place.framework == "jax":
                # Only XLA knows when its kernels are done with an earlier batch's memory.
                staged.values[name] = jax_arrays.from_numpy(array, place.gpu, place.named)
            elif place.gpu is not None:
                _pin(staged, name, array, place.gpu)
            elif place.framework:
                if not array.flags.writeable or min(array.strides, default=0) < 0:
                    array = array.copy()  # PyTorch takes neither
                staged.values[name] = place.finish(array)
        return staged

    def send(self, staged: StagedBatch) -> None:
        """Start a staged batch's upload, into new memory."""
        self._sent.append(staged)  # keeps both ends of the copies alive, whatever happens
        if not staged.pinned:
            return
        assert self.placement.gpu is not None
        self._lane = lane = self._lane or Lane(self.placement.gpu)
        for name, array in staged.pinned.items():
            memory = staged.targets.get(name) or self._allocate(staged, name)
            lane.follow(memory.ready)
            if name in staged.sources:
                gather.gather(lane, staged.sources[name], array, memory.pointer)
            elif array.nbytes:
                lane.upload(memory.pointer, array)
        staged.arrived = lane.mark()

    def after_sent(self) -> tuple[Event, ...]:
        """Once these have happened, the batches sent so far need their sources no more."""
        return (self._lane.mark(),) if self._lane else ()

    def receive(self) -> dict[Any, Any]:
        """The oldest batch sent. It is complete, so it can be used on any stream."""
        if arrived := self._sent[0].arrived:
            arrived.wait()
        return self._sent.popleft().values

    def _allocate(self, staged: StagedBatch, name: Any) -> DeviceArray:
        pinned = staged.pinned[name]
        shape, dtype = pinned.shape, pinned.dtype
        if name in staged.sources:
            shape, dtype = shape + staged.sources[name].shape[1:], staged.sources[name].dtype
        staged.values[name], memory = self.placement.allocate_next(shape, dtype)
        assert isinstance(memory, DeviceArray)
        return memory


def check_deliverable(placement: Placement, dtype: np.dtype) -> None:
    """As far as the dtype tells. Whether 64-bit values fit JAX's 32 bits shows in each batch."""
    if placement.framework == "jax":
        dtype = jax_arrays.held_dtype(dtype)
    placement.for_dtype(dtype, among_others=True)


def _pin(staged: StagedBatch, name: Any, array: np.ndarray, gpu: int) -> None:
    buffer = cuda.pinned(gpu, array.nbytes).view(array.dtype)
    staged.pinned[name], staged.values[name] = buffer.reshape(array.shape), None
    np.copyto(staged.pinned[name], array)
    staged.nbytes += cuda.pinned_bytes(array.nbytes)


def _host_array(value: Any) -> np.ndarray | None:
    if isinstance(value, np.ndarray):
        return value
    if hasattr(value, "__dlpack__") and isinstance(memory := intake.readable(value), HostArray):
        return memory.bits.view(memory.dtype)
    return None


def _size(value: Any) -> int:
    return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 0)
