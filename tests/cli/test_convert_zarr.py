"""`gpuarr convert` to and from Zarr, with zarr-python and xarray as the judges."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest

import gpuarr
from gpuarr.api import to_zarr
from gpuarr.pipeline import call
from gpuarr.storage import folders, leftovers
from tests.support import cli_runner
from tests.support.samples import assert_same

zarr = pytest.importorskip("zarr")
run = cli_runner.run
pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr V3 specification|Consolidated metadata)")

X = np.random.default_rng(0).random((37, 21), np.float32)


@pytest.fixture
def small_chunks(small_grid, monkeypatch):
    monkeypatch.setattr(to_zarr, "CHUNK_BYTES", 500)


@pytest.mark.parametrize("codec", ["auto", "zstd", "lz4", "gzip", "none"])
def test_one_array_is_a_zarr_array(run, small_chunks, codec):
    gpuarr.save(X, "a.h5", dims=("y", None), chunks=(10, 8), attrs={"units": "µm"})
    assert run(f"convert a.h5 a.zarr/ --codec {codec}").status == 0
    array = zarr.open_array("a.zarr", zarr_format=3)
    assert_same(array[...], X)
    assert array.nchunks > 4 and array.metadata.dimension_names == ("y", None)
    assert dict(array.attrs) == {"units": "µm"}
    assert run("convert a.zarr/ b.h5").status == 0
    assert_same(gpuarr.load("b.h5", "cpu"), X)
    back = gpuarr.open("b.h5")["data"]
    assert (back.dims, back.attrs) == (("y", None), {"units": "µm"})


def test_every_dtype_and_shape_keeps_its_values(run, small_chunks):
    arrays = {f"as/{dtype}": (X * 99).astype(dtype) for dtype in ("?", "u1", "f2", "c16", "M8[ms]")}
    arrays |= {
        "zeros": np.array([-0.0, -0.0]),
        "nan": np.array([0x7FC00001], "u4").view("f4"),
        "scalar": np.array(2.5),
        "time": np.array(5, "m8[s]"),
        "none": np.ones((0, 3), "i2"),
        "é/text": np.array([["a", "été"]]),
        "bytes": np.array([b"a", b"bc"]),
    }
    swapped = {"big": X.astype(">f4"), "record": np.array([(1.5, 2)], np.dtype(">f4,u1", True))}
    rows = {"words": ["", "é", "a\0", *map(str, range(600))], "blobs": [b"", b"\xff\0"]}
    gpuarr.save(arrays | swapped | rows, "a.h5", attrs={"n": [1, None], "as/k": 1, "train/k": 2})
    assert run("convert a.h5 a.zarr").status == 0
    assert run("convert a.zarr b.h5").status == 0
    group, back = zarr.open_group("a.zarr"), gpuarr.load("b.h5", "cpu")
    assert set(back) == {*arrays, *swapped, *rows}
    for name, values in arrays.items():
        assert_same(np.asarray(group[name][...]), values)
        assert_same(back[name], values)
    for name, values in swapped.items():
        assert group[name][...].tolist() == back[name].tolist() == values.tolist()
    for name, values in rows.items():
        assert group[name][...].tolist() == back[name] == values
    assert dict(group.attrs) == {"n": [1, None], "train/k": 2}
    assert dict(group["as"].attrs) == {"k": 1}
    assert gpuarr.open("b.h5").attrs == gpuarr.open("a.h5").attrs


def test_a_volumes_boxes_stay_boxes(run):
    gpuarr.save(np.broadcast_to(np.float32(1), (256, 256, 256)), "a.h5")
    assert run("convert a.h5 a.zarr").status == 0
    assert max(zarr.open_array("a.zarr").chunks) < 256 / 4


def test_a_name_is_never_lost_to_the_root(run):
    with h5py.File("one.h5", "w") as file:
        file["depth"] = X
    gpuarr.save(X, "lone.h5")
    assert run("convert one.h5 one.zarr").status == 0
    assert run("convert lone.h5 lone.zarr --name data").status == 0
    assert list(zarr.open_group("one.zarr")) == ["depth"]
    assert list(zarr.open_group("lone.zarr")) == ["data"]


@pytest.mark.parametrize("version", [2, 3])
def test_xarrays_store_comes_back_identical(run, version):
    xarray = pytest.importorskip("xarray")
    holes = np.where(X[:3] > 0.8, np.nan, X[:3].round(2))
    dataset = xarray.Dataset(
        {
            "t": (("time", "x"), holes, {"units": "K", "range": [0, 1]}),
            "marked": (("time", "x"), holes),
            "packed": (("time", "x"), holes),
            "flag": ("time", [True, False, True]),
            "height": 2.0,
        },
        {
            "time": np.array(["2020-01-01", "2020-01-02T06", "NaT"], "M8[ns]"),
            "lon": ("x", np.arange(21.0)),
            "station": ("time", np.array(["a", "bé", ""], object)),
        },
        {"title": "sea"},
    )
    encoding = {
        "marked": {"_FillValue": -999.5},
        "packed": {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1},
    }
    dataset.to_zarr("a.zarr", zarr_format=version, encoding=encoding)
    assert run("convert a.zarr a.h5").status == 0
    with gpuarr.open("a.h5") as file:
        assert (file["t"].dims, file["t"].attrs["units"]) == (("time", "x"), "K")
        assert file["marked"].attrs["_FillValue"] == -999.5
    assert run("convert a.h5 b.zarr").status == 0
    back = xarray.open_zarr("b.zarr", consolidated=False, chunks=None)
    xarray.testing.assert_identical(back, xarray.open_zarr("a.zarr", chunks=None))
    assert back["marked"].isnull().sum() == np.isnan(holes).sum() > 0


def test_shards_missing_chunks_and_stale_consolidated_metadata(run):
    group = zarr.open_group("a.zarr", mode="w")
    array = group.create_array("x", shape=X.shape, dtype="f4", chunks=(5, 7), shards=(10, 21))
    array[:15] = X[:15]
    group.create_group("empty", attributes={"k": 1})
    zarr.consolidate_metadata("a.zarr")
    group.create_array("late", shape=(3,), dtype="i1", fill_value=7)
    os.symlink("..", "a.zarr/empty/loop")
    os.mkdir("a.zarr/.git")
    assert run("convert a.zarr a.npz --drop-attrs").status == 0
    assert_same(np.load("a.npz")["x"], array[...])
    assert np.load("a.npz")["late"].tolist() == [7, 7, 7]
    assert run("convert a.zarr a.h5").status == 0
    assert gpuarr.open("a.h5").attrs == {"empty/k": 1}


@pytest.mark.parametrize("output", ["b.h5", "b.zarr"])
def test_a_chunk_of_text_is_not_decoded_for_every_few_rows(run, monkeypatch, output):
    words = np.array([f"cell-{n}" for n in range(5000)], object)
    zarr.create_array("a.zarr", shape=(5000,), chunks=(3000,), dtype=str)[...] = words
    reads, real = [], zarr.Array.__getitem__
    with monkeypatch.context() as patch:
        patch.setattr(zarr.Array, "__getitem__", lambda a, box: reads.append(box) or real(a, box))
        assert run(f"convert a.zarr {output}").status == 0
    assert len(reads) <= 6
    found = gpuarr.load(output) if output == "b.h5" else zarr.open_array(output)[...]
    assert list(found) == list(words)


def test_sparse_matrices_have_anndatas_layout(run):
    sparse, io = pytest.importorskip("scipy.sparse"), pytest.importorskip("anndata.io")
    matrix = sparse.csc_array(X * (X > 0.9))
    gpuarr.save(matrix, "a.h5", dims=("cell", "gene"))
    assert run("convert a.h5 a.zarr").failed_with("--drop-attrs")
    assert run("convert a.h5 a.zarr --drop-attrs").status == 0
    assert_same(io.read_elem(zarr.open_group("a.zarr")["data"]).toarray(), matrix.toarray())
    zarr.open_group("a.zarr")["data"].attrs["units"] = "counts"
    assert run("convert a.zarr b.h5").status == 0
    with gpuarr.open("b.h5") as file:
        assert (file.attrs, file["data"].attrs) == ({}, {"units": "counts"})
        assert_same(file["data"][:].toarray(), matrix.toarray())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", np.ones(2, ml_dtypes.bfloat16)),
        ("x", np.ones(2, [("a", ml_dtypes.float8_e5m2)])),
        ("x", np.ones(2, [("a", "f4", (2,))])),
        ("x", np.ones(2, np.longdouble)),
        ("x", [np.ones(1), np.ones(2)]),
        *((name, X) for name in ("../x", "a/zarr.json", "__x", "a\\b", "é" * 128)),
    ],
)
def test_what_zarr_cannot_hold_is_refused_before_writing(run, monkeypatch, name, value):
    gpuarr.save({"fine": X, name: value}, "a.h5")
    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", None)
        assert run("convert a.h5 a.zarr").failed_with("cannot hold")
    assert run("convert a.h5 a.zarr --name fine").status == 0


def test_other_refusals(run, monkeypatch):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=X).attrs["z"] = 1j
    assert run("convert a.h5 a.zarr").failed_with("--drop-attrs")
    assert run("convert a.h5 a.zarr --drop-attrs --abs-error 1").failed_with("drop --abs-error")
    assert run("convert a.h5 none/a.zarr --drop-attrs").failed_with("none/a.zarr: No such")
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert run("convert a.h5 a.zarr --drop-attrs").failed_with("zarr extra")
    assert os.listdir() == ["a.h5"]


def test_a_store_at_a_url_is_refused_before_any_request(run):
    pytest.importorskip("obstore")
    gpuarr.save(X, "a.h5")
    for line in ("a.h5 http://127.0.0.1:9/a.zarr", "http://127.0.0.1:9/a.zarr b.h5"):
        assert run(f"convert {line}").failed_with("local folders")


def test_damage_is_reported(run):
    gpuarr.save({"x": X, "y": X}, "a.h5")
    assert run("convert a.h5 a.zarr --codec none").status == 0
    data = bytearray(Path("a.zarr/x/c/0/0").read_bytes())
    data[100] ^= 1
    Path("a.zarr/x/c/0/0").write_bytes(data)
    assert run("convert a.zarr b.h5").failed_with("damaged in 'x'")
    Path("a.zarr/x/zarr.json").write_text("{")
    assert run("convert a.zarr b.h5").failed_with("metadata is damaged")
    os.remove("a.zarr/x/zarr.json")
    assert run("convert a.zarr b.h5").failed_with("'x' in a.zarr has no Zarr metadata")
    assert run("convert a.zarr b.h5 --name y").status == 0


def test_a_pickled_chunk_is_never_read(run):
    zarr.create_array("a.zarr", shape=(2,), dtype=str, zarr_format=2, compressors=None)
    metadata = json.loads(Path("a.zarr/.zarray").read_text())
    Path("a.zarr/.zarray").write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
    assert run("convert a.zarr a.h5").failed_with("is pickled")


@pytest.fixture
def old_store(run):
    gpuarr.save({"new": X}, "a.h5")
    zarr.open_group("a.zarr", mode="w").create_array("old", data=X, chunks=(20, 20))


def assert_only(name):
    assert sorted(os.listdir()) == ["a.h5", "a.zarr"]
    assert list(zarr.open_group("a.zarr")) == [name]
    assert_same(zarr.open_group("a.zarr")[name][...], X)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_force_replaces_a_store(run, old_store, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange", lambda *names: False)
    assert run("convert a.h5 a.zarr").failed_with("--force")
    os.chmod("a.zarr", 0o750)
    assert run("convert a.zarr a.zarr --force --codec gzip").status == 0
    assert_only("old")
    assert run("convert a.h5 a.zarr --force").status == 0
    assert_only("new")
    assert os.stat("a.zarr").st_mode & 0o777 == 0o750


def test_force_deletes_nothing_but_a_store(run, old_store, monkeypatch):
    Path("notes.zarr").mkdir()
    inside = ("a.zarr/old/notes.txt", "a.zarr/2024", "a.zarr/logs/1.5")
    for path in map(Path, ("file.zarr", *inside, "notes.zarr/1")):
        path.parent.mkdir(exist_ok=True)
        path.write_text("precious")
        assert run(f"convert a.h5 {path.parts[0]} --force").failed_with("move")
        assert path.read_text() == "precious"
        if path.parts[0] == "a.zarr":
            path.unlink()

    def fill_it_meanwhile(folder):
        shutil.copytree("notes.zarr", "late.zarr")

    monkeypatch.setattr(folders, "_flush", fill_it_meanwhile)
    assert run("convert a.h5 late.zarr --force").failed_with("not a Zarr store")
    assert os.listdir("late.zarr") == ["1"]


def test_links_lead_to_the_store_but_never_out_of_it(run, old_store):
    shutil.copytree("a.zarr", "other.zarr")
    os.symlink("../other.zarr", "a.zarr/other")
    os.symlink("a.zarr", "latest.zarr")
    assert run("convert a.h5 latest.zarr --force").failed_with("also holds 'other'")
    os.remove("a.zarr/other")
    assert run("convert a.h5 latest.zarr --force").status == 0
    assert os.readlink("latest.zarr") == "a.zarr" and list(zarr.open_group("a.zarr")) == ["new"]
    assert_same(zarr.open_array("other.zarr/old")[...], X)


@pytest.mark.parametrize("separator", [".", "/"])
@pytest.mark.parametrize(("version", "encoding"), [(2, "v2"), (3, "v2"), (3, "default")])
def test_force_knows_every_kind_of_chunk_key(run, version, encoding, separator):
    keys = {"name": encoding, "separator": separator}
    group = zarr.open_group("a.zarr", mode="w", zarr_format=version)
    for name, values in (("g/x", X), ("scalar", np.array(1))):
        group.create_array(name, data=values, chunk_key_encoding=keys)
    assert run("convert a.zarr a.zarr --force").status == 0
    assert_same(zarr.open_array("a.zarr/g/x", zarr_format=3)[...], X)


def test_the_input_is_never_deleted_as_part_of_the_output(run, old_store):
    assert run("convert a.zarr/old a.zarr --force").failed_with("is inside a.zarr")
    assert_only("old")
    assert run("convert a.zarr a.zarr/copy.zarr").status == 0
    assert list(zarr.open_group("a.zarr/copy.zarr")) == ["old"]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["_copy", "_flush", "_exchange"])
def test_a_failure_leaves_the_old_store(run, old_store, monkeypatch, step, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(to_zarr if step == "_copy" else folders, step, fail)
    assert run("convert a.h5 a.zarr --force").status in (1, 130)
    assert_only("old")


def test_what_a_killed_run_left_is_swept(run, old_store):
    child = subprocess.Popen(["true"])
    child.wait()
    living = leftovers.owned_name(os.path.abspath("a.zarr"))
    dead = living.replace(f"-{os.getpid()}-", f"-{child.pid}-")
    for name in (living, dead):
        shutil.copytree("a.zarr", name)
    assert run("convert a.h5 a.zarr --force").status == 0
    assert sorted(os.listdir()) == [living, "a.h5", "a.zarr"]


def test_all_is_flushed_before_it_appears(run, monkeypatch):
    gpuarr.save({"g/x": X}, "a.h5")
    flushed = {}

    def note(descriptor):
        flushed[os.fstat(descriptor).st_ino] = os.path.exists("a.zarr")

    monkeypatch.setattr(os, "fsync", note)
    assert run("convert a.h5 a.zarr").status == 0
    before = {path.stat().st_ino: False for path in [Path("a.zarr"), *Path("a.zarr").rglob("*")]}
    assert flushed == before | {os.stat(".").st_ino: True}


def test_memory_is_bounded_even_for_one_huge_row(run, monkeypatch):
    monkeypatch.setattr(call, "_JOB_BYTES", 4 << 20)
    gpuarr.save(np.broadcast_to(np.uint8(0), (1, 128 << 20)), "a.h5")
    tracemalloc.start()
    try:
        assert run("convert a.h5 a.zarr --threads 2").status == 0
        assert run("convert a.zarr b.h5 --threads 2").status == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64 << 20
