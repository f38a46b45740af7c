"""NetCDF variables come as xarray gives them, by every way of reading."""

import itertools
import pickle
import re
import warnings

import h5py
import numpy as np
import pytest

import gpuarr
from tests.support.foreign_checks import assert_identical, assert_reads, noise, random_keys

netcdf, xarray = pytest.importorskip("netCDF4"), pytest.importorskip("xarray")

SCALINGS = [
    {},
    {"scale_factor": np.float32(0.1)},
    {"scale_factor": 0.1},
    {"add_offset": np.float32(273.15)},
    {"scale_factor": np.float32(-0.3), "add_offset": np.float32(1.1)},
    {"scale_factor": 0.01, "add_offset": 273.15},
    {"scale_factor": np.float32(0.01), "add_offset": 273.15},
    {"scale_factor": np.int16(3), "add_offset": np.int16(1)},
]
MARKS = [{}, {"_FillValue": 7}, {"missing_value": [8, 9]}, {"_FillValue": 7, "missing_value": 9}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.nc"


def write(path, variables, **options):
    """Each variable is its stored values and its attributes."""
    with netcdf.Dataset(path, "w") as file:
        for name, (values, attrs) in variables.items():
            axes = [f"{axis}_{size}" for axis, size in enumerate(values.shape)]
            for axis, size in zip(axes, values.shape, strict=True):
                if axis not in file.dimensions:
                    file.createDimension(axis, size)
            endian = "big" if values.dtype.byteorder == ">" else "native"
            variable = file.createVariable(
                name,
                values.dtype,
                axes,
                fill_value=attrs.get("_FillValue"),
                endian=endian,
                **options,
            )
            variable.set_auto_maskandscale(False)
            variable[...] = values
            variable.setncatts({key: value for key, value in attrs.items() if key != "_FillValue"})
    return path


def in_xarray(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xarray.SerializationWarning)
        with xarray.open_dataset(path, decode_times=False) as data:
            return {name: variable.values for name, variable in data.variables.items()}


def assert_as_in_xarray(path):
    found, expected = gpuarr.load(path, "cpu"), in_xarray(path)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, name, strict=True)


def packed(path, scale=0.5, **options):
    attrs = {"scale_factor": scale, "add_offset": 10.0, "_FillValue": 7, "units": "K"}
    write(path, {"t": (noise((40, 6), "i2"), attrs)}, **options)
    return in_xarray(path)["t"]


@pytest.mark.parametrize("dtype", ["i1", "u2", ">i2", "i4", "i8", "f4", ">f8"])
def test_every_kind_of_packing(path, dtype):
    values = np.arange(-4, 12).astype(dtype)
    cases = enumerate(itertools.product(SCALINGS, MARKS))
    write(path, {f"v{number}": (values, scaling | marks) for number, (scaling, marks) in cases})
    assert_as_in_xarray(path)


def test_signs_flags_scalars_and_marks_of_other_types(path):
    signed, unsigned = np.int8([-1, -2, 5, -128]), np.uint16([65535, 40000, 3, 4])
    floats = np.float32([1e20, 1.5, np.nan, -999])
    variables = {
        "unsigned": (signed, {"_Unsigned": "true"}),
        "masked": (signed, {"_Unsigned": "true", "_FillValue": -1, "scale_factor": np.float32(2)}),
        "marked_unsigned": (signed, {"_Unsigned": "true", "missing_value": np.uint8(254)}),
        "signed": (unsigned, {"_Unsigned": "false", "_FillValue": 3}),
        "no_integer": (floats, {"_Unsigned": "true"}),
        "flags": (np.int8([0, 1, 1, 0]), {"dtype": "bool"}),
        "scalar": (np.array(4, "i2"), {"scale_factor": 0.25}),
        "nan": (floats, {"_FillValue": np.nan}),
        "nan_for_integers": (signed, {"missing_value": np.nan}),
        "double_mark": (floats, {"missing_value": [-999.0, 1e20]}),
        "text_mark": (signed, {"missing_value": "none"}),
        "whole_factor": (signed, {"scale_factor": np.int32(1000)}),
        "times": (np.int32([1, 2, 7, 4]), {"units": "days since 2000-01-01", "_FillValue": 7}),
    }
    assert_as_in_xarray(write(path, variables))


def test_values_stay_right_where_xarrays_do_not(path):
    variables = {
        "overflows": (np.int16([300, 2]), {"scale_factor": np.int16(1000)}),
        "is_cut": (np.float32([1.5, 2]), {"scale_factor": np.int32(1)}),
        "is_rounded": (
            np.int32([1 - 2**31, 2]),
            {"scale_factor": np.float32(1), "_FillValue": 1 - 2**31},
        ),
        "has_a_sign": (np.int8([-1, 2]), {"_Unsigned": "true", "missing_value": np.int8(-1)}),
    }
    found = np.array(list(gpuarr.load(write(path, variables), "cpu").values()))
    np.testing.assert_array_equal(found, [[np.nan, 2], [1.5, 2], [np.nan, 2], [300_000, 2000]])


@pytest.mark.parametrize("options", [{}, {"zlib": True, "chunksizes": (7, 4)}])
def test_slices_batches_out_and_pickles(path, options):
    expected = packed(path, **options)
    assert np.isnan(expected).any()
    assert_reads(path, expected, "t")
    array = gpuarr.open(path)["t"]
    assert array.dtype == expected.dtype
    assert_identical(np.concatenate(list(array.batches(9))), expected)
    assert_identical(array[[3, 30, 3], [5, 0, 1]], expected[[3, 30, 3], [5, 0, 1]])
    out = np.empty((6, 40)).T
    assert_identical(gpuarr.load(path, name="t", out=out), expected)
    assert_identical(pickle.loads(pickle.dumps(array))[...], expected)
    stored = pickle.loads(pickle.dumps(gpuarr.open(path, unpack=False)["t"]))
    assert_identical(stored[...], noise((40, 6), "i2"))


@pytest.mark.schedule("lazy")
def test_to_the_gpu(cupy, path):
    expected = packed(path)
    assert_identical(cupy.asnumpy(gpuarr.load(path, 0, name="t")), expected)
    for key in random_keys(expected.shape, 3):
        assert_identical(cupy.asnumpy(gpuarr.open(path, 0)["t"][key]), expected[key])


def test_a_dataset_of_files_with_their_own_scales(tmp_path):
    expected = np.concatenate([packed(tmp_path / f"{n}.nc", n / 8) for n in (1, 2)])
    dataset = gpuarr.Dataset(str(tmp_path / "?.nc"))
    assert_identical(np.stack([row["t"] for row in dataset]), expected)
    (batch,) = gpuarr.Loader(dataset, 80, shuffle=False, device="cpu")
    assert_identical(batch["t"], expected)


def test_records_that_were_never_written_are_missing(path):
    with netcdf.Dataset(path, "w") as file:
        file.createDimension("n", None)
        file.createVariable("short", "i2", ("n",), fill_value=-1)[:2] = 3
        file.createVariable("long", "f4", ("n",))[:5] = 1
    assert_as_in_xarray(path)


def test_attributes_describe_the_unpacked_values(path):
    values, packing = np.int16([2, 4]), {"scale_factor": -0.5, "_FillValue": 7, "units": "K"}
    variables = {
        "counts": (values, packing | {"valid_range": np.int16([0, 90])}),
        "one_end": (values, packing | {"valid_min": np.int16(2)}),
        "real_units": (values, packing | {"valid_min": -40.0}),
    }
    with gpuarr.open(write(path, variables)) as file:
        assert file["counts"].attrs == {"units": "K", "valid_range": [-45, 0]}
        assert file["one_end"].attrs == {"units": "K", "valid_max": -1}
        assert file["real_units"].attrs == {"units": "K", "valid_min": -40}


@pytest.mark.parametrize("how", ["convert", "save"])
def test_a_copy_is_unpacked_once(path, how):
    from gpuarr.cli import main

    expected, copy = packed(path), path.with_name("copy.h5")
    if how == "convert":
        assert main(["convert", str(path), str(copy)]) == 0
    else:
        gpuarr.save(gpuarr.open(path), copy)
    with gpuarr.open(copy) as file:
        assert_identical(file["t"][...], expected)
        assert file["t"].attrs["units"] == "K"
        assert not {"scale_factor", "add_offset", "_FillValue"} & file["t"].attrs.keys()


@pytest.mark.parametrize("sign", ["none", "Conventions", "scales in order", "gpuarr's own"])
def test_hdf5_is_unpacked_only_with_a_sign_of_netcdf(path, sign):
    if sign == "gpuarr's own":
        gpuarr.save(
            np.int16([2, 4]), path := path.with_name("a.h5"), attrs={"Conventions": "CF-1.8"}
        )
    with h5py.File(path, "a", track_order=sign == "scales in order") as file:
        file.create_dataset("t", data=np.int16([2, 4])).attrs["scale_factor"] = 0.5
        file.create_dataset("x", data=[0, 1]).make_scale("x")
        if sign == "Conventions":
            file.attrs["Conventions"] = "CF-1.8"
    assert gpuarr.load(path, "cpu", name="t").tolist() == ([2, 4] if sign == "none" else [1, 2])


@pytest.mark.parametrize("large", [np.int64(2**53 + 1), np.int64(2**63 - 1), np.uint64(2**64 - 1)])
def test_integers_are_never_rounded(path, large, capsys):
    from gpuarr.cli import main

    pytest.importorskip("dask.array")
    ids, copy = np.array([2**60, 2**60 + 1, large], large.dtype), path.with_name("copy.h5")
    write(path, {"id": (ids, {"_FillValue": ids[1]})})
    assert_identical(gpuarr.open(path)["id"][:2], np.array([2.0**60, np.nan]))
    for read in (
        lambda **options: gpuarr.load(path, "cpu", **options)["id"][2],
        lambda **options: gpuarr.open(path, **options)["id"][2],
        lambda **options: gpuarr.Dataset(path, **options)[2]["id"],
    ):
        with pytest.raises(gpuarr.UnsupportedError, match=r"rounded.*pass unpack=False"):
            read()
        assert int(read(unpack=False)) == int(large)

    advice = "gpuarr.save(gpuarr.open(path, unpack=False), copy)"
    with pytest.raises(gpuarr.UnsupportedError, match=re.escape(advice)):
        gpuarr.dask.load(path, name="id").compute()
    assert main(["convert", str(path), str(copy)]) != 0
    assert advice in capsys.readouterr().err and not copy.exists()
    gpuarr.save(gpuarr.open(path, unpack=False), copy)
    assert_identical(gpuarr.dask.load(copy, name="id").compute(), ids)
    assert main(["convert", str(copy), str(path.with_name("next.h5"))]) == 0
    with gpuarr.open(path.with_name("next.h5")) as file:
        assert_identical(file["id"][:], ids)
        assert file["id"].attrs["_FillValue"] == 2**60 + 1
