"""Copying a save's sources to the host, so that their owner may change them while it runs."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from gpuarr import _native, interrupts
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import LazyArray, Memory, Tile, TiledArray, nbytes_of
from gpuarr.devices.transfer import STAGING_BYTES
from gpuarr.layout.grid import CHUNK_BYTES, LINE_BYTES, round_up, slabs
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.fetching import Pinned, pieces_of, to_host
from gpuarr.pipeline.parts import grouped
from gpuarr.scheduler import Work

# The pool rounds sizes up to a power of two, so a large array takes many buffers, not one.
_PINNED_BYTES = 32 << 20
_JOB_BYTES = 4 * CHUNK_BYTES

_Copy = tuple[np.ndarray, np.ndarray]


def copy_sources(memories: list[Memory], call: Call) -> list[Memory]:
    """Copies that are complete, and share nothing with the sources."""
    cut = list(map(_in_slabs, memories))
    pieces = {id(piece): piece for piece in pieces_of(cut)}.values()
    work: list[tuple[_Copy, int]] = []
    with interrupts.deferred():  # or Ctrl-C could leave a copy on its way to freed memory
        try:
            copies = _start_downloads([p for p in pieces if isinstance(p, DeviceArray)], call)
            for piece in pieces:
                if isinstance(piece, HostArray):
                    target = np.empty_like(piece.bits)
                    copies[id(piece)] = HostArray(target, piece.dtype)
                    work += _slabs(piece.bits, target)
                elif isinstance(piece, LazyArray):
                    copies[id(piece)] = HostArray.of(to_host(piece, call))
                interrupts.check()
            batches = grouped(work, _JOB_BYTES, math.inf)
            call.run(Work(partial(_copy_all, batch)) for batch, _ in batches)
        finally:
            call.close_lanes()  # which waits for the downloads
    return [_rebuilt(memory, copies) for memory in cut]


def _in_slabs(memory: Memory) -> Memory:
    if not nbytes_of(memory):
        return HostArray.of(np.empty(memory.shape, memory.dtype))
    if isinstance(memory, TiledArray):
        return replace(memory, tiles=[Tile(box, _in_slabs(part)) for box, part in memory.tiles])
    if memory.device is None or nbytes_of(memory) <= STAGING_BYTES or not memory.shape:
        return memory
    boxes = slabs(memory.shape, memory.dtype.itemsize, STAGING_BYTES)
    return TiledArray(memory.shape, memory.dtype, [Tile(box, memory[box]) for box in boxes])


def _start_downloads(arrays: list[DeviceArray], call: Call) -> dict[int, Memory]:
    copies: dict[int, Memory] = {}
    arrays.sort(key=lambda array: array.device)
    costs = ((array, round_up(nbytes_of(array), LINE_BYTES)) for array in arrays)
    for batch, _ in grouped(costs, _PINNED_BYTES, math.inf, lambda array: array.device):
        interrupts.check()
        pinned = Pinned(call.lane(batch[0].device), batch)
        pinned.download()
        for array, view in zip(batch, pinned.views, strict=True):
            copies[id(array)] = HostArray(view, array.dtype)
    return copies


def _slabs(source: np.ndarray, target: np.ndarray) -> list[tuple[_Copy, int]]:
    """In the order of the memory, so that rearranging it is left to the background."""
    if target.nbytes <= _JOB_BYTES or not target.ndim:
        return [((np.atleast_1d(source), np.atleast_1d(target)), target.nbytes)]
    axes = np.argsort(target.strides)[::-1]
    source, target = source.transpose(axes), target.transpose(axes)
    boxes = slabs(target.shape, target.itemsize, _JOB_BYTES)
    return [((source[box], target[box]), target[box].nbytes) for box in boxes]


def _copy_all(copies: list[_Copy]) -> None:
    for source, target in copies:
        if target.size:
            _native.copy(source, target)


def _rebuilt(memory: Memory, copies: dict[int, Memory]) -> Memory:
    if not isinstance(memory, TiledArray):
        return copies[id(memory)]
    return replace(memory, tiles=[Tile(box, _rebuilt(part, copies)) for box, part in memory.tiles])
