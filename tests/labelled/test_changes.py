"""A Writer and an editor keep an xarray object's coordinates, or refuse it and carry on."""

import numpy as np
import pytest

import gpuarr
from gpuarr.cli import main
from tests.labelled.samples import assert_whole, cftime, weather, xr

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def series():
    dataset = weather()[["t"]].assign(hot=weather()["t"] > 2)
    dataset["t"].attrs |= {"units": "K", "raw": b"\xff"}
    days = [cftime.DatetimeNoLeap(1850, 1, day) for day in (1, 2, 3, 4)]
    labels = np.array(["é", "ab", "c", ""], object)
    return dataset.assign_coords(day=("time", days), label=("time", labels))


def load(path, like, engine="gpuarr"):
    opener = xr.load_dataarray if isinstance(like, xr.DataArray) else xr.load_dataset
    return opener(path, engine=engine)


@pytest.mark.parametrize("start", ["writer", "save"])
@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x,
        lambda x: x["t"],
        lambda x: x["t"].stack(cell=("y", "x")).chunk(time=1),
        lambda x: xr.DataArray(x["t"].variable, name="bare"),
    ],
)
def test_a_series_grows(path, start, pick):
    whole = pick(series())
    if start == "save":
        gpuarr.save(whole.isel(time=[0, 1]), path)
    else:
        with gpuarr.Writer(path) as writer:
            for step in (0, 1):
                writer.append(whole.isel(time=[step]))
                writer.commit()
    with gpuarr.Writer(path, "a") as writer:
        writer.append(whole.isel(time=[2, 3]))
        assert len(writer) == 4
    gpuarr.verify(path)
    assert_whole(load(path, whole), whole)
    if isinstance(whole, xr.DataArray):
        np.testing.assert_array_equal(gpuarr.load(path, "cpu"), whole.values)


def test_later_batches_may_be_finer_and_netcdf_reads_them(path):
    pytest.importorskip("netCDF4")
    whole = series().drop_vars("label")
    whole["time"] = whole["time"] + np.array([0, 0, 0, 1], "m8[ns]")
    whole["day"].values[3] = cftime.DatetimeNoLeap(1850, 1, 4, microsecond=1)
    with gpuarr.Writer(path, codec="gzip", keep_bits=10, chunks=1) as writer:
        for step in range(4):
            writer.append(dict(whole.isel(time=[step])))
    for engine in ("gpuarr", "netcdf4"):
        xr.testing.assert_equal(load(path, whole, engine), whole)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.transpose("time", "x", "y"), "differs|transpose"),
        (lambda x: x.assign(t=x["t"].transpose("time", "x", "y")), "'t'.*transpose"),
        (lambda x: x.assign(t=x["t"].assign_attrs(units="°C")), "'°C', not 'K'"),
        (lambda x: x.isel(x=[1, 0, 2]), "coordinate '(x|lat)'"),
        (lambda x: x.assign_coords(height=3.0), "coordinate 'height'"),
        (lambda x: x.assign_coords(more=("time", [1, 2])), "no rows of 'more'"),
        (lambda x: x.drop_vars("day"), "'day' must grow too"),
        (lambda x: x.assign_coords(label=("time", ["abc", ""])), "longer text"),
        (lambda x: x.assign_coords(time=x["time"] + np.timedelta64(1, "ns")), "would change"),
        (
            lambda x: x.assign_coords(day=("time", [cftime.Datetime360Day(1850, 2, 3)] * 2)),
            "cannot hold its dates",
        ),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(path, spoil, message):
    first, second = series().isel(time=[0, 1]), series().isel(time=[2, 3])
    gpuarr.save(first, path)
    with gpuarr.Writer(path, "a") as writer:
        with pytest.raises(ValueError, match=message):
            writer.append(spoil(second))
        writer.append(second)
    assert_whole(load(path, first), series())


def test_a_new_files_fixed_coordinates_stay_as_they_were_given(path):
    batch = weather()["t"].copy()
    with gpuarr.Writer(path) as writer:
        writer.append(batch)
        batch["lat"].values[0, 0] = 0
        with pytest.raises(ValueError, match=r"'lat' does not grow.*drop_vars"):
            writer.append(batch)
        writer.append(batch.drop_vars("lat"))
    assert_whole(load(path, batch), xr.concat([weather()["t"]] * 2, "time"))


def test_plain_times_continue_a_coordinate_that_was_stored_in_seconds(path):
    array = weather()["t"]
    gpuarr.save(array[:1], path)
    with gpuarr.Writer(path, "a") as writer:
        writer.append({"data": array.values[1:], "time": array["time"].values[1:]})
    assert_whole(load(path, array), array)


def test_a_dataarray_continues_a_plain_file_only_without_coordinates(path):
    array = weather()["t"]
    gpuarr.save({"t": array.values}, path)
    with gpuarr.Writer(path, "a") as writer:
        with pytest.raises(ValueError, match=r"no rows of 'time'.*drop_vars"):
            writer.append(array)
        writer.append(array.drop_vars(list(array.coords)))
    np.testing.assert_array_equal(gpuarr.load(path, "cpu")["t"][4:], array.values)


def test_cupy(cupy, path):
    array = weather()["t"]
    on_gpu = array.copy(data=cupy.asarray(array.values))
    with gpuarr.Writer(path) as writer:
        writer.append(on_gpu[:1])
        writer.append(on_gpu[1:])
    with gpuarr.open(path, mode="r+") as file:
        file["again"] = on_gpu
    assert_whole(load(path, weather()), xr.Dataset({"data": array, "again": array}))


def test_a_b2nd_file_takes_no_coordinates(tmp_path):
    array, path = weather()["t"], tmp_path / "a.b2nd"
    with gpuarr.Writer(path) as writer:
        with pytest.raises(ValueError, match=r"x\.variable"):
            writer.append(array)
        writer.append(array.variable)
    assert load(path, array).variable.identical(array.variable)


def test_a_converted_netcdf_file_takes_rows_and_variables(path):
    pytest.importorskip("netCDF4")
    whole = weather()[["t"]].isel(time=[0, 2, 3])
    whole.isel(time=[0, 1]).to_netcdf(source := path.with_suffix(".nc"))
    assert main(["convert", str(source), str(path)]) == 0
    with gpuarr.Writer(path, "a") as writer:
        with pytest.raises(ValueError, match="'days since 2020"), pytest.warns(match="faithfully"):
            writer.append(weather()[["t"]].isel(time=[1]))
        writer.append(whole.isel(time=[2]))
    with gpuarr.open(path, mode="r+") as file:
        file["twice"] = whole["t"] * 2
    xr.testing.assert_equal(load(path, whole), whole.assign(twice=whole["t"] * 2))


@pytest.mark.parametrize("make", [weather, lambda: weather().stack(cell=("y", "x"))])
def test_an_editor_adds_the_coordinates_that_the_file_lacks(path, make):
    dataset = make()
    with gpuarr.open(path, mode="w") as file:
        file.attrs = dataset.attrs
        for name, array in dataset.items():
            file[name] = array
    assert_whole(load(path, dataset), dataset)


def test_an_editor_refuses_other_coordinates_and_keeps_what_it_replaces(path):
    pytest.importorskip("netCDF4")
    gpuarr.save(dataset := weather(), path, codec="gzip")
    with gpuarr.open(path, mode="r+") as file:
        with pytest.raises(ValueError, match=r"differs.*reindex"):
            file["more"] = dataset["t"][::-1]
        assert "more" not in file
        file["more"] = dataset["more"] = dataset["t"][::-1].reindex(time=dataset["time"])
        file["time"] = dataset["time"] = dataset["time"] + np.timedelta64(1, "h")
        for name in ("lat", "seen", "model_day"):
            file[name] = dataset[name].variable
    assert_whole(load(path, dataset), dataset)
    with xr.open_dataset(path, engine="h5netcdf") as found:
        assert found["seen"].variable.equals(dataset["seen"].variable)
