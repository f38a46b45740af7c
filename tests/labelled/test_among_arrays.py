"""DataArrays where plain arrays go: in a mapping, and for the other readers."""

import numpy as np
import pytest

import gpuarr
from tests.labelled.samples import assert_whole, weather, xr

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def test_a_mapping_keeps_their_coordinates(path):
    dataset = weather()
    arrays = {**dataset.data_vars, "x": dataset["x"], "time": dataset["time"].values, "n": [1, 2]}
    gpuarr.save(arrays, path, dims={"n": "y"}, attrs=dataset.attrs)
    assert_whole(xr.load_dataset(path, engine="gpuarr"), dataset.assign(n=("y", [1, 2])))


def test_a_mapping_needs_no_agreement_on_lengths(path):
    gpuarr.save({"a": xr.DataArray([1, 2]), "b": xr.Variable("dim_0", [3])}, path)
    assert {n: v.tolist() for n, v in gpuarr.load(path, "cpu").items()} == {"a": [1, 2], "b": [3]}


def test_coordinates_that_disagree_go_in_groups(path):
    first, second = weather()["t"][0], weather()["t"][1]
    for arrays in ({"a": first, "b": second}, {"a": first, "x": np.arange(3)}):
        with pytest.raises(ValueError, match="group of its own"):
            gpuarr.save(arrays, path)
    gpuarr.save({"a/t": first, "b/t": second}, path)
    assert_whole(xr.load_dataarray(path, engine="gpuarr", group="b"), second)
    gpuarr.save({"a": first.variable, "b": second.variable}, path)
    assert xr.load_dataset(path, engine="gpuarr")["b"].variable.identical(second.variable)


def test_text_that_an_editor_copies_stays_text(path):
    gpuarr.save(weather(), source := path.with_name("source.h5"))
    with gpuarr.open(path, mode="w") as file:
        file["names"] = gpuarr.open(source)["owner"]
    assert gpuarr.load(path, "cpu")["names"].tolist() == ["Åsa", "Bo"]


def test_dask_and_datasets_read_the_values_and_not_the_coordinates(path):
    pytest.importorskip("dask.array")
    array = weather()["t"]
    gpuarr.save(array, path)
    np.testing.assert_array_equal(gpuarr.dask.load(path).compute(), array.values)
    np.testing.assert_array_equal(gpuarr.load(path, out=np.empty_like(array.values)), array.values)
    for value, name in ((array, "data"), (array.to_dataset(), "t")):
        gpuarr.save(value, path)
        assert {n: row.tolist() for n, row in gpuarr.Dataset(path)[1].items()} == {
            name: array.values[1].tolist()
        }
