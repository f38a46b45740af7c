"""`gpuarr convert` keeps dims and attributes, or refuses to go on."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import gpuarr
from tests.support import cli_runner
from tests.support.samples import assert_same

run = cli_runner.run
pytestmark = pytest.mark.filterwarnings("ignore:.*Zarr V3 specification")

X = np.random.default_rng(0).normal(290, 5, (4, 6))
SECONDS = 1.7e9 + np.arange(4.0)


def write_labelled(path):
    """With HDF5's own dimension scales, as h5py users write them."""
    with h5py.File(path, "w") as file:
        file["t"], file["time"], file["lat"], file["marked"] = X, SECONDS, X / 7, X
        file["time"].make_scale("time")
        file["t"].dims[0].attach_scale(file["time"])
        file["t"].dims[1].label = "x"
        file["t"].attrs.update(units="K", coordinates="lat", spacing=np.float32([0.5, 2]))
        file["marked"].attrs["_FillValue"] = X[0, 0]


@pytest.mark.parametrize("suffix", ["h5", "b2nd"])
def test_an_arrays_labels_pass_through(run, suffix):
    write_labelled("in.h5")
    assert run(f"convert in.h5 one.{suffix} --name t").status == 0
    assert run(f"convert one.{suffix} out.h5").status == 0
    with gpuarr.open("out.h5") as file:
        assert (file["t"].dims, file.attrs) == (("time", "x"), {})
        assert file["t"].attrs == {"units": "K", "coordinates": "lat", "spacing": [0.5, 2]}
    with h5py.File("out.h5") as file:
        assert file["t"].attrs["spacing"].dtype == "f4"
    assert run(f"convert -f in.h5 one.{suffix} --name t --drop-attrs").status == 0
    array = gpuarr.open(f"one.{suffix}")["t"]
    assert (array.dims, array.attrs) == (("time", "x"), {})


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
def test_formats_without_labels_refuse_them(run, suffix):
    gpuarr.save(X, "dims.h5", dims=("y", "x"))
    with h5py.File("attrs.h5", "w") as file:
        file.create_dataset("data", data=X).attrs["spacing"] = 0.5
    for name, what in (("dims", "names of axes"), ("attrs", "data/spacing")):
        line = f"convert {name}.h5 {name}.{suffix}"
        outcome = run(line)
        assert outcome.failed_with(what) and "--drop-attrs" in outcome.err
        assert not os.path.exists(f"{name}.{suffix}")
        assert run(f"{line} --drop-attrs").status == 0
        assert_same(gpuarr.load(f"{name}.{suffix}", "cpu"), X)


def test_safetensors_keeps_an_arrays_text(run):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("t", data=X).attrs["units"] = "K"
    assert run("convert in.h5 out.safetensors").status == 0
    assert gpuarr.open("out.safetensors").attrs == {"t/units": "K"}


@pytest.mark.parametrize("more", ["", "--drop-attrs", "--name lat --name t --name time"])
@pytest.mark.parametrize(("option", "bound"), [("--abs-error 0.01", 0.01), ("--keep-bits 7", 1)])
def test_rounding_spares_coordinates_and_marks(run, option, bound, more):
    write_labelled("in.h5")
    assert run(f"convert in.h5 out.h5 {option} {more}").status == 0
    found, original = gpuarr.load("out.h5", "cpu"), gpuarr.load("in.h5", "cpu")
    assert bound / 10 < abs(found.pop("t") - X).max() <= bound
    assert len(found) >= 2
    for name, values in found.items():
        assert_same(values, original[name])


def test_rounding_that_cannot_apply_is_refused(run):
    write_labelled("in.h5")
    assert run("convert in.h5 out.h5 --name lat --abs-error 1").failed_with("drop --abs-error")
    assert run("convert in.h5 out.npz --abs-error 1").failed_with("drop --abs-error")
    for bound in ("0", "-1", "nan", "inf"):
        assert run(f"convert in.h5 out.h5 --abs-error {bound}").failed_with("above zero")
    assert run("convert in.h5 out.h5 --abs-error 0,1").failed_with("0,1", status=2)
    assert os.listdir() == ["in.h5"]


def comparable(dataset):
    """Without gpuarr's own attributes, and those that convert unpacks but xarray does not."""
    for attrs in (dataset.attrs, *(variable.attrs for variable in dataset.variables.values())):
        for name in [name for name in attrs if name.startswith(("__gpuarr", "valid_range"))]:
            del attrs[name]
    return dataset


def assert_xarray_reads_the_same(run, path, group=None):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("zarr")
    from gpuarr.xarray_backend import GpuarrBackend

    assert run(f"convert -f {path} out.h5 --codec gzip").status == 0
    assert run(f"convert -f {path} out.zarr").status == 0
    with xarray.open_dataset(path, engine="netcdf4", group=group) as expected:
        engines = (GpuarrBackend, "h5netcdf", "netcdf4")
        for found in (
            *(xarray.open_dataset("out.h5", engine=engine, group=group) for engine in engines),
            xarray.open_zarr("out.zarr", group, consolidated=False, chunks=None),
        ):
            with found:
                xarray.testing.assert_identical(comparable(found), comparable(expected))


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_xarray_reads_the_same_dataset_from_a_netcdf_files_copy(run, engine):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("netCDF4")
    dataset = xarray.Dataset(
        {
            "t": (("time", "x"), np.where(X > 295, np.nan, X), {"units": "K", "range": [1.5, 2]}),
            "flag": ("time", [True, False, True, True]),
            "letters": ("time", np.array([b"ab", b"c", b"", b"d"])),
            "height": ((), np.float32(2), {"count": np.int16(3)}),
        },
        {
            "time": np.array(["2020-01-01", "2020-01-02T06", "2021", "2022"], "M8[ns]"),
            "lat": (("time", "x"), X / 7),
            "station": ("time", np.array(["a", "bé", "", "d"], object)),
        },
        {"title": "sea", "version": np.int32(2)},
    )
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 290.0, "_FillValue": -32767}
    dataset.to_netcdf("in.nc", engine=engine, encoding={"t": packing}, unlimited_dims=["time"])
    assert_xarray_reads_the_same(run, "in.nc")
    dataset.to_netcdf("groups.nc", engine=engine, group="run")
    assert_xarray_reads_the_same(run, "groups.nc", "run")


def test_marks_and_bounds_keep_their_meaning(run):
    netcdf, xarray = pytest.importorskip("netCDF4"), pytest.importorskip("xarray")
    pytest.importorskip("zarr")
    with netcdf.Dataset("in.nc", "w") as file:
        file.createDimension("x", 2)
        file.createVariable("word", str, "x", fill_value="NA")[0] = "é"
        packed = file.createVariable("packed", "i2", "x")
        packed[:] = [100, 101]
        packed.setncatts({"scale_factor": 0.5, "valid_range": np.int16([0, 100])})
    assert run("convert in.nc out.h5 --codec gzip").status == 0
    for path in ("in.nc", "out.h5"):
        with netcdf.Dataset(path) as file:
            assert file["packed"][:].tolist() == [50, None]
    assert run("convert in.nc out.zarr").status == 0
    word = xarray.open_zarr("out.zarr", consolidated=False, chunks=None)["word"]
    assert (word[0].item(), word.isnull().values.tolist()) == ("é", [False, True])


@pytest.mark.skipif("GPUARR_CORPUS" not in os.environ, reason="needs GPUARR_CORPUS")
def test_the_corpus_netcdf_files(run):
    pytest.importorskip("netCDF4")
    paths = [p for p in Path(os.environ["GPUARR_CORPUS"]).rglob("*.nc") if h5py.is_hdf5(p)]
    assert paths
    for path in paths:
        assert_xarray_reads_the_same(run, path)


def test_a_saved_dataset_stays_whole_in_a_copy_and_reaches_zarr(run):
    pytest.importorskip("zarr")
    from gpuarr.xarray_backend import GpuarrBackend
    from tests.labelled.samples import assert_whole, random_dataset, weather, xr

    for dataset in (*map(random_dataset, range(8)), weather()):
        gpuarr.save(dataset, "a.h5")
        assert run("convert -f a.h5 b.h5 --codec gzip").status == 0
        assert_whole(xr.open_dataset("b.h5", engine=GpuarrBackend), dataset)
    assert run("convert a.h5 a.zarr").status == 0
    xr.testing.assert_identical(xr.open_zarr("a.zarr", consolidated=False, chunks=None), dataset)
    assert run("convert a.zarr c.h5 --codec gzip").status == 0
    for engine in (GpuarrBackend, "h5netcdf"):
        with xr.open_dataset("c.h5", engine=engine) as found:
            xr.testing.assert_identical(comparable(found), dataset)
    assert run("convert a.h5 bare.h5 --drop-attrs").status == 0
    assert_whole(xr.open_dataset("bare.h5", engine=GpuarrBackend), dataset.drop_attrs())


def test_a_dataarray_and_a_tree_reach_zarr(run):
    pytest.importorskip("zarr")
    from tests.labelled.samples import xr

    array = xr.DataArray(X, dims=("y", "x"), name="t", attrs={"units": "K"})
    options = {"engine": "zarr", "consolidated": False}
    gpuarr.save(array, "a.h5")
    assert run("convert a.h5 a.zarr").status == 0
    xr.testing.assert_identical(xr.open_dataarray("a.zarr", **options), array)
    empty = xr.Dataset(attrs={"a/b": 1})
    gpuarr.save(tree := xr.DataTree.from_dict({"run": array.to_dataset(), "none": empty}), "b.h5")
    assert run("convert b.h5 b.zarr").status == 0
    xr.testing.assert_identical(xr.open_datatree("b.zarr", **options), tree)
    gpuarr.save(array.assign_coords(y=SECONDS), "d.h5")
    assert run("convert d.h5 d.npy").failed_with("pass --name data --drop-attrs for")
    assert run("convert d.h5 d.npy --name data --drop-attrs").status == 0
    assert run("convert d.h5 d.b2nd --name data").status == 0
    assert gpuarr.open("d.b2nd")["data"].dims == ("y", "x")
    gpuarr.save(array.stack(cell=("y", "x")), "c.h5")
    assert run("convert c.h5 c.zarr").failed_with("index of ['y', 'x']")
    assert run("convert c.h5 c.zarr --drop-attrs").status == 0
    assert set(xr.open_dataarray("c.zarr", **options).coords) == {"y", "x"}


def test_text_that_cannot_be_padded_stays_ragged(run):
    words = ["x" * 100_000] + [""] * 999
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("words", data=words, dtype=h5py.string_dtype()).dims[0].label = "n"
    assert run("convert in.h5 out.h5").status == 0
    assert (gpuarr.load("out.h5"), gpuarr.open("out.h5")["words"].dims) == (words, ("n",))
