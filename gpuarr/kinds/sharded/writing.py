"""The life of a shard folder: made for one save, then committed or removed.

Whatever fails, the file at the target lists shards that all exist. The worst outcome is a folder
that nothing lists.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpuarr import interrupts
from gpuarr.errors import GpuarrError, UnsupportedError
from gpuarr.formats.registry import format_for
from gpuarr.formats.sharded_spec import FOLDER_NAME, new_folder_name
from gpuarr.kinds.sharded.removal import SHARDS, is_in_use, shards_to_remove
from gpuarr.storage import leftovers
from gpuarr.storage.file_objects import FileObject
from gpuarr.storage.local import LocalFile
from gpuarr.storage.location import Location
from gpuarr.storage.publishing import publishing
from gpuarr.storage.transaction import check_replaceable, replacing, resolve_target, sync_folder
from gpuarr.storage.urls import Url

Sizes = Mapping[str, int]  # of the shards, by their names in the folder

_SHARE_IT = "all processes must share the file system, at the same path"


def sharded_target(location: Location) -> str | Url:
    if isinstance(location, FileObject):
        raise UnsupportedError("shards are many files: give a path or a bucket's URL")
    if not format_for(str(location)).holds_mappings:
        raise ValueError(f"{location}: only HDF5 can join shards into one array. Use .h5.")
    return location


def sharded_save(target: str | Url, sync: bool | None) -> "AnyShardedSave":
    return RemoteShardedSave(target) if isinstance(target, Url) else ShardedSave(target, sync)


def folder_beside(target: str | Url, name: str) -> str | Url:
    """`target` has no link left to follow."""
    if isinstance(target, Url):
        return target.beside(name)
    return os.path.join(os.path.dirname(target), name)


def shard_location(folder: str | Url, name: str) -> str | Url:
    """For the process that is about to write it."""
    if isinstance(folder, Url):
        # One shard is of no use by itself.
        return replace(folder, key=f"{folder.key}/{name}", keeps_unsent=False)
    # Never made here: a task that outlives a failed save must not bring the folder back.
    if not os.path.isdir(folder):
        why = f"this process cannot see the shards' folder: {_SHARE_IT}"
        raise FileNotFoundError(errno.ENOENT, why, folder)
    return os.path.join(folder, name)


class ShardedSave:
    """One save to `path`. Call `begin`, fill `folder`, and `commit`; or else `abandon`."""

    def __init__(self, path: str, sync: bool | None) -> None:
        # Whatever would stop the commit should stop the save now, before hours of computing.
        check_replaceable(path)
        self._target, self._sync = resolve_target(path), sync
        self._parent, file_name = os.path.split(self._target)
        self.folder_name = new_folder_name(file_name)
        self.folder = os.path.join(self._parent, self.folder_name)
        self.flush_shards = self._must_flush()

    def begin(self) -> None:
        _remove_abandoned_folders(self._parent)
        self._make_folder()
        # It says who is saving, until `_settle_folder` removes it.
        open(os.path.join(self.folder, leftovers.owned_name(self.folder)), "xb").close()

    def abandon(self) -> None:
        with interrupts.deferred(), contextlib.suppress(OSError):
            # Ctrl-C or a failed flush can come after the commit, when the shards must stay.
            if not is_in_use(self.folder):
                _remove_folder(self.folder)

    @contextlib.contextmanager
    def commit(self, shards: Sizes) -> Iterator[LocalFile]:
        """The block writes the file that lists them. It then replaces the earlier one whole."""
        self._settle_folder(shards)
        flush = self._must_flush()
        if flush:
            self._flush_folder(shards)
        with replacing(self._target, flush, shards_to_remove) as file:
            yield file

    def _must_flush(self) -> bool:
        return os.path.exists(self._target) if self._sync is None else self._sync

    def _make_folder(self) -> None:
        """Closed to those who may not read the file that it replaces."""
        try:
            old = os.stat(self._target)
        except FileNotFoundError:
            os.mkdir(self.folder)
            return
        group, others = old.st_mode & stat.S_IRGRP, old.st_mode & stat.S_IROTH
        os.mkdir(self.folder, 0o700 | (0o070 if group else 0) | (0o007 if others else 0))
        with contextlib.suppress(OSError):
            os.chown(self.folder, -1, old.st_gid)

    def _settle_folder(self, shards: Sizes) -> None:
        """Check that the shards arrived, and drop what repeated or killed tasks left."""
        for name, size in shards.items():
            path = os.path.join(self.folder, name)
            if not os.path.exists(path) or os.path.getsize(path) != size:
                why = "another process wrote this shard, but here it is missing or of another size"
                raise OSError(errno.EIO, f"{why}: {_SHARE_IT}", path)
        for name in os.listdir(self.folder) - shards.keys():
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.folder, name))
        if not shards:
            _remove_folder(self.folder)

    def _flush_folder(self, shards: Sizes) -> None:
        if not self.flush_shards:  # a file appeared at the target during the save
            for name in shards:
                with open(os.path.join(self.folder, name), "rb") as file:
                    os.fsync(file.fileno())
        if shards:
            sync_folder(self.folder)
            sync_folder(self._parent)


class RemoteShardedSave:
    """The same in a bucket, where a folder is only the start of its objects' names."""

    flush_shards = None

    def __init__(self, url: Url) -> None:
        url.check_writable()
        self._url, self.folder_name = url, new_folder_name(url.name)
        self.folder, self._may_be_listed = url.beside(self.folder_name), False
        self._keys()  # so that a missing bucket or bad credentials show now

    def begin(self) -> None:
        """There is no folder to make."""

    def abandon(self) -> None:
        with interrupts.deferred(), contextlib.suppress(OSError, GpuarrError):
            # An upload can land although its answer is lost, or be made later from its file.
            if not self._may_be_listed:
                self._url.delete(list(self._keys()))

    @contextlib.contextmanager
    def commit(self, shards: Sizes) -> Iterator[LocalFile]:
        found = self._keys()
        for name, size in shards.items():
            if found.pop(f"{self.folder.key}/{name}", None) != size:
                why = (
                    "another process wrote this shard, but this one does not find it in its bucket"
                )
                raise OSError(errno.EIO, why, f"{self.folder}/{name}")
        with contextlib.suppress(OSError):
            self._url.delete(list(found))  # what repeated tasks left
        with publishing(self._url, None, SHARDS) as file:
            yield file
            self._may_be_listed = True

    def _keys(self) -> dict[str, int]:
        return self._url.listing(self.folder.key, deep=True)


AnyShardedSave = ShardedSave | RemoteShardedSave


def _remove_abandoned_folders(parent: str) -> None:
    with contextlib.suppress(OSError):
        for name in filter(FOLDER_NAME.fullmatch, os.listdir(parent)):
            with contextlib.suppress(OSError):
                folder = os.path.join(parent, name)
                is_dead = any(leftovers.is_abandoned(entry, folder) for entry in os.listdir(folder))
                if is_dead and not is_in_use(folder):
                    _remove_folder(folder)


def _remove_folder(folder: str) -> None:
    """Tasks that are still running may add files meanwhile, but cannot once it is gone."""
    for _ in range(5):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
