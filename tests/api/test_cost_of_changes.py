"""What editing and appending cost, in calls, bytes and threads."""

import os
import threading

import h5py
import numpy as np
import pytest

import gpuarr
from bench import workloads
from gpuarr import _native
from gpuarr.changing import edges
from gpuarr.formats.hdf5 import appending
from tests.pipeline.test_work_done import count_calls
from tests.support.samples import assert_same, filled

MIB = 1 << 20


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", id)
    return tmp_path / "a.h5"


def small_arrays(count):
    return {f"a{n}": np.full(4, n) for n in range(count)}


def editor(path):
    file = gpuarr.open(path, mode="r+")
    return file, lambda: file.__setitem__("new", np.ones(4))


def writer(path):
    file = gpuarr.Writer(path, "a")
    return file, lambda: file.append({"a0": np.ones(1, int)})


@pytest.mark.parametrize("changer", [editor, writer])
def test_a_commit_does_not_go_through_the_arrays_that_it_leaves_alone(path, changer):
    counts = []
    for count in (20, 620):
        gpuarr.save(small_arrays(count), path)
        file, change = changer(path)
        with file:
            for _ in range(2):
                change()
                calls = count_calls(file.commit)
        counts.append(calls)
        assert_same(gpuarr.load(path, name="a19"), np.full(4, 19))
    assert counts[1] - counts[0] < 600  # the journal has a few for each 16 KiB of the manifest


def test_names_that_look_like_the_manifests_blanks(path):
    arrays = {name: np.arange(3) for name in ("100%d", '"salt":null', '"arrays":[]')}
    with gpuarr.open(path, mode="w") as file:
        for name, values in arrays.items():
            file[name], file.attrs["arrays"] = values, []
            file.commit()
    assert_same(gpuarr.load(path), arrays)


def test_few_datasets_are_open_however_many_a_commit_touches(path, monkeypatch):
    def count():
        return h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET)

    monkeypatch.setattr(appending, "_MOST_OPEN_DATASETS", 4)
    monkeypatch.setattr("gpuarr.changing.append.BUFFER_BYTES", 0)
    arrays, before = small_arrays(30), count()
    with gpuarr.Writer(path, chunks=2) as file:
        file.append(arrays)
        assert 0 < count() - before <= 4
    with gpuarr.open(path, mode="r+") as file:
        for name in arrays:
            file[name][:2] = file[name][2:] + 1
            arrays[name][:2] += 1
        assert 0 < count() - before <= 4
    assert_same(gpuarr.load(path), arrays)


@pytest.mark.parametrize("how", ["rewrite", "fill", "append"])
def test_a_log_in_the_attributes_does_not_strand_the_space_of_old_chunks(path, how):
    rng = np.random.default_rng(0)
    values = rng.random((40, 2000))
    gpuarr.save({"rewrite": values, "fill": 0 * values, "append": values[:1]}[how], path, chunks=64)
    for row in range(40):
        with (writer if how == "append" else editor)(path)[0] as file:
            if how == "append":
                file.append(values[row : row + 1])
            else:
                file["data"][row] = rng.random(2000)
            file.attrs["history"] = list(range(20 * row))
        assert path.stat().st_size < 2.5 * values.nbytes
    gpuarr.verify(path)


@pytest.fixture
def decoding_threads(monkeypatch):
    """Each decoding waits for a second thread to start one, so a serial loop fails."""
    threads, second, real = set(), threading.Event(), _native.decode_batch

    def decode(tasks, *arguments):
        if tasks:
            threads.add(threading.get_ident())
            if len(threads) > 1:
                second.set()
            assert second.wait(10)
        real(tasks, *arguments)

    monkeypatch.setattr(_native, "decode_batch", decode)
    return threads


@pytest.mark.parametrize("key", [np.s_[1:], np.s_[::2]])
def test_an_edited_file_is_sliced_on_threads(path, request, key):
    values = filled((96, 1 << 15), "f4", "few values")
    with gpuarr.open(path, mode="w", threads=2) as file:
        array = file.create("x", values.shape, "f4", chunks=8)
        array[:80], array[3], values[3], values[80:] = values[:80], 7, 7, 0
        threads = request.getfixturevalue("decoding_threads")
        assert_same(array[key], values[key])
    assert len(threads) > 1


def test_a_partly_changed_array_is_assigned_to_itself(path):
    values = filled((2048, 1024), "f4")
    with gpuarr.open(path, mode="w", threads=2) as file:
        array = file.create("x", values.shape, "f4", chunks=32)
        array[...] = values
        array[40::128, 0] = values[40::128, 0] = 5
        array[::-1] = array
    assert_same(gpuarr.load(path)["x"], values[::-1])


def test_an_edited_file_is_read_inside_calls_of_h5py(path):
    values = filled((4096, 1024), "f4", "few values")
    with gpuarr.open(path, mode="w", threads=2) as file, h5py.File(f"{path}.h5", "w") as theirs:
        file["x"], theirs["one"], found = values, 1, []
        array = file["x"]
        theirs.visit(lambda name: found.extend([*array.batches(), array @ np.eye(1024, 1)]))
    assert_same(found.pop(), values[:, :1].astype("f8"))
    assert_same(np.concatenate(found), values)


def test_batches_see_what_was_assigned_beyond_the_current_one(path):
    rows = 16 * MIB // 4096
    with gpuarr.open(path, mode="w") as file:
        file["x"] = np.ones((3 * rows, 1024), "f4")
        batches = file["x"].batches(rows)
        assert (next(batches) == 1).all()
        file["x"][rows:] = 7
        assert [(batch == 7).all() for batch in batches] == [True, True]


def test_shards_are_saved_again_on_threads(path, request):
    values = filled((96, 1 << 15), "f4", "few values")
    gpuarr.dask.save(pytest.importorskip("dask.array").from_array(values, (24, -1)), path)
    threads = request.getfixturevalue("decoding_threads")
    gpuarr.save(gpuarr.open(path)["data"], path.with_name("b.h5"), threads=2)
    assert len(threads) > 1
    assert_same(gpuarr.load(path.with_name("b.h5")), values)


def test_batches_survive_commits_that_move_their_chunks(path):
    values = filled((64, 1 << 16), "f4")
    gpuarr.save(values, path, chunks=4)
    with gpuarr.open(path, mode="r+") as file:
        for number, batch in enumerate(file["data"].batches(16)):
            assert_same(batch, values[16 * number :][:16])
            file["data"][::-1] = values[::-1]
            file.commit()


def bus_bytes(sim):
    sim.drain()
    return sim.counters.device_to_host + sim.counters.host_to_device


@pytest.mark.schedule("lazy")
@pytest.mark.parametrize("how", ["rows", "columns", "append"])
def test_little_crosses_the_bus_for_blocks_that_cut_chunks(cupy, sim, path, how):
    values = workloads.projector(19)
    matrix, (rows, columns) = cupy.asarray(values), values.shape
    length = columns if how == "columns" else rows
    first, size = 1, length * 16 * MIB // values.nbytes + 1
    block = np.s_[:, first : first + size] if how == "columns" else np.s_[first : first + size]
    expected = np.zeros_like(values)
    expected[block] = values[block]
    with gpuarr.Writer(path) if how == "append" else gpuarr.open(path, mode="w") as file:
        sim.drain()
        sim.clear()
        if how == "append":
            file.append(expected[:first])
            file.append(matrix[block])
            file.append(expected[first + size :])
        else:
            chunks = (rows, columns // 6) if how == "columns" else None
            file.create("data", values.shape, values.dtype, chunks)[block] = matrix[block]
    assert bus_bytes(sim) < 0.03 * values[block].nbytes
    assert_same(gpuarr.load(path, "cpu", name="data"), expected)


@pytest.mark.schedule("lazy")
def test_little_crosses_the_bus_when_an_edited_array_is_read(cupy, sim, path):
    values = workloads.projector(18)
    with gpuarr.open(path, 0, mode="w") as file:
        file["x"] = values
        sim.clear()
        found = file["x"][:]
        assert bus_bytes(sim) < 0.03 * values.nbytes
    assert_same(found, values)


@pytest.mark.schedule("lazy")
def test_edges_from_a_gpu_and_chunks_in_every_state_back_to_it(
    cupy, path, monkeypatch, auto_takes_any_size
):
    values = filled((12, 50), "f4", "sparse")
    expected, source = np.zeros_like(values), cupy.asarray(values)
    with gpuarr.open(path, 0, mode="w") as file:
        array = file.create("x", values.shape, "f4", (4, 25))
        for key, room in ((np.s_[1:8, :27], MIB), (np.s_[5:7, 30:], 0)):
            monkeypatch.setattr(edges, "_MOST_ENCODED_BYTES", room)
            array[key], expected[key] = source[key], values[key]
        assert_same(array[:], expected)
        assert_same(array[::5], expected[::5])
    assert_same(gpuarr.load(path, "cpu")["x"], expected)


@pytest.mark.schedule("lazy")
@pytest.mark.parametrize("suffix", [".h5", ".b2nd"])
def test_batches_from_a_gpu_that_cut_chunks(cupy, path, monkeypatch, auto_takes_any_size, suffix):
    monkeypatch.setattr("gpuarr.changing.append.DIRECT_BYTES", 0)
    values, path = filled((60, 400), "f4", "sparse"), path.with_suffix(suffix)
    with gpuarr.Writer(path, chunks=8) as file:
        for start, stop in ((0, 11), (11, 20), (20, 43), (43, 60)):
            file.append(cupy.asarray(values[start:stop]))
            file.commit()
    assert_same(gpuarr.load(path, "cpu"), values)


def test_an_assigned_array_brings_its_attributes(path):
    with h5py.File(source := path.with_name("theirs.h5"), "w") as file:
        file["x"], file["y"] = np.arange(3), np.arange(3)
        file["x"].attrs["units"], file["y"].attrs["phase"] = "mm", 1j
    theirs = gpuarr.open(source)
    with gpuarr.open(path, mode="w") as file, h5py.File(source) as stock:
        file["a"], file["b"] = theirs["x"], stock["x"]
        file["c"] = file["a"]
        with pytest.raises(gpuarr.UnsupportedError, match=r"'d'.*array\[\.\.\.\]"):
            file["d"] = theirs["y"]
        assert "d" not in file
        file["d"] = theirs["y"][...]
    assert [gpuarr.open(path)[name].attrs for name in "abcd"] == [{"units": "mm"}] * 3 + [{}]
    assert_same(gpuarr.load(path), dict.fromkeys("abcd", np.arange(3)))
