"""Stock readers see numbers as numbers, and NetCDF's see named dimensions."""

import contextlib
import warnings
from pathlib import Path

import blosc2
import h5py
import numpy as np
import pytest

import gpuarr
from tests.support.forging import forge_manifest, manifest_of
from tests.support.labelled import labels_in, netcdf_dims
from tests.support.optional import skip_without
from tests.support.samples import drop_index, flip

skip_without("h5netcdf", "netCDF4", "xarray")

U = np.arange(12, dtype="f4").reshape(3, 4)
PATH = Path("a.h5")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(arrays, dims, **options):
    gpuarr.save(arrays, PATH, dims=dims, codec="gzip", **options)


def put(file, name, values, dims):
    file.create(name, values.shape, values.dtype, codec="gzip", dims=dims)[...] = values


def datasets():
    names = []
    with h5py.File(PATH) as file:
        file.visit(names.append)
    return set(names)


@pytest.fixture(params=["by hand", "by the library"])
def with_attrs(request):
    def make(values, attrs, dims):
        with gpuarr.open(PATH, mode="w") as file:
            put(file, "u", values, dims)
            file.attrs = file["u"].attrs = attrs
        if request.param == "by hand":
            gpuarr.save(gpuarr.open(PATH), PATH, codec="gzip")

    return make


def test_h5py_sees_numbers_as_numbers(with_attrs):
    numbers = {
        "spacing": (0.5, 0.5, 2),
        "counts": [1, 2],
        "flags": [True, False],
        "affine": np.eye(3, dtype="f4"),
        "small": np.int8(-3),
        "large": 2**63,
        "nan": float("nan"),
    }
    others = {"uneven": [[1], [2, 3]], "inexact": [2**53 + 1, 0.5], "empty": [], "none": None}
    with_attrs(U, numbers | others | {"text": "é", "texts": ["a", "bé"]}, ("y", "x"))
    with h5py.File(PATH) as file:
        for attrs in (file.attrs, file["u"].attrs):
            for name, value in numbers.items():
                np.testing.assert_array_equal(attrs[name], np.array(value), strict=True)
            assert [attrs[name] for name in others] == [
                *(b"[[1], [2, 3]]", b"[9007199254740993, 0.5]", b"[]", b"null")
            ]
            assert attrs["text"].decode() == "é"
            assert [text.decode() for text in attrs["texts"]] == ["a", "bé"]
    assert netcdf_dims(PATH) == {"u": ("y", "x")}


@pytest.mark.parametrize("engine", ["h5netcdf", "netcdf4"])
def test_xarray_applies_cfs_conventions(with_attrs, engine):
    import xarray

    shown = {"units": "K", "flags": ["a", "bé"]}
    packing = {"scale_factor": np.float32(0.5), "_FillValue": 7}
    with_attrs(U.astype("i2"), shown | packing, ("y", "x"))
    netcdf_dims(PATH)
    with xarray.open_dataset(PATH, engine=engine) as dataset:
        u = dataset["u"].load()
    assert (u.dims, u.encoding["_FillValue"].dtype) == (("y", "x"), "i2")
    assert u.attrs == shown | {"__gpuarr_dtype__": "int16"}
    np.testing.assert_array_equal(u.values, np.where(U == 7, np.nan, U / 2), strict=True)


def test_attributes_with_the_names_that_scales_use(with_attrs):
    attrs = {"NAME": "mine", "CLASS": "DIMENSION_SCALE", "REFERENCE_LIST": 3}
    with_attrs(U[0], attrs, "x")
    for dims in ("u", "x"):
        with gpuarr.open(PATH, mode="r+") as file:
            file["u"].dims = dims
        assert netcdf_dims(PATH) == {"u": (dims,)}
        assert gpuarr.open(PATH)["u"].attrs == attrs
    with h5py.File(PATH) as file:
        assert file["u"].attrs["NAME"] == b"mine"


def test_blosc2_sees_an_arrays_attributes(with_attrs):
    with_attrs(U, {"spacing": np.array([0.5, 2])}, None)
    gpuarr.save(gpuarr.open(PATH)["u"], "a.b2nd", attrs={"spacing": 1})
    stock = blosc2.open("a.b2nd", mode="r")
    assert stock.vlmeta["spacing"] == 1
    with gpuarr.open(PATH, mode="r+") as file:
        file.attrs.clear()
        gpuarr.save(file["u"], "a.b2nd")
    stock = blosc2.open("a.b2nd", mode="r")
    assert stock.vlmeta["spacing"] == [0.5, 2]


def test_names_that_netcdf_cannot_take_as_they_are():
    cases = {
        "u": (U, ("y", "x"), ("y", "x")),
        "y": (U[:, 0], None, ("y",)),
        "station": (U[:2], ("station", "x"), ("station", "x")),
        "square": (U[:, :3], ("y", "y"), ("y", "y")),
        "partly": (U, (None, "x"), ("partly_dim_0", "x")),
        "unnamed": (U[0], None, ("unnamed_dim_0",)),
        "clash": (U, ("u", "g"), ("u_", "g_")),
        "odd": (U, ("m/s", "."), ("m_s", "._")),
        "empty": (U[:0], ("none", "x"), ("none", "x")),
        "one": (np.array(2.5), (), ()),
        "g/inner": (U, ("y", "x"), ("y", "x")),
        "i/x": (U[:, 0], None, ("x_dim_0",)),
        "h/other": (U.T, ("y", "x"), ("y", "x")),
    }
    dims = {name: case[1] for name, case in cases.items() if case[1]}
    save({name: case[0] for name, case in cases.items()}, dims)
    assert netcdf_dims(PATH) == {name: case[2] for name, case in cases.items()}
    assert "g/y" not in datasets() and {"g/x", "h/y"} <= datasets()
    drop_index(PATH)
    assert {name: gpuarr.open(PATH)[name].dims for name in dims} == dims
    assert list(gpuarr.open(PATH)) == list(cases)


def test_more_axes_than_one_heap_holds():
    save({f"u{n}": U[:1, :2] for n in range(90)}, ("y", "x"))
    with h5py.File(PATH) as file:
        found = {tuple(axis[0].name for axis in file[f"u{n}"].dims) for n in range(90)}
        assert (found, len(file["x"].attrs["REFERENCE_LIST"])) == ({("/y", "/x")}, 90)


def test_dimensions_grow_with_their_arrays():
    with gpuarr.Writer(PATH, codec="gzip", dims={"u": ("t", "x"), "v": "t"}) as writer:
        for _ in range(2):
            writer.append({"u": U, "v": U[:, 0]})
            writer.commit()
    assert netcdf_dims(PATH) == {"u": ("t", "x"), "v": ("t",)}
    for name, rows, dim in (("v", U[:, 0], "v_t"), ("u", U, "t")):
        with gpuarr.Writer(PATH, mode="a") as writer:
            writer.append({name: rows})
        assert netcdf_dims(PATH) == {"u": ("t", "x"), "v": (dim,)}
    assert datasets() == {"u", "v", "t", "x"}


def test_commits_that_change_no_dims_leave_the_heap_alone():
    save({"u": U}, ("t", "x"))
    for step in range(3):
        with gpuarr.Writer(PATH, mode="a") as writer:
            writer.append(U)
        with gpuarr.open(PATH, mode="r+") as file:
            file["u"].attrs["step"] = step
    assert PATH.read_bytes().count(b"GCOL") == 1


@pytest.mark.parametrize("name", ["u", "x"])
def test_replacing_an_array_leaves_no_heap_behind(name):
    arrays, sizes = {"u": U, "v": U, "x": U[0]}, []
    save(arrays, ("y", "x"))
    with gpuarr.open(PATH, mode="r+") as file:
        for _ in range(12):
            del file[name]
            put(file, name, arrays[name], ("y", "x")[-arrays[name].ndim :])
            file.commit()
            sizes.append(PATH.stat().st_size)
    assert sizes[-1] - sizes[3] < 4096
    assert netcdf_dims(PATH) == {"u": ("y", "x"), "v": ("y", "x"), "x": ("x",)}


@pytest.mark.parametrize("seed", range(2))
def test_any_edits_leave_what_a_fresh_save_would(seed):
    rng, lengths = np.random.default_rng(seed), {"x": 2, "y": 3, "g": 1}
    names = ["u", "x", "y", "g/u", "g/x", "g"]
    save({"kept": U[:2, :3]}, ("x", "y"))
    for _ in range(5):
        with gpuarr.open(PATH, mode="r+") as file:
            for name in rng.choice(names, 4).tolist():
                dims = rng.choice(list(lengths), rng.integers(1, 3)).tolist()
                values = rng.random([lengths[dim] for dim in dims])
                if name in file and rng.random() < 0.3:
                    file[name].dims = None
                elif name in file:
                    del file[name]
                is_blocked = "g" in file if "/" in name else name == "g" and "g/" in str(list(file))
                if name not in file and not is_blocked and rng.random() < 0.8:
                    put(file, name, values, dims)
                    file[name].attrs["by"] = name
                if rng.random() < 0.3:
                    file.commit()
            listed = set(file)
        assert set(gpuarr.open(PATH)) == listed
        seen, labels, found = netcdf_dims(PATH), labels_in(PATH), datasets()
        with h5py.File(PATH) as file:
            numbers = [file[name].attrs.get("_Netcdf4Dimid", -1) for name in found]
        assert set(numbers) - {-1} == set(range(len(numbers) - numbers.count(-1)))
        edited = PATH.read_bytes()
        gpuarr.save(gpuarr.open(PATH), PATH, codec="gzip")
        assert (netcdf_dims(PATH), labels_in(PATH), datasets()) == (seen, labels, found)
        PATH.write_bytes(edited)


def test_a_variable_that_another_program_adds_stays_attached():
    import h5netcdf

    save({"u": U}, ("y", "x"))
    with h5netcdf.File(PATH, "r+") as file:
        file.create_variable("theirs", ("y", "x"), data=U)
    with gpuarr.open(PATH, mode="r+") as file:
        put(file, "v", U, ("y", "x"))
        put(file, "x", U[0], "x")
        file.commit()
        del file["u"], file["v"]
    assert netcdf_dims(PATH) == {"x": ("x",), "theirs": ("y", "x")}
    with gpuarr.open(PATH, mode="r+") as file:
        del file["x"]
        put(file, "w", U.T, ("b", "a"))
    assert netcdf_dims(PATH) == {"w": ("b", "a"), "theirs": ("y", "x")}


def test_netcdf4_can_add_to_a_saved_file():
    save({"u": U}, ("y", "x"))
    netcdf_dims(PATH)
    import netCDF4

    with netCDF4.Dataset(PATH, "r+") as file:
        file["u"].units = "K"
        file.createDimension("a", 2)
        file.createVariable("theirs", "f4", ("y", "a"))[:] = U[:, :2]
    assert gpuarr.open(PATH)["u"].attrs == {"units": "K"}
    with gpuarr.open(PATH, mode="r+") as file:
        file["u"].dims = ("y", "b")
    assert netcdf_dims(PATH) == {"u": ("y", "b"), "theirs": ("y", "a")}


def test_a_coordinate_that_another_program_adds_is_kept():
    import h5netcdf

    save({"u": U}, ("y", "x"))
    with h5netcdf.File(PATH, "r+") as file:
        file.create_variable("y", ("y",), data=U[:, 1])
    with gpuarr.open(PATH, mode="r+") as file:
        put(file, "v", U, ("y", "x"))
    assert netcdf_dims(PATH) == {"u": ("y", "x"), "v": ("y", "x"), "y": ("y",)}
    with gpuarr.Writer(PATH, mode="a") as writer:
        writer.append({"u": U, "v": U})
    assert netcdf_dims(PATH) == {"u": ("y_", "x"), "v": ("y_", "x"), "y": ("y",)}
    np.testing.assert_array_equal(gpuarr.open(PATH)["y"], U[:, 1])


def test_scales_that_h5py_gave_our_arrays_stay():
    save({"u": U[:, 0], "v": U, "t": U[:, 1], "other": U[0]}, None)
    with h5py.File(PATH, "r+") as file:
        for name in ("t", "other"):
            file[name].make_scale(name)
        file["u"].dims[0].attach_scale(file["t"])
    with gpuarr.open(PATH, mode="r+") as file:
        file["v"].dims = ("t", "x")
        file.commit()
        file["w"] = file["v"]
        del file["w"]
    assert netcdf_dims(PATH) == {"u": ("t",), "v": ("t", "x"), "t": ("t",), "other": ("other",)}
    with gpuarr.open(PATH, mode="r+") as file:
        del file["t"], file["u"]
    assert netcdf_dims(PATH) == {"v": ("t", "x"), "other": ("other",)}
    assert gpuarr.open(PATH)["other"].attrs == {}


@pytest.mark.parametrize("count", [1, 9])
def test_a_scale_that_h5py_adds_is_not_mixed_up_with_ours(count):
    names = [f"u{n}" for n in range(count)]
    save(dict.fromkeys(names, U), ("y", "x"))
    with h5py.File(PATH, "r+") as file:
        for name in ("a", "xy", "z"):
            file.create_dataset(name, data=np.arange(7)).make_scale(name)
    theirs = {name: (name,) for name in ("a", "xy", "z")}
    assert netcdf_dims(PATH) == dict.fromkeys(names, ("y", "x")) | theirs


def test_a_dimension_is_unlimited_only_if_an_array_can_grow_along_it():
    def unlimited():
        netcdf_dims(PATH)
        import netCDF4

        with netCDF4.Dataset(PATH) as file:
            return {name: dim.isunlimited() for name, dim in file.dimensions.items()}

    save({"u": U}, ("t", "x"))
    assert unlimited() == {"t": True, "x": False}
    with gpuarr.open(PATH, mode="r+") as file:
        del file["u"]
        put(file, "u", U[:, :2], ("t", "x"))
        put(file, "v", U, ("t", "y"))
    assert unlimited() == {"t": True, "x": False, "y": False}
    with gpuarr.open(PATH, mode="r+") as file:
        put(file, "w", U[0], "y")
    assert unlimited() == {"t": True, "x": False, "y": True}


def test_a_long_name_gives_dimensions_that_netcdf_can_open():
    name = "é" * 127
    save({name: U, "u": U}, {"u": ("y" * 1000, "x")})
    found = netcdf_dims(PATH)
    assert found["u"][1] == "x" and len({*found["u"], *found[name]}) == 4


@pytest.fixture
def labelled(with_attrs):
    with_attrs(U, {f"n{n}": np.int8(n) for n in range(9)} | {"units": "mm"}, ("y", "x"))
    return labels_in(PATH)


def test_gpuarr_reads_and_edits_without_the_global_heap(labelled):
    content = bytearray(PATH.read_bytes())
    start = content.index(b"GCOL")
    content[start : start + 4096] = bytes(4096)
    PATH.write_bytes(content)
    with pytest.raises(gpuarr.CorruptFileError, match="labels of 'u' as other programs read"):
        gpuarr.verify(PATH)
    with gpuarr.open(PATH, mode="r+") as file:
        file["u"][0], file["u"].attrs["units"], file.attrs["more"] = U[0], "mm", 1
        file["u"].dims = ("y", "other")
        file.commit()
        file["u"].dims = ("y", "x")
    with gpuarr.Writer(PATH, mode="a") as writer:
        writer.append(U)
    assert labels_in(PATH) == labelled
    assert netcdf_dims(PATH) == {"u": ("y", "x")}


def test_a_flip_in_the_labels_is_caught(labelled):
    """Wherever a name or a value is stored, in the manifest, the index or a copy."""
    content, heap = PATH.read_bytes(), PATH.read_bytes().index(b"GCOL")
    offsets = [heap + 16, heap + 32, heap + 59]  # an object's index, and both references
    for word in (b'"dims":["y', b'"scales":{"y', b'"n3":"int8', b"mm", b"This is a net"):
        offsets += [
            at + len(word) - 1 for at in range(len(content)) if content.startswith(word, at)
        ]
    end, caught = len(content), set()
    if content.endswith(b"GAINDEX\x03"):
        end = content.index(b'{"uuid"')
    for offset in offsets:
        flip(PATH, offset, 1)
        with warnings.catch_warnings(record=True, action="always") as told:
            with contextlib.suppress(gpuarr.CorruptFileError):
                assert labels_in(PATH) == labelled
            try:
                gpuarr.verify(PATH)
                assert gpuarr.open(PATH, verify=True).attrs["units"] == "mm"
            except gpuarr.CorruptFileError:
                caught.add(offset)
        assert offset in caught or offset >= end, (offset, told)
        flip(PATH, offset, 1)
    assert len(caught) > 8


@pytest.mark.parametrize(
    "forged",
    [
        {"labels": {"u": {"dims": ["y"]}}},
        {"labels": {"u": {"dims": [1, 2]}}},
        {"labels": {"absent": {"attrs": {"a": 1}}}},
        {"labels": {"u": []}},
        {"labels": {"u": {"attrs": {"a": 1}, "attr_dtypes": 3}}},
        {"scales": {"y": [["u", 2]]}},
    ],
    ids=str,
)
def test_impossible_labels_are_damage(forged):
    save({"u": U}, ("y", "x"))
    forge_manifest(PATH, manifest_of(PATH) | forged)
    with pytest.raises(gpuarr.CorruptFileError, match="manifest is invalid"):
        gpuarr.open(PATH)
