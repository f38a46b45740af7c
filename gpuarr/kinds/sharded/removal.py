"""Removing the shards of a file that was replaced. When in doubt, they stay."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial

from gpuarr.errors import GpuarrError
from gpuarr.formats.hdf5.footer import open_indexed
from gpuarr.formats.hdf5.superblock import SIGNATURE
from gpuarr.formats.sharded_spec import FOLDER_INFIX, ShardedSpec, files_by_folder
from gpuarr.storage.local import LocalFile
from gpuarr.storage.publishing import Companions
from gpuarr.storage.remote import open_url, opening
from gpuarr.storage.source import ByteSource
from gpuarr.storage.urls import Url

# A virtual dataset's mappings come first, or after a type of up to 64 KiB. Stock edits leave them.
_HEAD_BYTES = 80 << 10
_MOST_LOOKS = 1000
# What some file systems call a file that was replaced while open.
_DELETED_PREFIXES = (".nfs", ".fuse_hidden")


def shards_to_remove(old: LocalFile, parent: str) -> Callable[[], None]:
    """A `Retire`."""
    with contextlib.suppress(OSError, GpuarrError):
        return partial(_remove_shards, _sharded_arrays(old), old.size(), parent)
    return lambda: None


def _remove_shards(specs: tuple[ShardedSpec, ...], old_size: int, parent: str) -> None:
    """Only the files that it lists, and their folder if nothing else is in it."""
    # The new file is in place, so a shard that will not go is no reason to fail.
    with contextlib.suppress(OSError, GpuarrError):
        for name, files in files_by_folder(specs).items():
            folder = os.path.join(parent, name)
            # A link leads to shards that a file elsewhere may own.
            if not os.path.islink(folder) and not is_in_use(folder, old_size):
                for file in files:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(os.path.join(folder, file))
                os.rmdir(folder)


def is_in_use(folder: str, size_of_a_copy: int | None = None) -> bool:
    """Whether a file beside a shard folder may list it, as after `cp a.h5 backup.h5`.

    The name is looked for in the raw bytes, so that an edited or damaged copy counts too. A file
    that may not be read is judged by its size.
    """
    parent, name = os.path.split(folder)
    mark = name[name.rindex(FOLDER_INFIX) :]  # the rest may be escaped
    with os.scandir(parent) as entries:
        for entry in entries:
            if not entry.is_file(follow_symlinks=False) or entry.name.startswith(_DELETED_PREFIXES):
                continue
            with contextlib.suppress(FileNotFoundError):
                try:
                    with contextlib.closing(LocalFile.for_reading(entry.path)) as file:
                        found = _mentions(file, mark)
                except PermissionError:
                    found = entry.stat().st_size == size_of_a_copy
                if found:
                    return True
    return False


@contextlib.contextmanager
def retiring_remote_shards(url: Url) -> Iterator[None]:
    """The same in a bucket, around replacing the object. It may be one that cannot be read."""
    specs: tuple[ShardedSpec, ...] = ()
    with contextlib.suppress(OSError, GpuarrError), contextlib.closing(open_url(url)) as old:
        specs, size = _sharded_arrays(old), old.size()
    yield
    with contextlib.suppress(OSError, GpuarrError):
        for name, files in files_by_folder(specs).items():
            folder = url.beside(name)
            if not is_in_use_remotely(folder, size):
                url.delete([f"{folder.key}/{file}" for file in sorted(files)])


def is_in_use_remotely(folder: Url, size_of_a_copy: int | None = None) -> bool:
    """Each look costs a request, so among very many objects only those of a copy's size get one."""
    sizes = folder.listing(folder.key.rpartition("/")[0], deep=False)
    is_few = len(sizes) <= _MOST_LOOKS or size_of_a_copy is None
    keys = [key for key, size in sizes.items() if size and (is_few or size == size_of_a_copy)]
    mark = folder.name[folder.name.rindex(FOLDER_INFIX) :]
    for opener in opening(map(folder.with_key, keys)):
        with contextlib.suppress(FileNotFoundError), contextlib.closing(opener()) as file:
            if _mentions(file, mark):
                return True
    return False


def _sharded_arrays(file: ByteSource) -> tuple[ShardedSpec, ...]:
    if not _mentions(file, FOLDER_INFIX):  # which spares other files the parsing
        return ()
    if indexed := open_indexed(file, True):
        return indexed.sharded
    from gpuarr.formats.hdf5.attributes import read_manifest
    from gpuarr.formats.hdf5.reading import opened  # imports h5py
    from gpuarr.formats.hdf5.snapshot import Snapshot

    with opened(Snapshot(file)) as hdf5:
        manifest = read_manifest(hdf5, file.path)
    return manifest.sharded if manifest else ()


def _mentions(file: ByteSource, text: str) -> bool:
    is_hdf5 = file.read_at(0, len(SIGNATURE)) == SIGNATURE
    return is_hdf5 and text.encode() in file.read_at(0, _HEAD_BYTES)


SHARDS = Companions(shards_to_remove, retiring_remote_shards)
