"""Saving a mostly zero array from Fortran order or a transpose, in bands of its non-zeros alone."""

import random
from typing import NamedTuple

import numpy as np

from gpuarr.devices.host import HostArray
from gpuarr.engines.cpu import encoder
from gpuarr.formats.writing import ChunkSink
from gpuarr.layout.grid import CHUNK_BYTES, Stack, divide_up, with_extent
from gpuarr.pipeline.call import MOST_PIECES_IN_JOB, Call
from gpuarr.pipeline.parts import Write
from gpuarr.scheduler import Job

_LEAST_BYTES = 4 * CHUNK_BYTES
_BAND_BYTES = 12 << 20  # for the non-zeros, each with 4 bytes for its place
_LEAST_BAND_BYTES = 2 << 20
_OUT_SHARE = 0.5  # of a band's bytes
_LEAST_BYTES_FOR_EACH = 128  # with more non-zeros, gathering in full is as fast
_SAMPLES = 64  # runs of the least length
_LEAST_RUN = 64  # items
_ENOUGH_RUN_BYTES = 4096
_LEAST_JOB_CHUNKS = 16  # each job clears one


class Bands(NamedTuple):
    axis: int
    height: int  # of a stack
    band_bytes: int


def plan(write: Write, call: Call) -> Bands | None:
    """None unless the array suits. A sample decides."""
    source, spec = write.source, write.spec
    if type(source) is not HostArray or source.bits.nbytes < _LEAST_BYTES:
        return None
    grid, bits = write.grid, source.bits
    unbroken = [
        axis
        for axis, (size, stride) in enumerate(zip(bits.shape, bits.strides, strict=True))
        if size >= _LEAST_RUN and stride == bits.itemsize < grid.byte_strides[axis]
    ]
    is_coded = spec.encoding == "blosc2" and spec.compression.codec != "none"
    if not (unbroken and is_coded and bits.dtype.kind == "u" and grid.chunk_bytes <= _LEAST_BYTES):
        return None
    axis = unbroken[0]
    density = _density(bits, axis)
    if density * _LEAST_BYTES_FOR_EACH > bits.itemsize:
        return None
    extent, count = grid.chunks[axis], grid.counts[axis]
    listed_bytes = density * (grid.chunk_bytes // bits.itemsize) * (bits.itemsize + 4)
    most = min(
        int(_BAND_BYTES / 2 / max(listed_bytes, 1)),  # half, since the sample is small
        max(divide_up(_ENOUGH_RUN_BYTES, extent * bits.itemsize), _LEAST_JOB_CHUNKS),
        MOST_PIECES_IN_JOB,
    )
    least = divide_up(_LEAST_RUN // 4, extent)
    if most < least:
        return None
    stacks = divide_up(count, most)
    if grid.count == count:  # an equal share for each thread
        stacks = divide_up(stacks, call.workers) * call.workers
    height = min(count, max(least, divide_up(count, stacks)))
    return Bands(axis, height, min(_BAND_BYTES, _LEAST_BAND_BYTES + int(4 * listed_bytes * height)))


def _density(bits: np.ndarray, axis: int) -> float:
    draw = random.Random(0).randrange
    starts = with_extent(bits.shape, axis, bits.shape[axis] - _LEAST_RUN + 1)
    places = [np.array([[draw(size)] for _ in range(_SAMPLES)]) for size in starts]
    places[axis] = places[axis] + np.arange(_LEAST_RUN)
    return np.count_nonzero(bits[tuple(places)]) / (_SAMPLES * _LEAST_RUN)


class Encode(Job):
    """The chunks that turn out too dense for its buffers go to `left`."""

    threaded = True

    def __init__(
        self,
        write: Write,
        stack: Stack,
        band_bytes: int,
        sink: ChunkSink,
        call: Call,
        left: list[Write],
    ) -> None:
        self._sink, self._call, self._left = sink, call, left
        assert isinstance(write.source, HostArray)
        self._source, spec, framing = write.source[stack.box], write.spec, sink.framing(write.spec)
        self._order = spec, framing, stack, self._source.bits
        self._workspace_bytes = spec.grid.chunk_bytes + band_bytes
        self._out_bytes = encoder.capacity(spec) + framing.room + int(band_bytes * _OUT_SHARE)
        self.nbytes = self._workspace_bytes + self._out_bytes + encoder.working_bytes(spec)

    def run(self) -> None:
        workspace = self._call.buffers.empty(self._workspace_bytes)
        self._buffer = self._call.buffers.empty(self._out_bytes)
        self._ends = encoder.encode_sparse(self._order, workspace, self._buffer)

    def finish(self) -> None:
        spec, _, (axis, indices, _), bits = self._order
        if count := len(self._ends):
            self._sink.write(spec, indices[:count], self._buffer.data, [0, *self._ends])
        del self._buffer
        rest = self._source[(slice(None),) * axis + (slice(count * spec.chunks[axis], None),)]
        if count < len(indices):
            self._left.append(Write(rest, spec, indices[count]))
        self._call.advance(bits.nbytes - rest.bits.nbytes, count)
