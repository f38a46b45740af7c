"""Binary file objects. The file is all that the object holds, from its first byte."""

import contextlib
import copy
import errno
import fcntl
import io
import os
import shutil
import stat
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from gpuarr import interrupts, process
from gpuarr.storage import credentials
from gpuarr.storage.source import ByteSource, Range, UnreachableError, noting_faults

_STEP_BYTES = 8 << 20
_STAMP_BYTES = 4096
# Their files go back by decompressing again from the start.
_DECOMPRESSORS = {"gzip", "bz2", "lzma", "compression", "zipfile"}

# Sources that share an object share its position, and so its lock.
_locks = [threading.RLock() for _ in range(61)]


def _renew_locks() -> None:
    _locks[:] = [threading.RLock() for _ in _locks]


os.register_at_fork(after_in_child=_renew_locks)


class FileObject:
    """It stays the caller's, to close."""

    def __init__(self, stream: Any) -> None:
        if isinstance(stream, io.TextIOBase):
            raise TypeError('the file object is open as text: open it with "rb" or "wb"')
        self.stream = stream
        name = getattr(stream, "name", None) or getattr(stream, "path", None)
        self.name = name.partition("?")[0].rpartition("/")[2] if isinstance(name, str) else ""

    def __str__(self) -> str:
        return f"<{type(self.stream).__name__} {self.name}".rstrip() + ">"

    def __deepcopy__(self, memo: dict[int, Any]) -> "FileObject":
        return FileObject(copy.deepcopy(self.stream, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        # fsspec's files pickle their URL and the settings of their file system.
        if not isinstance(self.stream, io.BytesIO) and not credentials.is_for_a_worker():
            raise TypeError(
                f"a handle on {self} cannot be pickled, since that could store credentials: open "
                "the file by its path or URL"
            )
        return FileObject, (self.stream,)

    def can(self, action: str, question: str) -> bool:
        if getattr(self.stream, "closed", False):
            raise ValueError(f"{self} is closed: keep it open for as long as gpuarr uses it")
        return hasattr(self.stream, action) and getattr(self.stream, question, lambda: True)()

    def check_writable(self) -> None:
        if not self.can("write", "writable"):
            raise io.UnsupportedOperation(f'{self} is not open for writing: open it with "wb"')
        if self._appends():
            raise ValueError(f'{self} appends, but a file must be all that it holds: use "wb"')
        if self.can("tell", "seekable") and self.stream.tell():
            raise ValueError(
                f"{self} is not at its start, but a file must be all that it holds: give an "
                "empty one, or seek(0) to replace what is there"
            )

    def _appends(self) -> bool:
        try:
            descriptor = self.stream.fileno()
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            return bool(flags & os.O_APPEND and os.fstat(descriptor).st_size)
        except (AttributeError, OSError):
            return "a" in str(getattr(self.stream, "mode", ""))

    def upload(self, file: ByteSource) -> None:
        self.check_writable()
        position, size = 0, file.size()
        while position < size:
            interrupts.check()
            count = self.stream.write(data := file.read_at(position, _STEP_BYTES))
            if count is None and not isinstance(self.stream, io.RawIOBase):
                count = len(data)
            if not count:
                raise BlockingIOError(errno.EAGAIN, "it takes no more: make it blocking", str(self))
            position += min(count, len(data))
        if self.can("truncate", "seekable"):
            with contextlib.suppress(OSError):  # a compressor or a device has no old end to cut
                self.stream.truncate()
        getattr(self.stream, "flush", lambda: None)()

    def sync(self) -> None:
        """Flush to stable storage, if there is a file on this machine behind the object."""
        try:
            descriptor = self.stream.fileno()
        except (AttributeError, OSError):
            return
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.fsync(descriptor)


class FileObjectSource(ByteSource):
    """Each read leaves the object's position as it was."""

    def __init__(self, file: FileObject) -> None:
        if not (file.can("read", "readable") and file.can("seek", "seekable")):
            raise io.UnsupportedOperation(
                f'{file} cannot both read and seek: open it with "rb", or give '
                "io.BytesIO(stream.read())"
            )
        self.path, self._stream, self._process = str(file), file.stream, os.getpid()
        with self._borrowed() as stream:
            position = stream.tell()
            if _rewinds_slowly(stream):
                self._stream = self._decompressed(stream)
            self._size = self._stream.seek(0, os.SEEK_END) or self._stream.tell()
        if 0 < position < self._size:
            raise ValueError(
                f"{file} is part of the way through, but gpuarr reads all that it holds: seek(0) "
                "for that, or give io.BytesIO(stream.read()) for the rest"
            )

    def size(self) -> int:
        return self._size

    def stamp(self) -> Hashable:
        if hasattr(self._stream, "cache"):  # fsspec's, which would fetch a whole block each time
            return self._size
        with self._borrowed() as stream:
            size = stream.seek(0, os.SEEK_END) or stream.tell()
        return size, self.read_at(0, _STAMP_BYTES)

    def status(self) -> os.stat_result | None:
        raw = getattr(self._stream, "raw", self._stream)
        return os.fstat(raw.fileno()) if isinstance(raw, io.FileIO) and not raw.closed else None

    def read_ranges(self, ranges: Iterable[Range]) -> list[int]:
        counts = []
        with self._borrowed() as stream:
            for offset, buffer in ranges:
                view, done = memoryview(buffer).cast("B")[: max(0, self._size - offset)], 0
                if view:
                    stream.seek(offset)
                while done < len(view) and (count := _read_into(stream, view[done:])):
                    done += count
                counts.append(done)
        return counts

    def _decompressed(self, stream: Any) -> Any:
        """A temporary copy. Finding the stream's size would take the same pass over it."""
        spool = tempfile.SpooledTemporaryFile(_STEP_BYTES)  # noqa: SIM115
        weakref.finalize(self, spool.close)
        stream.seek(0)
        shutil.copyfileobj(stream, spool)
        return spool

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Any]:
        stream = self._stream
        with noting_faults(), process.locked(_locks[id(stream) % len(_locks)]):
            if os.getpid() != self._process and not isinstance(stream, io.BytesIO):
                raise UnreachableError(
                    f"{self.path} shares its position with the parent process: open it again here"
                )
            try:
                position = stream.tell()
                try:
                    yield stream
                finally:
                    stream.seek(position)
            except Exception as error:
                if isinstance(error, MemoryError) or getattr(error, "errno", None):
                    raise
                # With a number, no parser takes it for its own complaint.
                kinds = FileNotFoundError, PermissionError, TimeoutError, ConnectionError
                kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
                raise kind(
                    errno.EIO, f"reading failed ({type(error).__name__})", self.path
                ) from error


def _rewinds_slowly(stream: Any) -> bool:
    modules = {kind.__module__.partition(".")[0] for kind in type(stream).__mro__}
    inner = getattr(stream, "raw", None) or getattr(stream, "fileobj", None)  # as of a tar member
    return bool(modules & _DECOMPRESSORS) or (inner is not None and _rewinds_slowly(inner))


def _read_into(stream: Any, view: memoryview) -> int:
    if isinstance(stream, io.BytesIO | io.BufferedReader | io.BufferedRandom | io.FileIO):
        return stream.readinto(view) or 0
    data = stream.read(len(view))
    view[: len(data)] = data
    return len(data)
