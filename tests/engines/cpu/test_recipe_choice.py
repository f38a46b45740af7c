"""The recipe follows from the data."""

import contextlib

import numpy as np
import pytest
import zstandard

import gpuarr
from bench.workloads import WORKLOADS
from gpuarr import _native
from gpuarr.kinds.opening import open_stored


def recipes(x, path):
    gpuarr.save(x, path)
    with contextlib.closing(open_stored(str(path), True)) as file:
        return set(file.get("data").details()["recipes"])


@pytest.mark.parametrize(
    ("workload", "recipe"),
    [
        ("projector", "runs"),
        ("scattered", "runs"),
        ("masks", "runs"),
        ("dense", "planes"),
        ("activations", "planes"),
        ("smooth", "planes+bytedelta"),
        ("counts", "planes+bytedelta"),
        ("ids", "planes+bytedelta"),
        ("repeated", "general"),
    ],
)
def test_each_kind_of_array_gets_its_recipe(workload, recipe, tmp_path):
    assert recipes(WORKLOADS[workload](3), tmp_path / "a.h5") == {recipe}


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
def test_rows_that_repeat_now_and_then_shrink_and_load_without_stock_zstd(
    dtype, tmp_path, monkeypatch
):
    rng, path = np.random.default_rng(0), tmp_path / "a.h5"
    rows = (rng.standard_normal((12_000, 200)) * 30).astype(dtype)
    gpuarr.save(rows, path)
    distinct_bytes = path.stat().st_size
    for row in np.flatnonzero(rng.random(len(rows)) < 0.25):
        rows[row] = rows[row - rng.integers(1, 9)]
    assert recipes(rows, path) == {"general"}
    assert path.stat().st_size < 0.8 * distinct_bytes
    monkeypatch.delattr("gpuarr.engines.cpu.stock.library")
    assert np.array_equal(gpuarr.load(path, "cpu"), rows)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_repeated_rows_of_few_values_get_the_short_matches_of_stock_zstd(dtype, tmp_path):
    rng = np.random.default_rng(0)
    x = np.repeat(rng.choice(rng.standard_normal(16), (5000, 200)), 2, 0).astype(dtype)
    plain = len(zstandard.compress(x.tobytes(), 1))
    assert gpuarr.save(x, tmp_path / "a.h5").stored_bytes < 1.15 * plain


def test_text_goes_to_stock_zstd(tmp_path):
    with open(contextlib.__file__, "rb") as source:
        assert recipes(np.frombuffer(source.read(), np.uint8), tmp_path / "a.h5") == {"general"}


def test_each_chunk_chooses_for_itself(tmp_path):
    x = np.concatenate([WORKLOADS[name](4).ravel() for name in ("scattered", "dense")])
    assert recipes(x, tmp_path / "a.h5") == {"runs", "planes"}


@pytest.mark.parametrize("dtype", ["u1", "u4"])
def test_a_single_step_may_lie_anywhere(dtype):
    """Some places leave a window of the sample constant, with nothing to divide by."""
    x = np.zeros(16384 // np.dtype(dtype).itemsize, dtype)
    layout = _native.ChunkLayout(x.itemsize, x.itemsize, x.nbytes, x.nbytes, 1)
    for step in range(len(x)):
        x[step] = 1
        assert _native.choose(layout, x).coding.recipe != _native.Recipe.general
