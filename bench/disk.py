"""Flushing files, dropping them from the page cache, and the disk's own rates."""

import errno
import mmap
import os
import shutil
from pathlib import Path

import numpy as np

from bench.timing import timed
from bench.workloads import MIB

CAN_DROP_CACHE = hasattr(os, "posix_fadvise")
BLOCK = 16 * MIB


def files(path: Path) -> list[Path]:
    """The file itself, or all files of a store that is a folder."""
    return [item for item in path.rglob("*") if item.is_file()] if path.is_dir() else [path]


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in files(path))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """fsync a file or a folder's contents, and the entry that names it."""
    inside = list(path.rglob("*")) if path.is_dir() else []
    for item in (*inside, path, path.parent):
        descriptor = os.open(item, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def drop_cache(path: Path) -> None:
    """Evict flushed files from the page cache. Caches below the kernel are out of reach."""
    for file in files(path):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rates(folder: Path, nbytes: int) -> dict[str, float]:
    """Bytes per second of a sequential write plus fsync, and of a cold read.

    Each is the better of buffered and direct I/O, on incompressible bytes.
    """
    runs = [_sequential(folder / "probe", nbytes, flags=0)]
    try:
        runs.append(_sequential(folder / "probe", nbytes, getattr(os, "O_DIRECT", 0)))
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL: this filesystem has no direct I/O.
            raise
    return {step: max(run[step] for run in runs) for step in ("write", "read")}


def _sequential(path: Path, nbytes: int, flags: int) -> dict[str, float]:
    size = min(BLOCK, -(-nbytes // MIB) * MIB)
    blocks = -(-nbytes // size)
    buffer = mmap.mmap(-1, size)  # Page-aligned, as direct I/O requires.
    buffer.write(np.random.default_rng(0).bytes(size))

    def opener(name: str, mode: int) -> int:
        return os.open(name, mode | flags, 0o600)

    def write() -> int:
        with open(path, "xb", buffering=0, opener=opener) as file:
            written = sum(file.write(buffer) for _ in range(blocks))
        flush(path)
        return written

    def read() -> int:
        with open(path, "rb", buffering=0, opener=opener) as file:
            return sum(file.readinto(buffer) for _ in range(blocks))

    try:
        write_seconds, written = timed(write)
        drop_cache(path)
        read_seconds, got = timed(read)
    finally:
        path.unlink(missing_ok=True)
    return {"write": written / write_seconds, "read": got / read_seconds}
