"""What gpuarr does not take in draws a warning, and makes `convert` and `pack` refuse."""

import copy
import io
import json
import os
import pickle
import zipfile

import blosc2
import h5py
import numpy as np
import pytest

import gpuarr
from tests.support import cli_runner

run = cli_runner.run
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Duplicate name")


def npy(*arrays):
    stream = io.BytesIO()
    for array in arrays:
        np.save(stream, array)
    return stream.getvalue()


def zipped(*members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
    return stream.getvalue()


ONE, TWO = npy(np.ones(2)), npy(np.ones(2), np.zeros(3))
HIDING = {
    "appended.npy": (lambda: TWO, "more bytes"),
    "appended.npz": (lambda: zipped(("data.npy", TWO)), "more bytes"),
    "twice.npz": (lambda: zipped(("data.npy", npy(0)), ("data.npy", ONE)), "several arrays"),
    "notes.npz": (lambda: zipped(("data.npy", ONE), ("notes.txt", b"words")), "notes.txt"),
}


@pytest.mark.parametrize("name", HIDING)
def test_more_than_the_arrays_that_are_read(run, name):
    make, cause = HIDING[name]
    os.mkdir("in")
    with open(path := f"in/{name}", "wb") as file:
        file.write(make())
    for read in (lambda: gpuarr.load(path, "cpu"), lambda: gpuarr.open(path)["data"][...]):
        with pytest.warns(UserWarning, match=cause) as caught:
            assert read().tolist() == [1, 1]
        assert caught[0].filename == __file__
    assert cause in run(f"info {path}").out
    assert run(f"convert {path} out.h5").failed_with(cause) and not os.path.exists("out.h5")
    assert run(f"convert {path} out.h5 --name data").status == 0
    assert run("pack in packed.h5").status == 1


def test_an_npz_that_macos_zipped_again(tmp_path):
    members = ("sub/", b""), ("a.npy", ONE), ("__MACOSX/._a.npy", b"\0\5\x16\7")
    (tmp_path / "a.npz").write_bytes(zipped(*members))
    assert gpuarr.load(tmp_path / "a.npz", "cpu").tolist() == [1, 1]


@pytest.mark.parametrize("owner", ["/", "g/x", "g", "empty"])
def test_an_hdf5_attribute_that_cannot_be_read(run, owner):
    with h5py.File("a.h5", "w") as file:
        file["g/x"] = np.ones(4)
        file.create_group("empty").attrs["kept"] = 1
        file[owner].attrs["region"] = file["g/x"].regionref[:2]
    assert gpuarr.load("a.h5", "cpu").sum() == 4
    if owner in ("/", "g/x"):
        with gpuarr.open("a.h5") as file, pytest.warns(UserWarning, match="'region'"):
            assert (file if owner == "/" else file[owner]).attrs == {}
    assert run("convert a.h5 b.h5").failed_with("'region'")
    assert run("convert a.h5 b.h5 --drop-attrs").status == 0
    with h5py.File("a.h5", "a") as file:
        del file[owner].attrs["region"]
    assert run("convert a.h5 c.h5").status == 0
    assert gpuarr.open("c.h5").attrs == {"empty/kept": 1}


def test_a_blosc2_attribute_that_is_an_object(run):
    array = blosc2.asarray(np.ones(3), urlpath="a.b2nd")
    array.vlmeta["array"] = blosc2.asarray(np.ones(2))
    with pytest.warns(UserWarning, match="'array'"):
        assert gpuarr.open("a.b2nd").attrs == {}
    assert run("convert a.b2nd b.h5").failed_with("--drop-attrs")


@pytest.mark.parametrize(
    "change",
    ["a['x'] = 1", "del a['k']", "a.update(x=1)", "a |= {'x': 1}", "a.pop('k')", "a.clear()"],
)
def test_a_change_to_an_open_files_attributes(path, change):
    gpuarr.save(np.ones(2), path, attrs={"k": 0})
    with gpuarr.open(path) as file:
        with pytest.warns(UserWarning, match="only a copy"):
            exec(change, {"a": file.attrs})
        assert (json.dumps(file.attrs), file["data"].attrs) == ('{"k": 0}', {})
        for own in (dict, copy.deepcopy, lambda a: a | {}, lambda a: pickle.loads(pickle.dumps(a))):
            exec(change, {"a": own(file.attrs)})


def test_xarrays_labels(tmp_path):
    xarray, path = pytest.importorskip("xarray"), tmp_path / "a.h5"
    bare = xarray.DataArray(np.ones((3, 2)), dims=("ray", "voxel"))
    gpuarr.save({"a": bare, "b": bare.variable}, path)
    labelled = bare.assign_coords(ray=[1, 2, 3])
    unused = xarray.Dataset({"a": bare}, {"other": [1]})
    for value in (labelled, labelled.to_dataset(name="a"), unused):
        with pytest.raises(ValueError, match="xarray"):
            gpuarr.pack([value] * 2, tmp_path / "packed.h5")
    with pytest.raises(ValueError, match="attributes of an xarray"):
        gpuarr.pack([bare.assign_attrs(units="K")] * 2, tmp_path / "packed.h5")


@pytest.mark.parametrize("name", ["a\0b", "../up", "a/../../b", "/root", "C:x", "a\\b", "\udc80"])
def test_a_name_that_an_npz_cannot_keep(run, name):
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    header = json.dumps({name: entry}).encode()
    with open("in.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + b"\1")
    assert run("convert in.safetensors out.npz").failed_with("rename that array")
    assert not os.path.exists("out.npz")


def test_odd_names_that_an_npz_keeps(run):
    names = ["a..b", "é/ü", "x.npy", " ", "..x"]
    gpuarr.save(dict.fromkeys(names, np.ones(1)), "in.h5")
    assert run("convert in.h5 out.npz").status == 0
    assert list(gpuarr.load("out.npz", "cpu")) == np.load("out.npz").files == names
