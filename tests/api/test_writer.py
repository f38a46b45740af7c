"""What a Writer accepts and refuses, and what its work costs."""

import contextlib
import errno
import gc
import itertools
import os
import signal
import threading
import tracemalloc

import blosc2
import h5py
import hdf5plugin
import numpy as np
import pytest

import gpuarr
from gpuarr.changing import append
from gpuarr.storage.local import LocalFile
from tests.support.bench_runner import run_suite
from tests.support.samples import assert_same, block_spans, filled, flip, stored
from tests.support.writer_checks import assert_holds, assert_rows, table, take_rows

ROWS = filled((40, 6), "f4", "ramp")


def test_an_old_file_stays_until_the_first_commit(path):
    gpuarr.save(ROWS, path)
    path.chmod(0o640)
    with gpuarr.Writer(path) as writer:
        writer.append(ROWS[:3])
        assert_holds(path, ROWS)
        writer.commit()
        writer.append(ROWS[3:5])
        assert_holds(path, ROWS[:3])
    assert_holds(path, ROWS[:5])
    assert path.stat().st_mode & 0o777 == 0o640
    writer.close()
    with pytest.raises(ValueError, match="is closed"):
        writer.append(ROWS)


@pytest.mark.parametrize("lacking", [None, "O_TMPFILE", "link"])
def test_a_new_file_appears_only_with_its_first_commit(path, monkeypatch, lacking):
    def refuse(*arguments, **options):
        raise PermissionError

    if lacking == "link":
        monkeypatch.setattr(os, "link", refuse)
    elif lacking:
        monkeypatch.delattr(os, lacking, raising=False)
    with pytest.raises(ZeroDivisionError), gpuarr.Writer(path, "a") as writer:
        writer.append(ROWS)
        raise ZeroDivisionError
    assert not os.listdir(path.parent)
    with gpuarr.Writer(path, "a") as writer:
        for row in ROWS[:3]:
            writer.append([row] if len(writer) else row[None])
            writer.commit()
    assert os.listdir(path.parent) == [path.name]
    assert_holds(path, ROWS[:3])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((2, 20))}, ValueError, "astype"),
        ({"x": np.zeros((2, 21), "f4")}, ValueError, r"shape \(20,\)"),
        ({"x": np.zeros(20, "f4")}, ValueError, r"row\[None\]"),
        ({"x": np.zeros((3, 20), "f4")}, ValueError, "as many rows"),
        ({"x": [[0.1] * 20] * 2}, ValueError, "float64"),
        ({"group/label": 3}, ValueError, "first axis"),
        ({"group/label": [1, 2.5]}, ValueError, "float64"),
        ({"group/label": [-1, 2**63 + 1]}, ValueError, "exactly"),
        ({"group/label": [None, 1]}, TypeError, "numbers"),
        ({"points": [np.zeros((1, 3), "i2"), np.zeros((1, 4), "i2")]}, ValueError, "first axis"),
        ({"points": [np.zeros((1, 3), "i2"), b""]}, TypeError, "bytes"),
        ({"jpeg": [b"", ""]}, TypeError, "cannot also hold a str"),
        ({"name": [b"", b""]}, ValueError, "rows of str"),
        ({"name": "ab"}, TypeError, r"\[row\]"),
        ({"name": ["", "\udc80"]}, ValueError, "Unicode"),
        ({"name": None}, ValueError, "grow together"),
        ({"more": [1, 2]}, ValueError, "not in 'more'"),
    ],
)
def test_a_wrong_batch_changes_nothing(tmp_path, change, error, message):
    path, rows = tmp_path / "a.h5", table(5)
    wrong = {k: v for k, v in (take_rows(rows, 3, 5) | change).items() if v is not None}
    with gpuarr.Writer(path) as writer:
        writer.append(take_rows(rows, 0, 3))
        with pytest.raises(error, match=message):
            writer.append(wrong)
        with pytest.raises(ValueError, match="mapping"):
            writer.append(rows["x"])
        assert len(writer) == 3
        writer.append(take_rows(rows, 3, 5))
    assert_holds(path, rows)


def test_a_refused_first_batch_sets_nothing(path):
    with gpuarr.Writer(path, chunks=(4, 2)) as writer:
        for wrong in (np.zeros(3), {"__gpuarr": ROWS}, {}, [[1], [1, 2]], np.array([None])):
            with pytest.raises((TypeError, ValueError)):
                writer.append(wrong)
        writer.append([])
        writer.append(ROWS)
    assert_holds(path, ROWS)


def test_python_numbers_take_a_dtype_that_holds_them(path):
    gpuarr.save(np.zeros(0, np.uint8), path)
    with gpuarr.Writer(path, "a") as writer:
        for numbers in ([1, 255], (3.0,), [], [True], [np.uint8(7)]):
            writer.append(numbers)
        for wrong in ([256], [-1], [float("nan")], [1j], [np.int64(7)]):
            with pytest.raises(ValueError, match="expected uint8"):
                writer.append(wrong)
    assert_holds(path, np.array([1, 255, 3, 1, 7], np.uint8))


def test_b2nd_holds_one_dense_array(tmp_path):
    with gpuarr.Writer(path := tmp_path / "a.b2nd") as writer:
        for wrong in ({"x": ROWS}, [b"a"], [ROWS]):
            with pytest.raises(ValueError, match="one dense array"):
                writer.append(wrong)
        with pytest.raises(ValueError, match="needs an array"):
            writer.close()
        writer.append(ROWS[:0])
    assert_holds(path, ROWS[:0])


def test_constants_and_arrays_of_other_lengths_stay_as_they_are(tmp_path):
    path, scale = tmp_path / "a.h5", np.array(2.5)
    saved = {"x": ROWS[:9], "scale": scale, "y": ROWS[:9, 0], "mean": ROWS[0]}
    gpuarr.save(saved, path)
    with gpuarr.Writer(path, "a") as writer:
        with pytest.raises(ValueError, match="not in 'scale'"):
            writer.append(dict.fromkeys(["x", "y", "scale"], ROWS))
        writer.append({"y": ROWS[9:, 0], "x": ROWS[9:]})
        assert len(writer) == 40
    assert_holds(path, saved | {"x": ROWS, "y": ROWS[:, 0]})

    gpuarr.save({"scale": scale}, path)
    with gpuarr.Writer(path, "a") as writer:
        writer.append(ROWS)
    assert_holds(path, {"scale": scale, "data": ROWS})


def test_a_lone_0d_array_has_no_rows(path):
    gpuarr.save(np.array(3), path)
    with gpuarr.Writer(path, "a", attrs={"a": 1}) as writer, pytest.raises(ValueError, match="0-d"):
        writer.append([4])
    assert_holds(path, np.array(3))


def test_a_series_grows_past_a_fixed_array_of_its_length(tmp_path):
    gpuarr.save({"grid": ROWS[:2, 0], "series": ROWS[:0]}, path := tmp_path / "a.h5")
    for step in range(4):
        with gpuarr.Writer(path, "a", sync=False) as writer:
            writer.append({"series": ROWS[step : step + 1]})
            assert len(writer) == step + 1
    assert_holds(path, {"grid": ROWS[:2, 0], "series": ROWS[:4]})


def test_attrs_commit_with_the_rows_or_alone(tmp_path):
    path = tmp_path / "a.h5"
    with gpuarr.Writer(path, attrs={"done": [], "gone": 1}) as writer:
        writer.commit()
        assert gpuarr.load(path) == {}
        writer.append({"x": ROWS})
        writer.attrs["done"].append("x" * 100_000)
        writer.attrs["done"].append(object())
        with pytest.raises(TypeError, match="not JSON"):
            writer.commit()
        del writer.attrs["done"][1], writer.attrs["gone"]
    with gpuarr.Writer(path, "a", attrs={"n": 1}) as writer:
        writer.attrs["done"][0] = "y"
        writer.commit()
        writer.attrs["n"] = True
    assert repr(gpuarr.open(path).attrs) == "{'done': ['y'], 'n': True}"
    with h5py.File(path) as file:
        assert (file.attrs["done"].tolist(), "gone" in file.attrs) == ([b"y"], False)
    assert_holds(path, {"x": ROWS})
    before = path.read_bytes()
    gpuarr.Writer(path, "a").close()
    assert path.read_bytes() == before


def test_options_follow_the_file_and_are_never_ignored(path):
    rows = np.random.default_rng(0).standard_normal((40, 6), np.float32)
    options = {"codec": "zstd", "level": 2, "chunks": 16, "keep_bits": 5}
    gpuarr.save(rows, path, **options)
    rounded = gpuarr.load(path, "cpu")
    gpuarr.save(rows[:3], path, **options)
    for change in ({"codec": "lz4"}, {"level": 3}, {"chunks": 8}, {"keep_bits": 6}):
        with pytest.raises(ValueError, match="cannot change"):
            gpuarr.Writer(path, "a", **options | change)
    for given, stop in ((options, 20), ({}, 40)):
        with gpuarr.Writer(path, "a", **given) as writer:
            writer.append(rows[len(writer) : stop])
    assert_holds(path, rounded)


def test_files_that_cannot_be_continued_are_left_alone(path):
    if path.suffix == ".h5":
        with h5py.File(path, "w", libver="v110") as file:
            file["data"] = ROWS
    else:
        blosc2.asarray(ROWS, urlpath=str(path))
    for content in (path.read_bytes() + b"more", b"some text"):
        path.write_bytes(content)
        with pytest.raises(gpuarr.UnsupportedError, match="not written by gpuarr"):
            gpuarr.Writer(path, "a")
        assert path.read_bytes() == content


def test_a_damaged_last_chunk_is_not_given_fresh_checksums(path):
    gpuarr.save(ROWS, path)
    flip(path, block_spans(path, 0)[0][-3])
    damaged = path.read_bytes()
    with pytest.raises(gpuarr.CorruptFileError), gpuarr.Writer(path, "a") as writer:
        writer.append(ROWS)
    assert path.read_bytes() == damaged


def test_what_stock_tools_added_survives(path):
    gpuarr.save(ROWS[:5], path)
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file.attrs["note"] = file["extra"] = 7
    else:
        array = blosc2.open(str(path), mode="a")
        array.vlmeta["note"] = 7
    with gpuarr.Writer(path, "a") as writer:
        writer.append(ROWS[5:])
    assert_holds(path, ROWS)
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            assert file.attrs["note"] == file["extra"][()] == 7
    else:
        array = blosc2.open(str(path), mode="r")
        assert array.vlmeta["note"] == 7


def test_a_forgotten_writer_warns_and_lets_go(path):
    gpuarr.save(ROWS, path)
    writer = gpuarr.Writer(path, "a")
    writer.append(ROWS)
    with pytest.warns(RuntimeWarning, match="was not closed"):
        del writer
        gc.collect()
    gpuarr.Writer(path, "a").close()
    assert_holds(path, ROWS)


def test_threads_may_share_a_writer(tmp_path, small_grid, monkeypatch):
    monkeypatch.setattr(append, "BUFFER_BYTES", 4000)

    def work(first):
        for number in range(first, 600, 3):
            writer.append({"n": [number], "text": [str(number)]})

    with gpuarr.Writer(path := tmp_path / "a.h5") as writer:
        threads = [threading.Thread(target=work, args=(first,)) for first in range(3)]
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
    found = gpuarr.load(path, "cpu")
    assert sorted(found["n"]) == list(range(600)) and list(map(str, found["n"])) == found["text"]


def test_large_batches_are_not_copied_and_may_be_reused(path, monkeypatch):
    monkeypatch.setattr(append, "BUFFER_BYTES", 1 << 20)
    batch = np.empty((6001, 1000), np.float32)
    with gpuarr.Writer(path, chunks=100, threads=1) as writer:
        tracemalloc.start()
        for number in range(3):
            batch[:] = number
            writer.append(batch)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        batch[:] = -1
    assert peak < batch.nbytes / 4
    assert_same(gpuarr.open(path)["data"][:, -1], np.repeat(np.arange(3, dtype="f4"), 6001))


def test_an_hdf5_commit_moves_the_same_bytes_in_a_large_file(tmp_path, monkeypatch):
    moved, real_read, real_write = [], LocalFile.read_at, LocalFile.write_at

    def read(file, offset, size):
        moved[-1] += size
        return real_read(file, offset, size)

    def write(file, offset, data):
        moved[-1] += len(data)
        real_write(file, offset, data)

    for chunks in (2_000, 20_000):
        gpuarr.save(np.zeros(2 * chunks + 1), path := tmp_path / "a.h5", chunks=2, threads=1)
        moved.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(LocalFile, "read_at", read)
            patch.setattr(LocalFile, "write_at", write)
            with gpuarr.Writer(path, "a", sync=False) as writer:
                writer.append([1.0])
    assert moved[1] < 2 * moved[0] and moved[1] < path.stat().st_size / 8


def test_hdf5_commits_leave_little_dead_space(tmp_path):
    rows, sizes = table(600), []
    for step in (600, 15):
        path = tmp_path / f"{step}.h5"
        for start in range(0, 600, step):
            with gpuarr.Writer(path, "a", sync=False) as writer:
                writer.append(take_rows(rows, start, start + step))
                writer.attrs["done"] = start
        sizes.append(path.stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]


@pytest.mark.parametrize("engine", ["cpu", "gpu"])
def test_gpu_batches(path, cupy, stall, small_grid, monkeypatch, engine):
    monkeypatch.setattr(append, "BUFFER_BYTES", 6000)
    monkeypatch.setattr(append, "DIRECT_BYTES", 4000)
    rows = filled((150, 24), "f4", "few values")
    with gpuarr.Writer(path, engine=engine) as writer:
        for stop in (1, 1, 30, 110, 111, 150):
            part = rows[len(writer) : stop]
            source, batch = cupy.asarray(part), cupy.zeros(part.shape, part.dtype)
            stall()
            batch.data.copy_from_device_async(source.data, part.nbytes)
            writer.append(part if stop == 111 else batch)
            batch.data.memset(0xFF, part.nbytes)
    assert stored(path).grid.count > 5
    assert_holds(path, rows)


def test_ragged_rows_from_and_to_a_gpu(tmp_path, cupy):
    path, rows = tmp_path / "a.h5", table(12)
    mixed = [cupy.asarray(row) if number % 3 else row for number, row in enumerate(rows["points"])]
    with gpuarr.Writer(path) as writer:
        writer.append(rows | {"points": mixed, "x": cupy.asarray(rows["x"])})
    found = gpuarr.load(path, device=0)
    assert_rows(found, rows)
    picked = gpuarr.open(path, device=0)["points"][[7, 2, 7]]
    assert_rows(picked, [rows["points"][number] for number in (7, 2, 7)])
    assert all(isinstance(row, cupy.ndarray) for row in found["points"] + picked)


@pytest.mark.schedule("lazy")
@pytest.mark.parametrize("verify", [True, False])
def test_the_gpu_engine_reads_a_last_chunk_that_has_moved(tmp_path, cupy, verify):
    gpuarr.save({"x": ROWS, "y": -ROWS}, path := tmp_path / "a.h5", codec="none")
    with gpuarr.open(path, verify=verify) as file:
        with gpuarr.Writer(path, "a") as writer:
            writer.append(dict.fromkeys("yx", ROWS[:1]))
        assert_same(file["x"].read(device=0, engine="gpu"), ROWS)
        assert_same(file["y"].read(device=0, engine="gpu"), -ROWS)


def test_the_append_benchmark_runs(tmp_path):
    record = run_suite(tmp_path, "append", "--arrays dense --mib 0.25")
    assert len(record["targets"]) == 7


@pytest.mark.parametrize("call", ["commit", "close"])
def test_a_signal_handler_cannot_commit_half_a_batch(tmp_path, small_grid, monkeypatch, call):
    monkeypatch.setattr(append, "BUFFER_BYTES", 4000)
    path, rows, real_copy = tmp_path / "a.h5", table(30), append.GrowingArray._copy

    def copy(*arguments):
        if next(copies) == nth:
            signal.raise_signal(signal.SIGUSR1)
        real_copy(*arguments)

    with gpuarr.Writer(path) as writer:
        writer.append(take_rows(rows, 0, 5))
    monkeypatch.setattr(append.GrowingArray, "_copy", copy)
    before = signal.signal(signal.SIGUSR1, lambda *details: getattr(writer, call)())
    try:
        for nth in range(0, 8, 2):  # noqa: B007
            writer, copies = gpuarr.Writer(path, "a", sync=False), itertools.count()
            with pytest.raises(gpuarr.GpuarrError, match="signal handler"), writer:
                writer.append(take_rows(rows, 5, 30))
            assert_holds(path, take_rows(rows, 0, 5))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_closing_reports_rows_lost_to_an_error_that_was_swallowed(path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    gpuarr.save(ROWS, path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ValueError, match="No space left"), gpuarr.Writer(path, "a") as writer:
        writer.append(ROWS)
        with contextlib.suppress(OSError):
            writer.commit()
    monkeypatch.undo()
    writer = gpuarr.Writer(path, "a")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError), contextlib.closing(writer):  # an error on its way is not hidden
        writer.append(ROWS)
        writer.commit()
    monkeypatch.undo()  # a repair needs to flush too
    assert_holds(path, ROWS)


@pytest.mark.parametrize("change", ["filters", "type", "limit"])
def test_an_array_that_a_stock_tool_rebuilt_is_not_continued(tmp_path, change):
    gpuarr.save(ROWS, path := tmp_path / "a.h5", chunks=10)
    with h5py.File(path, "r+") as file:
        del file["data"]
        file.create_dataset(
            "data",
            data=ROWS.view("i4") if change == "type" else ROWS,
            chunks=(10, 6),
            maxshape=(40 if change == "limit" else None, 6),
            compression="gzip" if change == "filters" else hdf5plugin.Blosc2(),
            fletcher32=True,
        )
    content = path.read_bytes()
    with pytest.raises(gpuarr.UnsupportedError, match="rebuilt by another program"):
        gpuarr.Writer(path, "a")
    assert path.read_bytes() == content


@pytest.mark.parametrize("other", [0.5, np.uint64(1)])
def test_numpy_integers_in_a_list_are_not_rounded(path, other):
    with gpuarr.Writer(path) as writer:
        with pytest.raises(ValueError, match="exactly"):
            writer.append([np.int64(2**60 + 1), other])
        writer.append([np.int64(2), other])
    assert_holds(path, np.array([2, other], float))
