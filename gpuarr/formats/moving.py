"""Putting a finished file in the place of another, with the care that `files.replacing` takes."""

import contextlib
import errno
import os

from gpuarr import interrupts
from gpuarr.formats.files import OpenFile, claim, copy_permissions, sync_folder
from gpuarr.formats.sharded.removal import remove_shards


def check_replaceable(path: str) -> None:
    """Raise now what `move_into_place` would raise only after all the work."""
    if not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, "the path needs a file name", path)
    target = os.path.realpath(path)
    if not os.path.isdir(os.path.dirname(target)):
        raise FileNotFoundError(errno.ENOENT, "the folder for this file does not exist", path)
    with claim(target):
        pass


def move_into_place(finished: str, path: str) -> None:
    """`finished` must be in the same folder as the file that `path` leads to."""
    target = os.path.realpath(path)  # a symbolic link stays one
    with (
        interrupts.held(),
        contextlib.closing(OpenFile.for_reading(finished)) as new,
        claim(target) as old,
    ):
        if old:
            copy_permissions(old, new.descriptor)
            os.fsync(new.descriptor)
        os.replace(finished, target)
        if old:
            sync_folder(os.path.dirname(target))
            remove_shards(old, os.path.dirname(target))
