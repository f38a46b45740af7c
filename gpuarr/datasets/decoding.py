"""Decoding on several threads, while the disk sees a single stream of reads.

The calling thread reads each piece's chunks, in the file's order, which puts them in the page
cache. A decoder follows just behind it, and finds them there.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import NamedTuple

import numpy as np

from gpuarr import process
from gpuarr.errors import CorruptFileError
from gpuarr.formats.arrays import StoredArray, fetching_ahead
from gpuarr.formats.chunk_parts import chunks_touched
from gpuarr.formats.own_arrays import Blosc2Array, CheckedArray
from gpuarr.layout.selection import Selection
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.stream import Scan, stream
from gpuarr.storage.source import ByteSource

_READ_BYTES = 256 << 10  # stays in a core's cache
_THINNEST_SHARE = 4  # of its chunks, that a piece must want for them to be read whole


class Piece(NamedTuple):
    """A call that reads and decodes `size` of the positions that `selection` has along axis 0."""

    array: StoredArray
    selection: Selection
    size: int
    read: Callable[[], object]


def read_pieces(pieces: Iterable[Piece], call: Call | None) -> None:
    """Without a `call`, this thread does all the work."""
    for is_remote, group in itertools.groupby(pieces, lambda piece: piece.array.is_remote):
        these = list(group) if is_remote else group  # noqa: B031
        expected = [(piece.array, piece.selection) for piece in these] if is_remote else []
        if call is None:
            with fetching_ahead(expected):
                for piece in these:
                    piece.read()
        else:
            with stream(_scans(these), call, expected, ahead=True) as results:
                for _ in results:
                    pass


def check_wanted() -> None:
    """A pass that was left stops its reading thread."""
    if process.is_dismissed():
        raise CancelledError


def _scans(pieces: Iterable[Piece]) -> Iterator[Scan]:
    for piece in pieces:
        check_wanted()
        array, chunks = piece.array, _chunks_worth_caching(piece)
        for chunk in chunks:
            assert isinstance(array, CheckedArray)
            cache_chunk(array, chunk)
        if chunks or (array.is_remote and not array.sequential):
            yield Scan(array, piece.read, 3 * array.grid.chunk_bytes)
        else:
            piece.read()


def cache_chunk(array: CheckedArray, chunk: int) -> None:
    """Read a chunk's stored bytes, and drop them. Reporting damage is left to its decoder."""
    start = int(array.index.offsets[chunk])
    try:
        if array.index.sizes is not None:
            stop = start + int(array.index.sizes[chunk])
        else:
            assert isinstance(array, Blosc2Array)
            stop = start + array.head(chunk).stored_bytes
        _read_and_drop(array.file, start, min(stop, array.file.size()))
    except (OSError, OverflowError, CorruptFileError):
        pass


def _read_and_drop(file: ByteSource, start: int, stop: int) -> None:
    assert file.descriptor is not None
    # This copies nothing. Only Linux allows it, and not on every file system.
    with contextlib.suppress(OSError), open(os.devnull, "wb", 0) as sink:
        start += os.sendfile(sink.fileno(), file.descriptor, start, max(1, stop - start))
    scratch = np.empty(_READ_BYTES, np.uint8).data
    file.read_ranges((at, scratch[: stop - at]) for at in range(start, stop, _READ_BYTES))


def _chunks_worth_caching(piece: Piece) -> list[int]:
    array, rows = piece.array, piece.selection[0]
    if not isinstance(array, CheckedArray) or array.file.descriptor is None:  # so no page cache
        return []
    height = array.grid.chunks[0]
    if piece.size * _THINNEST_SHARE < (rows[-1] // height - rows[0] // height + 1) * height:
        return []
    return chunks_touched(array.grid, piece.selection).tolist()
