"""The coordinator's plan: what each value is called, and which rank writes which part of it."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch.distributed.checkpoint import SavePlan
from torch.distributed.checkpoint.planner import WriteItem

from gpuarr.api.planning import Contents
from gpuarr.api.saving import Save
from gpuarr.dcp import keys
from gpuarr.devices.memory import TiledArray
from gpuarr.devices.torch_tensors import numpy_dtype
from gpuarr.engines.spec import ArraySpec, Compression
from gpuarr.errors import naming
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.formats.sharded_spec import ShardedSpec, name_in_rank_file, rank_shard
from gpuarr.formats.tree_names import Names
from gpuarr.formats.tree_spec import Path
from gpuarr.layout.grid import CHUNK_BYTES, Box, Shape, c_strides

BYTE = np.dtype(np.uint8)

# The plain values share this much of the tree, since every rank reads all of that.
_PLAIN_BYTES = 16 << 20

ItemId = tuple[str, Shape | None]  # a key, and a tensor's offsets
_Part = tuple[int, Shape, Shape]  # a rank, and the offsets and sizes of what it holds
_Cell = tuple[int, Box]  # its number, and its place within a part


class Piece(NamedTuple):
    """One array in a rank's file."""

    name: str
    box: Box | None  # within the item, if it is not all of it
    compression: Compression
    chunks: Shape | None  # if the user chose them


@dataclass
class Assignment:
    """What the coordinator tells one rank."""

    rank: int
    folder: str
    most_plain_bytes: int  # for one value
    pieces: dict[ItemId, list[Piece]] = field(default_factory=dict)


def id_of(item: WriteItem) -> ItemId:
    return item.index.fqn, tuple(item.tensor_data.chunk.offsets) if item.tensor_data else None


class Layout:
    """Raises for whatever can be known to be wrong before any rank writes."""

    def __init__(self, plans: list[SavePlan], folder: str, job: Save, chunks: Any) -> None:
        items: dict[str, list[tuple[int, WriteItem]]] = {}
        hints: dict[str, Any] = {}
        for rank, plan in enumerate(plans):
            hints.update(plan.planner_data if isinstance(plan.planner_data, Mapping) else {})
            for item in plan.items:
                items.setdefault(item.index.fqn, []).append((rank, item))
        self.paths: dict[str, Path] = keys.paths_of(list(items), hints)
        names = Names()
        self.names = {key: names.new(path) for key, path in self.paths.items()}
        self.tensors: dict[str, ShardedSpec] = {}  # those that have axes
        self._folder, self._chunks = folder, chunks
        self._cut = cache(_cut)  # a model repeats its layers

        wholes = {key: held[0][1].tensor_data for key, held in items.items()}
        specs = self._plan_wholes({key: data for key, data in wholes.items() if data}, job)
        self.lossless = specs[TREE_NAME].compression
        most_plain_bytes = _PLAIN_BYTES // max(1, len(items) + 1 - len(specs))
        self.assignments = [Assignment(n, folder, most_plain_bytes) for n in range(len(plans))]
        for key, name in self.names.items():
            if name in specs and specs[name].shape:
                with naming(key.__repr__):
                    self.tensors[key] = self._share_out(specs[name], items[key])
            else:
                piece = Piece(name_in_rank_file(name, 0), None, self.lossless, None)
                for rank, item in items[key]:  # of which torch leaves one
                    self.assignments[rank].pieces[id_of(item)] = [piece]

    def pickled(self, key: str, rank: int, size: int) -> ShardedSpec:
        """For a value that the tree cannot hold."""
        parts, chunks = ((size,),) if size else ((),), (min(max(size, 1), CHUNK_BYTES),)
        return self._spec(self.names[key], BYTE, parts, chunks, self.lossless, (rank,)[:size])

    def _plan_wholes(self, tensors: dict[str, Any], job: Save) -> dict[str, ArraySpec]:
        """As for one file, so that the options mean the same."""
        contents = Contents()
        for key, data in tensors.items():
            with naming(key.__repr__):
                dtype = numpy_dtype(data.properties.dtype)
            contents.add_memory(self.names[key], TiledArray(tuple(data.size), dtype, ()))
        contents.add_memory(TREE_NAME, TiledArray((1,), BYTE, ()))
        manifest = contents.plan(job.format, job.compression, self._chunks, False, {})
        return {spec.name: spec for spec in manifest.arrays}

    def _share_out(self, whole: ArraySpec, held: list[tuple[int, WriteItem]]) -> ShardedSpec:
        given = self._chunks.get(whole.name) if isinstance(self._chunks, Mapping) else self._chunks
        how = whole.compression, None if given is None else whole.chunks
        parts, ranks, cells = self._cut(whole.shape, tuple(_parts_of(held)))
        for (rank, item), own in zip(held, cells, strict=True):
            self.assignments[rank].pieces[id_of(item)] = [
                Piece(name_in_rank_file(whole.name, number), box if len(own) > 1 else None, *how)
                for number, box in own
            ]
        largest = (max(lengths, default=1) for lengths in parts)
        chunks = tuple(map(min, whole.chunks, largest))
        return self._spec(whole.name, whole.dtype, parts, chunks, whole.compression, ranks)

    def _spec(
        self,
        name: str,
        dtype: np.dtype,
        parts: tuple[Shape, ...],
        chunks: Shape,
        compression: Compression,
        ranks: tuple[int, ...],
    ) -> ShardedSpec:
        place = self._folder, tuple(rank_shard(self._folder, rank) for rank in ranks), ranks
        return ShardedSpec(name, dtype, parts, chunks, compression, *place)


def _parts_of(held: list[tuple[int, WriteItem]]) -> Iterator[_Part]:
    first = held[0][1].tensor_data
    assert first is not None
    for rank, item in held:
        data = item.tensor_data
        if not data or (data.size, data.properties.dtype) != (first.size, first.properties.dtype):
            raise ValueError("the ranks disagree on its shape or dtype: give each rank its own key")
        yield rank, tuple(data.chunk.offsets), tuple(data.chunk.sizes)


def _cut(
    shape: Shape, held: tuple[_Part, ...]
) -> tuple[tuple[Shape, ...], tuple[int, ...], list[list[_Cell]]]:
    """Cut a tensor wherever a rank's part has an edge. A part is usually one cell of that.

    Gives the lengths along each axis, the rank that writes each cell, and each part's cells.
    """
    boxes = [_box_of(offsets, sizes, shape) for _, offsets, sizes in held]
    edges = [
        sorted({0, size, *(edge for box in boxes if box for edge in box[axis])})
        for axis, size in enumerate(shape)
    ]
    parts = tuple(tuple(b - a for a, b in itertools.pairwise(along)) for along in edges)
    counts = tuple(map(len, parts))
    cells = [_cells(box, edges, c_strides(counts)) if box else [] for box in boxes]
    ranks = [-1] * math.prod(counts)
    for (rank, _, _), own in zip(held, cells, strict=True):
        for number, _ in own:
            if ranks[number] >= 0:
                raise ValueError(f"ranks {ranks[number]} and {rank} both write a part of it")
            ranks[number] = rank
    if -1 in ranks:
        raise ValueError(
            "no rank writes a part of it: call save on every rank that holds one, in one "
            "process group and without no_dist=True"
        )
    return parts, tuple(ranks), cells


def _box_of(offsets: Shape, sizes: Shape, shape: Shape) -> list[tuple[int, int]] | None:
    """Where a part starts and stops along each axis. None if it is empty."""
    if 0 in sizes:
        return None
    box = [(start, start + size) for start, size in zip(offsets, sizes, strict=True)]
    if any(a < 0 or b > size for (a, b), size in zip(box, shape, strict=True)):
        raise ValueError(f"its part at {offsets} lies outside its shape {shape}")
    return box


def _cells(box: list[tuple[int, int]], edges: list[list[int]], strides: Shape) -> list[_Cell]:
    sides = [
        [
            (at * stride, slice(along[at] - start, along[at + 1] - start))
            for at in range(bisect_left(along, start), bisect_left(along, stop))
        ]
        for (start, stop), along, stride in zip(box, edges, strides, strict=True)
    ]
    return [
        (sum(step for step, _ in cell), tuple(side for _, side in cell))
        for cell in itertools.product(*sides)
    ]
