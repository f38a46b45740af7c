"""Writing a large new file from many threads."""

import fcntl
import os
import threading
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from gpuarr import _native
from gpuarr.buffers import BufferPool
from gpuarr.scheduler import AHEAD_BYTES, Window, Work
from gpuarr.storage import mounts
from gpuarr.storage.local import FlushedFile, LocalFile

_PIECE_BYTES = 4 << 20
_HUGE_PAGE_BYTES = 2 << 20
_LEAST_DIRECT_BYTES, _LEAST_BYTES = 16 << 20, 64 << 20  # a smaller file gains nothing
_LEAST_SHARE = 1 / 8  # of its buffer. Less is copied, so that the buffer is free again.
_THREAD_BYTES = 8 << 20  # that may wait for each
_DIRECT_THREADS = 3


class ParallelWriter:
    """A `Storage` that cuts writes made in order into aligned pieces, for threads to write.

    The NumPy arrays that it gets must not change. The file is complete after its `with` block.
    """

    def __init__(self, file: LocalFile, workers: int) -> None:
        self.path, self._file, self._is_direct = file.path, file, isinstance(file, FlushedFile)
        self._threads = _DIRECT_THREADS if self._is_direct else workers
        self._window: Window | None = None  # None while the caller writes
        self._parts: list[memoryview] = []  # from `_start` to `_end`, which is less than a piece
        self._start = self._end = self._allocated = 0
        self._is_able, self._in_pwrite = workers > 1, threading.Lock()
        self._mapping_score = 0  # the mappings that worked well, less those that did not
        self._buffers = BufferPool(AHEAD_BYTES)
        self._in_use: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            if kind is None and self._allocated:
                self.truncate(self.size())  # XFS keeps spare blocks past the end of such a file
        finally:
            self._stop()

    def bytes_in_use(self) -> int:
        """The buffers that wait, and the mapping or the copy of the piece being written."""
        waiting = sum(getattr(buffer(), "nbytes", 0) for buffer in self._in_use.valuerefs())
        return waiting + _PIECE_BYTES if waiting else 0

    def write_at(self, offset: int, data: Any) -> None:
        view = memoryview(data).cast("B")
        share = len(view) / view.obj.nbytes if view and isinstance(view.obj, np.ndarray) else 0
        if offset != self._end:
            self._finish()
        if self._window is None:
            least = _LEAST_DIRECT_BYTES if self._is_direct else _LEAST_BYTES
            head = max(least - offset, -offset % _PIECE_BYTES)
            if head >= len(view) or share < _LEAST_SHARE or not self._can_begin(offset):
                self._file.write_at(offset, view)
                return
            self._file.write_at(offset, view[:head])
            view = view[head:]
            self._start = self._end = self._allocated = offset + head
            budget = min(AHEAD_BYTES, self._threads * _THREAD_BYTES)
            self._window = Window(self._threads, budget, ahead=True)
        elif share < _LEAST_SHARE:
            view, share = np.array(view).data, 1
        self._in_use[id(view.obj)] = view.obj
        while len(view) >= self._start + _PIECE_BYTES - self._end and self._allocate():
            room = self._start + _PIECE_BYTES - self._end
            write = partial(self._write_and_drop, self._start, [*self._parts, view[:room]])
            self._window.add(Work(write, nbytes=int(_PIECE_BYTES / share)))
            self._parts, view = [], view[room:]
            self._start = self._end = self._end + room
        self._parts.append(view)
        self._end += len(view)
        if not self._is_able:
            self._finish()

    def size(self) -> int:
        return self._finish().size()

    def read_at(self, offset: int, size: int) -> bytes:
        return self._finish().read_at(offset, size)

    def truncate(self, size: int) -> None:
        self._finish().truncate(size)

    def _can_begin(self, offset: int) -> bool:
        self._is_able = self._is_able and mounts.allocates_ahead(self._file)
        return self._is_able and offset >= self._file.size()

    def _allocate(self) -> bool:
        """Prepare for the next piece. If that fails, plain writes use what is left of the disk."""
        if self._allocated == self._start:
            self._allocated += max(8, self._start // _PIECE_BYTES // 8) * _PIECE_BYTES
            try:
                os.posix_fallocate(
                    self._file.descriptor, self._start, self._allocated - self._start
                )
                self._set_direct(self._is_direct)
            except OSError:
                self._is_able = False
        return self._is_able

    def _set_direct(self, is_direct: bool) -> None:
        fcntl.fcntl(self._file.descriptor, fcntl.F_SETFL, os.O_DIRECT if is_direct else 0)

    def _write_and_drop(self, offset: int, parts: list[memoryview]) -> None:
        self._write_piece(offset, parts)
        parts.clear()  # the window keeps a finished job until it gets the next

    def _write_piece(self, offset: int, parts: list[memoryview]) -> None:
        if self._is_direct:
            buffer = self._buffers.empty(_PIECE_BYTES + _HUGE_PAGE_BYTES)
            aligned = buffer[-buffer.ctypes.data % _HUGE_PAGE_BYTES :][:_PIECE_BYTES]
            LocalFile.write_at(self._file, offset, np.concatenate(parts, out=aligned))
            return
        # pwrite is the least work, but the file system lets in one thread at a time.
        if self._in_pwrite.locked() and self._mapping_score >= 0:
            if _native.write_mapped(self._file.descriptor, offset, parts):
                self._mapping_score += 1
                return
            self._mapping_score -= 1
        with self._in_pwrite:
            self._write_parts(offset, parts)

    def _write_parts(self, offset: int, parts: list[memoryview]) -> None:
        for part in parts:
            self._file.write_at(offset, part)
            offset += len(part)

    def _finish(self) -> LocalFile:
        if self._window is not None:
            self._window.finish()
            self._set_direct(False)
            # The end must not be allocated ahead, or ext4 would skip the flush that it starts
            # when a user renames this file over another.
            self._file.truncate(self._start)
            self._write_parts(self._start, self._parts)
            self._stop()
        return self._file

    def _stop(self) -> None:
        if self._window is not None:
            self._window.close()
        self._window, self._parts = None, []
        self._buffers.clear()
