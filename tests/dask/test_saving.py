"""gpuarr.dask.save on Dask's local schedulers: what comes back, and what is refused."""

import errno
import itertools
import os
import pickle
import shutil
import stat

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

import gpuarr
from gpuarr.storage import locks
from gpuarr.storage.local import LocalFile
from tests.support.samples import (
    CODECS,
    DTYPES,
    assert_same,
    filled,
    pick,
    random_key,
    run_python,
    stored,
)
from tests.support.shard_checks import assert_nothing_else_beside, read_with_h5py, shard_paths

dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
pytestmark = pytest.mark.usefixtures("local_scheduler")

ARRAY = filled((30, 20), "i4")
OTHER = filled((8, 9), "f8", seed=1)


def in_blocks(array, chunks):
    """Unlike da.from_array, this never copies, which would lose a record's padding."""
    chunks = da.core.normalize_chunks(chunks, array.shape)
    name = f"blocks-{os.urandom(8).hex()}"
    keys = itertools.product([name], *(range(len(lengths)) for lengths in chunks))
    blocks = (array[(*box, ...)] for box in da.core.slices_from_chunks(chunks))
    meta = np.empty((0,) * array.ndim, array.dtype)
    return da.Array(dict(zip(keys, blocks, strict=True)), name, chunks, meta=meta)


def random_parts(rng, size):
    return tuple(np.diff([0, *np.sort(rng.integers(0, size + 1, rng.integers(3))), size]).tolist())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back_bit_for_bit(tmp_path, dtype):
    path = tmp_path / "a.h5"
    for shape, chunks in (((5, 3), ((2, 3), (3,))), ((), ())):
        array = filled(shape, dtype)
        gpuarr.dask.save(in_blocks(array, chunks), path, sync=False)
        assert_same(gpuarr.load(path, "cpu"), array)
        lazy = gpuarr.dask.load(path)
        assert (lazy.dtype, lazy.chunks) == (dtype, chunks)
        for block, box in zip(
            lazy.to_delayed().flat, da.core.slices_from_chunks(chunks), strict=True
        ):
            assert_same(block.compute(), array[(*box, ...)])

        gpuarr.save(array, tmp_path / "plain.h5", sync=False)
        with h5py.File(path) as virtual, h5py.File(tmp_path / "plain.h5") as plain:
            kind = virtual["data"].id.get_type()
            assert kind == plain["data"].id.get_type()
            raw = np.zeros(shape, f"V{dtype.itemsize}")
            virtual["data"].id.read(h5py.h5s.ALL, h5py.h5s.ALL, raw, kind)
            assert_same(raw.view(dtype), array)


@pytest.mark.parametrize("seed", range(12))
def test_irregular_blocks_index_as_numpy_does(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "a.h5"
    shape = tuple(rng.integers(1, 25, 1 + seed % 3).tolist())
    array = filled(shape, pick(rng, ("u1", ">i2", "f8")), seed=seed)
    x = in_blocks(array, tuple(random_parts(rng, size) for size in shape))
    gpuarr.dask.save(x, path, codec=CODECS[seed % len(CODECS)], chunks=pick(rng, (None, 3)))
    gpuarr.verify(path)
    assert_same(read_with_h5py(path), array)
    assert_nothing_else_beside(path)
    with gpuarr.open(path) as file:
        for _ in range(60):
            key = random_key(rng, shape)
            try:
                expected = array[key]
            except IndexError:
                continue
            assert_same(np.asarray(file["data"][key]), np.asarray(expected), repr(key))


@pytest.mark.parametrize("shape", [(0,), (0, 4), (4, 0)])
def test_an_empty_array_needs_no_shards(tmp_path, shape):
    path, array = tmp_path / "a.h5", np.zeros(shape, "f4")
    gpuarr.dask.save(da.from_array(array, 2), path)
    gpuarr.verify(path)
    assert os.listdir(tmp_path) == ["a.h5"]
    for loaded in (gpuarr.load(path), gpuarr.dask.load(path).compute(), read_with_h5py(path)):
        assert_same(loaded, array)


def test_a_volume_reports_the_boxes_that_its_shards_have(tmp_path):
    volume, path = np.zeros((128, 256, 256), "f4"), tmp_path / "x.h5"
    gpuarr.dask.save(in_blocks(volume, volume.shape), path)
    with gpuarr.open(path) as whole, gpuarr.open(shard_paths(path)[0]) as shard:
        assert whole["data"].chunks == shard["data"].chunks
        assert whole["data"].chunks[1:] != volume.shape[1:]


def test_reductions_and_masks_are_saved_in_one_pass(tmp_path):
    x, path = da.from_array(ARRAY, (7, 20)), tmp_path / "a.h5"
    gpuarr.dask.save(x.max(), path)
    assert_same(gpuarr.load(path), np.asarray(ARRAY.max()))
    some_rows = x[x[:, 0] > 2**30]
    assert np.isnan(some_rows.shape[0])
    gpuarr.dask.save(some_rows, path)
    assert_same(gpuarr.load(path), ARRAY[ARRAY[:, 0] > 2**30])


def test_options_reach_the_shards_and_details_sum_them_up(tmp_path):
    path, array = tmp_path / "a.h5", np.linspace(0, 1, 600).reshape(30, 20)
    options = {"codec": "zstd", "level": 2, "keep_bits": 5, "chunks": 4}
    report = gpuarr.dask.save(da.from_array(array, (15, 10)), path, attrs={"n": [1]}, **options)
    shards = shard_paths(path)
    shard_bytes = sum(shard.stat().st_size for shard in shards)
    assert report.raw_bytes == array.nbytes
    assert report.stored_bytes == shard_bytes + path.stat().st_size
    assert stored(shards[3]).chunks == (4, 10)
    assert stored(path).details() == {
        "checksums": True,
        "codec": "zstd",
        "level": 2,
        "keep_bits": 5,
        "abs_error": None,
        "stored_bytes": shard_bytes,
        "shards": 4,
        "shard_folder": shards[0].parent.name,
        "recipes": {"general": 16},
    }
    with gpuarr.open(path) as file:
        assert file.attrs == {"n": [1]}
    gpuarr.save(array, tmp_path / "plain.h5", **options)
    assert_same(gpuarr.load(path), gpuarr.load(tmp_path / "plain.h5"))


@pytest.mark.parametrize("name", ["100%b %d.h5", "größe 数据.h5", "é" * 125 + ".h5", "a\udcff.h5"])
def test_the_folder_can_move_whatever_the_names(tmp_path, monkeypatch, name):
    (tmp_path / "50% ü").mkdir()
    monkeypatch.chdir(tmp_path / "50% ü")
    gpuarr.dask.save(da.from_array(ARRAY, 16), name)
    monkeypatch.chdir(tmp_path)
    os.rename("50% ü", "%s ñ")
    assert_same(read_with_h5py(f"%s ñ/{name}"), ARRAY)
    assert_same(gpuarr.load(f"%s ñ/{name}"), ARRAY)


def test_a_link_stays_a_link_and_the_shards_go_beside_its_target(tmp_path):
    (tmp_path / "disk").mkdir()
    link, target = tmp_path / "link.h5", tmp_path / "disk" / "a.h5"
    link.symlink_to(target)
    for array in (OTHER, ARRAY):
        gpuarr.dask.save(da.from_array(array, 16), link)
    assert link.is_symlink()
    assert_nothing_else_beside(target)
    assert_same(gpuarr.load(link), ARRAY)
    assert_same(read_with_h5py(link), ARRAY)


def test_replacing_removes_only_the_shards_that_the_old_file_listed(tmp_path):
    path, neighbour = tmp_path / "a.h5", tmp_path / "b.h5"
    for target in (path, neighbour):
        gpuarr.dask.save(da.from_array(OTHER, 5), target)
    old_folder = shard_paths(path)[0].parent
    (old_folder / "notes.txt").write_text("mine")
    unlisted = shutil.copytree(old_folder, tmp_path / f"a.h5.shards-{'0' * 16}")
    gpuarr.dask.save(da.from_array(ARRAY, 16), path)
    assert os.listdir(old_folder) == ["notes.txt"]
    assert len(os.listdir(unlisted)) == 5
    assert_same(gpuarr.load(neighbour), OTHER)
    assert_same(gpuarr.load(path), ARRAY)


@pytest.mark.parametrize("order", [("a.h5", "copy.h5"), ("copy.h5", "a.h5")])
def test_shards_stay_while_a_copy_of_the_file_lists_them(tmp_path, order):
    gpuarr.dask.save(da.from_array(OTHER, 5), tmp_path / "a.h5")
    shutil.copy(tmp_path / "a.h5", tmp_path / "copy.h5")
    old_folder = shard_paths(tmp_path / "a.h5")[0].parent
    gpuarr.dask.save(da.from_array(ARRAY, 16), tmp_path / order[0])
    assert_same(gpuarr.load(tmp_path / order[1]), OTHER)
    gpuarr.dask.save(da.from_array(ARRAY, 16), tmp_path / order[1])
    assert not old_folder.exists()


@pytest.mark.parametrize("content", [b"", b"not HDF5", None])
def test_any_file_can_be_replaced_and_stays_as_private(tmp_path, content):
    path = tmp_path / "a.h5"
    gpuarr.save(OTHER, path) if content is None else path.write_bytes(content)
    path.chmod(0o600)
    gpuarr.dask.save(da.from_array(ARRAY, 16), path)
    assert_same(gpuarr.load(path), ARRAY)
    assert stat.S_IMODE(shard_paths(path)[0].parent.stat().st_mode) == 0o700


@pytest.mark.parametrize("save", [gpuarr.save, gpuarr.dask.save])
def test_an_array_can_be_saved_over_the_file_that_it_comes_from(tmp_path, save):
    path = tmp_path / "a.h5"
    save(ARRAY if save is gpuarr.save else da.from_array(ARRAY, 16), path)
    old = gpuarr.dask.load(path, chunks=10)
    gpuarr.dask.save(old.T[::-1], path)
    assert_same(gpuarr.dask.load(path).compute(), ARRAY.T[::-1])
    assert_nothing_else_beside(path)
    with pytest.raises(gpuarr.GpuarrError, match="was replaced"):
        pickle.loads(pickle.dumps(old)).compute()


def fail_on_the_last_block(error):
    def step(block, block_id=None):
        if block_id == (1, 1):
            raise error
        return block

    return da.from_array(ARRAY, 16).map_blocks(step, meta=ARRAY[:0, :0])


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (fail_on_the_last_block(RuntimeError("no luck")), RuntimeError, "no luck"),
        (fail_on_the_last_block(KeyboardInterrupt("stop")), KeyboardInterrupt, "stop"),
        (da.ones(6, chunks=3).map_blocks(np.float32, dtype="f8"), ValueError, "claims float64"),
        (da.ones(6, chunks=3).map_blocks(lambda b: b[1:]), ValueError, "correct chunks="),
        (da.ones(6, chunks=3).map_blocks(np.diag, meta=np.ones(0)), ValueError, "new_axis="),
        (da.ma.masked_less(da.ones(6, chunks=3), 2), TypeError, "not a plain array"),
    ],
)
def test_a_failed_save_leaves_the_earlier_array_and_nothing_else(tmp_path, x, error, words):
    path = tmp_path / "a.h5"
    gpuarr.dask.save(da.from_array(OTHER, 5), path)
    with pytest.raises(error, match=words):
        gpuarr.dask.save(x, path)
    assert_same(gpuarr.load(path), OTHER)
    assert_nothing_else_beside(path)


@pytest.mark.parametrize("call", ["fsync", "replace", "pwrite"])
def test_a_system_call_failing_at_any_point_leaves_one_whole_array(tmp_path, monkeypatch, call):
    real, x, outcomes = getattr(os, call), da.from_array(ARRAY, (16, 20)), []
    for nth in itertools.count():
        path, calls = tmp_path / str(nth) / "a.h5", itertools.count()
        path.parent.mkdir()
        gpuarr.dask.save(da.from_array(OTHER), path)

        def failing(*arguments, nth=nth, calls=calls):
            if next(calls) == nth:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                gpuarr.dask.save(x, path, sync=call == "fsync")
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        loaded = gpuarr.load(path)
        outcomes.append(loaded.shape == ARRAY.shape)
        assert_same(loaded, ARRAY if outcomes[-1] else OTHER)
        if not outcomes[-1]:
            assert_nothing_else_beside(path)
    # Only the very last flush comes after the commit.
    assert len(outcomes) >= 3 and not any(outcomes[:-1]) and outcomes[-1] == (call == "fsync")


@pytest.mark.parametrize("earlier_file", ["none", "before", "meanwhile"])
def test_shards_are_flushed_before_they_replace_anything(tmp_path, monkeypatch, earlier_file):
    path, flushed, real = tmp_path / "a.h5", [], os.fsync
    if earlier_file == "before":
        path.write_text("precious")

    def step(block):
        if earlier_file == "meanwhile":
            path.write_text("precious")
        return block

    def fsync(descriptor):
        if not path.exists() or path.read_bytes() == b"precious":
            flushed.append(os.fstat(descriptor).st_ino)
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    gpuarr.dask.save(da.from_array(ARRAY, 16).map_blocks(step, meta=ARRAY[:0, :0]), path)
    everything = {item.stat().st_ino for item in (tmp_path, *tmp_path.rglob("*"))}
    assert set(flushed) == (set() if earlier_file == "none" else everything)


def test_tasks_that_run_again_do_no_harm(tmp_path):
    path, graphs = tmp_path / "a.h5", []
    x = da.zeros((4, 4), chunks=2).map_blocks(lambda block: np.random.random(block.shape))

    def twice(graph, keys, **options):
        graphs.append((graph, keys))
        results = dask.get(graph, keys)
        dask.get(graph, keys)
        return results

    with dask.config.set(scheduler=twice):
        gpuarr.dask.save(x, path)
    assert_nothing_else_beside(path)
    saved = gpuarr.load(path)
    dask.get(*graphs[0])  # stragglers, after the commit
    assert_same(gpuarr.load(path), saved)

    shutil.rmtree(shard_paths(path)[0].parent)
    with pytest.raises(FileNotFoundError, match="must share the file system"):
        dask.get(*graphs[0])
    assert os.listdir(tmp_path) == ["a.h5"]


def test_a_shard_that_the_client_cannot_see_stops_the_commit(tmp_path):
    def losing_one(graph, keys, **options):
        results = dask.get(graph, keys)
        next(tmp_path.glob("*/*.h5")).unlink()
        return results

    with dask.config.set(scheduler=losing_one), pytest.raises(OSError, match="must share"):
        gpuarr.dask.save(da.from_array(ARRAY, 16), tmp_path / "a.h5")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("a.b2nd", {}, ValueError, "only HDF5"),
        ("a.zarr", {}, ValueError, "promises a format"),
        ("missing/a.h5", {}, FileNotFoundError, "a.h5"),
        ("", {}, IsADirectoryError, "folder"),
        ("a.h5", {"codec": "zip"}, ValueError, "codec must be"),
        ("a.h5", {"chunks": (1, 2, 3)}, ValueError, "3 axes"),
        ("a.h5", {"keep_bits": 3}, ValueError, "drop keep_bits="),
        ("a.h5", {"attrs": {"x": object()}}, TypeError, "not JSON"),
        ("a.h5", {"threads": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_arguments_are_refused_before_any_task_runs(tmp_path, name, options, error, words):
    with dask.config.set(scheduler=pytest.fail), pytest.raises(error, match=words):
        gpuarr.dask.save(da.from_array(ARRAY, 16), tmp_path / name, **options)
    assert not os.listdir(tmp_path)


def test_what_cannot_be_saved_is_refused_before_any_task_runs(tmp_path):
    path = tmp_path / "a.h5"
    gpuarr.save(OTHER, path)
    with dask.config.set(scheduler=pytest.fail):
        with pytest.raises(TypeError, match=r"gpuarr\.save takes"):
            gpuarr.dask.save(ARRAY, path)
        with pytest.raises(TypeError, match="never pickles"):
            gpuarr.dask.save(da.from_array(ARRAY.astype(object), 16), path)
        held = LocalFile.for_reading(str(path))
        locks.lock(held, exclusive=True)
        with pytest.raises(BlockingIOError, match="has this file open"):
            gpuarr.dask.save(da.from_array(ARRAY, 16), path)
    assert os.listdir(tmp_path) == ["a.h5"]


@pytest.mark.schedule("lazy")
def test_the_gpu_engine_compresses_each_block_where_it_lies(tmp_path, cupy, sim):
    path, array = tmp_path / "a.h5", filled((64, 4096), "f4", "sparse")
    x = da.from_array(array, (32, -1)).map_blocks(cupy.asarray, meta=cupy.empty((0, 0), "f4"))
    gpuarr.save(cupy.asarray(array[:1]), path, engine="gpu")  # runs the self-test
    sim.clear()
    gpuarr.dask.save(x, path, engine="gpu")
    assert sim.counters.device_to_host < array.nbytes / 2
    assert_same(gpuarr.dask.load(path, "cuda", engine="gpu").compute(), array)
    gpuarr.dask.save(x.rechunk((40, 3000)), path)
    sim.clear()
    loaded = gpuarr.load(path, 0, engine="gpu")
    assert sim.counters.host_to_device < array.nbytes / 2
    assert_same(loaded, array)
    with pytest.raises(gpuarr.DeviceError, match='device="cuda"'):
        gpuarr.dask.load(path, engine="gpu")


def test_dask_is_imported_only_when_used_and_its_absence_is_explained():
    printed = run_python("""
        import sys
        import gpuarr
        print(callable(gpuarr.dask.save), "dask" in sys.modules)
        sys.modules["dask"] = None
        for call in (lambda: gpuarr.dask.load("a.h5"), lambda: gpuarr.dask.save(None, "a.h5")):
            try:
                call()
            except ImportError as error:
                print("Install gpuarr's dask extra" in str(error))
    """)
    assert printed.split() == ["True", "False", "True", "True"]


def test_dims_and_abs_error_apply_to_the_whole(tmp_path):
    path, array = tmp_path / "a.h5", np.linspace(0, 1, 600).reshape(30, 20)
    gpuarr.dask.save(da.from_array(array, 10), path, dims=("y", "x"), abs_error=1e-3)
    with gpuarr.open(path, device="cpu") as file:
        assert file["data"].dims == ("y", "x")
        assert 0 < abs(file["data"][:] - array).max() <= 1e-3
    with h5py.File(path) as file:
        assert file["data"].dims[0][0].name == "/y"
    with pytest.raises(ValueError, match="drop abs_error="):
        gpuarr.dask.save(da.arange(5), path, abs_error=1e-3)
