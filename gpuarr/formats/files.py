"""Open files, by position rather than through a cursor, and replacing one atomically."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from gpuarr import _native, interrupts

_WRITE_BACK_STEP = 8 << 20
_WRITE_BACK_LAG = 64 << 20  # bounds the final flush, during which Ctrl-C cannot act
_ACCESS_LIST = "system.posix_acl_access"


def as_path(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    return os.path.expanduser(os.fsdecode(path))


class Storage(Protocol):
    """What a format needs from a file."""

    path: str

    def size(self) -> int: ...
    def read_at(self, offset: int, size: int) -> bytes: ...
    def write_at(self, offset: int, data: Any) -> None: ...
    def truncate(self, size: int) -> None: ...


class OpenFile:
    """A descriptor that closes when its last user drops it. Safe in threads and forks."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False

    @classmethod
    def for_reading(cls, path: str) -> "OpenFile":
        # Without O_NONBLOCK, opening a pipe would wait for ever.
        file = cls(path, os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        _require_regular(path, os.fstat(file.descriptor))
        os.set_blocking(file.descriptor, True)
        return file

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read_at(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only at the end of the file."""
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


class _FlushedFile(OpenFile):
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


def lock(file: OpenFile, *, exclusive: bool) -> None:
    """Take the lock that keeps writers apart, where the file system has locks."""
    try:
        fcntl.flock(
            file.descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
        )
    except BlockingIOError:
        raise BlockingIOError(
            errno.EAGAIN,
            "a gpuarr.Writer or another program has this file open: close that first",
            file.path,
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):
            raise


def sync_folder(folder: str) -> None:
    """Make a rename or a deletion durable, where the file system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _claim(path: str) -> Iterator[OpenFile | None]:
    """The file about to be replaced, if any, locked against a Writer."""
    try:
        old = OpenFile.for_reading(path)
    except FileNotFoundError:
        yield None
        return
    with contextlib.closing(old):
        # A rename would succeed regardless, but a read-only file is meant to stay as it is.
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "the file is read-only", path)
        lock(old, exclusive=False)
        yield old


def _copy_permissions(old: OpenFile, descriptor: int) -> None:
    status = os.fstat(old.descriptor)
    # Each step can be beyond this user's rights or this file system.
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, *owner)
    with contextlib.suppress(OSError, AttributeError):
        os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(old.descriptor, _ACCESS_LIST))
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def _create_unnamed(folder: str, mode: int) -> int | None:
    """A file with no name yet, which vanishes if the process is killed."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    except (AttributeError, OSError):
        return None


def _create_named(name: str, mode: int, shown_path: str) -> int:
    try:
        return os.open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)
    except OSError as error:
        error.filename = shown_path
        raise


def _give_name(file: OpenFile, name: str, sync: bool) -> None:
    try:
        # The folder descriptor is ignored, but makes Python use linkat and follow the link.
        os.link(f"/proc/self/fd/{file.descriptor}", name, src_dir_fd=file.descriptor)
    except OSError:  # no /proc, or no hard links
        with open(_create_named(name, 0o600, file.path), "wb") as copy:
            with open(file.descriptor, "rb", closefd=False) as source:
                shutil.copyfileobj(source, copy)
            copy.flush()
            _copy_permissions(file, copy.fileno())
            if sync:
                os.fsync(copy.fileno())


@contextlib.contextmanager
def replacing(path: str, sync: bool | None) -> Iterator[OpenFile]:
    """A new file that takes the place of `path` if the block succeeds, and else leaves no trace."""
    if not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, "the path needs a file name", path)
    target = os.path.realpath(path)  # a symbolic link stays one
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".gpuarr-{os.urandom(8).hex()}.tmp")
    with interrupts.held(), contextlib.ExitStack() as cleanup:
        with _claim(target) as old:
            sync = old is not None if sync is None else sync
            mode = 0o600 if old else 0o666
            unnamed = _create_unnamed(folder, mode)
            descriptor = _create_named(temporary, mode, path) if unnamed is None else unnamed
            file = (_FlushedFile if sync else OpenFile)(path, descriptor)
            cleanup.callback(file.close)
            cleanup.callback(_remove_if_present, temporary)
            if old:
                _copy_permissions(old, descriptor)
        yield file
        if sync:
            os.fsync(descriptor)
        interrupts.check()
        if unnamed is not None:
            _give_name(file, temporary, sync)
        file.close()  # a network file system may report a failed write only here
        with _claim(target):
            os.replace(temporary, target)
        if sync:
            sync_folder(folder)


def _remove_if_present(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
