"""What `save` takes from xarray comes back whole through xarray's engine."""

import io

import numpy as np
import pytest

import gpuarr
from tests.labelled.samples import (
    ATTRS,
    KINDS,
    assert_whole,
    cftime,
    pd,
    random_dataset,
    values,
    weather,
    xr,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def assert_round_trip(x, path, **options):
    gpuarr.save(x, path, **options)
    opener = xr.open_dataarray if isinstance(x, xr.DataArray) else xr.open_dataset
    with opener(path, engine="gpuarr") as found:
        assert_whole(found, x)


@pytest.mark.parametrize("seed", range(12))
def test_seeded(seed, path):
    dataset = random_dataset(seed)
    assert_round_trip(dataset, path)
    assert_round_trip(dataset["u"].rename([None, "u", "time", "data", 7][seed % 5]), path)


def test_every_dtype_with_up_to_two_axes(path):
    random, sizes = np.random.default_rng(0), {"y": 9, "x": 4}
    variables = {
        f"{kind} {len(dims)}": (dims, values(random, kind, [sizes[dim] for dim in dims]))
        for kind in KINDS
        for dims in ((), ("y",), ("y", "x"))
    }
    assert_round_trip(xr.Dataset(variables), path)
    assert_round_trip(xr.Dataset(coords=variables), path, codec="gzip")


def test_every_kind_of_attribute(path):
    times = np.array(["2020", "NaT"], "M8[s]")
    variables = {"n": ("x", [1, -1], ATTRS), "t": ("x", times, ATTRS), "s": ("x", ["a", ""], ATTRS)}
    assert_round_trip(xr.Dataset(variables, {"apart": ("y", [1])}, ATTRS), path)


@pytest.mark.parametrize(
    "dataset",
    [
        lambda: xr.Dataset(),
        lambda: xr.Dataset(attrs={"a": 1}),
        lambda: xr.Dataset({"a": ("x", [1, 2])}, {"x": ("y", [3, 4, 5])}),
        lambda: xr.Dataset({"a": ("string2", ["ab", "c", "d"])}),
        lambda: xr.Dataset({"a": ("x", np.array(["ends\0", ""], object))}),
        lambda: xr.Dataset({"a": ("x", ["\udc80"]), "b": ("x", np.zeros(1, "i2,f4"))}),
        lambda: weather().stack(cell=("y", "x")).isel(cell=[4, 0, 1]),
        lambda: weather().set_xindex("model_day"),
    ],
)
def test_odd_datasets(dataset, path):
    assert_round_trip(dataset(), path)


def test_a_multiindex_keeps_its_attributes_and_selects(path):
    stacked = weather()["t"].stack(cell=("x", "time"))
    stacked["cell"].attrs["raw"] = b"\xff"
    assert_round_trip(stacked, path)
    found = xr.open_dataarray(path, engine="gpuarr")
    xr.testing.assert_identical(found.sel(x="Oslo"), stacked.sel(x="Oslo"))
    assert "cell" not in xr.open_dataset(path, engine="gpuarr", drop_variables="x").coords


def test_one_long_string_does_not_widen_all_the_others(path):
    notes = np.array(["x" * 100_000, *["y"] * 1000], object)
    assert gpuarr.save(xr.Dataset({"notes": ("n", notes)}), path).raw_bytes < 200_000
    assert xr.load_dataset(path, engine="gpuarr")["notes"].values.tolist() == notes.tolist()


def test_a_tree(path):
    child = xr.Dataset({"a": ("time", np.arange(4)), "b": ("y", [1])}, attrs={"raw": b"\xff"})
    root = weather()[["time"]]
    tree = xr.DataTree.from_dict({"/": root, "/run/one": child, "/empty": None})
    gpuarr.save(tree, path)
    with xr.open_datatree(path, engine="gpuarr") as found:
        xr.testing.assert_identical(found, tree)
    assert_whole(xr.load_dataset(path, engine="gpuarr", group="/run/one"), child)
    assert list(xr.open_groups(path, engine="gpuarr", group="run")) == ["/", "/one"]
    with pytest.raises(KeyError, match="'/run/one'"):
        xr.open_dataset(path, engine="gpuarr", group="two")


def test_other_places(tmp_path):
    bare = xr.DataArray(["é", "b"], dims="x", name="n", attrs={"raw": b"\xff"})
    assert_round_trip(bare, tmp_path / "a.b2nd")
    gpuarr.save(weather(), stream := io.BytesIO())
    assert_whole(xr.load_dataset(stream, engine="gpuarr"), weather())


def test_a_background_save_takes_a_copy(path):
    dataset = weather()
    saving = gpuarr.save(dataset, path, wait=False)
    dataset["t"][:] = 0
    saving.result()
    assert_whole(xr.load_dataset(path, engine="gpuarr"), weather())


def test_a_file_is_saved_over_itself_a_part_at_a_time(path):
    gpuarr.save(weather(), path)
    with xr.open_dataset(path, engine="gpuarr") as unread:
        gpuarr.save(unread, path, codec="gzip")
        assert not unread["t"].variable._in_memory
    assert_whole(xr.load_dataset(path, engine="gpuarr"), weather())


def test_what_decode_coords_moved_to_the_encoding_is_kept(path):
    dataset = weather()
    dataset["t"].encoding["grid_mapping"] = "height"
    assert_round_trip(dataset, path)
    assert xr.open_dataset(path, engine="gpuarr")["t"].encoding["grid_mapping"] == "height"


def test_load_gives_a_dataarrays_values_and_a_datasets_arrays(path):
    dataset = weather()
    for name in dataset.data_vars:
        gpuarr.save(dataset[name], path, attrs={"by": "me"})
        for found in (gpuarr.load(path, "cpu"), gpuarr.open(path)["data"][...]):
            np.testing.assert_array_equal(found, dataset[name].values, strict=True)
        assert gpuarr.open(path).attrs["by"] == "me"
    gpuarr.save(dataset["owner"].astype(object), path)
    assert gpuarr.load(path, "cpu") == ["Åsa", "Bo"]
    gpuarr.save(dataset, path)
    loaded = gpuarr.load(path, "cpu")
    for name in dataset.variables.keys() - {"model_day"}:
        for found in (loaded[name], gpuarr.load(path, "cpu", name=name)):
            np.testing.assert_array_equal(found, dataset[name].values)
    text = gpuarr.open(path)["x"]
    assert (text.dims, text.attrs, text[1:].tolist()) == (("x",), {}, ["Oslo", "東京"])
    gpuarr.verify(path)


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ({"time": 1, "x": 2}, {"t": (1, 2, 2), "wet": (2, 2), "seen": (2,)}),
        ({"t": (2, 1, 1), "owner": (1,)}, {"t": (2, 1, 1), "owner": (1,)}),
        (1, {"t": (1, 2, 3), "wet": (1, 3), "owner": (1,)}),
    ],
)
def test_chunks_by_dimension_or_by_variable(path, chunks, expected):
    assert_round_trip(weather(), path, chunks=chunks)
    with gpuarr.open(path) as file:
        assert {name: file[name].chunks for name in expected} == expected
        assert file["time"].chunks[0] >= 4


@pytest.mark.parametrize("rounding", [{"keep_bits": 1}, {"abs_error": 2.0}])
def test_coordinates_are_rounded_only_by_name(path, rounding):
    array = weather()["t"].assign_coords({"two words": 1.2345}).assign_attrs(coordinates="other")
    gpuarr.save(array, path, **rounding)
    found = xr.load_dataarray(path, engine="gpuarr")
    assert found.coords.identical(array.coords) and not found.equals(array)
    gpuarr.save(array, path, **{key: {"lat": n, "t": n} for key, n in rounding.items()})
    named = xr.load_dataarray(path, engine="gpuarr")
    assert named.variable.equals(found.variable) and (named["lat"].values != array["lat"]).any()


def test_dims_are_the_objects_own(path):
    with pytest.raises(ValueError, match="drop dims="):
        gpuarr.save(weather()["wet"], path, dims=("a", "b"))


@pytest.mark.parametrize("engine", ["cpu", "gpu"])
def test_cupy(cupy, path, engine):
    dataset = weather()
    on_gpu = {name: dataset[name].variable for name in ("t", "wet")}
    on_gpu = {name: v.copy(data=cupy.asarray(v.values)) for name, v in on_gpu.items()}
    gpuarr.save(dataset.assign(on_gpu), path, engine=engine)
    assert_whole(xr.load_dataset(path, engine="gpuarr"), dataset)


def with_values(data, dims="x"):
    return xr.Dataset({"a": (dims, data)})


@pytest.mark.parametrize(
    ("make", "advice", "remedy"),
    [
        (lambda: with_values(np.array(["a", None])), 'fillna\\(""\\)', lambda x: x.fillna("")),
        (lambda: with_values(np.array([1, 2], object)), "astype", lambda x: x.astype(int)),
        (lambda: with_values(pd.Categorical(["a"])), "'a'.*astype", lambda x: x.astype(str)),
        (
            lambda: xr.Dataset(coords={"x": pd.interval_range(0, 2)}),
            "astype",
            lambda x: x.assign_coords(x=x["x"].astype(str)),
        ),
        (
            lambda: xr.Dataset(coords={"x": pd.date_range("2020", periods=2, tz="UTC")}),
            "tz_convert",
            lambda x: x.assign_coords(x=x.indexes["x"].tz_convert(None)),
        ),
        (
            lambda: with_values([cftime.DatetimeNoLeap(1, 1, 1), cftime.Datetime360Day(1, 1, 1)]),
            "different calendars",
            lambda x: xr.Dataset({"a": x["a"][0], "b": x["a"][1]}),
        ),
        (lambda: with_values([1], (3,)), "rename", lambda x: x.rename({3: "x"})),
        (lambda: xr.Dataset(attrs={"p": {1}}), "'p'.*drop_attrs", lambda x: x.drop_attrs()),
        (
            lambda: xr.Dataset(
                coords=xr.Coordinates.from_xindex(
                    xr.indexes.RangeIndex.arange(0.0, 1, 0.5, dim="x")
                )
            ),
            r"drop_indexes\(\['x'\]\)",
            lambda x: x.drop_indexes(["x"]),
        ),
    ],
)
def test_what_cannot_be_kept_is_refused_with_a_way_out(path, make, advice, remedy):
    with pytest.raises((TypeError, ValueError), match=advice):
        gpuarr.save(make(), path)
    assert not path.exists()
    gpuarr.save(remedy(make()), path)
    xr.testing.assert_equal(xr.load_dataset(path, engine="gpuarr"), remedy(make()))


def test_a_b2nd_file_has_no_room_for_coordinates(tmp_path):
    array, path = weather()["t"], tmp_path / "a.b2nd"
    with pytest.raises(ValueError, match=r"x\.variable"):
        gpuarr.save(array, path)
    gpuarr.save(array.variable, path)
    assert xr.open_dataarray(path, engine="gpuarr").variable.identical(array.variable)
