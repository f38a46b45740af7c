"""Reading a sharded array, from its manifest's list. Shards are opened as reads reach them."""

import bisect
import collections
import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpuarr.errors import CorruptFileError
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.sharded_spec import ShardedSpec
from gpuarr.kinds.sharded.files import NotTheShardError, ShardFiles
from gpuarr.layout.grid import Box, Shape, box_shape
from gpuarr.layout.selection import Positions, Selection
from gpuarr.storage.read_ahead import FileRange
from gpuarr.storage.source import ByteSource


def open_sharded(
    file: ByteSource, specs: tuple[ShardedSpec, ...], verify: bool, shortcuts: bool
) -> dict[str, "ShardedArray"]:
    if not specs:
        return {}
    files = ShardFiles(file, verify, shortcuts)
    return {spec.name: ShardedArray(spec, files) for spec in specs}


class BadShardError(CorruptFileError):
    """A shard that cannot be opened as the one that the manifest lists."""

    what: str  # the part of the message that says why


class ShardedArray(StoredArray):
    in_other_files = True

    def __init__(self, spec: ShardedSpec, files: ShardFiles) -> None:
        super().__init__(files.listing.path, spec.name, spec.shape, spec.dtype, spec.chunks)
        self.spec, self._files, self.is_remote = spec, files, files.listing.is_remote

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        for shard, within, box in self.split(selection):
            shard.read(within, out[box], zeroed)

    def split(self, selection: Selection) -> Iterator[tuple[StoredArray, Selection, Box]]:
        for number, within, box in self._cells(selection):
            yield self.shard(number), within, box

    def file_ranges(self, selection: Selection) -> Iterator[FileRange]:
        self._open_together(number for number, _, _ in self._cells(selection))
        with contextlib.suppress(BadShardError):  # for the read to report
            for shard, within, _ in self.split(selection):
                yield from shard.file_ranges(within)

    def shard(self, number: int) -> StoredArray:
        shard, uuid = self.shard_name(number), self.spec.shards[number].uuid
        try:
            array = self._files.array(shard, uuid, self.spec.name_in_shard(number))
        except NotTheShardError as error:
            raise self._bad_shard(number, *error.args) from error.__cause__
        if (array.shape, array.dtype) != (box_shape(self.spec.box(number)), self.dtype):
            raise self._bad_shard(number, f"has become {array.dtype} of shape {array.shape}")
        return array

    def shard_name(self, number: int) -> str:
        """Relative to the folder of the file that lists it."""
        return f"{self.spec.folder}/{self.spec.shards[number].file}"

    def shard_rows(self, number: int) -> range:
        rows = self.spec.box(number)[0] if self.shape else slice(0, 1)
        return range(rows.start, rows.stop)

    def details(self) -> dict[str, Any]:
        """Opens every shard, to count the recipes."""
        recipes: collections.Counter[str] = collections.Counter()
        self._open_together(range(len(self.spec.shards)))
        stored_bytes = 0
        for number, listed in enumerate(self.spec.shards):
            details = self.shard(number).details()
            recipes.update(details.get("recipes", {}))
            stored_bytes += listed.stored_bytes or details.get("stored_bytes", 0)
        return {
            "checksums": True,
            **vars(self.spec.compression),
            "stored_bytes": stored_bytes,
            "shards": len(self.spec.shards),
            "shard_folder": self.spec.folder,
            **({"recipes": dict(recipes)} if recipes else {}),
        }

    def _cells(self, selection: Selection) -> Iterator[tuple[int, Selection, Box]]:
        axes = map(_split_axis, selection, self.spec.edges or [(0, 1)])
        strides = self.spec.number_strides or (1,)
        for cell in itertools.product(*axes):
            parts, within, box = zip(*cell, strict=True)
            yield sum(map(operator.mul, parts, strides)), within, box

    def _open_together(self, numbers: Iterable[int]) -> None:
        self._files.open_together((self.shard_name(n), self.spec.shards[n].uuid) for n in numbers)

    def _bad_shard(self, number: int, what: str) -> BadShardError:
        rows = self.shard_rows(number)
        error = BadShardError(
            f"{self.path} is damaged in {self.name!r}, rows {rows[0]} to {rows[-1]}: its shard "
            f"{self.shard_name(number)} {what}. Restore that from a copy; the shards' folder must "
            "stay beside the file, under the same name. gpuarr.open can still read the rest."
        )
        error.what = what
        return error


def _split_axis(positions: Positions, edges: Shape) -> list[tuple[int, Positions, slice]]:
    """For each part touched: its number, the positions within it, and their place in the whole."""
    found, start = [], 0
    while start < len(positions):
        part = bisect.bisect_right(edges, int(positions[start])) - 1
        origin, stop = edges[part], bisect.bisect_left(positions, edges[part + 1], start)
        share = positions[start:stop]
        if isinstance(share, range):
            within: Positions = range(share[0] - origin, share[-1] + 1 - origin, share.step)
        else:
            within = share - origin
        found.append((part, within, slice(start, stop)))
        start = stop
    return found
