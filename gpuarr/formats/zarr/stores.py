"""Telling a Zarr store from another folder."""

import errno
import os
import re
from typing import Any

from gpuarr.storage.folders import files_in

MARKS = ("zarr.json", ".zarray", ".zgroup")

# Metadata, the last part of a chunk's key, a write that was cut short, or macOS's litter.
_PART_OF_A_STORE = re.compile(
    r"zarr\.json|\.z(array|group|attrs|metadata)|c|(c\.)?\d+(\.\d+)*|.*\.[0-9a-f]{32}\.partial"
    r"|\.DS_Store"
)


def import_zarr() -> Any:
    try:
        import zarr
        import zarr.dtype  # from 3.1 on
    except ImportError as error:
        raise ImportError(
            f"Zarr stores need zarr-python 3.1 or later ({error}). Install gpuarr's zarr extra, or "
            "run `pip install --upgrade zarr`."
        ) from None
    return zarr


def is_store(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, mark)) for mark in MARKS)


def check_replaceable(path: str, force: bool) -> None:
    """Replacing a folder deletes all that is in it, so it must hold a store and nothing else."""
    target = os.path.realpath(path)
    if not os.path.exists(target):
        return
    if not os.path.isdir(target) or (os.listdir(target) and not is_store(target)):
        problem = "it exists and is not a Zarr store: move it away, or choose another name"
    elif stray := next(filter(_is_stray, files_in(target)), None):
        problem = (
            f"the store also holds {os.path.relpath(stray, target)!r}, which replacing it would "
            "delete: move that away, or choose another name"
        )
    elif not force:
        problem = "the store exists: pass --force to replace it"
    else:
        return
    raise FileExistsError(errno.EEXIST, problem, path)


def _is_stray(path: str) -> bool:
    return not _PART_OF_A_STORE.fullmatch(os.path.basename(path))
