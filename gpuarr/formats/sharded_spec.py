"""What a manifest says about a sharded array."""

import itertools
import math
import os
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpuarr.caching import cached_property
from gpuarr.engines.spec import Compression
from gpuarr.layout import dtypes
from gpuarr.layout.grid import MAX_CHUNK_BYTES, MAX_RANK, Box, Shape, c_strides

FOLDER_INFIX = ".shards-"
# Files with these names get deleted, so a manifest must not be able to name any others.
FOLDER_NAME = re.compile(r"[^/\0]*\.shards-[0-9a-f]{16}")
_SHARD_NAME = re.compile(r"[0-9]+-[0-9a-f]{8}\.h5")
_MAX_STEM_BYTES = 200  # most file systems take 255 bytes to a name


def new_folder_name(file_name: str) -> str:
    while len(os.fsencode(file_name)) > _MAX_STEM_BYTES:
        file_name = file_name[:-1]
    return f"{file_name}{FOLDER_INFIX}{os.urandom(8).hex()}"


def new_shard_name(number: int) -> str:
    """Different at each call, so that a task that runs twice never overwrites a listed shard."""
    return f"{number:06}-{os.urandom(4).hex()}.h5"


class Shard(NamedTuple):
    file: str
    uuid: str  # as in that file's own manifest
    stored_bytes: int  # 0 where it is not listed


@lru_cache(4096)
def rank_shard(folder: str, rank: int) -> Shard:
    """A rank writes one file, once. So all that tells it from others follows from the folder."""
    tag = folder.rpartition(FOLDER_INFIX)[2]
    return Shard(f"{rank:06}-{tag[:8]}.h5", str(uuid.UUID(f"{tag}{rank:016x}")), 0)


def name_in_rank_file(name: str, number: int) -> str:
    """A rank may hold several of an array's shards."""
    return f"{number}/{name}"


@dataclass(frozen=True)
class ShardedSpec:
    """An array cut along each axis into `parts`, with one shard for each cell, in C order."""

    name: str
    dtype: np.dtype
    parts: tuple[Shape, ...]  # for each axis, lengths above zero
    chunks: Shape  # the unit in which to read it; each shard has chunks of its own
    compression: Compression
    folder: str
    shards: tuple[Shard, ...]
    ranks: tuple[int, ...] | None = None  # if each shard is one of the arrays in a `rank_shard`

    @cached_property
    def shape(self) -> Shape:
        return tuple(map(sum, self.parts))

    @cached_property
    def edges(self) -> tuple[Shape, ...]:
        """For each axis, where each part starts and where the last one ends."""
        return tuple((0, *itertools.accumulate(lengths)) for lengths in self.parts)

    @cached_property
    def number_strides(self) -> Shape:
        return c_strides(tuple(map(len, self.parts)))

    def box(self, number: int) -> Box:
        """The part of the array that a shard holds."""
        box = []
        for edges, stride in zip(self.edges, self.number_strides, strict=True):
            part, number = divmod(number, stride)
            box.append(slice(edges[part], edges[part + 1]))
        return tuple(box)

    def name_in_shard(self, number: int) -> str:
        return self.name if self.ranks is None else name_in_rank_file(self.name, number)

    def to_json(self) -> dict[str, Any]:
        entry = {
            "name": self.name,
            "kind": "sharded",
            "dtype": dtypes.to_json(self.dtype),
            "shape": self.shape,
            "chunks": self.chunks,
            **vars(self.compression),
            "parts": self.parts,
            "folder": self.folder,
            "shards": self.shards if self.ranks is None else None,
            "ranks": self.ranks,
        }
        return {key: value for key, value in entry.items() if value is not None}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "ShardedSpec":
        ranks = tuple(entry["ranks"]) if "ranks" in entry else None
        if ranks is None:
            shards = tuple(itertools.starmap(Shard, entry["shards"]))
        else:
            shards = tuple(rank_shard(str(entry["folder"]), rank) for rank in ranks)
        spec = cls(
            entry["name"],
            dtypes.from_json(entry["dtype"]),
            tuple(map(tuple, entry["parts"])),
            tuple(entry["chunks"]),
            Compression(entry["codec"], *map(entry.get, ("level", "keep_bits", "abs_error"))),
            entry["folder"],
            shards,
            ranks,
        )
        lengths = itertools.chain(spec.chunks, *spec.parts)
        if not (
            isinstance(spec.name, str)
            and all(type(length) is int and length > 0 for length in lengths)
            and spec.shape == tuple(entry["shape"])
            and len(spec.chunks) == max(1, len(spec.shape)) <= MAX_RANK
            and 0 < math.prod(spec.chunks) * spec.dtype.itemsize <= MAX_CHUNK_BYTES
            and spec.dtype.subdtype is None
            and len(spec.shards) == math.prod(map(len, spec.parts))
            and FOLDER_NAME.fullmatch(spec.folder)
            and all(_SHARD_NAME.fullmatch(shard.file) for shard in spec.shards)
            and all(type(shard.stored_bytes) is int for shard in spec.shards)
        ):
            raise ValueError(f"the layout of {spec.name!r} is impossible")
        return spec


def files_by_folder(specs: Iterable[ShardedSpec]) -> dict[str, set[str]]:
    folders: dict[str, set[str]] = {}
    for spec in specs:
        folders.setdefault(spec.folder, set()).update(shard.file for shard in spec.shards)
    return folders
