"""Counting the seeks that gpuarr's reads would cost a hard disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from bench.workloads import MIB

# A disk passes over about this much in one turn, with no need to move its head.
SHORT_SKIP = MIB


@dataclass
class Seeks:
    count: int = 0
    bytes_read: int = 0
    position: int = -SHORT_SKIP - 1

    @property
    def per_4_mib(self) -> float:
        return self.count * 4 * MIB / self.bytes_read

    def read(self, start: int, stop: int) -> None:
        self.count += not 0 <= start - self.position <= SHORT_SKIP
        self.bytes_read += stop - start
        self.position = stop


@contextmanager
def counting() -> Iterator[Seeks]:
    """Follow every read of an HDF5 file that gpuarr wrote, on any thread, through the file.

    Chunks are placed exactly, and the blocks within one as if they were equally large.
    """
    from gpuarr.formats.checked import Blosc2Array

    seeks, read_ranges = Seeks(), Blosc2Array.read_ranges

    def traced(array: Blosc2Array, ranges: np.ndarray, *rest: object) -> None:
        layout, last_chunk = array.spec.layout, None
        for block in _blocks(ranges, layout.block_bytes):
            chunk, within = divmod(block, layout.blocks)
            start, size = int(array.index.offsets[chunk]), int(array.index.sizes[chunk])
            if chunk != last_chunk:
                seeks.read(start, start)  # The chunk's head says where its blocks are.
                last_chunk = chunk
            filled = -(-array.grid.filled_bytes(chunk) // layout.block_bytes)
            seeks.read(start + size * within // filled, start + size * (within + 1) // filled)
        read_ranges(array, ranges, *rest)

    with mock.patch.object(Blosc2Array, "read_ranges", traced):
        yield seeks


def _blocks(ranges: np.ndarray, block_bytes: int) -> list[int]:
    first, last = ranges[:, 0] // block_bytes, (ranges[:, 0] + ranges[:, 1] - 1) // block_bytes
    spans = set(zip(first.tolist(), last.tolist(), strict=True))
    return sorted({block for low, high in spans for block in range(low, high + 1)})
