"""`keep_bits` rounds to nearest, keeps special values, and touches nothing else."""

import ml_dtypes
import numpy as np
import pytest

import gpuarr
from tests.support.samples import CODECS, assert_same, filled, manifest_of

FLOATS = ["f2", ml_dtypes.bfloat16, "f4", "f8"]

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")  # from signalling NaNs


def rounded(array, path, keep_bits, **options):
    gpuarr.save(array, path, keep_bits=keep_bits, sync=False, **options)
    return gpuarr.load(path)


def awkward_floats(dtype):
    """Every 16-bit pattern, in the top and the bottom bits; and random ones."""
    size = np.dtype(dtype).itemsize
    low = np.arange(1 << 16, dtype=f"u{size}")
    top = low << 8 * size - 16
    return np.concatenate([top, ~top, low, filled(5003, low.dtype)]).view(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_error_bound_and_special_values(tmp_path, dtype):
    array, info = awkward_floats(dtype), ml_dtypes.finfo(dtype)
    finite = np.isfinite(array)
    exact = array[finite].astype("f8")
    # The power of two that a value's mantissa scales. Denormals share the smallest.
    power = np.frexp(np.maximum(abs(exact), float(info.smallest_normal)))[1] - 1
    for keep_bits in (0, 1, info.nmant // 2, info.nmant - 1):
        result = rounded(array, tmp_path / "a.h5", keep_bits)
        assert_same(result[~finite | (array == 0)], array[~finite | (array == 0)])
        kept, step = result[finite].astype("f8"), np.ldexp(1.0, power - keep_bits)
        assert np.isfinite(kept).all() and (np.signbit(kept) == np.signbit(exact)).all()
        assert (kept % step == 0).all()
        # Rounding these up would give infinity, so they go down, by less than a whole step.
        largest = np.ldexp(2 - 2.0**-keep_bits, info.maxexp - 1)
        beyond = abs(exact) > largest
        assert (abs(kept[beyond]) == largest).all()
        assert (abs(kept - exact) <= step / 2)[~beyond].all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_ties_go_to_even(path, dtype):
    array = np.array([1.125, 1.375, 1.625, 1.875, -1.125, -1.375, 1.140625], dtype)
    assert rounded(array, path, 2).tolist() == [1, 1.5, 1.5, 2, -1, -1.5, 1.25]


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_and_layout_rounds_alike_and_leaves_the_source(path, small_grid, codec):
    base = filled((60, 70), "c8")
    expected = rounded(base.view("f4"), path, 7).view("c8")
    for key in (np.s_[...], np.s_[::-2, 3:], np.s_[4, 5, ...]):
        chunks = (9, 11) if base[key].shape == (30, 67) else None
        assert_same(rounded(base[key], path, 7, codec=codec, chunks=chunks), expected[key])
    assert_same(base, filled((60, 70), "c8"))
    assert_same(rounded(expected, path, 7), expected)


@pytest.mark.parametrize("keep_bits", [None, 23, 99])
def test_keeping_every_bit_loses_nothing(path, keep_bits):
    assert_same(rounded(filled(999), path, keep_bits), filled(999))


def test_rounding_shrinks_the_file_and_is_recorded(path):
    array = np.random.default_rng(0).standard_normal(50_000, "f4")
    whole = gpuarr.save(array, path).stored_bytes
    assert "keep_bits" not in manifest_of(path)["arrays"][0]
    assert gpuarr.save(array, path, keep_bits=7).stored_bytes < 0.5 * whole
    assert manifest_of(path)["arrays"][0]["keep_bits"] == 7


def test_only_floats_are_rounded(tmp_path):
    path, ids = tmp_path / "a.h5", filled(99, "i4")
    result = rounded({"x": np.float32([1.3]), "ids": ids}, path, 1)
    assert_same(result, {"x": np.float32([1.5]), "ids": ids})
    assert [entry.get("keep_bits") for entry in manifest_of(path)["arrays"]] == [1, None]
    with pytest.raises(ValueError, match="drop keep_bits="):
        gpuarr.save(ids, path, keep_bits=1)


@pytest.mark.parametrize("dtype", [">f2", ">f4", ">f8", ">c8"])
def test_big_endian_floats_are_rounded_alike(path, dtype):
    array = filled(999, dtype[1:])
    expected = rounded(array, path, 3).byteswap().view(dtype)
    assert_same(rounded(array.byteswap().view(dtype), path, 3), expected)
