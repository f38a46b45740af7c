"""Local files, by position rather than through a cursor."""

import errno
import os
import re
import stat
import tempfile
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any, Self

from gpuarr import _native
from gpuarr.errors import UnsupportedError
from gpuarr.storage.source import ByteSource, Range

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
_WRITE_BACK_STEP = 8 << 20
_WRITE_BACK_LAG = 64 << 20  # bounds the final flush, during which Ctrl-C cannot act


def as_path(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    text = os.path.expanduser(os.fsdecode(path))
    if scheme := scheme_of(text):
        raise UnsupportedError(
            f"this needs a local path, not a {scheme}:// URL. Work on a local file, and copy it "
            "from or to the URL with `gpuarr convert`."
        )
    return text


def scheme_of(text: str) -> str | None:
    """Of a URL. A folder can be called "s3:", and then comes first."""
    found = _SCHEME.match(text)
    return found[1] if found and not os.path.isdir(f"{found[1]}:") else None


def spool(purpose: str) -> "LocalFile":
    """A file with no name, in the folder for temporary ones."""
    shown = f"the copy of {purpose} in {tempfile.gettempdir()} (TMPDIR moves that)"
    with tempfile.TemporaryFile() as file:
        return LocalFile(shown, os.dup(file.fileno()))


def lasting_path(path: str) -> str:
    """By which to open the same file later, wherever the process and any links have gone."""
    folder, name = os.path.split(path)
    if name.lower().endswith(".json"):  # in a hub's cache, an index's shards are beside the link
        return os.path.join(os.path.realpath(folder), name)
    return os.path.realpath(path)


class _Closer:
    """Apart from its file, which a weak reference would still give out during its own `__del__`."""

    is_read_only = False

    def __init__(self, descriptor: int) -> None:
        self.pending = partial(os.close, descriptor)  # modules may be gone by the time of `__del__`

    def close(self) -> None:
        # Not weakref.finalize, which does nothing once its exit hook has run.
        if close := vars(self).pop("pending", None):
            try:
                close()
            except OSError:
                if not self.is_read_only:  # rclone complains of a file that was replaced
                    raise

    __del__ = close


class LocalFile(ByteSource):
    """A descriptor that closes when its last user drops it. Safe in threads and forks."""

    descriptor: int

    def __init__(self, path: str, descriptor: int) -> None:
        self.path, self.descriptor, self._closer = path, descriptor, _Closer(descriptor)

    def close(self) -> None:
        self._closer.close()

    @property
    def is_closed(self) -> bool:
        return "pending" not in vars(self._closer)

    @classmethod
    def for_reading(cls, path: str) -> "LocalFile":
        # Without O_NONBLOCK, opening a pipe would wait for ever.
        file = cls(path, os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        file._closer.is_read_only = True
        _require_regular(path, os.fstat(file.descriptor))
        os.set_blocking(file.descriptor, True)
        return file

    @classmethod
    def for_changing(cls, path: str, shown_path: str) -> Self:
        _require_regular(shown_path, os.stat(path))
        return cls(shown_path, os.open(path, os.O_RDWR))

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def identity(self) -> Hashable:
        status = os.fstat(self.descriptor)
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns

    def stamp(self) -> Hashable:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def beside(self, name: str) -> "LocalFile":
        return LocalFile.for_reading(os.path.join(os.path.dirname(self.path), name))

    def read_ranges(self, ranges: Iterable[Range]) -> list[int]:
        counts = []
        try:
            for offset, buffer in ranges:
                view, done = memoryview(buffer).cast("B"), 0
                while done < len(view) and (
                    count := os.preadv(self.descriptor, [view[done:]], offset + done)
                ):
                    done += count
                counts.append(done)
        except OSError as error:
            error.filename = self.path
            raise
        return counts

    def read_at(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size and (
            more := os.pread(self.descriptor, size - len(data), offset + len(data))
        ):
            data += more
        return data

    def write_at(self, offset: int, data: Any) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            try:
                written = os.pwrite(self.descriptor, rest, offset)
            except OSError as error:
                error.filename = self.path
                raise
            rest, offset = rest[written:], offset + written

    def truncate(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def flush(self) -> None:
        os.fsync(self.descriptor)


class FlushedFile(LocalFile):
    """Sends bytes on to the disk while later ones are still being compressed."""

    _started = 0

    def write_at(self, offset: int, data: Any) -> None:
        super().write_at(offset, data)
        end = (offset + len(data)) // _WRITE_BACK_STEP * _WRITE_BACK_STEP
        if end > self._started:
            _native.write_back(self.descriptor, self._started, end - self._started, False)
            if end > _WRITE_BACK_LAG:
                first = max(0, self._started - _WRITE_BACK_LAG)
                _native.write_back(self.descriptor, first, end - _WRITE_BACK_LAG - first, True)
            self._started = end


def _require_regular(path: str, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "expected a file, but this is a folder", path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "expected a regular file, not a pipe or a device", path)
