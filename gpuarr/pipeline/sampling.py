"""Finding the arrays that need the `general` recipe, which only the CPU has."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuarr import _native
from gpuarr.devices.lane import Download, Lane
from gpuarr.devices.memory import Memory, nbytes_of
from gpuarr.engines.cpu import encoder
from gpuarr.errors import CorruptFileError
from gpuarr.formats.frames import CHUNK_HEADER_BYTES
from gpuarr.formats.own_arrays import Blosc2Array
from gpuarr.layout.grid import CHUNK_BYTES, Grid
from gpuarr.layout.selection import Selection
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.engine_choice import is_small
from gpuarr.pipeline.fetching import Fetch
from gpuarr.pipeline.parts import Write, grouped
from gpuarr.scheduler import Job

# An array gets a sample for each quarter of its stored bytes so far, within these bounds.
_LEAST_STEP_BYTES, _MOST_STEP_BYTES = 96 << 10, 16 << 20
_SAMPLES_IN_JOB = 16
_MOST_HEADS = 8
_LARGEST_SIZE = 1.03  # of the GPU's file, against the CPU's
_GOLDEN = (math.sqrt(5) - 1) / 2


class Encoded(NamedTuple):
    """A stack of chunks that a GPU has encoded."""

    write: Write
    values: Memory
    sizes: list[int]
    address: int  # of the first one's head


@dataclass
class _Tally:
    stored: int = 0
    samples_due: float = 0
    on_gpu: int = 0  # the samples' sizes
    on_cpu: int = 0


class Trials:
    """Tries a few blocks of a save on the host, drawn by their share of the GPU's bytes.

    So content among zeros is never missed. Small arrays are judged with the others of their dtype.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._tallies: dict[Hashable, _Tally] = defaultdict(_Tally)

    def need_general(self, write: Write) -> bool:
        tally = self._tally(write)
        return tally.on_gpu > _LARGEST_SIZE * tally.on_cpu

    def sample(self, batch: Iterable[Encoded], lane: Lane) -> None:
        groups: dict[int, list[Encoded]] = defaultdict(list)
        for part in batch:
            if self._call.engine == "auto" and part.write.spec.compression.codec == "auto":
                groups[id(self._tally(part.write))].append(part)
        samples = (
            (s, nbytes_of(s[2])) for group in groups.values() for s in self._draw(group, lane)
        )
        jobs = grouped(samples, CHUNK_BYTES, _SAMPLES_IN_JOB)
        self._call.run(_Trial(some, self._call) for some, _ in jobs)

    def _tally(self, write: Write) -> _Tally:
        return self._tallies[write.spec.dtype if is_small(write.source) else write.spec.name]

    def _draw(self, group: list[Encoded], lane: Lane) -> Iterator[tuple[_Tally, Write, Memory]]:
        tally = self._tally(group[0].write)
        chunks = [(part, number) for part in group for number in range(len(part.sizes))]
        ends = list(itertools.accumulate(size for part in group for size in part.sizes))
        step = min(max((tally.stored + ends[-1]) // 4, _LEAST_STEP_BYTES), _MOST_STEP_BYTES)
        most = sum(nbytes_of(part.values) for part in group) / CHUNK_BYTES
        tally.samples_due += min(ends[-1] / step, most)
        count = max(int(tally.samples_due), 0 if tally.stored else 1)
        tally.stored += ends[-1]
        tally.samples_due -= count
        for position in _spread(ends[-1], count):
            place = bisect.bisect_right(ends, position)
            part, number = chunks[place]
            block = _block_at(part, number, position - (ends[place] - part.sizes[number]), lane)
            if 0 not in block.shape:  # which is padding
                yield tally, part.write, block


def _block_at(part: Encoded, number: int, position: int, lane: Lane) -> Memory:
    """The values behind a position in one chunk's stored bytes, by the table in its head."""
    spec, item = part.write.spec, part.write.spec.dtype.itemsize
    table = part.address + sum(part.sizes[:number]) + CHUNK_HEADER_BYTES
    starts = Download(lane, table, 4 * spec.layout.blocks).result().view("<u4")
    box = Grid(spec.chunks, spec.blocks, item).box(int(starts[1:].searchsorted(position, "right")))
    chunk = part.values[Grid(part.values.shape, spec.chunks, item).box(number)]
    sides = zip(box, chunk.shape, strict=True)
    return chunk[tuple(slice(min(side.start, n), min(side.stop, n)) for side, n in sides)]


class _Trial(Job):
    threaded, nbytes = True, CHUNK_BYTES

    def __init__(self, samples: list[tuple[_Tally, Write, Memory]], call: Call) -> None:
        self._samples, self._call = samples, call

    def start(self) -> None:
        self._fetch = Fetch([block for *_, block in self._samples], self._call)

    def run(self) -> None:
        self._fetch.wait()
        self._sizes = [
            encoder.sizes_by_engine(write.spec, self._fetch.values(block))
            for _, write, block in self._samples
        ]

    def finish(self) -> None:
        self._fetch.release()
        for (tally, *_), (on_gpu, on_cpu) in zip(self._samples, self._sizes, strict=True):
            tally.on_gpu += on_gpu
            tally.on_cpu += on_cpu


def is_for_kernels(array: Blosc2Array, selection: Selection) -> bool:
    """Whether the GPU would decode most of a selection's chunks, by a few of their heads."""
    shape = tuple(map(len, selection))
    count = min(_MOST_HEADS, 1 + math.prod(shape) * array.dtype.itemsize // (2 * CHUNK_BYTES))
    indices = [0]
    if array.grid.count > 1:
        places = np.transpose(np.unravel_index(_spread(math.prod(shape), count), shape)).tolist()
        positions = (
            tuple(int(on[n]) for on, n in zip(selection, at, strict=True)) for at in places
        )
        indices = list(map(array.grid.index_of, positions))
    try:
        recipes = [array.head(index).coding.recipe for index in indices]
    except CorruptFileError:
        return False
    return 2 * recipes.count(_native.Recipe.general) < len(recipes)


def _spread(total: int, count: int) -> list[int]:
    """One from each equal part. Their steps are uneven, or all might meet the same columns."""
    return [int((i + (0.5 + i * _GOLDEN) % 1) * total / count) for i in range(count)]
