"""The save pipeline with compression on the GPU.

Batches of chunks take turns on a few lanes, so that one batch's kernels overlap another's download
and a third's file writes.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpuarr.codecs.cuda import selftest, staging
from gpuarr.codecs.cuda.encoder import CHUNK_SOURCE, Encoded, Encoder, round_up
from gpuarr.codecs.spec import ArraySpec
from gpuarr.devices import cuda, cuda_lane
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.cuda_lane import Lane
from gpuarr.devices.host import HostArray
from gpuarr.devices.intake import Memory
from gpuarr.errors import DeviceError
from gpuarr.formats.stored import ChunkSink
from gpuarr.layout.grid import Grid, box_shape
from gpuarr.layout.sizes import format_bytes
from gpuarr.pipeline.runner import run_in_order
from gpuarr.pipeline.settings import Settings

_CODECS = ("auto", "none")
_LANES = 4
_BATCH_BYTES = 30 << 20  # so that even a batch that does not shrink fits 32 MiB of pinned memory
_BATCH_CHUNKS = 1024

_Framed = list[tuple[int, memoryview]]  # chunk numbers, and what the file gets for them


def check_codec(codec: str, settings: Settings) -> None:
    if settings.engine == "gpu" and codec not in _CODECS:
        raise ValueError(
            f'codec="{codec}" runs only on the CPU: drop engine="gpu", or use codec="auto"'
        )


def write_with_gpu(
    source: Memory,
    spec: ArraySpec,
    sink: ChunkSink,
    settings: Settings,
    advance: Callable[[int], None],
    first_chunk: int,
) -> bool:
    """Like `write_chunks`. Returns False, having written nothing, to leave the array to the CPU."""
    device = _pick_device(source, spec, settings)
    if device is None:
        return False
    batches = _Batches(source, spec, device, first_chunk)
    grid, required = batches.grid, settings.engine == "gpu"
    if batches.lane_bytes(1) > cuda_lane.DEVICE_BUDGET:
        if required:
            warnings.warn(
                f"chunks of {format_bytes(grid.chunk_bytes)} need too much GPU memory, so the CPU "
                f"compresses {spec.name!r}: choose chunks of at most 100 MiB",
                RuntimeWarning,
                stacklevel=4,
            )
        return False

    def jobs(lanes: list[Lane], step: int) -> Iterator[Callable[[], _Framed]]:
        for lane, start in zip(itertools.cycle(lanes), range(0, grid.count, step)):
            numbers = range(start, min(start + step, grid.count))
            yield partial(batches.collect, lane, numbers, batches.launch(lane, numbers), sink)

    def write(framed: _Framed) -> None:
        for number, chunk in framed:
            sink.write(first_chunk + number, chunk)
            advance(grid.item_bytes * math.prod(box_shape(grid.box(number))))

    with contextlib.ExitStack() as cleanup:
        lanes, step = batches.open_lanes(cleanup)
        if lanes:
            # Workers mostly sleep until the GPU is done, so they need no core each.
            workers = min(len(lanes), settings.threads or _LANES)
            run_in_order(jobs(lanes, step), write, workers=workers, window=len(lanes))
        elif required:
            raise cuda.DeviceMemoryError(
                f'engine="gpu" needs {format_bytes(batches.lane_bytes(1))} free on GPU {device} '
                'for these chunks. Free some, or use engine="cpu", which needs none.'
            )
    return bool(lanes)


def _pick_device(source: Memory, spec: ArraySpec, settings: Settings) -> int | None:
    """The GPU that compresses this array, if one does."""
    home = source.device if isinstance(source, DeviceArray) else None
    encodable = spec.encoding == "blosc2" and spec.compression.codec in _CODECS
    if settings.engine == "gpu":
        device = cuda.check_device(home)
        selftest.require_working(device)
        return device if encodable else None
    automatic = settings.engine == "auto" and encodable
    return home if automatic and home is not None and selftest.auto_uses_gpu(home) else None


class _Batches:
    """Runs batches of one array's chunks.

    A lane's memory holds two tables with a row for each chunk: where the chunk lies in the array,
    and where its staged copy does. Then come the staged copies, if any, and the encoder's scratch.
    """

    def __init__(self, source: Memory, spec: ArraySpec, device: int, first_chunk: int) -> None:
        self.device = device
        self.grid = grid = Grid(source.shape, spec.chunks, spec.dtype.itemsize)
        self._source, self._rounding, self._first_chunk = source, spec.rounding, first_chunk
        self._gather = None
        if isinstance(source, DeviceArray) and not staging.lies_in_place(grid, source.strides):
            self._gather = staging.Gather(grid, source.pointer, source.strides)
        staged = self._gather or self._rounding or isinstance(source, HostArray)
        self._staged_bytes = round_up(grid.chunk_bytes, 16) if staged else 0
        with cuda.on_device(device):
            compress = spec.compression.codec != "none"
            self._encoder = Encoder(spec.layout, spec.salt, compress=compress)

    def lane_bytes(self, chunks: int) -> int:
        own = chunks * (2 * CHUNK_SOURCE.itemsize + self._staged_bytes)
        return own + self._encoder.scratch_bytes(chunks)

    def open_lanes(self, cleanup: contextlib.ExitStack) -> tuple[list[Lane], int]:
        grid = self.grid
        most = min(_BATCH_BYTES // grid.chunk_bytes, _BATCH_CHUNKS)
        return cuda_lane.open_lanes(
            self.device, self.lane_bytes, grid.count, cleanup, most_lanes=_LANES, most_in_batch=most
        )

    def launch(self, lane: Lane, numbers: range) -> Encoded:
        """Queue all the GPU's work for these chunks, without waiting."""
        count, stream = len(numbers), lane.stream
        in_array, staged = lane.address, lane.address + count * CHUNK_SOURCE.itemsize
        scratch = staged + count * (CHUNK_SOURCE.itemsize + self._staged_bytes)
        lane.upload(self._describe(lane, numbers))
        if isinstance(self._source, DeviceArray):
            lane.follow(self._source.ready)
        chunks = in_array if isinstance(self._source, DeviceArray) else staged
        with cuda.on_device(self.device):
            if self._gather:
                self._gather.run(chunks, staged, count, stream)
                chunks = staged
            if self._rounding:
                size = self.grid.chunk_bytes
                staging.round_floats(chunks, staged, count, size, self._rounding, stream)
                chunks = staged
            first_index = self._first_chunk + numbers[0]
            return self._encoder.encode(chunks, count, first_index, scratch, stream)

    def collect(self, lane: Lane, numbers: range, encoded: Encoded, sink: ChunkSink) -> _Framed:
        """Download the sizes and then the chunks, with room between them for the sink's framing."""
        table_bytes = 4 * len(numbers)
        sizes = lane.download(table_bytes, [(encoded.sizes, 0, table_bytes)]).view("u4").tolist()
        if not 0 < min(sizes) <= max(sizes) <= self._encoder.max_stored_bytes():
            raise DeviceError(
                f'GPU {self.device} made a chunk of impossible size: use engine="cpu"'
            )
        addresses = itertools.accumulate(sizes, initial=encoded.chunks)
        framed_sizes = (sink.headroom + size + sink.tailroom for size in sizes)
        *starts, end = itertools.accumulate(framed_sizes, initial=0)
        offsets = (start + sink.headroom for start in starts)
        buffer = lane.download(end, zip(addresses, offsets, sizes, strict=False)).data
        places = zip(numbers, starts, sizes, strict=True)
        return [(number, sink.frame(buffer[start:], size)) for number, start, size in places]

    def _describe(self, lane: Lane, numbers: range) -> np.ndarray:
        """Return the front of the lane's memory: the tables, and a host array's chunks."""
        source, grid = self._source, self.grid
        tables_bytes = 2 * len(numbers) * CHUNK_SOURCE.itemsize
        uploaded = len(numbers) * self._staged_bytes if isinstance(source, HostArray) else 0
        buffer = lane.upload_buffer(tables_bytes + uploaded)
        in_array, staged = buffer[:tables_bytes].view(CHUNK_SOURCE).reshape(2, -1)
        for row, number in enumerate(numbers):
            box, filled = grid.box(number), grid.filled_bytes(number)
            offset = tables_bytes + row * self._staged_bytes
            staged[row] = lane.address + offset, filled
            if isinstance(source, DeviceArray):
                second = self._gather.edges(box) if self._gather else filled
                in_array[row] = source[box].pointer, second
            else:
                values = source.bits[box]
                if not grid.linear:
                    buffer[offset : offset + filled] = 0
                chunk = np.ndarray(grid.chunks, values.dtype, buffer, offset)
                chunk[tuple(map(slice, values.shape))] = values
        return buffer
