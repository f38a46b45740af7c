"""The advice in the errors of reading, and about other programs' files, works when followed."""

import gzip
import io
import pickle
import shutil
import warnings
from pathlib import Path

import blosc2
import h5py
import ml_dtypes
import numpy as np
import pytest

import gpuarr
from gpuarr.formats import limits
from tests.support.cli_runner import run  # noqa: F401

X = np.arange(6.0).reshape(2, 3)


@pytest.fixture(autouse=True)
def command(run):  # noqa: F811
    def succeed(line):
        assert run(line).status == 0

    return succeed


def told(advice, call, *arguments, **options):
    """Check that the call fails, or warns, with this advice."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.raises((gpuarr.GpuarrError, TypeError, ValueError, UserWarning)) as caught:
            call(*arguments, **options)
    assert advice in str(caught.value)


def load(path, **options):
    return gpuarr.load(path, "cpu", **options)


def is_x(values):
    return np.array_equal(values, X)


def flip(path, content):
    data = bytearray(Path(path).read_bytes())
    data[data.index(content)] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize(
    "wrong, advice, right",
    [
        ({"out": X.copy()}, "with name=", {"out": X * 0, "name": "x"}),
        ({"out": X.copy()}, "give a mapping", {"out": {"x": X * 0}}),
        ({"out": {"x": X * 0}, "name": "x"}, "drop name=", {"out": {"x": X * 0}}),
        (
            {"out": {"x": X * 0}, "name": "x"},
            "the list ['x']",
            {"out": {"x": X * 0}, "name": ["x"]},
        ),
        (
            {"out": {"x": X * 0}, "name": ["x", "m"]},
            "leave that",
            {"out": {"x": X * 0}, "name": ["x"]},
        ),
        ({"out": X * 0, "name": "m"}, "sparse=False", {"out": X * 0, "name": "m", "sparse": False}),
        ({"out": X * 0, "name": "rows"}, "drop out=", {"name": "rows"}),
    ],
)
def test_arguments_of_load(wrong, advice, right):
    matrix = pytest.importorskip("scipy.sparse").csr_array(X)
    gpuarr.save({"x": X, "m": matrix, "rows": [X[0], X[1], X[0, :1]]}, "a.h5")
    told(advice, load, "a.h5", **wrong)
    found = load("a.h5", **right)
    assert is_x(found["x"] if isinstance(found, dict) else found[:2])


def test_a_nested_out():
    gpuarr.checkpoint.save({"model": {"x": X}}, "a.h5")
    out = {"model": {"x": X * 0}}
    told("gpuarr.checkpoint.load", gpuarr.load, "a.h5", out=out)
    gpuarr.checkpoint.load("a.h5", out=out)
    assert is_x(out["model"]["x"])


def test_arguments_of_open():
    gpuarr.save(X * 0, "a.h5")
    told("pass mode='r+'", gpuarr.open, "a.h5", "r+")
    told("drop verify=False", gpuarr.open, "a.h5", mode="r+", verify=False)
    told('open it with mode="r+"', gpuarr.open("a.h5")["data"].__setitem__, ..., X)
    with gpuarr.open("a.h5", mode="r+") as file:
        file["data"][...] = X
    assert is_x(load("a.h5"))


@pytest.mark.parametrize("name", ["a.npy", "a.b2nd", "a.h5"])
def test_changing_a_file_that_cannot_be_edited(command, name):
    np.save("a.npy", X * 0)
    gpuarr.save(X * 0, "a.b2nd")
    with h5py.File("a.h5", "w") as file:
        file["data"] = X * 0
    told("`gpuarr convert`", gpuarr.open(name)["data"].__setitem__, ..., X)
    command(f"convert {name} b.h5")
    with gpuarr.open("b.h5", mode="r+") as file:
        file["data"][...] = X
    assert is_x(load("b.h5"))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_saving_to_a_format_that_only_convert_writes(command, suffix):
    told("`gpuarr convert`", gpuarr.save, {"x": X}, f"a{suffix}")
    gpuarr.save({"x": X}, "a.h5")
    command(f"convert a.h5 a{suffix}")
    assert is_x(load(f"a{suffix}"))


@pytest.mark.parametrize(
    "name, values, output, advice, line",
    [
        ("b", X.astype(ml_dtypes.bfloat16), "c.npz", "write .h5", "c.h5"),
        ("__metadata__", X, "c.safetensors", "write .h5", "c.h5"),
        ("b\\c", X, "c.npz", "--name", "c.npz --name x"),
        ("b", np.full((2, 2), h5py.Reference(), h5py.ref_dtype), "c.h5", "--name", "c.h5 --name x"),
    ],
)
def test_what_an_output_cannot_hold(run, command, name, values, output, advice, line):  # noqa: F811
    if values.dtype.hasobject:
        with h5py.File("a.h5", "w") as file:
            file.update({"x": X, name: values})
    else:
        gpuarr.save({"x": X, name: values}, "a.h5")
    assert run(f"convert a.h5 {output}").failed_with(advice)
    command(f"convert a.h5 {line}")
    assert is_x(load(line.split()[0], name="x"))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_pickle(command, compress):
    Path("a").write_bytes(compress(pickle.dumps(X)))
    told("`gpuarr convert --allow-pickle`", load, "a")
    command("convert --allow-pickle a b.h5")
    assert is_x(load("b.h5"))


@pytest.mark.parametrize("kind", ["zip", "old", "distributed"])
def test_pytorchs_files(command, kind):
    torch, path = pytest.importorskip("torch"), "a.pt"
    state = {"x": torch.from_numpy(X), "y": torch.ones(2)}
    if kind == "distributed":
        from torch.distributed.checkpoint import format_utils, save

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is only one process
            save(state, checkpoint_id="folder")
            told("format_utils dcp_to_torch", load, "folder/__0_0.distcp")
            format_utils.dcp_to_torch_save("folder", path)  # which that command calls
    else:
        torch.save(state, path, _use_new_zipfile_serialization=kind == "zip")
    told("`gpuarr convert`", load, path)
    told("torch.load(weights_only=True)", load, path)
    command(f"convert {path} b.h5")
    assert is_x(load("b.h5", name="x")) and is_x(torch.load(path, weights_only=True)["x"])


def test_numpys_files():
    np.save("objects.npy", X.astype(object))
    told("numpy.load(path, allow_pickle=True)", load, "objects.npy")
    gpuarr.save(np.load("objects.npy", allow_pickle=True).astype(float), "a.h5")
    assert is_x(load("a.h5"))

    np.save("narrow.npy", narrow := X.astype(ml_dtypes.float8_e5m2))
    told("gpuarr.save", load, "narrow.npy")
    gpuarr.save(narrow, "a.h5")
    assert is_x(load("a.h5"))

    with open("two.npy", "w+b") as file:
        np.save(file, X[0])
        np.save(file, X[1])
        file.seek(0)
        told("numpy.load on one open file", load, "two.npy")
        assert is_x([np.load(file), np.load(file)])

    with open("two.npz", "wb") as file:
        np.savez(file, first=X * 0)
        np.savez(stream := io.BytesIO(), last=X)
        file.write(stream.getvalue())
    told("numpy.load", load, "two.npz")
    with np.load("two.npz") as arrays:
        np.savez("last.npz", **arrays)
    assert is_x(load("last.npz"))


def test_two_savez_calls_on_one_file():
    with open("a.npz", "wb") as file:
        np.savez(file, first=X * 0)
        np.savez(file, last=X)
    told("numpy.savez wrote twice", load, "a.npz")


def test_formats_of_other_libraries():
    scipy_io, netcdf = pytest.importorskip("scipy.io"), pytest.importorskip("netCDF4")
    scipy_io.savemat("a.mat", {"x": X})
    told("scipy.io.loadmat", load, "a.mat")
    assert is_x(scipy_io.loadmat("a.mat")["x"])

    with netcdf.Dataset("a.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("n", 6)
        file.createVariable("x", "f8", ("n",))[:] = X.ravel()
    told("read it with netCDF4", load, "a.nc")
    with netcdf.Dataset("a.nc") as file:
        assert is_x(file["x"][:].reshape(X.shape))

    np.savetxt("a.txt", X)
    told("numpy.loadtxt", load, "a.txt")
    assert is_x(np.loadtxt("a.txt"))


def test_a_sparse_form_that_only_scipy_reads():
    sparse = pytest.importorskip("scipy.sparse")
    sparse.save_npz("a.npz", sparse.bsr_array(X))
    told("scipy.sparse.load_npz", load, "a.npz", sparse=True)
    assert is_x(sparse.load_npz("a.npz").toarray())


@pytest.mark.parametrize("zipped", [False, True])
def test_zarr(zipped):
    zarr, path = pytest.importorskip("zarr"), "a.zarr"
    zarr.save_array(path, X)
    if zipped:
        path = shutil.make_archive("a", "zip", path)
        told("unzip it", load, path)
        shutil.unpack_archive(path, path := "unzipped")
    told("zarr.open", load, path)
    gpuarr.save(zarr.open(path, mode="r"), "a.h5")
    assert is_x(load("a.h5"))


def test_blosc2s_files(monkeypatch):
    blosc2.asarray(X, urlpath="folder", contiguous=False)
    told("blosc2.open(path).copy(urlpath=..., contiguous=True)", load, "folder")
    blosc2.open("folder", mode="r").copy(urlpath="a.b2nd", contiguous=True)
    assert is_x(load("a.b2nd"))

    blosc2.SChunk(data=X, urlpath="frame", contiguous=True)
    told("blosc2.open", load, "frame")
    assert blosc2.open("frame", mode="r")[:] == X.tobytes()

    monkeypatch.setattr(limits, "MAX_UNSTORED_STEPS", 10)
    mixed = blosc2.nans((100,), chunks=(2,), blocks=(2,), urlpath="mixed.b2nd")
    mixed[:50] = 0
    told("in larger chunks", load, "mixed.b2nd")
    mixed.copy(chunks=(100,), blocks=(100,), urlpath="larger.b2nd")
    assert np.array_equal(load("larger.b2nd"), mixed[:], equal_nan=True)


def test_a_scale_that_is_no_number():
    with h5py.File("a.nc", "w") as file:
        file.attrs["Conventions"] = "CF-1.8"
        file.create_dataset("x", data=X).attrs["scale_factor"] = "a tenth"
        file["y"] = X
    told("unpack=False", load, "a.nc")
    told("name=", load, "a.nc")
    assert is_x(load("a.nc", unpack=False)["x"]) and is_x(load("a.nc", name="y"))
    gpuarr.verify("a.nc")


def test_too_many_unstored_chunks(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNSTORED_IN_LIBRARY", 1000)
    monkeypatch.setattr(limits, "MAX_UNSTORED_IN_SOURCE", 1000)
    with h5py.File("a.h5", "w") as file:
        for name, maxshape in {"grows": (2, None), "source": None}.items():
            file.create_dataset(name, (2, 999), "f8", chunks=(1, 1), maxshape=maxshape)[:, :3] = X
        layout = h5py.VirtualLayout((2, 999), "f8")
        layout[...] = h5py.VirtualSource(file["source"])
        file.create_virtual_dataset("virtual", layout)
    told("smaller slices, with gpuarr.open", load, "a.h5", name="grows")
    assert is_x(gpuarr.open("a.h5")["grows"][:, :3])
    told("load that dataset itself", load, "a.h5", name="virtual")
    assert is_x(load("a.h5", name="source")[:, :3])


@pytest.mark.parametrize("name", ["a.npz", "fletcher.h5", "own.h5", "unclosed.h5"])
def test_verify_false(name):
    changed = X.copy()
    changed.view("u8")[1, 2] ^= 1
    np.savez("a.npz", changed)
    with h5py.File("fletcher.h5", "w", libver="latest") as file:
        file.create_dataset("data", data=changed, fletcher32=name == "fletcher.h5")
        file.flush()
        shutil.copy("fletcher.h5", "unclosed.h5")
    gpuarr.save(X * 0, "own.h5")
    with h5py.File("own.h5", "r+") as file:
        file["data"][...] = X
    if name != "own.h5":
        flip(name, changed[1, 2].tobytes())
    told("verify=False", load, name)
    assert is_x(load(name, verify=False))


def test_verify_false_is_not_offered_for_a_chunk_that_cannot_be_decoded():
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("data", data=[*X, *X], chunks=X.shape, compression=1)
        dataset.id.write_direct_chunk((2, 0), b"no gzip")
    for call in (load, gpuarr.verify):
        with pytest.raises(gpuarr.CorruptFileError, match=r"gpuarr\.open can still") as caught:
            call("a.h5")
        assert "verify=False" not in str(caught.value)
    assert is_x(gpuarr.open("a.h5")["data"][:2])


def test_hdf5_that_only_h5py_reads():
    with h5py.File("a.h5", "w") as file:
        file["x"] = X
        file.create_dataset("region", (1,), h5py.regionref_dtype)[0] = file["x"].regionref[...]
    told("h5py", load, "a.h5", name="region")
    with h5py.File("a.h5") as file:
        assert is_x(file["x"][file["region"][0]])
