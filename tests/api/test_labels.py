"""Each array has its own dims and attributes."""

import json
import pickle

import h5py
import numpy as np
import pytest

import gpuarr
from gpuarr.cli import main
from tests.support.forging import manifest_of
from tests.support.labelled import labels_in
from tests.support.samples import drop_index

U = np.linspace(1, 2, 12, dtype="f4").reshape(3, 4)
TIME = 1.7e9 + np.arange(3.0)
TYPED = {
    "scale_factor": np.float32(0.1),
    "valid_range": np.array([0, 9], "i2"),
    "affine": np.eye(2),
    "nan": np.float32("nan"),
    "none": np.zeros(0, "u1"),
    "raw": np.bytes_(b"\xff"),
    "largest": np.uint64(2**64 - 1),
    "plain": [1, "é", None, {"a": 2.5}],
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def labelled():
    """Edited, so it has no index."""
    gpuarr.save({"u": U, "time": TIME}, "a.h5", dims={"u": ("time", "x")}, attrs=TYPED)
    with gpuarr.open("a.h5", mode="r+") as file:
        file["u"].attrs = TYPED
        file["time"].attrs["units"] = "s"
    return "a.h5"


def dims_in(path):
    return {name: dims for name, (dims, _) in labels_in(path).items()}


def test_a_lone_array_takes_a_tuple(path):
    gpuarr.save(U, path, dims=["y", None])
    assert gpuarr.open(path)["data"].dims == ("y", None)
    np.testing.assert_array_equal(gpuarr.load(path, "cpu"), U)


def test_a_tuple_is_for_each_array_of_that_rank_and_finds_the_coordinates():
    arrays = {"u": U, "v": U, "y": TIME, "x": np.arange(5), "one": np.float32(1)}
    gpuarr.save(arrays, "a.h5", dims=("y", "x"))
    assert dims_in("a.h5") == {"u": ("y", "x"), "v": ("y", "x"), "y": ("y",), "x": None, "one": ()}
    assert list(gpuarr.load("a.h5", "cpu")) == list(arrays)


@pytest.mark.parametrize(
    ("dims", "error", "words"),
    [
        (("a", "b", "c"), ValueError, "'u' has 2 axes"),
        ({"u": "yx"}, ValueError, "'u' has 2 axes"),
        ({"w": ("y", "x")}, ValueError, "dims names 'w'"),
        ({"u": ("y", 1)}, TypeError, "must be a string"),
        ({"u": {"y", "x"}}, TypeError, "must be names"),
        ({"u": ("y", "x"), "time": "x"}, ValueError, "length 4 in 'u' and 3 in 'time'"),
        ({"u": ("x", "x")}, ValueError, "length 3 in 'u' and 4 in 'u'"),
    ],
)
def test_bad_dims_are_refused(dims, error, words, tmp_path):
    with pytest.raises(error, match=words):
        gpuarr.save({"u": U, "time": TIME}, "a.h5", dims=dims)
    assert not list(tmp_path.iterdir())


def test_a_file_without_labels_has_no_trace_of_them(tmp_path):
    gpuarr.save({"u": U}, path := tmp_path / "a.h5", dims={"u": (None, None)})
    assert path.read_bytes().endswith(b"GAINDEX\x02")
    with gpuarr.open(path, mode="r+") as file:
        assert (file["u"].attrs, file["u"].dims) == ({}, None)
    assert list(manifest_of(path)) == ["format", "requires", "uuid", "form", "arrays", "attrs"]
    assert manifest_of(path)["requires"] == []


def test_an_earlier_release_is_told_to_upgrade(tmp_path):
    gpuarr.save(U, path := tmp_path / "a.h5", dims=("y", "x"), abs_error=0.1)
    assert path.read_bytes().endswith(b"GAINDEX\x03")
    assert manifest_of(path)["requires"] == ["labels", "abs_error"]


def test_attributes_are_plain_values_that_keep_their_types_in_every_copy(labelled, path):
    expected = labels_in(labelled)
    assert expected["u"] == (("time", "x"), repr(TYPED))
    with gpuarr.open(labelled) as file:
        assert json.dumps(file["u"].attrs) == json.dumps(file.attrs)
        assert file["u"].attrs["valid_range"] == [0, 9]
        assert type(file["u"].attrs.copy()) is dict
        assert pickle.loads(pickle.dumps(file["u"])).dims == ("time", "x")
        gpuarr.save(file, "whole.h5", wait=False).result()
        gpuarr.save(file["u"], path)
        with gpuarr.open("edited.h5", mode="w") as edited:
            edited["u"], edited["v"] = file["u"], U
            edited["v"].attrs.update(file["u"].attrs)
            gpuarr.save(edited, "uncommitted.h5")
    assert labels_in("whole.h5") == expected
    drop_index(path.with_name("whole.h5"))
    assert labels_in("whole.h5") == expected
    assert labels_in(path) == {"data": expected["u"]}
    for name in ("edited.h5", "uncommitted.h5"):
        assert labels_in(name) == {"u": expected["u"], "v": (None, repr(TYPED))}
    for name in (labelled, "whole.h5", path, "edited.h5"):
        assert repr(gpuarr.open(name).attrs.typed()) == repr(TYPED)


def test_a_copy_can_rename_axes_and_leave_out_an_attribute(labelled):
    with gpuarr.open(labelled) as file:
        gpuarr.save(file["time"], "b.h5", dims="t", attrs={"units": None})
        gpuarr.save({"t": file["time"]}, "c.h5", attrs={"t/units": None})
    assert labels_in("b.h5") == {"data": (("t",), "{}")}
    assert labels_in("c.h5") == {"t": (("time",), "{}")}
    assert gpuarr.open("b.h5").attrs.keys() == gpuarr.open("c.h5").attrs.keys() == TYPED.keys()


def test_ragged_and_sparse_arrays_have_them_too():
    sparse = pytest.importorskip("scipy.sparse")
    arrays = {"names": ["a", "bc", ""], "m": sparse.csr_array(U)}
    gpuarr.save(arrays, "a.h5", dims={"names": "cell", "m": ("cell", "gene")})
    with gpuarr.open("a.h5", mode="r+") as file:
        for array in file.values():
            array.attrs.update(shape="round", old=1)
        file.commit()
        for name, array in arrays.items():
            file[name] = array
            del file[name].attrs["old"]
    gpuarr.save(gpuarr.open("a.h5"), "b.h5")
    attrs = "{'shape': 'round'}"
    for name in ("a.h5", "b.h5"):
        assert labels_in(name) == {"names": (("cell",), attrs), "m": (("cell", "gene"), attrs)}
        with h5py.File(name) as file:
            assert dict(file["names"].attrs) == {"shape": b"round"}
            assert file["m"].attrs["shape"].tolist() == [3, 4]


def test_a_reader_cannot_change_them(labelled):
    array = gpuarr.open(labelled)["time"]
    with pytest.warns(UserWarning, match="only a copy"):
        array.attrs["units"] = "h"
    with pytest.raises(TypeError, match=r'mode="r\+"'):
        array.dims = ("t",)
    assert (array.dims, array.attrs) == (("time",), {"units": "s"})


def test_changes_show_at_the_commit_and_only_to_later_readers(labelled):
    before, early = labels_in(labelled), gpuarr.open(labelled)
    with pytest.raises(KeyError), gpuarr.open(labelled, mode="r+") as file:
        file["u"].attrs.clear()
        file["u"].dims = None
        file["absent"]
    assert labels_in(labelled) == before
    with gpuarr.open(labelled, mode="r+") as file:
        attrs = file["time"].attrs
        attrs["history"] = ["made"]
        file.commit()
        attrs["history"].append("checked")
        attrs["units"] = np.bytes_("s")
        file["u"].dims = ("time", "y")
        assert file.create("w", 4, "i1", dims="y").dims == ("y",)
    assert early["time"].attrs == {"units": "s"}
    after = labels_in(labelled)
    assert after["time"][1] == repr({"units": np.bytes_("s"), "history": ["made", "checked"]})
    assert after["u"] == (("time", "y"), repr(TYPED))


def test_a_bad_change_is_refused_and_costs_no_other(labelled):
    with pytest.raises(TypeError, match="not JSON"), gpuarr.open(labelled, mode="r+") as file:
        with pytest.raises(TypeError, match="not JSON"):
            file["u"].attrs["bad"] = object()
        with pytest.raises(ValueError, match="would have the length"):
            file["u"].dims = ("x", "time")
        with pytest.raises(ValueError, match="would have the length"):
            file.create("w", 5, "i1", dims="x")
        file["time"].attrs["units"] = "h"
        file["u"].attrs["plain"].append(object())
    assert labels_in(labelled) == {
        "u": (("time", "x"), repr(TYPED)),
        "time": (("time",), "{'units': 'h'}"),
    }


def test_an_editor_that_is_dropped_says_that_they_are_not_stored(labelled):
    file = gpuarr.open(labelled, mode="r+")
    file["u"].attrs["units"] = "m"
    with pytest.warns(RuntimeWarning, match="not stored"):
        del file


def test_new_values_keep_the_labels_and_a_deletion_drops_them(labelled):
    with gpuarr.open(labelled, mode="r+") as file:
        file["time"], file["u"] = np.arange(5), U.ravel()
    assert labels_in(labelled) == {"time": (("time",), "{'units': 's'}"), "u": (None, repr(TYPED))}
    with gpuarr.open(labelled, mode="r+") as file:
        old = file["time"]
        del file["time"]
        file["time"] = TIME
        with pytest.raises(ValueError, match="deleted"):
            old.attrs["units"] = "h"
    assert labels_in(labelled)["time"] == (None, "{}")


def test_what_h5py_changes_shows_and_outlasts_our_changes(labelled):
    with h5py.File(labelled, "r+") as file:
        file["time"].attrs.update(units="h", step=np.float32(0.5))
        del file["u"].attrs["affine"]
    with gpuarr.Writer(labelled, mode="a") as writer:
        writer.append({"u": U, "time": TIME})
    assert labels_in(labelled)["time"][1] == repr({"units": "h", "step": np.float32(0.5)})
    with gpuarr.open(labelled, mode="r+") as file:
        assert "affine" not in file["u"].attrs
        file["time"].attrs["units"] = "s"
        del file["time"].attrs["step"]
    assert gpuarr.open(labelled)["time"].attrs == {"units": "s"}
    assert "affine" not in gpuarr.open(labelled)["u"].attrs


def test_axes_that_h5py_names_are_dims_in_any_file():
    gpuarr.save({"u": U, "t": TIME}, "ours.h5")
    with h5py.File("theirs.h5", "w") as file:
        file["u"], file["t"] = U, TIME
    for name in ("ours.h5", "theirs.h5"):
        with h5py.File(name, "r+") as file:
            file["t"].make_scale("t")
            file["u"].dims[0].attach_scale(file["t"])
            file["u"].dims[1].label = "x"
            gpuarr.save(dict(file), "from h5py.h5")
        gpuarr.save(gpuarr.open(name), "copy.h5")
        assert gpuarr.open(name)["u"].dims == ("t", "x")
        for copy in ("copy.h5", "from h5py.h5"):
            assert labels_in(copy) == {"u": (("t", "x"), "{}"), "t": (("t",), "{}")}


def test_a_writer_names_the_axes_and_appending_keeps_all(labelled, path):
    with gpuarr.Writer(path, dims=("time", "x")) as writer:
        writer.append(U)
    assert dims_in(path) == {"data": ("time", "x")}
    with pytest.raises(ValueError, match="appending cannot change"):
        gpuarr.Writer(path, mode="a", dims=("t", "x"))
    gpuarr.save(gpuarr.open(labelled)["u"], path)
    with gpuarr.Writer(path, mode="a", dims=("time", "x"), attrs={"more": 1}) as writer:
        writer.append(U)
    assert labels_in(path) == {"data": (("time", "x"), repr(TYPED))}
    assert repr(gpuarr.open(path).attrs.typed()) == repr(TYPED | {"more": 1})
    with gpuarr.Writer("joined.h5") as writer:
        writer.append(gpuarr.open(path)["data"])
    assert labels_in("joined.h5") == labels_in(path)


def test_info_shows_them(labelled, capsys):
    assert main(["info", labelled]) == 0
    shown = capsys.readouterr().out
    assert "time=3 x x=4" in shown and "time/units" in shown
    assert main(["info", labelled, "--json"]) == 0
    time = json.loads(capsys.readouterr().out)["arrays"][1]
    assert (time["dims"], time["attrs"]) == (["time"], {"units": "s"})


def save_at_once(arrays, **options):
    gpuarr.save(arrays, "a.h5", **options)


def write_in_batches(arrays, **options):
    for mode, rows in (("w", slice(2)), ("a", slice(2, 3))):
        with gpuarr.Writer("a.h5", mode, **options) as writer:
            writer.append({name: array[rows] for name, array in arrays.items()})


@pytest.mark.parametrize("write", [save_at_once, write_in_batches])
@pytest.mark.parametrize(
    ("options", "rounded"),
    [
        ({"keep_bits": 3}, {"u", "v"}),
        ({"abs_error": 2.0}, {"u", "v"}),
        ({"keep_bits": {"u": 3}}, {"u"}),
        ({"keep_bits": {"u": 3, "v": None}, "abs_error": {"time": 2.0}}, {"u", "time"}),
    ],
)
def test_rounding_spares_a_coordinate_unless_it_is_named(write, options, rounded):
    arrays = {"u": U, "v": U, "time": TIME}
    write(arrays, dims=("time", "x"), **options)
    loaded = gpuarr.load("a.h5", "cpu")
    assert {name for name in arrays if (loaded[name] != arrays[name]).any()} == rounded


@pytest.mark.parametrize("write", [save_at_once, write_in_batches])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep_bits": {"w": 3}}, "keep_bits names 'w', but the arrays are 'u', 'n'"),
        ({"abs_error": {"n": 1.0}}, "'n' has none"),
        ({"abs_error": {"u": 0}}, "above zero"),
    ],
)
def test_rounding_that_would_do_nothing_is_refused(write, options, words):
    with pytest.raises(ValueError, match=words):
        write({"u": U, "n": np.arange(3)}, **options)


def test_rounding_spares_listed_coordinates_and_marks_for_missing_values():
    with gpuarr.open("a.h5", mode="w") as file:
        file["u"], file["lat"], file["marked"] = U, U, U
        file["u"].attrs.update(coordinates="lat", _FillValue=np.nan)
        file["marked"].attrs["_FillValue"] = -999.9
    gpuarr.save(gpuarr.open("a.h5"), "b.h5", keep_bits=2)
    loaded = gpuarr.load("b.h5", "cpu")
    assert [name for name in loaded if (loaded[name] != U).any()] == ["u"]
    with pytest.raises(ValueError, match="'marked' has a _FillValue"):
        gpuarr.save(gpuarr.open("a.h5"), "b.h5", keep_bits={"marked": 2})


@pytest.mark.parametrize("write", [save_at_once, write_in_batches])
@pytest.mark.parametrize("key", ["_FillValue", "missing_value", "scale_factor"])
def test_a_files_attribute_can_spare_an_array(write, key):
    write({"u": U, "v": U}, attrs={f"u/{key}": 1.1, key: 1.1}, abs_error=0.25)
    loaded = gpuarr.load("a.h5", "cpu")
    assert [name for name in loaded if (loaded[name] != U).any()] == ["v"]
    with pytest.raises(ValueError, match=key):
        write({"u": U}, attrs={key: 1.1}, abs_error=0.25)


@pytest.mark.parametrize("write", [save_at_once, write_in_batches])
def test_a_scale_is_no_obstacle_to_a_relative_error(write):
    write({"u": U}, attrs={"scale_factor": 4}, keep_bits=2)
    assert (gpuarr.load("a.h5", "cpu")["u"] != U).any()
    with gpuarr.open("a.h5", mode="r+") as file:
        file["u"].attrs["scale_factor"] = 4
        with pytest.raises(ValueError, match="scale_factor"):
            file.create("v", 3, "f4", abs_error=0.25).attrs["scale_factor"] = 4


def test_convert_rounds_nothing_whose_error_a_scale_would_magnify():
    with gpuarr.open("a.h5", mode="w") as file:
        for name, scale in {"large": np.float32(-100), "one": 1, "small": 0.01}.items():
            file[name] = U
            file[name].attrs["scale_factor"] = scale
    assert main(["convert", "a.h5", "b.h5", "--abs-error", "0.25"]) == 0
    loaded = gpuarr.load("b.h5", "cpu")
    assert [name for name in loaded if (loaded[name] != U).any()] == ["one", "small"]


@pytest.mark.parametrize("mapping", [{"u": 0.25}, {"u": 0.25, "v": None}, {}])
def test_appending_never_rounds_what_a_mapping_leaves_exact(mapping):
    save_at_once({"u": U, "v": U}, abs_error=0.25, keep_bits=9)
    with pytest.raises(ValueError, match="appending cannot change"):
        gpuarr.Writer("a.h5", "a", abs_error=mapping)
    gpuarr.Writer("a.h5", "a", abs_error={"u": 0.25, "v": 0.25}).close()


@pytest.mark.parametrize("write", [save_at_once, write_in_batches])
def test_rounding_spares_a_coordinate_that_groups_share(write):
    write({"run1/u": U, "run2/u": U, "time": TIME}, dims=("time", "x"), keep_bits=3)
    with gpuarr.open("a.h5") as file:
        assert (file["time"].dims, file["time"][:].tolist()) == (("time",), TIME.tolist())


def test_create_rounds_a_coordinate_since_it_is_named():
    with gpuarr.open("a.h5", mode="w") as file:
        file.create("x", 2, "f4", abs_error=0.5, dims="x")[...] = [1.25, 2.75]
    assert gpuarr.load("a.h5", "cpu")["x"].tolist() == [1, 3]


def test_a_rounded_array_takes_no_number_as_its_fill_value():
    with gpuarr.open("a.h5", mode="w") as file:
        u = file.create("u", 2, "f4", keep_bits=7)
        with pytest.raises(ValueError, match="use NaN"):
            u.attrs["_FillValue"] = -9999  # which would be stored as -9984
        with pytest.raises(ValueError, match="use NaN"):
            u.attrs = {"missing_value": -9999}
        u.attrs["_FillValue"] = np.float32("nan")
    assert labels_in("a.h5") == {"u": (None, repr({"_FillValue": np.float32("nan")}))}


def test_new_values_take_over_no_labels_that_would_misdescribe_them(labelled):
    with gpuarr.open(labelled, mode="r+") as file:
        with pytest.raises(ValueError, match="'u' has the attribute 'scale_factor'"):
            file["u"] = U.astype("f8")
        assert file["u"].dtype == "f4"
        file["u"].attrs = {"units": "K"}
        file["u"] = U.T.astype("f8")
    assert labels_in(labelled)["u"] == (None, "{'units': 'K'}")


def test_a_given_attribute_replaces_that_of_an_array(labelled):
    with gpuarr.open(labelled) as file:
        gpuarr.save(file["time"], "b.h5", attrs={"units": "h"})
        gpuarr.save(file, "c.h5", attrs={"time/units": "h"})
    for path, name, key in (("b.h5", "data", "units"), ("c.h5", "time", "time/units")):
        with gpuarr.open(path) as file:
            assert (file[name].attrs, file.attrs[key]) == ({"units": "h"}, "h")
