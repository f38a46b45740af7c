import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

import gpuarr
from gpuarr.engines.cpu import encoder
from gpuarr.pipeline import sparse_bands


@pytest.fixture
def counts(monkeypatch):
    """For each band, how many of its chunks were encoded from non-zeros, and how many it has."""
    seen, encode = [], encoder.encode_sparse

    def counting(order, *buffers):
        ends = encode(order, *buffers)
        seen.append((len(ends), len(order[2].indices)))
        return ends

    monkeypatch.setattr(encoder, "encode_sparse", counting)
    return seen


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(sparse_bands, "_LEAST_BYTES", 64 << 10)


def scattered(shape, dtype, seed=0, density=0.002):
    """In Fortran order. An item that is not zero has a single bit set, such as the sign."""
    rng, size = np.random.default_rng(seed), np.dtype(dtype).itemsize
    bits = np.zeros(np.prod(shape), f"u{size}")
    places = rng.integers(0, bits.size, int(bits.size * density))
    bits[places] = np.uint64(1) << rng.integers(0, 8 * size, len(places), np.uint64)
    bits[[0, -1]] = 1
    return bits.view(dtype).reshape(shape, order="F")


def assert_holds(path, x):
    assert gpuarr.load(path, device="cpu").tobytes() == x.tobytes()


@pytest.mark.parametrize("suffix", [".h5", ".b2nd"])
def test_a_fortran_matrix_is_stored_as_in_c_order(tmp_path, counts, suffix):
    x = scattered((101, 90_001), "f4")
    gpuarr.save(x, path := tmp_path / f"f{suffix}")
    assert counts and all(done == count for done, count in counts)
    gpuarr.save(np.ascontiguousarray(x), plain := tmp_path / f"c{suffix}")
    assert_holds(path, x)
    assert abs(path.stat().st_size - plain.stat().st_size) < 64  # salts differ in their digits
    if suffix == ".h5":
        with h5py.File(path) as file:
            assert file["data"][...].tobytes() == x.tobytes()


@pytest.mark.parametrize("seed", range(60))
def test_any_permutation_view_and_chunking(tmp_path, counts, small, seed):
    rng = np.random.default_rng(seed)
    others = [(1500,), (40, 45), (9, 1, 170)][seed % 3]
    x = scattered((int(rng.integers(70, 200)), *others), rng.choice(["u1", "f2", "f4", "f8"]), seed)
    x = x[int(rng.integers(3)) :, :: int(rng.choice([1, -1]))]
    x = x.transpose(*rng.permutation(x.ndim - 1), x.ndim - 1)
    chunks = (*(int(rng.integers(1, min(size, 8) + 1)) for size in x.shape[:-1]), None)
    chunks = (*chunks[:-1], int(rng.integers(x.shape[-1] // 3, x.shape[-1])))
    chunks = (*chunks[:-1], min(chunks[-1], 100 if x.ndim > 3 else 900))
    path, steps = tmp_path / rng.choice(["a.h5", "a.b2nd"]), []
    gpuarr.save(x, path, chunks=chunks, threads=1 + seed % 4, progress=lambda *s: steps.append(s))
    assert counts
    assert_holds(path, x)
    assert steps[-1] == (x.nbytes, x.nbytes)


@pytest.mark.parametrize("suffix", [".h5", ".b2nd"])
@pytest.mark.parametrize("chunks", [2, (3, 1100)])
@pytest.mark.parametrize("scarce", ["_BAND_BYTES", "_OUT_SHARE"])
def test_dense_rows_that_the_sample_missed_are_saved_after_all(
    tmp_path, monkeypatch, counts, small, scarce, chunks, suffix
):
    monkeypatch.setattr(sparse_bands, "_density", lambda *_: 0.0)
    monkeypatch.setattr(sparse_bands, scarce, 200_000 if scarce == "_BAND_BYTES" else 0.01)
    monkeypatch.setattr("gpuarr.pipeline.call._LEAST_JOB_BYTES", 1)  # no larger buffer will do
    x, steps = scattered((150, 3000), "f4"), []
    x[80:130, :2100] = np.random.default_rng(0).random((50, 2100))
    path = tmp_path / f"a{suffix}"
    gpuarr.save(x, path, chunks=chunks, threads=3, progress=lambda *s: steps.append(s))
    assert {done == count for done, count in counts} == {True, False}
    assert_holds(path, x)
    assert steps[-1] == (x.nbytes, x.nbytes)


@pytest.mark.parametrize("options", [{"keep_bits": 5}, {"codec": "lz4"}, {"codec": "zstd"}])
def test_options_give_what_they_give_in_c_order(tmp_path, counts, small, options):
    x = scattered((150, 3000), "f4")
    gpuarr.save(np.ascontiguousarray(x), tmp_path / "c.h5", chunks=4, **options)
    assert not counts
    gpuarr.save(x, tmp_path / "f.h5", chunks=4, **options)
    assert counts
    assert_holds(tmp_path / "f.h5", gpuarr.load(tmp_path / "c.h5", device="cpu"))


def test_appending_and_assigning(tmp_path, counts):
    x, path = scattered((101, 90_001), "f4"), tmp_path / "a.h5"
    with gpuarr.Writer(path) as writer:
        writer.append(x)
        writer.append(x)
    assert counts
    expected = np.concatenate([x, x])
    assert_holds(path, expected)
    with gpuarr.open(path, mode="r+") as file:
        file["data"][50:151] = expected[50:151] = x
    assert_holds(path, expected)


def test_dense_values_are_gathered_in_full(tmp_path, counts, small):
    gpuarr.save(x := scattered((150, 3000), "f4", density=0.2), tmp_path / "a.h5", chunks=4)
    assert not counts
    assert_holds(tmp_path / "a.h5", x)


def test_overlapping_windows_whose_last_band_is_one_row(tmp_path, counts):
    x = np.lib.stride_tricks.sliding_window_view(scattered((4097 + 1023,), "f4"), 1024)
    gpuarr.save(x, tmp_path / "a.h5", chunks=4096, threads=2)
    assert counts
    assert_holds(tmp_path / "a.h5", x)
