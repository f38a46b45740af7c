"""Dask's blocks are computed once, written as they come, and read back by workers."""

import collections
import signal
import time
import weakref

import numpy as np
import pytest

import gpuarr
from gpuarr.api import dask_blocks
from gpuarr.layout.grid import plan_chunks
from tests.labelled.samples import assert_whole, random_dataset, weather, xr

dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")

VALUES = np.arange(60 * 50, dtype="f8").reshape(60, 50)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(dask_blocks, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(dask_blocks, "_BATCH_BYTES", 2000)


class Source:
    """Counts how often each block is made, and how many are alive at once."""

    def __init__(self):
        self.made, self.alive, self.most_alive = collections.Counter(), [], 0

    def array(self, chunks):
        def make(block, block_id=None):
            block = block.copy()
            self.made[block_id] += 1
            self.alive.append(weakref.ref(block))
            self.most_alive = max(self.most_alive, sum(r() is not None for r in self.alive))
            return block

        blocks = da.from_array(VALUES, chunks)
        made = blocks.map_blocks(make, meta=VALUES[:0, :0], name=f"source-{id(self)}")
        return xr.DataArray(made, dims=("y", "x"))


@pytest.mark.parametrize("seed", range(100, 106))
def test_seeded(seed, path):
    dataset = random_dataset(seed)
    gpuarr.save(dataset.chunk(2), path)
    with xr.open_dataset(path, engine="gpuarr", chunks={}) as found:
        assert_whole(found.compute(), dataset)


@pytest.mark.parametrize(
    ("blocks", "options"),
    [
        ((20, 25), {}),
        (((7, 0, 30, 23), (49, 1)), {}),
        ((60, 3), {"chunks": 4}),
        ((20, 25), {"wait": False}),
    ],
)
def test_what_variables_share_is_computed_once(path, blocks, options):
    def derived(x):
        return xr.Dataset({"x2": x * 2, "same": x * 2, "anomaly": x - x.sum(), "total": x.sum()})

    source = Source()
    saved = gpuarr.save(derived(source.array(blocks)), path, **options)
    assert set(source.made.values()) == {1}
    assert saved.result() if "wait" in options else saved
    expected = derived(xr.DataArray(VALUES, dims=("y", "x")))
    assert_whole(xr.load_dataset(path, engine="gpuarr"), expected)


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
@pytest.mark.parametrize("blocks", [(3, 50), (60, 2), ((3, 4) * 8 + (4,), 25)])
def test_few_blocks_are_alive_at_once(path, blocks, scheduler):
    source = Source()
    with dask.config.set(scheduler=scheduler, num_workers=2):
        gpuarr.save(source.array(blocks), path)
    assert source.most_alive <= 10 and len(source.made) >= 20
    np.testing.assert_array_equal(gpuarr.load(path, "cpu"), VALUES)


@pytest.mark.parametrize(
    "blocks", [(37, 512, 512), (101, 203, 197), ((365, 366, 293), 512, 512), (1024, 64, 64)]
)
def test_default_chunks_do_not_span_large_blocks(blocks, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(dask_blocks, "is_volume", lambda *_: False)
    array = da.empty((1024, 512, 512), chunks=blocks, dtype="f4")
    chunks = dask_blocks.chunks_for(array, lambda shape: plan_chunks(shape, 4, 4 << 20)[0])
    assert 64 << 10 <= 4 * np.prod(chunks) <= 32 << 20
    for lengths, extent in zip(array.chunks, chunks, strict=True):
        assert not any(length % extent for length in lengths[:-1])


@pytest.mark.parametrize("blocks", [(192, 384, 384), (1, 384, 384), (384, 32, 32), (96, 96, 96)])
def test_a_volume_is_cut_into_boxes(path, blocks, monkeypatch):
    def stop(arrays, specs, *_):
        raise LookupError(*specs[0].chunks)

    monkeypatch.undo()
    monkeypatch.setattr(dask_blocks, "write_blocks", stop)
    with pytest.raises(LookupError) as caught:
        gpuarr.save(xr.DataArray(da.zeros((384, 384, 384), "u1", chunks=blocks)), path)
    assert max(caught.value.args) < 384 // 4 and np.prod(caught.value.args) >= 32 << 10


def test_a_background_save_with_no_room_for_a_copy(path, monkeypatch):
    monkeypatch.setattr("gpuarr.devices.host.fits", lambda size: False)
    source = Source()
    with pytest.warns(RuntimeWarning, match="no room"):
        gpuarr.save(source.array(20), path, wait=False).result()
    assert set(source.made.values()) == {1}
    monkeypatch.undo()
    np.testing.assert_array_equal(gpuarr.load(path, "cpu"), VALUES)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda block: block[1:], "correct dtype= or chunks="),
        (lambda block: block * 1j, "correct dtype= or chunks="),
        (np.ma.masked_array, "MaskedArray"),
        (lambda block: int("no number"), "no number"),
    ],
)
def test_a_bad_block_leaves_the_old_file(path, step, error):
    gpuarr.save(VALUES, path)
    bad = da.from_array(VALUES, 20).map_blocks(step, meta=VALUES[:0, :0])
    with pytest.raises((TypeError, ValueError), match=error):
        gpuarr.save(xr.DataArray(bad), path)
    assert [each.name for each in path.parent.iterdir()] == ["a.h5"]
    np.testing.assert_array_equal(gpuarr.load(path, "cpu"), VALUES)


def test_blocks_on_a_gpu(cupy, path):
    blocks = da.from_array(VALUES, (30, 25)).map_blocks(cupy.asarray, meta=cupy.empty((0, 0)))
    with dask.config.set(scheduler="synchronous"):
        gpuarr.save(xr.DataArray(blocks), path, engine="gpu")
    np.testing.assert_array_equal(gpuarr.load(path, "cpu"), VALUES)


def test_ctrl_c_stops_the_computation(path):
    def interrupt(block):
        signal.raise_signal(signal.SIGINT)
        return block

    source = Source()
    tiny = source.array((1, 2)).data.map_blocks(interrupt, meta=VALUES[:0, :0])
    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        gpuarr.save(xr.DataArray(tiny[:20, :2]), path, chunks=1)
    assert len(source.made) == 1 and not list(path.parent.iterdir())


def test_a_cache_of_results_serves_a_second_save(path):
    kept, task_spec = {}, pytest.importorskip("dask.task_spec")

    def start(graph):
        graph.update({key: kept[key] for key in kept.keys() & graph.keys()})

    def keep(key, result, *_):
        kept[key] = task_spec.DataNode(key, result)

    array = xr.DataArray(da.from_array(VALUES, 20) + 1)
    with dask.callbacks.Callback(start=start, posttask=keep):
        gpuarr.save(array, path)
        gpuarr.save(array, path)
    np.testing.assert_array_equal(gpuarr.load(path, "cpu"), VALUES + 1)


@pytest.fixture
def cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "n_workers": 1, "protocol": "tcp", "host": "127.0.0.1"}
    options |= {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options["local_directory"] = str(tmp_path)
    with distributed.Client(threads_per_worker=1, **options) as client:
        yield client


def test_a_cluster_reads_the_file_and_computes_for_a_save(path, cluster):
    gpuarr.save(weather(), path, chunks={"time": 1})
    with xr.open_dataset(path, engine="gpuarr", chunks={}) as data:
        assert data["t"].chunks == ((1, 1, 1, 1), (2,), (3,))
        kept = data["t"].persist()
        gpuarr.save(data.assign(t=kept, again=kept), path.with_name("b.h5"))
        xr.testing.assert_identical(kept.compute(), weather()["t"])
    found = xr.load_dataset(path.with_name("b.h5"), engine="gpuarr")
    assert_whole(found, weather().assign(again=weather()["t"]))


def test_workers_wait_for_a_slow_disk(path, cluster, monkeypatch):
    (worker,), held, write_all = cluster.cluster.workers.values(), [], dask_blocks.write_all

    def slowly(*arguments):
        time.sleep(0.04)
        held.append(sum("gpuarr-save" in str(key) for key in list(worker.data)))
        write_all(*arguments)

    monkeypatch.setattr(dask_blocks, "_BATCH_BYTES", 0)
    monkeypatch.setattr(dask_blocks, "write_all", slowly)
    gpuarr.save(xr.DataArray(da.from_array(VALUES, (2, 50)) + 1), path)
    assert len(held) > 30 and max(held) <= 10
    np.testing.assert_array_equal(gpuarr.load(path, "cpu"), VALUES + 1)


def test_a_failed_save_frees_the_cluster_for_one_inside_a_task(path, cluster):
    short = da.from_array(VALUES, 5).map_blocks(lambda block: block[1:], meta=VALUES[:0, :0])
    with pytest.raises(ValueError, match="correct dtype= or chunks="):
        gpuarr.save(xr.DataArray(short), path)
    cluster.submit(lambda: gpuarr.save(xr.DataArray(VALUES).chunk(30), path)).result(timeout=50)
    np.testing.assert_array_equal(gpuarr.load(path, "cpu"), VALUES)
