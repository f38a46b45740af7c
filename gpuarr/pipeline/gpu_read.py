"""The load pipeline of `engine="gpu"`: stored bytes go up to the GPU and are decoded there."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial

from gpuarr import _native
from gpuarr.codecs.cuda import selftest, staging
from gpuarr.codecs.cuda.decode_batches import BatchRoom, ChunkOrder, DecodeBatch
from gpuarr.codecs.cuda.decoder import Decoder
from gpuarr.devices import cuda, cuda_lane
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.cuda_lane import Lane
from gpuarr.devices.intake import Memory
from gpuarr.errors import DeviceError, GpuarrError
from gpuarr.formats.checked import Blosc2Array
from gpuarr.formats.stored import StoredArray
from gpuarr.layout.grid import Box, Grid, box_shape, divide_up
from gpuarr.layout.selection import Pieces, Selection, is_unbroken
from gpuarr.layout.sizes import format_bytes
from gpuarr.pipeline.runner import run_in_order
from gpuarr.pipeline.settings import Settings

Piece = tuple[Selection, Box]  # the part of a selection in one chunk, and where it goes

_LANES = 6
_LANES_LEFT_TO_THE_GPU = 2  # so that it has work while every worker is reading
_BATCH_CHUNKS = 1024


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

    pieces, required = Pieces(selection, array.grid.chunks), settings.engine == "gpu"
    room = BatchRoom(array.spec.layout, not _decodes_in_place(array.grid, selection, target))
    if room.lane_bytes(1) > cuda_lane.DEVICE_BUDGET:
        if required:
            warnings.warn(
                f"chunks of {format_bytes(array.grid.chunk_bytes)} need too much GPU memory, so "
                f"the CPU decompresses {array.name!r}: save it with chunks of at most 100 MiB",
                RuntimeWarning,
                stacklevel=2,
            )
        return None
    with contextlib.ExitStack() as cleanup:
        reading = cleanup.enter_context(contextlib.closing(_Reading(array, target, room)))
        lanes, step = _open_lanes(target.device, room, pieces.chunk_count, cleanup)
        if not lanes:
            if not required:
                return None
            raise cuda.DeviceMemoryError(
                f'engine="gpu" needs {format_bytes(room.lane_bytes(1))} of working memory '
                f'on GPU {target.device}. Free some, or use engine="cpu".'
            )
        jobs = reading.jobs(pieces.cut(1), lanes, step)
        workers = settings.workers(len(lanes) - _LANES_LEFT_TO_THE_GPU)
        run_in_order(jobs, advance, workers=workers, window=len(lanes))
        for lane in lanes:
            advance(reading.collect(lane))
    return sorted(reading.left, key=lambda piece: [part.start for part in piece[1]])


def _open_lanes(
    device: int, room: BatchRoom, chunks: int, cleanup: contextlib.ExitStack
) -> tuple[list[Lane], int]:
    """Even a small array is spread over the lanes, so that several threads read it."""
    most = min(divide_up(chunks, _LANES), _BATCH_CHUNKS)
    return cuda_lane.open_lanes(
        device, room.lane_bytes, chunks, cleanup, most_lanes=_LANES, most_in_batch=most
    )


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

    def __init__(self, array: Blosc2Array, target: DeviceArray, room: BatchRoom) -> None:
        self._array, self._target, self._room = array, target, room
        with cuda.on_device(target.device):
            self._kernels = Decoder(room.layout, array.spec.salt, array.verify)
        self._submitted: dict[Lane, tuple[list[Piece], DecodeBatch]] = {}
        self.left: list[Piece] = []

    def close(self) -> None:
        """Let go of pinned memory, which a traceback would otherwise keep."""
        self._submitted.clear()

    def jobs(
        self, pieces: Iterator[Piece], lanes: list[Lane], step: int
    ) -> Iterator[Callable[[], int]]:
        for lane in itertools.cycle(lanes):
            if not (wanted := list(itertools.islice(pieces, step))):
                return
            yield partial(self._submit, lane, wanted)

    def collect(self, lane: Lane) -> int:
        """Wait for a lane's batch, if any, and return the raw bytes that it has put in place."""
        if lane not in self._submitted:
            return 0
        (pieces, batch), done = self._submitted.pop(lane), 0
        for piece, in_place in zip(pieces, batch.collect(), strict=True):
            if in_place:
                done += math.prod(box_shape(piece[1])) * self._array.grid.item_bytes
            else:
                self.left.append(piece)
        return done

    def _submit(self, lane: Lane, wanted: list[Piece]) -> int:
        pieces, orders = [], []
        for piece in wanted:
            if order := self._order(*piece):
                pieces.append(piece)
                orders.append(order)
            else:
                self.left.append(piece)
        done = self.collect(lane)
        if orders:
            batch = DecodeBatch(lane, self._room, orders)
            for order, buffer in zip(orders, batch.buffers, strict=True):
                if not self._array.read_stored(order.number, buffer):
                    buffer[:] = 0  # no chunk looks like this, even with verify=False
            batch.submit(self._kernels, self._target)
            self._submitted[lane] = pieces, batch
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
        if head.stored_bytes > self._room.stored_bytes:
            return None
        offset, strides = 0, []
        for positions, extent, stride in zip(part, grid.chunks, grid.byte_strides, strict=True):
            offset += int(positions[0]) % extent * stride
            strides.append(int(positions[1] - positions[0]) * stride if len(positions) > 1 else 0)
        return ChunkOrder(index, head.stored_bytes, offset, tuple(strides), self._target[box])
