"""Which files a folder, a glob or a list of paths stands for, and in what order."""

import errno
import fnmatch
import glob
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from gpuarr.errors import UnsupportedError
from gpuarr.globs import may_be_glob, natural_key, split_glob
from gpuarr.storage.local import as_path

_SYSTEM_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx"})
_FOLDERS_IN_FLIGHT = 16


@dataclass(frozen=True)
class Listing:
    root: str  # absolute
    names: list[str]  # relative to the root
    own_files: Collection[str]  # the output and the file of labels, which are never samples
    places: list[int] | None = None  # of each name in the caller's list, if there was one
    pattern: str = "*"  # that the first part of each name fits

    def path(self, name: str) -> str:
        return f"{self.root.removesuffix('/')}/{name}"


def local_path(path: Any) -> str:
    try:
        return as_path(path)
    except UnsupportedError:
        raise UnsupportedError(
            "pack reads its sources and labels from local files, not URLs: download them, or "
            "mount their bucket as a folder. Only its output may be a URL."
        ) from None


def is_hidden(base_name: str) -> bool:
    return base_name.startswith(".") or base_name.lower() in _SYSTEM_LITTER


def list_location(location: Any, own_files: Collection[str], may_be_empty: bool = False) -> Listing:
    """The files of a folder or a glob, in natural order."""
    location, pattern = local_path(location), "*"
    if os.path.isfile(location):
        return list_paths([location], own_files)
    if os.path.isdir(location):
        root, names = location, _walk(location, own_files)
    elif may_be_glob(location):
        root, pattern = split_glob(location)
        names, may_be_empty = _expand(root, pattern, own_files), False
    else:
        raise FileNotFoundError(errno.ENOENT, "there is no such folder or file to pack", location)
    if not names and not may_be_empty:
        hint = " (brackets are wildcards: see glob.escape)" if "[" in pattern else ""
        raise FileNotFoundError(errno.ENOENT, f"found no files to pack{hint}", location)
    names.sort(key=natural_key)
    return Listing(os.path.realpath(root), names, own_files, pattern=pattern.partition("/")[0])


def list_paths(
    paths: Iterable[Any], own_files: Collection[str], skip_hidden_folders: bool = False
) -> Listing:
    """The files in the order given, named from the deepest folder that they share."""
    here = os.getcwd()
    kept = {
        place: path
        for place, path in enumerate(absolute(here, local_path(path)) for path in paths)
        if not is_hidden(os.path.basename(path)) and not _is_own(path, own_files)
    }
    root = os.path.commonpath({os.path.dirname(path) for path in kept.values()} or {here})
    names = {place: path[len(root) :].lstrip("/") for place, path in kept.items()}
    if skip_hidden_folders:
        names = {n: name for n, name in names.items() if not any(map(is_hidden, name.split("/")))}
    if not names:
        raise ValueError("found no files to pack: the list holds only hidden files, or the output")
    return Listing(root, list(names.values()), own_files, list(names))


def other_folders(listing: Listing, filled: Collection[str]) -> dict[str, bool]:
    """Those in the root, but for the output's, and whether they hold nothing to pack."""
    own = [os.path.realpath(path) for path in listing.own_files]

    def is_empty(folder: str) -> bool:
        for _, folders, files in os.walk(folder):
            folders[:] = [name for name in folders if not is_hidden(name)]
            if not all(map(is_hidden, files)):
                return False
        return True

    with os.scandir(listing.root) as entries:
        return {
            entry.name: is_empty(entry.path)
            for entry in entries
            if entry.name not in filled and not is_hidden(entry.name)
            if fnmatch.fnmatchcase(entry.name, listing.pattern) and entry.is_dir()
            if not any(path.startswith(os.path.realpath(entry.path) + "/") for path in own)
        }


def absolute(here: str, path: str) -> str:
    path = os.path.join(here, path)
    if "/../" in path:  # after a symbolic link, ".." is not the folder that the text suggests
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
    return os.path.normpath(path)


def _is_own(path: str, own_files: Collection[str]) -> bool:
    """Resolving a path is slow on a network drive, so compare its last part first."""
    return any(
        path.endswith(own[own.rfind("/") + 1 :]) and os.path.realpath(path) == os.path.realpath(own)
        for own in own_files
    )


def _walk(root: str, own_files: Collection[str]) -> list[str]:
    """Follows links, except to a folder that the link is inside."""
    own_targets = {os.path.realpath(path) for path in own_files}

    def scan(lineage: tuple[str, ...], prefix: str) -> tuple[list[str], list[Any]]:
        files, folders = [], []
        try:
            entries = list(os.scandir(lineage[-1]))
        except OSError:
            if not prefix:
                raise
            return [prefix.rstrip("/")], []  # listed as a file, whose read fails and is reported
        for entry in entries:
            real = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            if is_hidden(entry.name) or real in own_targets or real in lineage:
                continue
            if os.path.isdir(real) if entry.is_symlink() else entry.is_dir():
                folders.append(((*lineage, real), f"{prefix}{entry.name}/"))
            else:
                files.append(prefix + entry.name)
        return files, folders

    names: list[str] = []
    level = [((os.path.realpath(root),), "")]
    with ThreadPoolExecutor(_FOLDERS_IN_FLIGHT, "gpuarr") as pool:
        while level:
            found = list(pool.map(lambda folder: scan(*folder), level))
            names += [name for files, _ in found for name in files]
            level = [folder for _, folders in found for folder in folders]
    return names


def _expand(root: str, pattern: str, own_files: Collection[str]) -> list[str]:
    """A folder that matches stands for the files in it."""
    # One pass over the folders, rather than a round trip to the drive for each match.
    folders = {
        os.path.normpath(name)
        for name in glob.iglob(pattern.rstrip("/") + "/", root_dir=root, recursive=True)
    }
    names = set()
    for name in map(os.path.normpath, glob.iglob(pattern, root_dir=root, recursive=True)):
        path = os.path.join(root, name)
        if any(part != ".." and is_hidden(part) for part in name.split("/")):
            continue
        if name not in folders:
            if not _is_own(path, own_files):
                names.add(name)
        elif "**" not in pattern:
            names.update(f"{name}/{inner}" for inner in _walk(path, own_files))
    return list(names)
