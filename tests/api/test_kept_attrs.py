"""A source that is on disk brings its attributes."""

import h5py
import numpy as np
import pytest

import gpuarr

X = np.arange(6.0)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def theirs():
    with h5py.File("theirs.h5", "w") as file:
        file.attrs["title"] = "scan"
        file["x"], file["run/y"] = X, X
        file["x"].attrs.update(units=np.bytes_("mm"), limits=np.array([1, 2]))
        file["run"].attrs["day"], file["run/y"].attrs["a/b"] = 3, 0.5
        file.create_group("notes").attrs["by"] = "me"
    return "theirs.h5"


def attrs_after(x, **options):
    gpuarr.save(x, "copy.h5", **options)
    return gpuarr.open("copy.h5").attrs


def arrays_own():
    return {name: array.attrs for name, array in gpuarr.open("copy.h5").items()}


@pytest.mark.parametrize("wait", [True, False])
def test_a_file_saved_over_itself_keeps_them(wait):
    attrs = {"classes": ["cat", "dog"], "nothing": None, "x/units": "mm"}
    gpuarr.save({"x": X, "rows": ["a", "bc"]}, "copy.h5", attrs=attrs)
    with gpuarr.open("copy.h5") as file:
        assert attrs_after(file, codec="zstd", wait=wait) == attrs
        assert attrs_after(file, attrs=file.attrs) == attrs
        assert attrs_after(dict(file)) == attrs
        del attrs["x/units"]
        assert attrs_after({"y": file["x"], "z": X}) == attrs | {"y/units": "mm"}
        assert attrs_after(file["rows"]) == attrs


def test_several_files_give_those_on_which_they_agree():
    for name in "ab":
        gpuarr.save({"x": X, "y": X}, f"{name}.h5", attrs={"classes": ["cat"], "split": name})
    arrays = {name: gpuarr.open(f"{name}.h5")["x"] for name in "ab"}
    assert attrs_after(arrays) == {"classes": ["cat"]}


def test_a_lone_array_has_those_of_its_file(path):
    gpuarr.save(X, path, attrs={"units": "mm"})
    array = gpuarr.open(path)["data"]
    assert attrs_after(array) == attrs_after(gpuarr.open(path)) == {"units": "mm"}
    assert attrs_after({"a": array, "b": array}) == {"units": "mm"}
    gpuarr.save(X, "other.h5", attrs={"units": "K"})
    other = gpuarr.open("other.h5")["data"]
    assert attrs_after({"a": array, "b": other}) == {"a/units": "mm", "b/units": "K"}


def test_a_file_that_is_being_edited_gives_its_latest():
    with gpuarr.open("a.h5", mode="w") as file:
        file["x"], file.attrs["step"] = X, 2
        assert attrs_after(file) == attrs_after(file["x"]) == {"step": 2}


def test_given_ones_are_added_or_replace_or_remove():
    gpuarr.save(X, "a.h5", attrs={"kept": 1, "replaced": 2, "removed": 3})
    given = {"replaced": 4, "removed": None, "added": None}
    expected = {"kept": 1, "replaced": 4, "added": None}
    assert attrs_after(gpuarr.open("a.h5"), attrs=given) == expected


def test_a_dataset_keeps_its_own_and_a_groups_get_its_name(theirs):
    own = {"units": "mm", "limits": [1, 2]}
    with gpuarr.open(theirs) as file:
        assert attrs_after(file) == {"title": "scan", "run/day": 3, "notes/by": "me"}
        assert arrays_own() == {"x": own, "run/y": {"a/b": 0.5}}
        assert (attrs_after(file["x"]), arrays_own()) == ({"title": "scan"}, {"data": own})
        assert attrs_after(file["run/y"]) == {"run/day": 3, "title": "scan"}
    with h5py.File(theirs) as file:
        assert (attrs_after(file["x"]), arrays_own()) == ({}, {"data": own})
        assert (attrs_after(file["run"]), arrays_own()) == ({"day": 3}, {"y": {"a/b": 0.5}})


def test_one_that_h5py_added_to_an_array_of_ours():
    gpuarr.save({"x": X, "y": X}, "a.h5")
    with h5py.File("a.h5", "r+") as file:
        file["x"].attrs["units"] = "mm"
    assert attrs_after(gpuarr.open("a.h5")) == {}
    assert arrays_own() == {"x": {"units": "mm"}, "y": {}}


def test_zarr_and_blosc2():
    zarr, blosc2 = pytest.importorskip("zarr"), pytest.importorskip("blosc2")
    array = zarr.create_array("a.zarr", data=X, attributes={"axes": [{}]}, dimension_names=["z"])
    assert (attrs_after(array), arrays_own()) == ({}, {"data": {"axes": [{}]}})
    assert gpuarr.open("copy.h5")["data"].dims == ("z",)
    gpuarr.save(X, "a.b2nd", attrs={"units": "mm"})
    assert attrs_after(blosc2.open("a.b2nd", mode="r")) == {"units": "mm"}


def test_netcdf_is_neither_scaled_twice_nor_left_unexplained():
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset("a.nc", "w") as file:
        file.createDimension("t", len(X))
        variable = file.createVariable("v", "i2", ("t",))
        variable.setncatts({"scale_factor": 0.5, "units": "K"})
        variable[:] = X
    with gpuarr.open("a.nc") as file:
        assert attrs_after({"v": file["v"]}) == file.attrs
    assert arrays_own() == {"v": {"units": "K"}}
    assert (gpuarr.load("copy.h5", "cpu")["v"] == X).all()
    with h5py.File("a.nc") as file:
        assert attrs_after(file["v"]) == {}
    assert arrays_own() == {"data": {"scale_factor": 0.5, "units": "K"}}
    assert gpuarr.open("copy.h5")["data"].dims == ("t",)
    assert (gpuarr.load("copy.h5", "cpu") == 2 * X).all()


def test_two_with_one_name_are_refused(theirs):
    with h5py.File(theirs, "r+") as file:
        file.attrs["run/day"] = 1
    with pytest.raises(gpuarr.UnsupportedError, match="two attributes"):
        attrs_after(gpuarr.open(theirs))


def test_one_that_cannot_be_copied_can_be_left_out(theirs):
    with h5py.File(theirs, "r+") as file:
        file["x"].attrs["phase"] = 1j
    with pytest.raises(gpuarr.UnsupportedError, match=r"'phase'.*'x/' before its name"):
        attrs_after(gpuarr.open(theirs))
    assert "x/phase" not in attrs_after(gpuarr.open(theirs), attrs={"x/phase": None})
    assert arrays_own()["x"] == {"units": "mm", "limits": [1, 2]}
