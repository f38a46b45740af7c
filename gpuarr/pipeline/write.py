"""The save pipeline: device, codec, format."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpuarr.codecs.encoder import ChunkEncoder
from gpuarr.codecs.spec import ArraySpec
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.host import HostArray
from gpuarr.devices.intake import Memory
from gpuarr.devices.transfer import Transfer
from gpuarr.devices.views import with_unit_axes
from gpuarr.formats.stored import ChunkSink
from gpuarr.layout.grid import Box, Grid
from gpuarr.pipeline import gpu_write
from gpuarr.pipeline.runner import run_in_order
from gpuarr.pipeline.settings import Settings, window_for

_Encoded = tuple[int, memoryview, np.ndarray, int]  # index, framed chunk, its buffer, raw bytes


def write_chunks(
    source: Memory,
    spec: ArraySpec,
    sink: ChunkSink,
    settings: Settings,
    advance: Callable[[int], None],
    first_chunk: int = 0,
    before: HostArray | None = None,
) -> None:
    """Encode `source` into `sink`. It holds the array's rows from those of `first_chunk` on.

    With `before`, which fills whole chunks, those rows come first and `source` follows them.
    """
    gpu_write.check_codec(spec.compression.codec, settings)
    if not math.prod(source.shape):
        return
    source = with_unit_axes(source, source.shape or (1,))
    skipped = 0 if before is None else Grid(before.shape, spec.chunks, spec.dtype.itemsize).count
    if not gpu_write.write_with_gpu(source, spec, sink, settings, advance, first_chunk + skipped):
        _write_with_cpu(source, spec, sink, settings, advance, first_chunk, before)
    elif before is not None:
        write_chunks(before, spec, sink, settings, advance, first_chunk)


def open_transfer(memory: Memory, slab_bytes: int) -> HostArray | Transfer:
    return Transfer(memory, slab_bytes) if isinstance(memory, DeviceArray) else memory


def _write_with_cpu(
    source: Memory,
    spec: ArraySpec,
    sink: ChunkSink,
    settings: Settings,
    advance: Callable[[int], None],
    first_chunk: int,
    before: HostArray | None = None,
) -> None:
    grid = Grid(source.shape, spec.chunks, spec.dtype.itemsize)
    leading = []
    if before is not None:
        first = Grid(before.shape, spec.chunks, spec.dtype.itemsize)
        leading = [before.fetch(0, first.box(number)) for number in range(first.count)]
    encoder = ChunkEncoder(spec)
    # For each worker, a scratch chunk and one and a half each of output and pinned buffers.
    workers = settings.workers(len(leading) + grid.count, grid.chunk_bytes * 4)
    window = window_for(workers)
    spare: list[np.ndarray] = []  # last in, first out: the buffer most likely to be in cache

    def encode(index: int, values: Callable[[], np.ndarray]) -> _Encoded:
        try:
            buffer = spare.pop()
        except IndexError:
            buffer = np.empty(sink.headroom + encoder.capacity + sink.tailroom, np.uint8)
        chunk = values()
        size = encoder.encode(index, chunk, buffer[sink.headroom :])
        return index, sink.frame(buffer.data, size), buffer, chunk.nbytes

    def write(encoded: _Encoded) -> None:
        index, framed, buffer, raw_bytes = encoded
        sink.write(index, framed)
        spare.append(buffer)
        advance(raw_bytes)

    def jobs(
        fetch: Callable[[int, Box], Callable[[], np.ndarray]],
    ) -> Iterator[Callable[[], _Encoded]]:
        fetched = (fetch(number % window, grid.box(number)) for number in range(grid.count))
        for index, values in enumerate(itertools.chain(leading, fetched), first_chunk):
            yield partial(encode, index, values)

    slab_bytes = min(grid.chunk_bytes, math.prod(source.shape) * grid.item_bytes)
    with open_transfer(source, slab_bytes) as transfer:
        run_in_order(jobs(transfer.fetch), write, workers=workers, window=window)
