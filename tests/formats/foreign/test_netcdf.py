"""With unpack=False, NetCDF-4 files give what the netCDF4 package gives unmasked and unscaled."""

import h5py
import numpy as np
import pytest

import gpuarr
from tests.support.foreign_checks import assert_identical, assert_reads, noise

netcdf = pytest.importorskip("netCDF4")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.nc"


def variables_of(path):
    def walk(group):
        for name, variable in group.variables.items():
            attrs = {
                key: np.asarray(variable.getncattr(key)).tolist() for key in variable.ncattrs()
            }
            yield f"{group.path}/{name}".lstrip("/"), (np.asarray(variable[...]), attrs)
        for inner in group.groups.values():
            yield from walk(inner)

    with netcdf.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        return dict(walk(file))


def assert_as_netcdf_reads(path):
    expected = variables_of(path)
    assert sorted(gpuarr.load(path, "cpu")) == sorted(expected)
    with gpuarr.open(path, unpack=False) as file:
        for name, (values, attrs) in expected.items():
            assert file[name].attrs == attrs
            if values.dtype.hasobject:
                assert file[name][...].tolist() == values.tolist()
            else:
                assert_reads(path, values, name, unpack=False)
    gpuarr.verify(path)


@pytest.mark.parametrize("options", [{}, {"zlib": True}, {"fill_value": 7}, {"fill_value": False}])
@pytest.mark.parametrize("model", ["NETCDF4", "NETCDF4_CLASSIC"])
def test_dimensions_are_no_arrays_and_records_are_filled_out(path, model, options):
    with netcdf.Dataset(path, "w", format=model) as file:
        for name, length in {"time": None, "x": 3, "y": 2}.items():
            file.createDimension(name, length)
        file.createVariable("wind", "f4", ("time", "x"), **options)[:40] = noise((40, 3))
        for dtype in ("i1", "i2", "i4", "f8"):
            file.createVariable(f"short_{dtype}", dtype, ("time", "y"), **options)[:9] = 5
        file.createVariable("unwritten", "f4", ("time",), **options)
        file.createVariable("time", "f8", ("time",), **options)[:3] = [1, 2, 3]
        file.createVariable("x", "i4", ("y",))[:] = [8, 9]
        file.createVariable("scalar", "f4").assignValue(4)
    assert_as_netcdf_reads(path)
    assert gpuarr.load(path, "cpu", name="_nc4_non_coord_x").tolist() == [8, 9]


def test_groups_strings_and_wide_integers(path):
    with netcdf.Dataset(path, "w") as file:
        file.createDimension("n", None)
        file.createVariable("words", str, ("n",))[0] = "é"
        file.createVariable("letters", "S1", ("n",))[:2] = "a"
        for dtype in ("u1", "u2", "u4", "u8", "i8"):
            file.createVariable(dtype, dtype, ("n",))[:2] = 1
        group = file.createGroup("inner")
        group.createVariable("longest", "i1", ("n",))[:6] = 1
        group.createDimension("n2", 2)
        group.createVariable("n2", "f4", ("n",))[:1] = 3
    assert_as_netcdf_reads(path)


def test_several_unlimited_dimensions(path):
    with netcdf.Dataset(path, "w") as file:
        for name, length in {"a": None, "b": None, "station": 2}.items():
            file.createDimension(name, length)
        file.createVariable("grid", "i2", ("a", "b"), fill_value=-1)[:2, :1] = 5
        file.createVariable("along_a", "i2", ("a",))[:3] = 1
        file.createVariable("station", "i2", ("station", "b"), fill_value=-2)[:, :2] = 7
        file.createVariable("along_b", "i2", ("b",))[:3] = 1
    assert_reads(path, np.int16([[5, -1, -1], [5, -1, -1], [-1, -1, -1]]), "grid", unpack=False)
    assert_reads(path, np.int16([[7, 7, -2]] * 2), "station", unpack=False)


def test_packed_values_come_as_stored_with_their_attributes(path):
    with netcdf.Dataset(path, "w") as file:
        file.createDimension("n", 2)
        packed = file.createVariable("t", "i2", ("n",), fill_value=-99)
        packed.setncatts({"scale_factor": 0.5, "valid_range": np.int16([0, 90]), "units": "K"})
        packed[:] = [1.5, 2]
    assert_as_netcdf_reads(path)
    assert gpuarr.load(path, "cpu", unpack=False)["t"].tolist() == [3, 4]  # still a dict
    assert gpuarr.open(path, unpack=False)["t"].attrs["scale_factor"] == 0.5
    assert len(gpuarr.Dataset(path)) == 2


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_what_xarray_wrote(path, engine):
    pytest.importorskip(engine.replace("cdf4", "CDF4"))
    values = {"a": (("ray", "voxel"), noise((6, 4))), "b": ("ray", noise(6))}
    data = pytest.importorskip("xarray").Dataset(values, {"ray": np.arange(6.0)})
    data.to_netcdf(path, engine=engine, unlimited_dims=["ray"])
    found = gpuarr.load(path, "cpu")
    assert sorted(found) == ["a", "b", "ray"]
    assert_identical(found["a"], data["a"].values)


def test_variables_have_the_names_of_their_dimensions(path):
    with netcdf.Dataset(path, "w") as file:
        for name, length in {"t": None, "x": 3, "s": 2}.items():
            file.createDimension(name, length)
        file.createGroup("inner").createDimension("q", 2)
        expected = {
            "t": ("t",),
            "packed": ("t", "x"),
            "x": ("s",),
            "scalar": (),
            "inner/q": ("q", "x"),
            "inner/square": ("x", "x"),
        }
        for name, dims in expected.items():
            file.createVariable(name, "i2", dims, fill_value=-1 if name == "packed" else None)
    with gpuarr.open(path) as file:
        assert {name: file[name]._stored().dims() for name in file} == expected


def test_plain_hdf5_with_dimension_scales_comes_as_stored(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("t", data=[1, 2, 3], maxshape=(None,)).make_scale("t")
        file.create_dataset("v", data=[4], maxshape=(None,)).dims[0].attach_scale(file["t"])
        file["v"].attrs["one"] = [1]
    with gpuarr.open(path) as file:
        assert (file["t"].shape, file["v"].shape, file["v"].attrs["one"]) == ((3,), (1,), [1])


@pytest.mark.parametrize("change", ["copy", "delete"])
def test_references_that_h5py_left_stale_are_no_damage(path, change):
    with netcdf.Dataset(path, "w") as file:
        file.createDimension("t", None)
        for name in "tab":
            file.createVariable(name, "f8", ("t",))[:3] = [1, 2, 3]
    with h5py.File(path, "r+") as file:
        del file["a"]
        if change == "copy":
            with h5py.File(path := path.with_name("copy.h5"), "w") as copy:
                for name in "tb":
                    file.copy(name, copy)
    loaded = gpuarr.load(path, "cpu")
    assert {n: v.tolist() for n, v in loaded.items()} == {"t": [1, 2, 3], "b": [1, 2, 3]}


def test_the_first_record_of_a_yearly_chunk(path):
    with netcdf.Dataset(path, "w") as file:
        for name, length in {"t": None, "y": 180, "x": 360}.items():
            file.createDimension(name, length)
        options = {"zlib": True, "complevel": 9, "chunksizes": (365, 180, 360), "fill_value": 0}
        file.createVariable("a", "f4", ("t", "y", "x"), **options)[0] = 1
    assert_identical(gpuarr.load(path, "cpu", name="a"), np.ones((1, 180, 360), "f4"))
