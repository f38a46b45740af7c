"""Running HDF5 over our own file I/O.

That keeps its locks out of the way, pins it to the file that we opened, and spares it failed
writes, which can crash it.
"""

import copy
import os
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (registers the Blosc2 filter)

from gpuarr.errors import GpuarrError
from gpuarr.formats.files import Storage

# The oldest layout whose metadata has checksums.
LIBVER = ("v110", "v110")


class Bridge:
    """The file object that h5py sees. A failed write is kept for `check` to raise."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._position = 0
        self._process = os.getpid()
        self._failure: BaseException | None = None
        self._unwritten: list[tuple[int, bytes]] = []  # HDF5 may read these back before it stops

    def open(self, mode: str) -> h5py.File:
        return h5py.File(self, mode, libver=None if mode == "r" else LIBVER)

    def check(self) -> None:
        if self._failure is not None:
            raise copy.copy(self._failure)  # kept here, its traceback would hold every buffer

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._storage.size() if whence == os.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        data = self._storage.read_at(self._position, size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        start, stop = self._position, self._position + len(view)
        # HDF5 expects zeros past the end of a file.
        view[:] = self.read(len(view)).ljust(len(view), b"\0")
        for offset, data in self._unwritten:
            if (first := max(start, offset)) < (end := min(stop, offset + len(data))):
                view[first - start : end - start] = data[first - offset : end - offset]
        return len(view)

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self._guard(self._storage.write_at, self._position, view)
        if self._failure is not None:
            self._unwritten.append((self._position, view.tobytes()))
        self._position += view.nbytes
        return view.nbytes

    def truncate(self, size: int) -> None:
        self._guard(self._storage.truncate, size)

    def flush(self) -> None:
        pass

    def _guard(self, change: Any, *arguments: Any) -> None:
        if os.getpid() != self._process:
            # On its way out, a child would flush stale metadata over what its parent wrote.
            self._failure = GpuarrError("a forked process cannot write to its parent's open file")
        if self._failure is None:
            try:
                change(*arguments)
            except BaseException as error:
                # Its frames refer to HDF5's buffer, which is about to be freed.
                self._failure = error.with_traceback(None)
