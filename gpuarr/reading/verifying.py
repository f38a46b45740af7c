"""Finding all the damaged rows of a file's arrays."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuarr.errors import CorruptFileError
from gpuarr.formats.arrays import StoredArray
from gpuarr.kinds.opening import AnyArray
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.kinds.sharded.reading import BadShardError, ShardedArray
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.layout.grid import box_shape
from gpuarr.layout.selection import everything
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.stream import Scan, stream
from gpuarr.storage.source import UnreachableError

_ROWS_CHECKED_AT_ONCE = 1 << 19
_MOST_RANGES_NAMED = 20


class _Damage(NamedTuple):
    """What was found in one dense part of an array."""

    rows: list[range]
    what: str = "is damaged"


def find_damage(arrays: list[AnyArray], total: int, call: Call) -> list[str]:
    """A phrase for each damaged array or shard. The progress ends at `total`."""
    found: list[list[_Damage]] = [[] for _ in arrays]
    scans = (scan for pair in zip(arrays, found, strict=True) for scan in _scans(*pair))
    dense = (p for a in arrays for p in (a.parts if isinstance(a, StoredSparse) else [a.values]))
    with stream(scans, call, ((part, everything(part.grid.shape)) for part in dense)) as verdicts:
        for damage, bad_rows, nbytes in verdicts:
            if bad_rows is not None:
                damage.rows.append(range(bad_rows.start, bad_rows.stop))
            call.advance(min(nbytes, total))
            total -= min(nbytes, total)
    if total:  # of chunks that were never stored
        call.advance(total)
    return [text for pair in zip(arrays, found, strict=True) for text in _describe(*pair)]


def _scans(array: AnyArray, found: list[_Damage]) -> Iterator[Scan]:
    """It adds to `found` for each dense part or shard."""
    if isinstance(array, ShardedArray):
        for number in range(len(array.spec.shards)):
            try:
                yield from _chunk_scans(array.shard(number), found, True)
            except BadShardError as error:
                found.append(_Damage([range(len(array.shard_rows(number)))], error.what))
    elif isinstance(array, StoredSparse):
        for part in array.parts:
            yield from _chunk_scans(part, found, True)
        yield from _chunk_scans(array.indices, found, False)  # for their bounds
    else:
        yield from _chunk_scans(array.values, found, True)
        if isinstance(array, StoredRagged):
            yield from _chunk_scans(array.offsets, found, False)


def _chunk_scans(array: StoredArray, found: list[_Damage], counted: bool) -> Iterator[Scan]:
    damage = _Damage([])
    found.append(damage)
    try:
        array = array.for_checking()
        stored = array.stored_chunks()
    except UnreachableError:
        raise
    except CorruptFileError:  # of the chunk index
        damage.rows.append(range(array.grid.shape[0]))
        return
    grid = array.grid

    def check(index: int) -> tuple[_Damage, slice | None, int]:
        box = grid.box(index)
        nbytes = math.prod(box_shape(box)) * grid.item_bytes if counted else 0
        try:
            array.verify_chunk(index)
        except UnreachableError:
            raise
        except CorruptFileError:
            return damage, box[0], nbytes
        return damage, None, nbytes

    for index in range(grid.count) if stored is None else stored.tolist():
        yield Scan(array, partial(check, index), 3 * grid.chunk_bytes)


def _describe(array: AnyArray, found: list[_Damage]) -> Iterator[str]:
    if isinstance(array, ShardedArray):
        bad = [(number, damage) for number, damage in enumerate(found) if damage.rows]
        for number, damage in bad[:_MOST_RANGES_NAMED]:
            rows = [array.shard_rows(number)[part.start : part.stop] for part in damage.rows]
            shard = f"shard {array.shard_name(number)} {damage.what}"
            yield f"{array.name!r}, rows {_name_rows(rows)} ({shard})"
        if len(bad) > _MOST_RANGES_NAMED:
            yield f"{len(bad) - _MOST_RANGES_NAMED} more shards"
        return
    lines, rows = "rows", found[0].rows
    if isinstance(array, StoredSparse):
        lines = "columns" if array.spec.major else "rows"
        rows = _damaged_rows(array.value_rows, rows + found[1].rows + found[3].rows, found[2].rows)
    elif isinstance(array, StoredRagged):
        rows = _damaged_rows(array, rows, found[1].rows)
    if rows:
        yield f"{array.name!r}, {lines} {_name_rows(rows)}"


def _name_rows(found: list[range]) -> str:
    ranges = _merged(found)
    named = ", ".join(f"{rows[0]} to {rows[-1]}" for rows in ranges[:_MOST_RANGES_NAMED])
    unnamed = len(ranges) - _MOST_RANGES_NAMED
    return f"{named} and {unnamed} more ranges" if unnamed > 0 else named


def _damaged_rows(
    array: StoredRagged, bad_values: list[range], bad_offsets: list[range]
) -> list[range]:
    """From the damage in its parts, and any offsets that are impossible."""
    (count,) = array.shape
    damaged = [range(max(0, bad.start - 1), min(bad.stop, max(1, count))) for bad in bad_offsets]
    for first in range(0, count, _ROWS_CHECKED_AT_ONCE):
        end = min(first + _ROWS_CHECKED_AT_ONCE, count)
        try:
            starts, stops = array.spans(np.arange(first, end))
        except CorruptFileError:
            if bad_values or not damaged:
                damaged.append(range(first, end))
            continue
        for bad in _merged(bad_values):
            low, high = stops.searchsorted(bad.start, "right"), starts.searchsorted(bad.stop)
            damaged.append(range(first + low, first + high))
    return _merged(damaged)


def _merged(ranges: list[range]) -> list[range]:
    merged: list[range] = []
    for rows in sorted(filter(None, ranges), key=lambda rows: rows.start):
        if merged and merged[-1].stop >= rows.start:
            rows = range(merged[-1].start, max(merged.pop().stop, rows.stop))
        merged.append(rows)
    return merged
