"""Publishing a folder: fill it out of sight, flush it, then rename it into place."""

import contextlib
import ctypes
import errno
import os
import shutil
from collections.abc import Callable, Iterator

from gpuarr import interrupts
from gpuarr.storage import leftovers, mounts
from gpuarr.storage.local import LocalFile
from gpuarr.storage.transaction import sync_folder

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing_folder(path: str, check_old: Callable[[], None]) -> Iterator[str]:
    """An empty folder that takes the place of `path` if the block succeeds, or leaves no trace.

    `check_old` raises unless whatever is at `path` by then may be deleted.
    """
    target = os.path.realpath(path)  # a symbolic link stays one
    parent = os.path.dirname(target)
    temporary = os.path.join(parent, leftovers.owned_name(target))
    _sweep(target)
    with interrupts.deferred():
        try:
            os.mkdir(temporary)
        except OSError as error:
            error.filename = path
            raise
        try:
            if os.path.isdir(target):
                shutil.copymode(target, temporary)
            yield temporary
            _flush(temporary)
            check_old()
            interrupts.check()
            _swap_in(temporary, target)
            sync_folder(parent)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)  # the old folder, or the unfinished one


def folder_bytes(folder: str) -> int:
    walk = os.walk(folder, onerror=_raise)
    return sum(os.path.getsize(os.path.join(at, name)) for at, _, names in walk for name in names)


def _raise(error: OSError) -> None:
    raise error


def _flush(folder: str) -> None:
    for parent, _, names in os.walk(folder, onerror=_raise):
        for name in names:
            interrupts.check()
            with contextlib.closing(LocalFile.for_reading(os.path.join(parent, name))) as file:
                file.flush()
        sync_folder(parent)


def _swap_in(new: str, target: str) -> None:
    """Any old folder ends under the name `new`."""
    if not os.path.exists(target):
        os.rename(new, target)
    elif not _exchange(new, target):
        # After a kill between the renames, the old folder is whole under a name that is not swept.
        aside = f"{target}.old-{os.urandom(4).hex()}"
        os.rename(target, aside)
        try:
            os.rename(new, target)
        except OSError:
            os.rename(aside, target)
            raise
        os.rename(aside, new)


def _exchange(one: str, other: str) -> bool:
    """Swap two names in one step. False if the file system cannot, as with NFS."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    if rename(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0:
        return True
    number = ctypes.get_errno()
    if number not in (errno.EINVAL, *mounts.NO_RENAME):
        raise OSError(number, os.strerror(number), other)
    return False


def _sweep(target: str) -> None:
    """Remove what killed processes had written for this target, which may fill the disk."""
    parent = os.path.dirname(target)
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if leftovers.is_abandoned(name, target):
                shutil.rmtree(os.path.join(parent, name), ignore_errors=True)
