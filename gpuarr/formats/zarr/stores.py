"""Telling a Zarr store from another folder."""

import errno
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MARKS = ("zarr.json", ".zarray", ".zgroup")

_PART_OF_A_CHUNK_KEY = re.compile(r"c|(c\.)?\d+(\.\d+)*")
# Metadata, a write that was cut short, or macOS's litter.
_OTHER_FILE_OF_A_STORE = re.compile(
    r"zarr\.json|\.z(array|group|attrs|metadata)|.*\.[0-9a-f]{32}\.partial|\.DS_Store"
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
    elif stray := next(_strays(target, False), None):
        problem = (
            f"the store also holds {os.path.relpath(stray, target)!r}, which replacing it would "
            "delete: move that away, or choose another name"
        )
    elif not force:
        problem = "the store exists: pass --force to replace it"
    else:
        return
    raise FileExistsError(errno.EEXIST, problem, path)


def _strays(folder: str, is_in_array: bool) -> Iterator[str]:
    """A name such as "2024" is a chunk's only within an array. No link is followed."""
    is_in_array = is_in_array or _is_array(Path(folder))
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_in_array:
                belongs = bool(_PART_OF_A_CHUNK_KEY.fullmatch(entry.name))
            else:
                belongs = is_store(entry.path) and not entry.is_symlink()
            if not (belongs or _OTHER_FILE_OF_A_STORE.fullmatch(entry.name)):
                yield entry.path
            elif entry.is_dir(follow_symlinks=False):
                yield from _strays(entry.path, is_in_array)


def _is_array(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "zarr.json").read_bytes())["node_type"] == "array")
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return (folder / ".zarray").exists()
