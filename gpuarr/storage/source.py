"""The byte source: all that reading needs from the place where a file lies."""

import contextlib
import copy
import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from gpuarr.errors import GpuarrError, UnsupportedError
from gpuarr.layout.selection import coalesce

Range = tuple[int, Any]  # an offset, and the contiguous buffer to fill from there

# Ranges this close are read as one: the gap holds a chunk's framing, or an array's metadata.
GAP_BYTES = 2048


class UnreachableError(GpuarrError):
    """The bytes that were opened can no longer be had. That is no damage."""


class _Faults(threading.local):
    last: Exception | None = None


_faults = _Faults()


@contextlib.contextmanager
def noting_faults() -> Iterator[None]:
    """Around a read that can fail although the file is sound."""
    try:
        yield
    except (OSError, UnreachableError) as error:
        _faults.last = copy.copy(error)
        raise


@contextlib.contextmanager
def faults_first() -> Iterator[None]:
    """Around a parser, which may take such a failure for damage, or for an absence."""
    before = _faults.last
    try:
        yield
    except Exception as error:
        if _faults.last is before or type(error) is type(_faults.last):
            raise
    if (fault := _faults.last) is not before and fault is not None:
        raise copy.copy(fault)


class ByteSource(ABC):
    """Bytes by position. Many threads may read at once. A forked child reads, or raises.

    A subclass defines `read_at`, `read_ranges` or both.
    """

    path: str  # for messages
    descriptor: int | None = None  # lets native code read for itself
    is_remote = False  # so that it pays to say what will be read, with `read_ahead.expecting`

    @abstractmethod
    def size(self) -> int: ...

    def identity(self) -> Hashable:
        """Equal for two sources only if they show the same version of the same bytes."""
        return self

    def stamp(self) -> Hashable:
        """Tells its versions apart in any process, on any machine."""
        return self.size()

    def status(self) -> os.stat_result | None:
        """Of the file on this machine that holds the bytes, if one does."""
        return None if self.descriptor is None else os.fstat(self.descriptor)

    def beside(self, name: str) -> "ByteSource":
        """Another file, by its path from this one's folder."""
        raise UnsupportedError(f"{self.path} needs the file {name} beside it: open it by its path")

    def read_at(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only at the end."""
        data = memoryview(bytearray(max(0, min(size, self.size() - offset))))
        return bytes(data[: self.read_ranges([(offset, data)])[0]])

    def read_ranges(self, ranges: Iterable[Range]) -> list[int]:
        """Fill each buffer, and return how much of each there was before the end."""
        counts = []
        for offset, buffer in ranges:
            view = memoryview(buffer).cast("B")
            data = self.read_at(offset, len(view))
            view[: len(data)] = data
            counts.append(len(data))
        return counts

    def close(self) -> None:  # noqa: B027
        """Not while another thread reads."""


class Storage(Protocol):
    """What writing a format needs."""

    path: str

    def size(self) -> int: ...
    def read_at(self, offset: int, size: int) -> bytes: ...
    def write_at(self, offset: int, data: Any) -> None: ...
    def truncate(self, size: int) -> None: ...


class MemorySource(ByteSource):
    def __init__(self, path: str, data: bytes) -> None:
        self.path, self._data = path, data

    def size(self) -> int:
        return len(self._data)

    def read_at(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


class Cursor(io.RawIOBase):
    """A file object with a position of its own, for libraries that want one."""

    def __init__(self, source: Any) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    seekable = writable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size())[whence]
        if position < 0:
            raise OSError("cannot seek to before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        (count,) = self._source.read_ranges([(self._position, buffer)])
        self._position += count
        return int(count)

    def write(self, data: Any) -> int:
        self._source.write_at(self._position, data)
        self._position += (count := memoryview(data).nbytes)
        return count


class Coalesced:
    """Many ranges of a source as few reads, which land end to end in one buffer."""

    def __init__(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        """There is at least one range."""
        ends = starts + sizes
        runs = coalesce(starts, ends, GAP_BYTES)
        self._starts = starts[runs[:-1]]
        self._edges = np.concatenate([[0], np.cumsum(ends[runs[1:] - 1] - self._starts)])
        # Of each range in the buffer.
        self.places = starts + np.repeat(self._edges[:-1] - self._starts, np.diff(runs))
        self.nbytes = int(self._edges[-1])

    def read(self, source: ByteSource, buffer: np.ndarray) -> int:
        """Returns how much of the buffer, from its start, could be filled."""
        parts = np.split(buffer[: self.nbytes], self._edges[1:-1])
        counts = source.read_ranges(zip(self._starts.tolist(), parts, strict=True))
        short = np.flatnonzero(counts != np.diff(self._edges))
        return int(self._edges[short[0]] + counts[short[0]]) if len(short) else self.nbytes
