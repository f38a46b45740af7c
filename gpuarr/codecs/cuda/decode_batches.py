"""Lays out batches of stored chunks in a lane's memory, and queues their decoding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuarr._native import ChunkLayout
from gpuarr.codecs.cuda import decoder
from gpuarr.devices import cuda
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.cuda_lane import Lane, extent
from gpuarr.layout.grid import Shape


class ChunkOrder(NamedTuple):
    """Some of a chunk's elements, and their place in the target."""

    number: int  # of the chunk in its array
    stored_bytes: int
    offset: int  # of the first element in the decoded chunk
    strides: Shape  # in the decoded chunk
    place: DeviceArray

    @property
    def decoded_bytes(self) -> int:
        """Up to the end of the last element."""
        return self.offset + extent(self.place.shape, self.strides, self.place.dtype.itemsize)[1]


@dataclass(frozen=True)
class BatchRoom:
    """The memory for a batch. A `staged` chunk is decoded beside its target, then copied there."""

    layout: ChunkLayout
    staged: bool

    @property
    def stored_bytes(self) -> int:
        """For one chunk."""
        return decoder.max_stored_bytes(self.layout)

    @property
    def staged_bytes(self) -> int:
        """For one chunk."""
        return decoder.aligned(self.layout.strips * self.layout.strip_bytes) * self.staged

    def areas(self, chunks: int) -> tuple[int, int, int, int]:
        """The sizes of the input, the statuses, the scratch and the staging area."""
        return (
            decoder.aligned(chunks * (decoder.JOB.itemsize + self.stored_bytes)),
            decoder.aligned(chunks * decoder.STATUS.itemsize),
            decoder.scratch_bytes(self.layout, chunks),
            chunks * self.staged_bytes,
        )

    def lane_bytes(self, chunks: int) -> int:
        return sum(self.areas(chunks))


class DecodeBatch:
    """Fill `buffers` with the chunks' stored bytes, `submit`, and `collect` to free the lane."""

    def __init__(self, lane: Lane, room: BatchRoom, orders: Sequence[ChunkOrder]) -> None:
        self._lane, self._room, self._orders = lane, room, orders
        # The input is the table of jobs and then the chunks.
        sizes = (order.stored_bytes for order in orders)
        edges = list(itertools.accumulate(sizes, initial=len(orders) * decoder.JOB.itemsize))
        self._starts, self._input = edges[:-1], lane.upload_buffer(edges[-1])
        self.buffers = [self._input[start:end] for start, end in itertools.pairwise(edges)]

    def submit(self, kernels: decoder.Decoder, target: DeviceArray) -> None:
        """Queue the upload, the decoding and the download of the verdicts."""
        lane, room, orders = self._lane, self._room, self._orders
        *sizes, staging_bytes = room.areas(len(orders))
        *addresses, staging = itertools.accumulate(sizes, initial=lane.address)
        incoming, statuses, scratch = map(lane.view, addresses, sizes)
        if room.staged:
            out = lane.view(staging, staging_bytes)
            offsets = [i * room.staged_bytes for i in range(len(orders))]
        else:
            out = lane.span(target)
            offsets = [order.place.pointer - out.data.ptr for order in orders]
        jobs_bytes = self._starts[0]
        self._input[:jobs_bytes].view(decoder.JOB)[:] = [
            (order.number, start, offset, order.stored_bytes, order.decoded_bytes)
            for order, start, offset in zip(orders, self._starts, offsets, strict=True)
        ]

        lane.upload(self._input)
        lane.follow(target.ready)
        with cuda.on_device(lane.device):
            kernels.decode(incoming[:jobs_bytes], incoming, out, statuses, scratch, lane.stream)
        if room.staged:
            for order, offset in zip(orders, offsets, strict=True):
                lane.scatter(staging + offset + order.offset, order.strides, order.place)
        size = len(orders) * decoder.STATUS.itemsize
        self._statuses = lane.start_download(size, [(statuses.data.ptr, 0, size)])

    def collect(self) -> list[bool]:
        """Wait for the batch, and tell which of its chunks are in place."""
        self._lane.wait()
        return np.equal(self._statuses.view(decoder.STATUS), 0).tolist()
