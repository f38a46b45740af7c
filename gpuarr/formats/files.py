"""Open files, by position rather than through a cursor, and replacing one atomically."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import stat
import struct
import weakref
from collections.abc import Iterator
from typing import Any, Protocol, Self

from gpuarr import _native, interrupts

_WRITE_BACK_STEP = 8 << 20
_WRITE_BACK_LAG = 64 << 20  # bounds the final flush, during which Ctrl-C cannot act
_BYTE_LOCK = struct.Struct("hhqqi4x")  # struct flock
_ACCESS_LIST = "system.posix_acl_access"
_MOUNTS = "/proc/self/mountinfo"
_NETWORK_SYSTEMS = (
    *("nfs", "cifs", "smb", "9p", "virtiofs", "fuse.", "fuse "),
    *("lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs"),
)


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

    @classmethod
    def for_changing(cls, path: str, shown_path: str) -> Self:
        _require_regular(shown_path, os.stat(path))
        return cls(shown_path, os.open(path, os.O_RDWR))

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

    def flush(self) -> None:
        os.fsync(self.descriptor)


class FlushedFile(OpenFile):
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


def _in_use(path: str) -> BlockingIOError:
    return BlockingIOError(
        errno.EAGAIN,
        "a gpuarr.Writer or another program has this file open: close that first",
        path,
    )


def lock(file: OpenFile, *, exclusive: bool) -> bool:
    """Take the lock that keeps writers apart. False where the file system has no locks."""
    try:
        fcntl.flock(
            file.descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
        )
    except BlockingIOError:
        raise _in_use(file.path) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):
            raise
        return False
    return True


def on_network(file: OpenFile) -> bool:
    """Whether other machines may have it open too. Their locks need not show on this one."""
    device = os.fstat(file.descriptor).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError), open(_MOUNTS, errors="replace") as mounts:
        for line in mounts:
            if line.split()[2] == number:
                return line.partition(" - ")[2].startswith(_NETWORK_SYSTEMS)
    return False


def unlock(file: OpenFile) -> None:
    """Closing is not enough while a forked child has a copy of the descriptor."""
    with contextlib.suppress(OSError):
        fcntl.flock(file.descriptor, fcntl.LOCK_UN)


def reserve_name(target: str, shown_path: str, *, keep: bool = True) -> OpenFile | None:
    """Lock a name that may have no file yet, until the result is closed. Only Linux can.

    The lock is on one byte of the folder, so it leaves nothing behind after a kill.
    """
    folder, name = os.path.split(target)
    position = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
    shared, alone = (_BYTE_LOCK.pack(k, 0, position, 1, 0) for k in (fcntl.F_RDLCK, fcntl.F_WRLCK))
    try:
        held = OpenFile(folder, os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        # A folder takes only shared locks, but the system can say whether another is held.
        if keep:
            fcntl.fcntl(held.descriptor, fcntl.F_OFD_SETLK, shared)
        other = _BYTE_LOCK.unpack(fcntl.fcntl(held.descriptor, fcntl.F_OFD_GETLK, alone))
    except (AttributeError, OSError):
        return None
    if other[0] != fcntl.F_UNLCK and other[2] == position:
        held.close()
        raise _in_use(shown_path)
    return held if keep else None


def release_name(held: OpenFile) -> None:
    """As `unlock`, for what `reserve_name` gave."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(held.descriptor, fcntl.F_OFD_SETLK, _BYTE_LOCK.pack(fcntl.F_UNLCK, 0, 0, 0, 0))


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
def claim(path: str) -> Iterator[OpenFile | None]:
    """The file about to be replaced, if any, locked against a Writer."""
    try:
        old = OpenFile.for_reading(path)
    except FileNotFoundError:
        old = None
    if old is None:
        reserve_name(path, path, keep=False)
        yield None
        return
    with contextlib.closing(old):
        # A rename would succeed regardless, but a read-only file is meant to stay as it is.
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "the file is read-only", path)
        if not lock(old, exclusive=False):
            reserve_name(path, path, keep=False)
        try:
            yield old
        finally:
            unlock(old)


def copy_permissions(old: OpenFile, descriptor: int) -> None:
    status = os.fstat(old.descriptor)
    # Each step can be beyond this user's rights or this file system.
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, *owner)
    with contextlib.suppress(OSError, AttributeError):
        os.removexattr(descriptor, _ACCESS_LIST)  # any that the folder handed down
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
            copy_permissions(file, copy.fileno())
            if sync:
                os.fsync(copy.fileno())


def resolve_target(path: str) -> str:
    if not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, "the path needs a file name", path)
    return os.path.realpath(path)  # a symbolic link stays one


class Replacement:
    """A new file, out of sight until it is given its `temporary` name and renamed."""

    def __init__(self, path: str, target: str, old: OpenFile | None, sync: bool | None) -> None:
        folder = os.path.dirname(target)
        self._target, self._folder = target, folder
        self.temporary = os.path.join(folder, f".gpuarr-{os.urandom(8).hex()}.tmp")
        self.sync = old is not None if sync is None else sync
        mode = 0o600 if old else 0o666
        unnamed = _create_unnamed(folder, mode)
        descriptor = _create_named(self.temporary, mode, path) if unnamed is None else unnamed
        self._named, self._process = unnamed is None, os.getpid()
        self.file = (FlushedFile if self.sync else OpenFile)(path, descriptor)
        if old:
            copy_permissions(old, descriptor)

    def give_name(self) -> None:
        """Call it once the file is complete."""
        if self.sync:
            os.fsync(self.file.descriptor)
        interrupts.check()
        if not self._named:
            _give_name(self.file, self.temporary, self.sync)

    def take_place_of(self, old: OpenFile | None) -> None:
        """Rename it over `old`, which the caller has locked. Any shards of that go with it."""
        from gpuarr.formats.sharded.removal import remove_shards  # which itself needs files

        interrupts.check()
        os.replace(self.temporary, self._target)
        if self.sync:
            sync_folder(self._folder)
        if old is not None:
            remove_shards(old, self._folder)

    def discard(self) -> None:
        try:
            if os.getpid() == self._process:  # a forked child leaves it to its parent
                _remove_if_present(self.temporary)
        finally:
            self.file.close()


@contextlib.contextmanager
def replacing(path: str, sync: bool | None) -> Iterator[OpenFile]:
    """A new file that takes the place of `path` if the block succeeds, and else leaves no trace."""
    target = resolve_target(path)
    with interrupts.held(), contextlib.ExitStack() as cleanup:
        with claim(target) as old:
            new = Replacement(path, target, old, sync)
            cleanup.callback(new.discard)
        yield new.file
        new.give_name()
        new.file.close()  # a network file system may report a failed write only here
        with claim(target) as old:
            new.take_place_of(old)


def _remove_if_present(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
