"""The advice in the errors of saving, converting, checkpoints and storage works when followed."""

import collections
import io
import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import gpuarr
from gpuarr import checkpoint
from tests.support import cli_runner
from tests.support.samples import assert_same
from tests.support.stores import NO_RETRIES

X = np.arange(6.0).reshape(2, 3)
ROWS = [np.ones(1), np.ones(2)]
MASKED = np.ma.masked_less(X, 2)

run = cli_runner.run
pytestmark = pytest.mark.usefixtures("run")  # for its empty folder


def advises(words):
    errors = TypeError, ValueError, OSError, gpuarr.GpuarrError
    return pytest.raises(errors, match=re.escape(words))


def saved(x, path="a.h5", **options):
    gpuarr.save(x, path, **options)
    return gpuarr.load(path, "cpu")


def restored(state, path="a.h5", **options):
    checkpoint.save(state, path)
    return checkpoint.load(path, **options)


class Counting:
    def state_dict(self):
        return {"x": X}


def with_attribute():
    state = collections.OrderedDict()
    state.x = X
    return state


def filled_in_place():
    gpuarr.save(X, "a.h5")
    return gpuarr.load("a.h5", out=np.broadcast_to(0.0, X.shape).copy())


# The mistake, the advice, and following it, which gives X.
CALLS = [
    (lambda: gpuarr.save("a.h5", X), "gpuarr.save(x, path)", lambda: saved(X)),
    (
        lambda: saved(X, wait=False, engine="gpu"),
        'drop engine="gpu"',
        lambda: saved(X, wait=False),
    ),
    (lambda: saved({"x": X}, "a.b2nd"), "as .h5", lambda: saved({"x": X})["x"]),
    (
        lambda: saved({"a": {"part": X}}),
        "use gpuarr.checkpoint.save",
        lambda: restored({"a": {"part": X}})["a"]["part"],
    ),
    (lambda: saved({"a": {"part": X}}), '"a/part"', lambda: saved({"a/part": X})["a/part"]),
    (lambda: saved(X.astype(int), keep_bits=3), "drop keep_bits=", lambda: saved(X.astype(int))),
    (
        lambda: saved(MASKED),
        'save {"data": x.data, "mask": np.ma.getmaskarray(x)}',
        lambda: saved({"data": MASKED.data, "mask": np.ma.getmaskarray(MASKED)})["data"],
    ),
    (
        lambda: saved({"x": X, "note": "text"}),
        "fit in attrs=",
        lambda: saved({"x": X}, attrs={"note": "text"})["x"],
    ),
    (
        lambda: saved([[0, 1, 2], [3, 4, 5], [6]]),
        "as a list of arrays",
        lambda: saved([X[0], X[1], np.array([6.0])])[:2],
    ),
    (lambda: restored({"x": X}, "a.b2nd"), "as .h5", lambda: restored({"x": X})["x"]),
    (lambda: restored(Counting()), "state_dict()", lambda: restored(Counting().state_dict())["x"]),
    (
        lambda: restored(with_attribute()),
        "make it an item",
        lambda: restored(collections.OrderedDict(x=X))["x"],
    ),
    (
        lambda: restored({"a": {"x": X}}, out={"a": {}}),
        "put None in place",
        lambda: restored({"a": {"x": X}}, out={"a": None})["a"]["x"],
    ),
    (
        lambda: (saved(X), checkpoint.load("a.h5")),
        "read it with gpuarr.load",
        lambda: gpuarr.load("a.h5", "cpu"),
    ),
    (
        lambda: (
            saved(X),
            gpuarr.load("a.h5", out=np.lib.stride_tricks.as_strided(X, strides=(0, 8))),
        ),
        "pass a copy",
        filled_in_place,
    ),
]


@pytest.mark.parametrize(("mistake", "advice", "remedy"), CALLS, ids=[row[1] for row in CALLS])
def test_calls(mistake, advice, remedy):
    with advises(advice):
        mistake()
    np.testing.assert_array_equal(remedy(), X)


def test_other_libraries_values():
    pandas, dask = pytest.importorskip("pandas"), pytest.importorskip("dask.array")
    sparse = pytest.importorskip("scipy.sparse")
    for table in (pandas.DataFrame(X), pandas.Series(X[0])):
        with advises("x.to_numpy()"):
            saved(table)
        np.testing.assert_array_equal(saved(table.to_numpy()), table)
    with advises("use gpuarr.dask.save"):
        saved(lazy := dask.from_array(X))
    gpuarr.dask.save(lazy, "lazy.h5")
    assert_same(gpuarr.load("lazy.h5", "cpu"), X)
    with advises("store it whole with gpuarr.save, or give x.toarray()"):
        restored({"x": (matrix := sparse.csr_array(X))})
    assert_same(restored({"x": matrix.toarray()})["x"], saved(matrix).toarray())
    with advises("sparse=False"):
        gpuarr.load("a.h5", "cpu", framework="jax")
    assert_same(gpuarr.load("a.h5", "cpu", sparse=False), X)


def test_tensors():
    torch = pytest.importorskip("torch")

    class Marked(torch.Tensor):
        pass

    plain = torch.from_numpy(X)
    with advises("as_subclass(torch.Tensor)"):
        restored([marked := plain.as_subclass(Marked)])
    assert restored([marked.as_subclass(torch.Tensor)])[0].equal(plain)
    with advises("to_dense()"):
        gpuarr.load("a.h5", name="0", out=(sparse := (2 * plain).to_sparse()))
    assert gpuarr.load("a.h5", name="0", out=sparse.to_dense()).equal(plain)
    bits = torch.arange(3, dtype=torch.uint8)
    with advises("save x.view(torch.uint8)"):
        saved(odd := bits.view(torch.bits8))
    assert saved(odd.view(torch.uint8)).tolist() == [0, 1, 2]
    with advises("to_empty()"):
        saved((layer := torch.nn.Linear(3, 2, device="meta")).state_dict())
    assert saved(layer.to_empty(device="cpu").state_dict())["weight"].shape == (2, 3)
    saved(X.astype(">f8"))
    with advises("without framework="):
        gpuarr.load("a.h5", "cpu", framework="torch")
    assert (gpuarr.load("a.h5", "cpu") == X).all()


@pytest.mark.parametrize("kind", ["complex", "region"])
def test_attributes_that_cannot_be_copied(run, kind):
    with h5py.File("in.h5", "w") as file:
        file["x"] = X
        file["x"].attrs["odd"] = 1j if kind == "complex" else file["x"].regionref[:1]
        file["x"].attrs["units"] = "mm"
    with h5py.File("in.h5") as file:
        for source in (file["x"], gpuarr.open("in.h5")["x"]):
            with advises("into memory and save those, or run `gpuarr convert --drop-attrs`"):
                saved(source)
            assert not os.path.exists("a.h5")
            assert_same(saved(source[...], "b.h5"), X)
        if kind == "complex":
            with advises("attrs={name: None}"):
                saved(file["x"])
            assert_same(saved(file["x"], attrs={"odd": None}), X)
            assert gpuarr.open("a.h5")["data"].attrs == {"units": "mm"}
    assert run("convert --drop-attrs in.h5 c.h5").status == 0
    assert_same(gpuarr.load("c.h5", "cpu", name="x"), X)


# How in.h5 is made, the rest of a command that fails, its advice, and the rest of one that works.
CONVERSIONS = [
    (lambda: restored({"x": X}, "in.h5"), "o.npz", "--drop-attrs", "o.npz --drop-attrs"),
    (lambda: restored({"x": X}, "in.h5"), "o.npz", "write .h5", "o.h5"),
    (lambda: saved({"x": X, "y": X}, "in.h5"), "o.npy", "--name", "o.npy --name x"),
    (lambda: saved({"x": X, "y": ROWS}, "in.h5"), "o.npz", "--name", "o.npz --name x"),
    (lambda: saved({"x": X, "y": ROWS}, "in.h5"), "o.npz", "write .h5", "o.h5"),
    (
        lambda: saved({"x": X}, "in.h5", attrs={"a": 1}),
        "o.npy",
        "--drop-attrs",
        "o.npy --drop-attrs",
    ),
    (lambda: saved({"x": X}, "in.h5"), "o.npy --codec zstd", "drop --codec", "o.npy"),
    (lambda: saved({"x": X}, "in.h5"), "o.npy --keep-bits 9", "write .h5", "o.h5 --keep-bits 9"),
]


@pytest.mark.parametrize(("make", "mistake", "advice", "remedy"), CONVERSIONS)
def test_conversions(run, make, mistake, advice, remedy):
    make()
    assert run(f"convert in.h5 {mistake}").failed_with(advice)
    assert run(f"convert in.h5 {remedy}").status == 0
    found = gpuarr.load(remedy.split()[0], "cpu")
    assert_same(found["x"] if isinstance(found, dict) else found, X)


def test_a_sparse_matrix_for_a_flat_file(run):
    saved(pytest.importorskip("scipy.sparse").csr_array(X), "in.h5")
    assert run("convert in.h5 o.npy").failed_with("gpuarr.load gives with sparse=False")
    saved(gpuarr.load("in.h5", "cpu", sparse=False), "dense.h5")
    assert run("convert dense.h5 o.npy").status == 0
    assert_same(np.load("o.npy"), X)


def test_file_objects():
    for mode, advice in [("w", '"wb"'), ("rb", 'open it with "wb"'), ("ab", 'use "wb"')]:
        with open("a.h5", mode) as stream, advises(advice):
            gpuarr.save(X, stream)
        with open("a.h5", "wb") as stream:
            gpuarr.save(X, stream)
        assert_same(gpuarr.load("a.h5", "cpu"), X)
    whole = Path("a.h5").read_bytes()

    (stream := io.BytesIO(whole)).seek(5)
    for call in (lambda: gpuarr.load(stream, "cpu"), lambda: saved(X, stream)):
        stream.seek(5)
        with advises("seek(0)"):
            call()
        stream.seek(0)
        assert_same(call(), X)

    (after_a_header := io.BytesIO(b"12345" + whole)).seek(5)
    reader, writer = os.pipe()
    os.write(writer, whole), os.close(writer)
    with open(reader, "rb") as pipe:
        for stream in (after_a_header, pipe):
            with advises("io.BytesIO(stream.read())"):
                gpuarr.load(stream)
            assert_same(gpuarr.load(io.BytesIO(stream.read()), "cpu"), X)


def test_another_scheme_through_fsspec():
    fsspec = pytest.importorskip("fsspec")
    saved(X)
    with advises("open it with fsspec and give the file object"):
        gpuarr.load(url := f"file://{os.getcwd()}/a.h5")
    with fsspec.open(url) as stream:
        assert_same(gpuarr.load(stream, "cpu"), X)


def test_a_web_address(run, web, tmp_path):
    saved(X[:1])
    url = web.at(tmp_path / "a.h5")
    with advises("URL as a string"):
        gpuarr.load(Path(url))
    with advises("Copy it to a local file with `gpuarr convert`"):
        gpuarr.Writer(url, "a")
    assert run(f"convert {url} b.h5").status == 0
    with gpuarr.Writer("b.h5", "a") as writer:
        writer.append(X[1:])
    assert_same(gpuarr.load("b.h5", "cpu"), X)

    web.delay = 0.05
    with advises('raise "timeout" in storage_options'):
        gpuarr.load(url, storage_options={"timeout": "5ms", **NO_RETRIES})
    assert_same(gpuarr.load(url, "cpu", storage_options={"timeout": "60s", **NO_RETRIES}), X[:1])


def test_appending_for_a_bucket(run, bucket):
    with advises("Work on a local file, and then copy it there with `gpuarr convert`"):
        gpuarr.Writer(bucket.at("a.h5"))
    with gpuarr.Writer("a.h5") as writer:
        writer.append(X)
    settings = bucket.options["storage_options"].items()
    flags = " ".join(f"--storage-option {k}={v}" for k, v in settings if isinstance(v, str))
    assert run(f"convert a.h5 {bucket.at('a.h5')} {flags}").status == 0
    assert_same(gpuarr.load(bucket.at("a.h5"), "cpu", **bucket.options), X)
