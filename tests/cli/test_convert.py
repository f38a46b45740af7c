"""`gpuarr convert`, with each format's own library as the judge."""

import itertools
import os
import pickle
import tracemalloc
from pathlib import Path

import blosc2
import h5py
import hdf5plugin  # noqa: F401
import ml_dtypes
import numpy as np
import pytest

import gpuarr
from gpuarr.pipeline import call
from gpuarr.reading import results
from tests.support import cli_runner

pandas = pytest.importorskip("pandas")
safetensors = pytest.importorskip("safetensors.numpy")
run = cli_runner.run


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=values, chunks=True, compression="gzip")


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["data"][...]


STOCK = {
    "h5": (write_hdf5, read_hdf5),
    "b2nd": (lambda p, x: blosc2.asarray(x, urlpath=p), lambda p: blosc2.open(p)[...]),
    "npy": (lambda p, x: np.save(p, np.asfortranarray(x)), np.load),
    "npz": (lambda p, x: np.savez_compressed(p, data=x), lambda p: np.load(p)["data"]),
    "safetensors": (
        lambda p, x: safetensors.save_file({"data": x}, p),
        lambda p: safetensors.load_file(p)["data"],
    ),
}


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize(("source", "target"), list(itertools.product(STOCK, STOCK)))
def test_every_direction_in_many_parts(run, small_grid, monkeypatch, source, target):
    monkeypatch.setattr(results, "STREAMED_BYTES", 5000)
    for number, shape in enumerate([(101, 37), (2, 3, 2999)]):
        values = np.random.default_rng(0).random(shape, np.float32)
        STOCK[source][0](f"in{number}.{source}", values)
        assert run(f"convert in{number}.{source} out{number}.{target}").status == 0
        assert_same(STOCK[target][1](f"out{number}.{target}"), values)
        gpuarr.verify(f"out{number}.{target}")


@pytest.mark.parametrize("target", STOCK)
def test_memory_is_bounded_even_for_one_huge_row(run, monkeypatch, target):
    monkeypatch.setattr(results, "STREAMED_BYTES", 4 << 20)
    monkeypatch.setattr(call, "_JOB_BYTES", 4 << 20)
    gpuarr.save(np.broadcast_to(np.uint8(0), (1, 96 << 20)), "in.h5")
    tracemalloc.start()
    try:
        assert run(f"convert in.h5 out.{target} --threads 2").status == 0
        assert run(f"convert out.{target} back.h5 --threads 2").status == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        os.remove(f"out.{target}")
    assert peak < 48 << 20


@pytest.mark.parametrize(
    ("dtype", "refusing"),
    [
        ("?", ""),
        (">i2", "safetensors"),
        ("c16", "safetensors"),
        ("M8[ms]", "safetensors"),
        ("U3", "safetensors"),
        ([("温度", "f4", (2,)), ("b", "S2")], "safetensors"),
        (np.dtype("i1,f8", align=True), "safetensors"),
        (ml_dtypes.bfloat16, "npy npz"),
        (ml_dtypes.float8_e4m3fn, "npy npz"),
        ([("x", ml_dtypes.bfloat16)], "npy npz safetensors"),
    ],
    ids=str,
)
def test_a_dtype_is_kept_or_refused(run, dtype, refusing):
    values = np.ones((3, 2), dtype)
    gpuarr.save(values, "in.h5")
    for target in STOCK:
        outcome = run(f"convert in.h5 out.{target}")
        if target in refusing.split():
            assert outcome.failed_with("cannot hold 'data'")
            assert not os.path.exists(f"out.{target}")
        else:
            found = gpuarr.load(f"out.{target}", "cpu")
            assert (found.dtype, repr(found.tolist())) == (values.dtype, repr(values.tolist()))
            if target == "npy":
                assert np.load("out.npy").dtype == values.dtype


def test_several_arrays(run):
    arrays = {"a/b": np.arange(3, dtype="u1"), "é": np.float64(2)[...], "none": np.ones((0, 2))}
    gpuarr.save(arrays, "in.h5")
    for target, options, read in (
        ("h5", "--codec gzip", lambda path: gpuarr.load(path, "cpu")),
        ("NPZ", "--codec gzip", np.load),
        ("safetensors", "", safetensors.load_file),
    ):
        assert run(f"convert in.h5 out.{target} {options}").status == 0
        found = read(f"out.{target}")
        assert set(found) == set(arrays)
        for name, values in arrays.items():
            assert_same(found[name], values)
    for target in ("npy", "b2nd"):
        assert run(f"convert in.h5 out.{target}").failed_with("--name")
        assert run(f"convert in.h5 out.{target} --name a/b").status == 0
        assert_same(gpuarr.load(f"out.{target}", "cpu"), arrays["a/b"])


def attrs_of(path):
    with gpuarr.open(path) as file:
        return file.attrs


def test_attrs_are_kept_or_refused(run):
    gpuarr.save(np.ones(2), "text.h5", attrs={"units": "µm"})
    gpuarr.save(np.ones(2), "any.h5", attrs={"step": [1, None]})
    for source, target in itertools.product(("text", "any"), STOCK):
        line = f"convert {source}.h5 {source}-out.{target}"
        if target in ("npy", "npz") or (source, target) == ("any", "safetensors"):
            assert run(line).failed_with("--drop-attrs")
            assert run(f"{line} --drop-attrs").status == 0
        else:
            assert run(line).status == 0
            assert attrs_of(f"{source}-out.{target}") == attrs_of(f"{source}.h5")


def test_another_programs_attrs_and_variable_lengths_are_kept(run):
    words = ["", "é", *map(str, range(600))]
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("g/words", data=words, dtype=h5py.string_dtype())
        rows = file.create_dataset("rows", (2,), h5py.vlen_dtype("i2"))
        rows[0], rows[1] = [1, 2], [3]
        file.attrs["a"], file["g"].attrs["b"], rows.attrs["c"] = 1, "two", [3]
    assert run("convert in.h5 out.h5").status == 0
    assert attrs_of("out.h5") == {"a": 1, "g/b": "two"}
    assert gpuarr.open("out.h5")["rows"].attrs == {"c": [3]}
    found = gpuarr.load("out.h5", "cpu")
    assert found["g/words"] == words
    assert [(row.dtype, row.tolist()) for row in found["rows"]] == [("i2", [1, 2]), ("i2", [3])]


def test_ragged_rows_go_only_to_hdf5(run):
    rows = {"text": ["a", "bcd"], "blob": [b"", b"\0"]}
    with gpuarr.Writer("in.h5") as writer:
        writer.append(rows)
    assert run("convert in.h5 out.npz").failed_with("different lengths")
    assert run("convert in.h5 out.h5 --codec zstd --level 5").status == 0
    assert gpuarr.load("out.h5", "cpu") == rows


def test_a_sharded_array_becomes_one_file(run):
    values = np.arange(600.0).reshape(20, 30)
    array = pytest.importorskip("dask.array").from_array(values, chunks=(10, 15))
    gpuarr.dask.save(array, "in.h5")
    assert "4 shards" in run("info in.h5").out
    assert run("convert in.h5 out.b2nd").status == 0
    assert_same(blosc2.open("out.b2nd")[...], values)


def test_nothing_is_replaced_without_force_or_by_a_failure(run):
    gpuarr.save(np.arange(3), "a.h5")
    gpuarr.save(np.ones(1, ml_dtypes.bfloat16), "odd.h5")
    Path("old.npy").write_bytes(b"precious")
    assert run("convert a.h5 old.npy").failed_with("--force")
    assert run("convert odd.h5 old.npy --force").failed_with("cannot hold")
    assert run("convert a.h5 old.npy --force --codec zstd").failed_with("--codec")
    assert run("convert a.h5 a.csv").failed_with("does not write .csv")
    assert Path("old.npy").read_bytes() == b"precious"
    assert run("convert a.h5 a.h5 --force --codec gzip").status == 0
    assert gpuarr.load("a.h5", "cpu").tolist() == [0, 1, 2]
    assert sorted(os.listdir()) == ["a.h5", "odd.h5", "old.npy"]


@pytest.mark.parametrize("compression", ["gzip", "bz2", "xz", None])
@pytest.mark.parametrize("name", ["matrix.pkl", "matrix.npz", "matrix"])
def test_a_pandas_pickle_under_any_name(run, name, compression):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    pandas.DataFrame(values).to_pickle(name, compression=compression)
    assert run(f"convert {name} out.h5").status == 1
    assert run(f"convert --allow-pickle {name} out.h5").status == 0
    assert_same(gpuarr.load("out.h5", "cpu"), values)


def from_pickle(run, value):
    pandas.to_pickle(value, "in.pkl", compression="gzip")
    outcome = run("convert --allow-pickle --force in.pkl out.h5")
    if outcome.status:
        return outcome
    return {name: array.tolist() for name, array in gpuarr.load("out.h5", "cpu").items()}


def test_labels_that_are_not_the_default_are_kept(run):
    values = [[1, 2], [3, 4]]
    frame = pandas.DataFrame(values, index=[1, 0], columns=["a", "é"])
    assert from_pickle(run, frame) == {"data": values, "index": [1, 0], "columns": ["a", "é"]}
    assert from_pickle(run, pandas.DataFrame(values, [0, 1], range(1, 3))).keys() == {
        "data",
        "columns",
    }
    days = pandas.date_range("2020-01-01", periods=2, tz="Asia/Tokyo", unit="s")
    index = pandas.MultiIndex.from_arrays([["x", "y"], days], names=["kind", None])
    found = from_pickle(run, pandas.Series([5, 6], index, name="n"))
    assert (found["index/0"], str(found["index/1"][0])) == (["x", "y"], "2019-12-31 15:00:00")
    assert attrs_of("out.h5") == {
        "name": "n",
        "index_names": ["kind", None],
        "index/1_timezone": "Asia/Tokyo",
    }


def test_columns_of_several_dtypes_are_not_cast_to_one(run):
    columns = {"id": [2**62 + 1, 0], "x": [0.5, 1], "kind": ["a", "bc"], "n": [1, 2]}
    frame = pandas.DataFrame(columns).astype({"kind": "category", "n": "Int8"})
    expected = {f"data/{name}": values for name, values in columns.items()}
    assert from_pickle(run, frame) == expected | {"columns": list(columns)}


def test_names_of_labels_keep_their_types(run):
    assert from_pickle(run, pandas.Series([5], pandas.Index([3], name=1), name=np.int64(0)))
    assert attrs_of("out.h5") == {"name": 0, "index_names": [1]}
    dated = pandas.Series([5], name=pandas.Timestamp("2020-01-01"))
    assert from_pickle(run, dated).failed_with("--drop-attrs")


def test_a_pickled_dict_of_arrays(run):
    assert from_pickle(run, {"a": np.ones(1), 3: [[1, 2]]}) == {"a": [1], "3": [[1, 2]]}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pandas.DataFrame([[1, 2]], columns=["a", 1]), "int and str"),
        (pandas.DataFrame({"a": pandas.array([1, None])}), "missing values"),
        (pandas.Series(["a\0"], dtype=object), "no plain array"),
        ({"a": {"b": 1}}, "'a' is a dict"),
        (np.ma.ones(2), "MaskedArray"),
    ],
)
def test_a_pickle_that_would_lose_something_is_refused(run, value, message):
    assert from_pickle(run, value).failed_with(message)


def test_a_damaged_pickle_is_refused(run):
    values = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)
    pandas.to_pickle(values, "in.pkl", compression="gzip")
    data = bytearray(Path("in.pkl").read_bytes())
    data[50_000] ^= 1
    for damaged in (data, data[:1000]):
        Path("in.pkl").write_bytes(damaged)
        assert run("convert --allow-pickle in.pkl out.h5").failed_with("does not load as a pickle")


def test_a_pickle_never_runs_without_the_option(run):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("in.h5").write_bytes(pickle.dumps(MakesFolder()))
    for line in ("convert in.h5 out.h5", "info in.h5", "verify in.h5"):
        assert run(line).failed_with("--allow-pickle")
    assert os.listdir() == ["in.h5"]


def test_what_another_program_added_is_listed_and_copied(run):
    gpuarr.save(np.eye(2), "in.h5", attrs={"list": [1]})
    with h5py.File("in.h5", "a") as file:
        file["extra"], file["words"] = [1, 2], ["a", "bc"]
        file.attrs["late"], file["data"].attrs["units"], file["extra"].attrs["k"] = 1, "mm", 3
    assert "extra" in run("info in.h5").out
    assert run("convert in.h5 out.h5").status == 0
    with gpuarr.open("out.h5") as file:
        assert (file["extra"][:].tolist(), file["words"][:]) == ([1, 2], ["a", "bc"])
        assert file.attrs == {"list": [1], "late": 1}
        assert (file["data"].attrs, file["extra"].attrs) == ({"units": "mm"}, {"k": 3})


def test_several_pickles_in_one_file_are_refused(run):
    Path("two.pkl").write_bytes(pickle.dumps(np.ones(2)) + pickle.dumps(np.zeros(2)))
    assert run("convert --allow-pickle two.pkl out.h5").failed_with("after its first pickle")
    assert os.listdir() == ["two.pkl"]
