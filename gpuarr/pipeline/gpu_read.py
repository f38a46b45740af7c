"""The load pipeline of `engine="gpu"`: stored bytes go up to the GPU and are decoded there."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial

from gpuarr import _native, interrupts
from gpuarr.codecs.cuda import selftest, staging
from gpuarr.codecs.cuda.decode_lanes import ChunkOrder, DecodeLanes, LanePlan
from gpuarr.devices import cuda
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.intake import Memory
from gpuarr.errors import DeviceError, GpuarrError
from gpuarr.formats.checked import Blosc2Array
from gpuarr.formats.stored import StoredArray
from gpuarr.layout.grid import Box, Grid, box_shape
from gpuarr.layout.selection import Pieces, Selection, is_unbroken
from gpuarr.layout.sizes import format_bytes
from gpuarr.pipeline.runner import run_in_order
from gpuarr.pipeline.settings import Settings

Piece = tuple[Selection, Box]  # the part of a selection in one chunk, and where it goes

_LANES_LEFT_TO_THE_GPU = 2  # so that it has work while every worker is reading


def read_with_gpu(
    array: StoredArray,
    selection: Selection,
    target: Memory,
    settings: Settings,
    advance: Callable[[int], None],
) -> list[Piece] | None:
    """Decode what the engine and the kernels allow. Return the pieces left, or None for all.

    A chunk that seems damaged is left too: the CPU reader says exactly what is wrong with it.
    """
    if not isinstance(target, DeviceArray):
        # Strings and the like stay on the host even in a load to a GPU.
        if settings.engine == "gpu" and cuda.can_compute_on(array.dtype):
            raise DeviceError(
                f'engine="gpu" decompresses into GPU memory, but {array.name!r} is going to the '
                'host. Name a GPU with device=, pass a GPU array as out=, or use engine="cpu".'
            )
        return None
    if settings.engine == "gpu":
        selftest.require_working(target.device)
    elif settings.engine == "cpu" or not selftest.auto_uses_gpu(target.device):
        return None
    if not isinstance(array, Blosc2Array) or array.spec.compression.codec not in ("auto", "none"):
        return None
    if not all(isinstance(axis, range) or is_unbroken(axis) for axis in selection):
        return None

    pieces = Pieces(selection, array.grid.chunks)
    staged = not _decodes_in_place(array.grid, selection, target)
    plan = LanePlan.fitting(array.spec.layout, staged, pieces.chunk_count)
    if plan is None:
        if settings.engine == "gpu":
            warnings.warn(
                f"chunks of {format_bytes(array.grid.chunk_bytes)} need too much GPU memory, so "
                f"the CPU decompresses {array.name!r}: save it with chunks of at most 90 MiB",
                RuntimeWarning,
                stacklevel=2,
            )
        return None
    with interrupts.held(), DecodeLanes(plan, array.spec.salt, array.verify, target) as lanes:
        reading, count = _Reading(array, target, lanes), lanes.plan.lanes
        workers = settings.workers(count - _LANES_LEFT_TO_THE_GPU)
        run_in_order(reading.jobs(pieces.cut(1)), advance, workers=workers, window=count)
        for lane in range(count):
            advance(reading.collect(lane))
    return sorted(reading.left, key=lambda piece: [part.start for part in piece[1]])


def _decodes_in_place(grid: Grid, selection: Selection, target: DeviceArray) -> bool:
    """Whether the start of each chunk is one unbroken stretch of the target."""
    rows = selection[0]
    return (
        staging.lies_in_place(grid, target.strides)
        and is_unbroken(rows)
        and int(rows[0]) % grid.chunks[0] == 0
        and target.shape[1:] == grid.shape[1:]
    )


class _Reading:
    """A batch is collected only when its lane is needed again, so reading overlaps decoding."""

    def __init__(self, array: Blosc2Array, target: DeviceArray, lanes: DecodeLanes) -> None:
        self._array, self._target, self._lanes, self._plan = array, target, lanes, lanes.plan
        self._submitted: dict[int, list[Piece]] = {}
        self.left: list[Piece] = []

    def jobs(self, pieces: Iterator[Piece]) -> Iterator[Callable[[], int]]:
        for lane in itertools.cycle(range(self._plan.lanes)):
            if not (batch := list(itertools.islice(pieces, self._plan.batch_chunks))):
                return
            yield partial(self._submit, lane, batch)

    def collect(self, lane: int) -> int:
        """Wait for a lane's batch, and return the raw bytes that it has put in place."""
        pieces, done = self._submitted.pop(lane, []), 0
        for piece, in_place in zip(pieces, self._lanes.collect(lane), strict=True):
            if in_place:
                done += math.prod(box_shape(piece[1])) * self._array.grid.item_bytes
            else:
                self.left.append(piece)
        return done

    def _submit(self, lane: int, batch: list[Piece]) -> int:
        pieces, orders = [], []
        for piece in batch:
            if order := self._order(*piece):
                pieces.append(piece)
                orders.append(order)
            else:
                self.left.append(piece)
        done = self.collect(lane)
        if orders:
            buffers = self._lanes.buffers(lane, [order.stored_bytes for order in orders])
            for order, buffer in zip(orders, buffers, strict=True):
                if not self._array.read_stored(order.number, buffer):
                    buffer[:] = 0  # no chunk looks like this, even with verify=False
            self._lanes.submit(lane, orders)
            self._submitted[lane] = pieces
        return done

    def _order(self, part: Selection, box: Box) -> ChunkOrder | None:
        """None for a chunk that is not worth uploading."""
        grid = self._array.grid
        firsts = tuple(int(positions[0]) for positions in part)
        index = grid.index_of(firsts)
        try:
            head = self._array.head(index)
        except GpuarrError:
            return None
        if head.coding.recipe == _native.Recipe.general:
            return None
        if head.stored_bytes > self._plan.stored_room:
            return None
        offset, strides = 0, []
        for positions, extent, stride in zip(part, grid.chunks, grid.byte_strides, strict=True):
            offset += int(positions[0]) % extent * stride
            strides.append(int(positions[1] - positions[0]) * stride if len(positions) > 1 else 0)
        return ChunkOrder(index, head.stored_bytes, offset, tuple(strides), self._target[box])
