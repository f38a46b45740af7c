"""The advice in the errors of appending, editing and open arrays works when followed."""

import contextlib
import os
import re
from pathlib import Path

import blosc2
import h5py
import numpy as np
import pytest

import gpuarr
from gpuarr.formats.hdf5 import editions
from tests.support import cli_runner
from tests.support.samples import assert_same

X = np.arange(6.0).reshape(2, 3)
TWICE = np.concatenate([X, X])
ROWS = [np.ones(1), np.ones(2)]

run = cli_runner.run
pytestmark = pytest.mark.usefixtures("run")  # for its empty folder


def advises(words):
    errors = LookupError, TypeError, ValueError, OSError, gpuarr.GpuarrError
    return pytest.raises(errors, match=re.escape(words))


def appended(path, rows, **options):
    with gpuarr.Writer(path, "a", sync=False, **options) as writer:
        writer.append(rows)
    return gpuarr.load(path, "cpu")


def stored(value, **options):
    gpuarr.save(value, "a.h5", sync=False, **options)
    return gpuarr.open("a.h5")["data"]


@pytest.fixture
def matrix():
    return pytest.importorskip("scipy.sparse").csr_array(X)


def from_h5py():
    with h5py.File("in.h5", "w") as file:
        file["data"] = X
    return "in.h5"


def from_numpy():
    np.save("in.npy", X)
    return "in.npy"


def copied_by_h5py():
    gpuarr.save(X, "own.h5")
    with h5py.File("own.h5") as own, h5py.File(from_h5py(), "r+") as file:
        file.attrs.update(own.attrs)
    return "in.h5"


def sharded():
    gpuarr.dask.save(pytest.importorskip("dask.array").from_array(X, chunks=1), "in.h5")
    return "in.h5"


def rebuilt():
    gpuarr.save({"data": X, "other": TWICE}, "in.h5")
    with h5py.File("in.h5", "r+") as file:
        del file["data"]
        file.create_dataset(
            "data", data=X, chunks=gpuarr.open("in.h5")["other"].chunks, maxshape=(None, 3)
        )
    return "in.h5"


@pytest.mark.parametrize("make", [from_h5py, from_numpy, copied_by_h5py, sharded, rebuilt])
def test_a_file_that_cannot_be_continued_is_converted(run, make):
    path = make()
    for refused in (lambda: gpuarr.Writer(path, "a"), lambda: gpuarr.open(path, mode="r+")):
        with advises("`gpuarr convert") as error:
            refused()
    options = re.search("`gpuarr convert(.*?)`", str(error.value))[1]
    assert run(f"convert {path} out.h5 {options}").status == 0
    appended("out.h5", {"data": X})
    with gpuarr.open("out.h5", mode="r+") as file:
        assert_same(file["data"][:], TWICE)


def test_a_b2nd_file_is_converted_or_appended_to(run):
    gpuarr.save(X, "a.b2nd")
    with advises("`gpuarr convert` copies one, or append with gpuarr.Writer"):
        gpuarr.open("a.b2nd", mode="r+")
    assert_same(appended("a.b2nd", X), TWICE)
    run("convert a.b2nd a.h5")
    with gpuarr.open("a.h5", mode="r+") as file:
        assert_same(file["data"][:], TWICE)


def test_a_file_at_its_last_edition_is_converted(run, monkeypatch):
    gpuarr.save(X, "a.h5")
    with gpuarr.open("a.h5", mode="r+") as file:
        file["data"] = TWICE
        file.commit()
        file.attrs["commits"] = 2
    monkeypatch.setattr(editions, "LAST_EDITION", 2)
    with advises("`gpuarr convert`"):
        gpuarr.open("a.h5", mode="r+")
    run("convert a.h5 b.h5")
    with gpuarr.open("b.h5", mode="r+") as file:
        file["data"][0] = 0
    assert_same(gpuarr.load("b.h5")[1:], TWICE[1:])


def test_a_file_with_a_sparse_matrix_is_edited(matrix):
    gpuarr.save({"x": X, "m": matrix}, "a.h5")
    with advises('gpuarr.open(path, mode="r+")'):
        gpuarr.Writer("a.h5", "a")
    with gpuarr.open("a.h5", mode="r+") as file:
        file["x"] = TWICE
    assert_same(gpuarr.load("a.h5", name="x"), TWICE)


@pytest.mark.parametrize(
    ("first", "wrong", "advice", "right", "expected"),
    [
        (X, X[0], "row[None]", X[0][None], TWICE[:3]),
        (X, X.astype("f4"), "astype()", X.astype("f4").astype("f8"), TWICE),
        (X[0], np.float64(3), "[value]", [np.float64(3)], X.ravel()[:4]),
        (["a"], "bc", "[row]", ["bc"], ["a", "bc"]),
        (ROWS, [np.float64(1)], "[[value]]", [[np.float64(1)]], [*ROWS, ROWS[0]]),
        (X[0], [2**63 + 1, -1], "pass an array", np.array([3.0]), X.ravel()[:4]),
        ({"a": X, "b": X}, X, "a mapping", {"a": X, "b": X}, {"a": TWICE, "b": TWICE}),
    ],
)
def test_a_refused_batch(first, wrong, advice, right, expected):
    with gpuarr.Writer("a.h5", sync=False) as writer:
        writer.append(first)
        with advises(advice):
            writer.append(wrong)
        writer.append(right)
    np.testing.assert_equal(gpuarr.load("a.h5"), expected)


def test_other_arrays_take_another_writer():
    gpuarr.save({"a": X, "b": X}, "a.h5")
    with gpuarr.Writer("a.h5", "a") as writer:
        writer.append({"a": X})
        with advises('open another with mode="a"'):
            writer.append({"b": X})
    assert_same(appended("a.h5", {"b": X}), {"a": TWICE, "b": TWICE})


def test_options_that_a_file_has_already_are_left_out():
    gpuarr.save(X, "a.h5", codec="lz4")
    with advises("leave those options out"):
        appended("a.h5", X, codec="zstd")
    assert_same(appended("a.h5", X), TWICE)


def test_what_a_b2nd_writer_refuses():
    with gpuarr.Writer("a.b2nd") as writer:
        with advises("ragged rows to .h5"):
            writer.append(ROWS)
        with advises("one of no rows"):
            writer.commit()
        writer.append(X[:0])
    assert_same(gpuarr.load("a.b2nd"), X[:0])
    np.testing.assert_equal(appended("a.h5", ROWS), ROWS)


@pytest.mark.parametrize("first_commit_fails", [False, True])
def test_after_a_failure_mode_a_continues(monkeypatch, first_commit_fails):
    file = gpuarr.open("a.h5", mode="w")
    if not first_commit_fails:
        file.commit()
    file["lost"] = X
    with monkeypatch.context() as patch, contextlib.suppress(OSError):
        patch.setattr(os, "fsync", lambda descriptor: os.close(-1))
        file.commit()
    with advises('mode="a"'):
        file["x"] = X
    with gpuarr.open("a.h5", mode="a") as file:
        file["x"] = X
    assert_same(gpuarr.load("a.h5"), {"x": X})


def test_an_empty_file_takes_mode_a():
    Path("a.h5").touch()
    with advises('mode="a"'):
        gpuarr.open("a.h5", mode="r+")
    with gpuarr.open("a.h5", mode="a") as file:
        file["x"] = X
    assert_same(gpuarr.load("a.h5"), {"x": X})


def test_refused_edits(matrix):
    gpuarr.save({"x": np.zeros((2, 3), "f4"), "m": matrix}, "a.h5")
    with gpuarr.open("a.h5", mode="r+") as file:
        with advises("toarray()"):
            file["x"][:] = matrix
        file["x"][:] = matrix.toarray()
        assert_same(file["x"][:], X.astype("f4"))
        with advises("astype()"):
            file["x"][:] = X / 10
        file["x"][:] = (X / 10).astype("f4")
        with advises("assign to file['m']"):
            file["m"][0] = 1
        stale, file["m"] = file["m"], matrix * 2
        with advises("take it from the file again"):
            stale[:]
        assert_same(file["m"][:].toarray(), X * 2)
        with advises("delete that first"):
            file.create("m", 2, "i1")
        del file["m"]
        file.create("m", 2, "i1")
        with advises('"g/part"'):
            file["g"] = {"part": X}
        file["g/part"] = X
        with advises("store large values as arrays"):
            file.attrs["notes"] = "x" * (1 << 20)
        file["notes"] = ["x" * (1 << 20)]
    found = gpuarr.load("a.h5")
    assert found.pop("notes") == ["x" * (1 << 20)]
    assert_same(found, {"x": (X / 10).astype("f4"), "m": np.zeros(2, "i1"), "g/part": X})


def test_a_reader_of_an_earlier_commit_opens_the_file_again():
    array = stored(X)
    with gpuarr.open("a.h5", mode="r+") as file:
        file["data"][:] = X[::-1]
    with advises("open it again"):
        array[:]
    assert_same(gpuarr.open("a.h5")["data"][:], X[::-1])


def test_attributes_are_stored_by_an_editor():
    with pytest.warns(UserWarning, match=re.escape('mode="r+" and set file.attrs')):
        stored(X).attrs["units"] = "mm"
    with gpuarr.open("a.h5", mode="r+") as file:
        file.attrs["units"] = "mm"
    assert dict(gpuarr.open("a.h5").attrs) == {"units": "mm"}


def test_a_change_to_a_b2nd_attribute_is_read_with_blosc2():
    gpuarr.save(X, "a.b2nd", attrs={"n": 1})
    array = blosc2.open("a.b2nd", mode="a")
    array.vlmeta["n"] = 2
    with pytest.warns(UserWarning, match=re.escape("blosc2.open")):
        assert gpuarr.open("a.b2nd").attrs == {"n": 1}
    array = blosc2.open("a.b2nd", mode="r")
    assert array.vlmeta["n"] == 2


def test_sparse_and_ragged_arrays(matrix):
    with advises("[:], or load it with sparse=False"):
        np.asarray(array := stored(matrix))
    assert_same(array[:].toarray(), X)
    assert_same(gpuarr.load("a.h5", sparse=False), X)
    with advises("slice its columns, or save matrix.tocsr()"):
        (array := stored(matrix.tocsc())).batches(1)
    assert_same(array[:, :2].toarray(), X[:, :2])
    assert_same(next(stored(array[:].tocsr()).batches(1)).toarray(), X[:1])
    with advises("[:] for a list"):
        np.asarray(array := stored(ROWS))
    with advises("drop out="):
        array.read(out=np.empty(2))
    np.testing.assert_equal([array[:], array.read()], [ROWS, ROWS])


@pytest.mark.parametrize(
    ("value", "options", "advice", "right_value", "right_options"),
    [
        (X, {"level": 3}, "drop level=", X, {}),
        (X, {"level": 3}, 'pass codec="zstd"', X, {"codec": "zstd", "level": 3}),
        (X, {"chunks": (1,)}, "one extent for each axis", X, {"chunks": (1, 2)}),
        (X, {"chunks": (1,)}, "a number of rows", X, {"chunks": 1}),
        (X.astype(object), {}, "astype()", X.astype(object).astype(float), {}),
        (X[(None,) * 15], {}, "reshape it", X, {}),
    ],
)
def test_layouts_and_dtypes(value, options, advice, right_value, right_options):
    with advises(advice):
        stored(value, **options)
    assert_same(stored(right_value, **right_options)[:], X)
