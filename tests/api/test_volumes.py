"""A volume is stored in boxes, so a plane along any axis reads little, and all else still works."""

import math
import os
from collections import Counter

import blosc2
import h5py
import hdf5plugin  # noqa: F401  (registers the Blosc2 filter)
import numpy as np
import pytest

import gpuarr
from gpuarr import _native
from gpuarr.api import planning
from gpuarr.changing import edits
from gpuarr.engines.cuda.batches import JOB
from gpuarr.engines.spec import Compression, plan_array
from gpuarr.formats.foreign.zip_member import ZipMember
from gpuarr.formats.hdf5.editing import Hdf5Editor
from gpuarr.layout import grid
from gpuarr.pipeline import call, read
from tests.support.samples import (
    CODECS,
    CONTENTS,
    assert_same,
    block_spans,
    filled,
    flip,
    manifest_of,
    pick,
    random_key,
    random_layout,
)

SHAPE = (41, 37, 50)  # no side is a whole number of boxes
VOLUME = filled(SHAPE, "f4", "few values")


@pytest.fixture
def small_boxes(monkeypatch):
    """A small array is cut up like a large volume, in chunks of a few blocks."""
    for name, value in {"VOLUME_BYTES": 1, "LONG_AXIS": 12, "LEAST_RUN_BYTES": 1}.items():
        monkeypatch.setattr(grid, name, value)
    monkeypatch.setattr(grid, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(call, "_LEAST_JOB_BYTES", 1)


def planned(shape, dtype, encoding="blosc2"):
    return plan_array("x", shape, np.dtype(dtype), encoding, Compression(), None, box_step=1)


def chunks_of(path):
    return tuple(manifest_of(path)["arrays"][0]["chunks"])


def has_boxes(path, shape=SHAPE):
    return all(4 * n < size for n, size in zip(chunks_of(path)[-3:], shape[-3:], strict=True))


def read_with_stock(path):
    if path.suffix == ".b2nd":
        return blosc2.open(str(path), mode="r")[...]
    with h5py.File(path) as file:
        return file["data"][...]


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of reads")
def test_a_plane_along_any_axis_reads_under_a_quarter_of_the_file(path):
    volume = np.random.default_rng(0).integers(0, 4096, (250, 270, 260), "u2")
    gpuarr.save(volume, path, sync=False)
    with gpuarr.open(path) as file:
        for key in (np.s_[130], np.s_[:, 130], np.s_[:, :, 130]):
            before = bytes_read()
            assert_same(file["data"][key], volume[key])
            assert bytes_read() - before < path.stat().st_size / 4


@pytest.mark.parametrize("encoding", ["blosc2", "deflate"])
def test_boxes_are_small_enough_for_any_volume(encoding):
    rng, volumes = np.random.default_rng(0), 0
    for _ in range(1000):
        shape = (3,) * rng.integers(2) + tuple(map(int, 2 ** rng.uniform(6, 14, 3)))
        spec = planned(shape, pick(rng, ("u1", "f2", "f4", "c16", "V3")), encoding)
        if not grid.is_volume(shape, spec.dtype.itemsize):
            assert spec.grid.linear
            continue
        volumes += 1
        assert all(4 * n < size for n, size in zip(spec.chunks[-3:], shape[-3:], strict=True))
        assert spec.grid.layer_count * spec.grid.chunk_bytes <= grid.LAYER_BYTES, spec
        assert encoding == "deflate" or spec.layout.block_bytes <= _native.MAX_STREAM_BYTES
        assert not grid.pads_inside(spec.chunks, spec.blocks)  # which old readers misread
        assert spec.grid.count * spec.grid.chunk_bytes < 1.4 * spec.raw_bytes
    assert volumes > 800


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((100_000, 28, 28), "f4"),
        ((5000, 256, 256), "f4"),
        ((5000, 224, 224, 3), "u1"),
        ((5000, 3, 224, 224), "f4"),
        ((5000, 64, 64, 64), "f4"),
        ((20, 2048, 2048), "u2"),
        ((128, 128, 128), "f4"),
        ((10_000, 10_000), "f4"),
    ],
    ids=str,
)
def test_stacks_of_small_samples_and_small_arrays_keep_whole_rows(shape, dtype):
    assert planned(shape, dtype).grid.linear


@pytest.mark.parametrize("shuffle", [False, True])
def test_pack_keeps_whole_rows(tmp_path, small_boxes, shuffle):
    gpuarr.pack(iter(VOLUME), tmp_path / "a.h5", shuffle=shuffle)
    with gpuarr.open(tmp_path / "a.h5") as file:
        assert (file["data"].shape, file["data"].chunks[1:]) == (SHAPE, SHAPE[1:])


def test_the_writer_checkpoints_and_chosen_chunks_keep_whole_rows(path, small_boxes):
    with gpuarr.Writer(path) as writer:
        writer.append(VOLUME)
    with gpuarr.open(path) as file:
        assert file["data"].chunks[1:] == SHAPE[1:]
    gpuarr.save(VOLUME, path, chunks=1)
    assert not has_boxes(path)
    gpuarr.checkpoint.save({"w": VOLUME}, path.with_suffix(".h5"))
    with h5py.File(path.with_suffix(".h5")) as file:
        assert file["w"].chunks[-1] == SHAPE[-1]


@pytest.mark.parametrize("codec", CODECS)
def test_any_volume_order_and_key(path, small_boxes, codec):
    rng = np.random.default_rng(len(codec))
    for trial in range(4):
        shape = (2,) * (trial % 2) + tuple(map(int, rng.integers(12, 45, 3)))
        (base, view), (out_base, out_view) = (random_layout(rng, shape) for _ in "ab")
        dtype = pick(rng, ("u1", "f2", "f4", "c16"))
        volume = view(filled(base, dtype, pick(rng, CONTENTS), rng))
        gpuarr.save(volume, path, codec=codec, sync=False)
        assert has_boxes(path, shape)
        assert_same(read_with_stock(path), volume)
        assert_same(gpuarr.load(path, out=out_view(filled(out_base, dtype))), volume)
        with gpuarr.open(path) as file:
            for _ in range(10):
                key = random_key(rng, shape)
                try:
                    expected = np.asarray(volume[key])
                except IndexError:
                    continue
                assert_same(np.asarray(file["data"][key]), expected, key)


def test_the_threads_do_not_change_the_stored_size(path, small_boxes):
    sizes = {gpuarr.save(VOLUME, path, threads=n, sync=False).stored_bytes for n in (1, 3, 40)}
    assert max(sizes) - min(sizes) < 64  # the digits of a salt


def test_damage_names_its_rows_and_spares_the_other_boxes(path, small_boxes):
    gpuarr.save(VOLUME, path)
    flip(path, block_spans(path, 1)[0][0] + 5)
    with pytest.raises(gpuarr.CorruptFileError, match="rows 0 to 7"):
        gpuarr.load(path)
    with gpuarr.open(path) as file:
        assert_same(file["data"][:, :, :9], VOLUME[:, :, :9])


def test_a_load_gives_each_job_whole_planes(path, small_boxes, monkeypatch):
    gpuarr.save(VOLUME, path)
    outs, decode = [], _native.decode_batch

    def spy(tasks, stock):
        outs.extend(task[2] for task in tasks)
        decode(tasks, stock)

    monkeypatch.setattr(_native, "decode_batch", spy)
    assert_same(gpuarr.load(path, threads=4), VOLUME)
    assert len(outs) > 4 and all(out.shape[1:] == SHAPE[1:] for out in outs)


def test_batches_and_the_loader_give_its_rows(path, small_boxes):
    gpuarr.save(VOLUME, path)
    with gpuarr.open(path) as file:
        assert_same(np.concatenate(list(file["data"].batches(3))), VOLUME)
    dataset = gpuarr.Dataset(path)
    assert_same(dataset[29]["data"], VOLUME[29])
    rows = [
        np.asarray(batch["data"]) for batch in gpuarr.Loader(dataset, 5, shuffle=True, device="cpu")
    ]
    assert sorted(map(bytes, np.concatenate(rows))) == sorted(map(bytes, VOLUME))


def test_appending_and_editing(tmp_path, small_boxes):
    path, more = tmp_path / "a.h5", filled((19, *SHAPE[1:]), "f4")
    gpuarr.save(VOLUME, path)
    with gpuarr.open(path) as before:
        with gpuarr.Writer(path, "a") as writer:
            writer.append(more)
        assert_same(before["data"][...], VOLUME)  # though its last boxes have moved
    expected = np.concatenate([VOLUME, more])
    with gpuarr.open(path, mode="r+") as file:
        for key in (np.s_[:, :, 7], np.s_[3:50, 5:30, 4:40], np.s_[8:24]):
            file["data"][key] = expected[key] = filled(expected[key].shape, "f4", "ramp")
    assert_same(gpuarr.load(path), expected)
    assert_same(read_with_stock(path), expected)


@pytest.mark.parametrize("abs_error", [None, 0.5])
def test_filling_volumes_by_planes_encodes_each_box_about_once(
    tmp_path, small_boxes, monkeypatch, abs_error
):
    written, write = [], Hdf5Editor.write
    monkeypatch.setattr(Hdf5Editor, "write", lambda *a: written.extend(a[2]) or write(*a))
    monkeypatch.setattr(edits, "_MOST_DIRTY_BYTES", 20 * VOLUME[0].nbytes)
    monkeypatch.setattr(grid, "BLOCK_BYTES", 512)
    volume = np.random.default_rng(0).standard_normal(SHAPE, "f4")
    expected = np.round(volume) if abs_error else volume.copy()
    with gpuarr.open(tmp_path / "a.h5", mode="w") as file:
        arrays = [file.create(name, SHAPE, "f4", abs_error=abs_error) for name in "uvw"]
        for number, plane in enumerate(volume):
            for array in arrays:
                array[number] = plane
        assert (arrays[0][-1] == expected[-1]).all()
        boxes = grid.Grid(SHAPE, arrays[0].chunks, 4).count
    assert has_boxes(tmp_path / "a.h5") and len(written) < 1.5 * 3 * boxes
    assert (gpuarr.load(tmp_path / "a.h5", "cpu", name="w") == expected).all()
    assert (volume != np.round(volume)).all()


class CountedDataset(h5py.Dataset):
    def __init__(self, dataset):
        super().__init__(dataset.id)
        self.decoded = 0

    def read_direct(self, out, box=None, *more):
        self.count(box)
        super().read_direct(out, box, *more)

    def __getitem__(self, box):
        self.count(box)
        return super().__getitem__(box)

    def count(self, box):
        sides = zip(box, self.chunks, strict=True)
        self.decoded += math.prod(-(-side.stop // n) - side.start // n for side, n in sides)


@pytest.mark.parametrize("band_bytes", [planning.BAND_BYTES, 20_000])
@pytest.mark.parametrize("chunks", [(1, 37, 50), (3, 20, 20), (7, 3, 4)], ids=str)
def test_a_source_on_disk_is_decoded_once(tmp_path, small_boxes, monkeypatch, chunks, band_bytes):
    monkeypatch.setattr(planning, "BAND_BYTES", band_bytes)
    with h5py.File(tmp_path / "source.h5", "w") as file:
        source = CountedDataset(file.create_dataset("x", data=VOLUME, chunks=chunks))
        gpuarr.save(source, tmp_path / "a.h5")
    assert source.decoded == grid.Grid(SHAPE, chunks, 4).count
    # Only chunks that are both wide and too deep to gather are kept as they are.
    assert has_boxes(tmp_path / "a.h5") or (chunks, band_bytes) == ((3, 20, 20), 20_000)
    assert_same(gpuarr.load(tmp_path / "a.h5"), VOLUME)


def test_a_compressed_stream_is_read_in_order(tmp_path, small_boxes, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", data=VOLUME)
    offsets, read_into = [], ZipMember.read_into

    def spy(member, offset, out):
        offsets.append(offset)
        read_into(member, offset, out)

    with gpuarr.open(tmp_path / "a.npz") as file:
        array = file["data"]
        monkeypatch.setattr(ZipMember, "read_into", spy)
        gpuarr.save(array, tmp_path / "a.h5")
    assert len(offsets) > 1 and offsets == sorted(offsets) and has_boxes(tmp_path / "a.h5")


@pytest.mark.schedule("lazy")
def test_the_gpu_engine_moves_only_stored_bytes_in_a_few_launches(cupy, sim, path, small_boxes):
    volume = filled(SHAPE, "f4", "sparse")
    on_gpu = cupy.asarray(volume)
    sim.clear()
    stored = gpuarr.save(on_gpu, path, engine="gpu").stored_bytes
    saving = Counter(entry.kind for entry in sim.log if entry.phase == "enqueued")
    assert has_boxes(path) and sim.counters.device_to_host < stored
    assert saving["launch"] <= 2 * (7 + 8)  # a batch's own, and one for each corner
    assert_same(read_with_stock(path), volume)
    sim.clear()
    loaded = gpuarr.load(path, device=0, engine="gpu")
    loading = Counter(entry.kind for entry in sim.log if entry.phase == "enqueued")
    assert sim.counters.host_to_device < stored + 216 * JOB.itemsize
    assert loading["launch"] <= 2 * (4 + 8)
    assert_same(loaded, volume)


@pytest.mark.schedule("lazy")
def test_any_box_and_order_on_the_gpu_engine(cupy, tmp_path, small_boxes, monkeypatch):
    rng, path = np.random.default_rng(0), tmp_path / "a.h5"
    monkeypatch.setattr(grid, "BOX_PARTS", 3)  # the simulator takes its time over each chunk
    for trial in range(6):
        shape = (2,) * (trial % 2) + tuple(map(int, rng.integers(12, 18, 3)))
        volume = filled(shape, pick(rng, ("u1", "f4")), "few values", rng)
        source = (volume, cupy.asarray(volume), cupy.asarray(volume.T.copy()).T)[trial % 3]
        gpuarr.save(source, path, engine="gpu", codec="none")
        assert_same(gpuarr.load(path, device="cpu"), volume)
        key = tuple(
            slice(rng.integers(size // 2), rng.integers(size // 2, size) + 1) for size in shape
        )
        out = cupy.zeros(volume[key].shape, volume.dtype, order="CF"[trial // 3])
        with gpuarr.open(path) as file, monkeypatch.context() as patch:
            patch.setattr(read, "_Decode", None)  # so nothing is left to the CPU
            file["data"].read(key, out=out, engine="gpu")
        assert_same(out, volume[key], key)
