"""Threads write a large new file in pieces. It is the file that one thread would have written."""

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import resource
import signal
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest

import gpuarr
from gpuarr import _native
from gpuarr.scheduler import MEMORY_BUDGET
from gpuarr.storage import mounts, parallel
from gpuarr.storage.local import spool
from tests.storage.test_atomic_save import assert_holds, failing, on_call
from tests.support.intercepting import killed_at
from tests.support.samples import assert_same, exit_code, filled, resources, start_child

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs Linux")

PIECE = 64 << 10
OLD, NEW = filled((10, 10)), filled((310, 1001), seed=1)
SETTINGS = {"chunks": 25, "threads": 3}
either_way = pytest.mark.parametrize("sync", [False, True], ids=["mapped", "direct"])


@pytest.fixture(autouse=True)
def any_file_system(monkeypatch):
    monkeypatch.setattr(mounts, "allocates_ahead", lambda file: True)


@pytest.fixture
def pieces(monkeypatch, tiny_jobs):
    """Makes a small file go the way of a large one. Returns the offsets that threads wrote at."""
    monkeypatch.setattr(parallel, "_PIECE_BYTES", PIECE)
    monkeypatch.setattr(parallel, "_LEAST_BYTES", PIECE)
    monkeypatch.setattr(parallel, "_LEAST_DIRECT_BYTES", PIECE)
    offsets, write = [], parallel.ParallelWriter._write_piece

    def noted(self, offset, parts):
        assert threading.current_thread() is not threading.main_thread()
        offsets.append(offset)
        if len(offsets) % 3 == 0:
            time.sleep(0.002)  # so that later pieces overtake it
        write(self, offset, parts)

    monkeypatch.setattr(parallel.ParallelWriter, "_write_piece", noted)
    return offsets


@pytest.fixture
def mapped(monkeypatch):
    """A slow pwrite turns threads to mappings, of any pages. Returns the offsets of those."""
    offsets, write_mapped, pwrite = [], _native.write_mapped, os.pwrite

    def noted(descriptor, offset, parts):
        offsets.append(offset)
        write_mapped(descriptor, offset, parts)
        return True

    monkeypatch.setattr(_native, "write_mapped", noted)
    monkeypatch.setattr(os, "pwrite", lambda *arguments: (time.sleep(0.005), pwrite(*arguments))[1])
    return offsets


@pytest.fixture
def saved(path, monkeypatch):
    """The bytes of a save, with nothing random in them."""
    monkeypatch.setattr("uuid.uuid4", lambda: "00000000-0000-4000-8000-000000000000")
    for module in ("gpuarr.engines.spec", "gpuarr.api.planning"):
        monkeypatch.setattr(f"{module}.new_salt", lambda: 7)

    def save(x, **options):
        report = gpuarr.save(x, path, **(SETTINGS | options))
        status = path.stat()
        assert status.st_blocks * 512 < status.st_size + PIECE
        assert report.stored_bytes == status.st_size
        return path.read_bytes()

    return save


@either_way
def test_the_bytes_are_those_of_one_thread(saved, pieces, mapped, path, sync):
    partly_zeros = np.concatenate([NEW, np.zeros_like(NEW), NEW])
    for x in (NEW, partly_zeros):
        pieces.clear()
        alone = saved(x, threads=1)
        assert not pieces
        assert saved(x, sync=sync) == alone
        assert sorted(pieces) == list(range(PIECE, len(alone) - PIECE + 1, PIECE))
        assert_same(gpuarr.load(path), x)
    assert bool(mapped) != sync


@either_way
def test_arrays_of_every_size_between_large_ones(tmp_path, pieces, mapped, sync):
    arrays = {"scalar": np.float64(1.5), "large": NEW, "small": OLD, "last": NEW[::-1]}
    gpuarr.save(arrays, tmp_path / "a.h5", threads=3, sync=sync)
    assert pieces
    for name, array in gpuarr.load(tmp_path / "a.h5").items():
        assert_same(np.asarray(array), np.asarray(arrays[name]))


@either_way
def test_the_gpu_engines_downloads(cupy, path, pieces, mapped, monkeypatch, sync):
    monkeypatch.setattr("gpuarr.pipeline.gpu_write._DOWNLOAD_BYTES", PIECE)
    gpuarr.save(cupy.asarray(NEW[:130]), path, engine="gpu", sync=sync, **SETTINGS)
    assert len(pieces) > 4
    assert_same(gpuarr.load(path, device="cpu"), NEW[:130])


def test_a_flushed_save_writes_its_pieces_directly(path, pieces, monkeypatch):
    direct, pwrite = [], os.pwrite

    def noted(descriptor, data, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            direct.append(offset)
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", noted)
    gpuarr.save(NEW, path, sync=True, **SETTINGS)
    assert sorted(direct) == sorted(pieces) != []


@pytest.mark.parametrize("lacking", ["suitable type", "allocation", "direct writes", "mappings"])
@either_way
def test_what_a_file_system_lacks_changes_nothing(saved, pieces, monkeypatch, lacking, sync):
    control = fcntl.fcntl

    def no_direct_writes(descriptor, command, flags=0):
        if command == fcntl.F_SETFL and flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return control(descriptor, command, flags)

    replacements = {
        "suitable type": (mounts, "allocates_ahead", lambda file: False),
        "allocation": (os, "posix_fallocate", failing(errno.EOPNOTSUPP)),
        "direct writes": (fcntl, "fcntl", no_direct_writes),
        "mappings": (_native, "write_mapped", lambda *arguments: False),
    }
    alone = saved(NEW, threads=1)
    monkeypatch.setattr(*replacements[lacking])
    assert saved(NEW, sync=sync) == alone


@either_way
def test_a_file_that_just_fits_is_saved(path, pieces, sync):
    limit = gpuarr.save(NEW, path, **SETTINGS).stored_bytes + 100

    def save_within_limits():
        gpuarr.save(OLD, path)
        for tighter in (limit // 2 + 1, limit - 1000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (tighter, resource.RLIM_INFINITY))
            with pytest.raises(OSError) as caught:
                gpuarr.save(NEW, path, sync=sync, **SETTINGS)
            assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
            assert_holds(path, OLD)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        gpuarr.save(NEW, path, sync=sync, **SETTINGS)

    assert exit_code(start_child(save_within_limits)) == 0
    assert_holds(path, NEW)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (failing(errno.ENOSPC), OSError),
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
    ],
    ids=["full disk", "ctrl-c"],
)
@either_way
def test_a_stop_at_every_write(path, pieces, monkeypatch, no_gc, action, error, sync):
    gpuarr.save(OLD, path)
    before = resources()
    for nth in itertools.count():
        with monkeypatch.context() as patch:
            on_call(patch, ("pwrite", "ftruncate"), nth, action)
            try:
                gpuarr.save(NEW[:130], path, sync=sync, **SETTINGS)
                break
            except error:
                pass
        assert_holds(path, OLD)
        assert resources() == before
    assert nth > 5 and pieces
    assert_holds(path, NEW[:130])


@either_way
def test_a_kill_among_the_pieces(path, pieces, sync):
    gpuarr.save(OLD, path)
    assert killed_at(4, lambda: gpuarr.save(NEW, path, sync=sync, **SETTINGS))
    assert_holds(path, OLD)


def test_a_page_that_cannot_be_written_is_no_signal(tmp_path):
    """Past a file's end, as on a full disk, a plain copy into a mapping would raise SIGBUS."""
    data = filled(2 * mmap.PAGESIZE, "u1")
    with open(tmp_path / "a", "w+b") as file:
        file.truncate(mmap.PAGESIZE)
        assert not _native.write_mapped(file.fileno(), 0, [data[:5], data[5:]])
        assert file.read() == data[: mmap.PAGESIZE].tobytes()


@either_way
def test_buffers_that_wait_for_a_slow_disk_count_in_the_budget(tmp_path, monkeypatch, sync):
    monkeypatch.setattr("gpuarr.pipeline.call.available_cores", lambda: 32)
    monkeypatch.setattr(parallel.ParallelWriter, "_write_piece", lambda *_: time.sleep(0.002))
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: None)
    x = np.broadcast_to(filled(1 << 20, "u4"), (128, 1 << 20))
    tracemalloc.start()
    try:
        gpuarr.save(x, tmp_path / "a.b2nd", codec="none", sync=sync)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert MEMORY_BUDGET / 2 < peak < MEMORY_BUDGET


def test_a_buffer_is_free_once_it_is_written(pieces, monkeypatch):
    may_write, is_free = threading.Event(), threading.Event()
    write = parallel.ParallelWriter._write_piece
    monkeypatch.setattr(
        parallel.ParallelWriter, "_write_piece", lambda *piece: may_write.wait() and write(*piece)
    )
    first = np.ones(3 * PIECE, "u1")
    weakref.finalize(first, is_free.set)
    with contextlib.closing(spool("a")) as file, parallel.ParallelWriter(file, 2) as writer:
        writer.write_at(0, first)
        writer.write_at(3 * PIECE, np.zeros(PIECE + 1, "u1"))
        del first
        may_write.set()
        assert is_free.wait(20)
        assert writer.read_at(0, 5 * PIECE) == b"\1" * 3 * PIECE + bytes(PIECE + 1)
