"""Plain saves and loads leave the HDF5 library alone, and the index never outlives its truth."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import gpuarr
from gpuarr.formats.hdf5.superblock import declared_size
from tests.golden.contents import INDEXED, LABELLED
from tests.support.samples import assert_same, flip, run_python

X = np.arange(600, dtype="f4").reshape(30, 20)

SCRIPT = """
import os, sys
import ml_dtypes, numpy as np, scipy.sparse, gpuarr
from numpy.testing import assert_equal

os.chdir(sys.argv[1])
x = np.arange(600, dtype="f4").reshape(30, 20)
assert_equal(gpuarr.open("sharded.h5")["data"][15:25], gpuarr.load("sharded.h5", "cpu")[15:25])
gpuarr.save(x, "sharded.h5")
assert os.listdir().count("sharded.h5") == len(os.listdir()) - 2

for options in ({}, {"codec": "gzip"}, {"codec": "zstd"}, {"chunks": 7}):
    gpuarr.save(x, "a.h5", **options)
    assert_equal(gpuarr.load("a.h5", "cpu"), x)
    assert_equal(gpuarr.load("a.h5", "cpu", verify=False), x)
    assert_equal(gpuarr.open("a.h5")["data"][25:, 3], x[25:, 3])

dtypes = ["?", ">i2", "g", "c8", "S3", "U2", "M8[s]", ml_dtypes.bfloat16, "i4,(2,)f8"]
arrays = {f"group/{n}": np.ones(3, dtype) for n, dtype in enumerate(dtypes)}
arrays |= {"scalar": np.array(2.5), "empty": x[:0], "rows": ["a", "bc"]}
attrs = {f"n{n}": [n] for n in range(20)} | {"long": "x" * 99_999, "on": True}
gpuarr.save(arrays, "a.h5", attrs=attrs)
assert_equal(gpuarr.load("a.h5", "cpu"), arrays)
assert gpuarr.open("a.h5").attrs == attrs
assert gpuarr.load("a.h5", "cpu", name="rows") == ["a", "bc"]

gpuarr.save({"m": scipy.sparse.csr_array(x)}, "a.h5")
assert_equal(gpuarr.load("a.h5", "cpu", name="m").toarray(), x)
gpuarr.save({"x": x, "y": x[:, 0]}, "a.h5", dims=("y", "z"), attrs={"spacing": np.ones(2, "f4")})
assert (gpuarr.open("a.h5")["y"].dims, gpuarr.open("a.h5")["y"].attrs) == (("y",), {})
assert gpuarr.open("labelled.h5")["time"].attrs == {"units": "s"}
gpuarr.checkpoint.save({"model": {"w": x}, "step": 3}, "a.h5")
assert_equal(gpuarr.checkpoint.load("a.h5"), {"model": {"w": x}, "step": 3})
gpuarr.save(x, "a.h5", wait=False)
assert_equal(gpuarr.load("a.h5", "cpu"), x)
print(sorted({"h5py", "hdf5plugin"} & sys.modules.keys()))
"""


def test_plain_saves_and_loads_import_neither_h5py_nor_hdf5plugin(tmp_path):
    pytest.importorskip("scipy")
    folder = shutil.copytree(Path(__file__).parents[1] / "golden" / INDEXED, tmp_path / "copy")
    shutil.copy(
        Path(__file__).parents[1] / "golden" / LABELLED / "saved.h5", folder / "labelled.h5"
    )
    assert run_python(SCRIPT, folder) == "[]\n"


def test_a_tiny_file_stays_tiny(tmp_path):
    assert gpuarr.save(np.arange(3), tmp_path / "a.h5").stored_bytes < 2500


def test_flips_in_an_indexed_matrix_give_the_matrix_or_an_error(tmp_path):
    matrix = pytest.importorskip("scipy.sparse").csr_array(X)
    size, refused = gpuarr.save(matrix, path := tmp_path / "a.h5").stored_bytes, 0
    for offset in range(0, size, 53):
        flip(path, offset, offset % 8)
        try:
            assert_same(gpuarr.load(path, "cpu").toarray(), X)
        except gpuarr.CorruptFileError:
            refused += 1
        flip(path, offset, offset % 8)
    assert refused


def test_the_parts_of_a_matrix_are_not_arrays(tmp_path):
    matrix = pytest.importorskip("scipy.sparse").csr_array(X)
    gpuarr.save({"m": matrix} | {f"x{n}": X[0] for n in range(200)}, path := tmp_path / "a.h5")
    assert_same(gpuarr.load(path, "cpu", name="m").toarray(), X)
    assert_same(gpuarr.load(path, "cpu", name="x7"), X[0])
    with pytest.raises(KeyError, match="It holds 'm', 'x0'"):
        gpuarr.load(path, "cpu", name="m/data")


@pytest.mark.parametrize("driver", [None, "core", "stdio", "stream"])
def test_another_programs_change_shows_though_nothing_moves(tmp_path, driver):
    gpuarr.save(X, path := tmp_path / "a.h5", attrs={"n": 1})
    size = declared_size(path.read_bytes())
    with open(path, "r+b") as stream:
        file = h5py.File(stream, "r+") if driver == "stream" else h5py.File(path, "r+", driver)
        with file:
            file.attrs.modify("n", 2)
    assert declared_size(path.read_bytes()) == size and gpuarr.open(path).attrs == {"n": 2}


def test_a_writer_keeps_the_index_only_until_it_commits(tmp_path):
    gpuarr.save(X, path := tmp_path / "a.h5", attrs={"n": 1})
    saved = path.read_bytes()
    with gpuarr.Writer(path, "a") as writer:
        assert path.read_bytes() == saved
        writer.attrs["n"] = 2
    assert gpuarr.open(path).attrs == {"n": 2}
    assert declared_size(path.read_bytes()) == path.stat().st_size


def test_verify_reads_a_shards_own_structures(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "golden" / INDEXED, tmp_path / "c"))
    shard = min(folder.glob("*/*.h5"))
    flip(shard, shard.read_bytes().index(b"OHDR") + 20)
    assert gpuarr.load(folder / "sharded.h5", "cpu").shape == (40, 50)
    with pytest.raises(gpuarr.CorruptFileError, match=shard.name):
        gpuarr.verify(folder / "sharded.h5")
