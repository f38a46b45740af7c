"""`abs_error` holds for every finite value, on both engines and in bytes that others can read."""

import math
import sys
from fractions import Fraction

import h5py
import hdf5plugin  # noqa: F401  (registers the Blosc2 filter)
import ml_dtypes
import numpy as np
import pytest

import gpuarr
from gpuarr import _native
from tests.support.samples import CODECS, assert_same, filled, manifest_of

FLOATS = ["f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "c16"]

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")  # from signalling NaNs


@pytest.fixture
def rounded(tmp_path):
    def through_a_file(array, abs_error, **options):
        gpuarr.save(array, tmp_path / "a.h5", abs_error=abs_error, sync=False, **options)
        return gpuarr.load(tmp_path / "a.h5", device="cpu")

    return through_a_file


def bounds_for(dtype, rng, count):
    """The ends of the dtype's range and of Python's, and then any between them."""
    info = ml_dtypes.finfo(dtype)
    tiny, huge = float(info.smallest_subnormal), float(info.max)
    ends = [5e-324, tiny, huge / 3, huge / 2, huge, sys.float_info.max]
    ends += [math.sqrt(0.5), math.nextafter(math.sqrt(0.5), 0)]  # where a complex step changes
    powers = rng.integers(info.minexp - info.nmant, info.maxexp, count)
    return ends + np.ldexp(rng.choice([1, 1.2, 1.7, 1.999], count), powers).tolist()


def floats_around(dtype, bound, rng):
    """Any bits; the ends of each binade; and values and ties of about the bound's size."""
    info = ml_dtypes.finfo(dtype)
    part, unsigned = info.dtype, f"u{info.dtype.itemsize}"
    tops = np.arange(1 << 1 + info.nexp, dtype=unsigned) << info.nmant
    patterns = [filled(600, unsigned, seed=rng.integers(999)), tops, tops + 1, tops - 1]
    with np.errstate(over="ignore"):
        ties = np.ldexp(np.arange(-40.0, 40), math.frexp(bound)[1] - 2).astype(part)
        near = (bound * rng.standard_normal(400) * 2 ** rng.uniform(-2, 12, 400)).astype(part)
    return np.concatenate([np.concatenate(patterns).view(part), ties, near]).view(dtype)


def assert_within(result, array, bound):
    """In exact arithmetic, and as if the worst errors of a complex array met in one value."""
    part = ml_dtypes.finfo(array.dtype).dtype
    before, after = array.view(part), result.view(part)
    finite = np.isfinite(before)
    assert_same(after[~finite], before[~finite])
    assert np.isfinite(after[finite]).all()
    worst = Fraction(abs(after[finite].astype("f8") - before[finite].astype("f8")).max())
    assert (array.itemsize // part.itemsize) * worst**2 <= Fraction(bound) ** 2, bound


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_bound_holds_and_rounding_again_changes_nothing(rounded, dtype):
    rng = np.random.default_rng(0)
    for bound in bounds_for(dtype, rng, 12):
        array = floats_around(dtype, bound, rng)
        options = {"keep_bits": int(rng.integers(9))} if rng.random() < 0.3 else {}
        result = rounded(array, bound, **options)
        assert_within(result, array, bound)
        assert_same(rounded(result, bound, **options), result, bound)


@pytest.mark.schedule("lazy")
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_gpu_engine_keeps_the_bound_with_the_same_values(cupy, rounded, dtype):
    rng = np.random.default_rng(1)
    for bound in bounds_for(dtype, rng, 3):
        array = floats_around(dtype, bound, rng)
        options = {"keep_bits": 4} if rng.random() < 0.3 else {}
        result = rounded(array, bound, engine="gpu", codec="none", **options)
        assert_within(result, array, bound)
        assert_same(result, rounded(array, bound, engine="cpu", **options), bound)


@pytest.mark.schedule("lazy")
def test_an_array_on_a_gpu_is_rounded_and_left_as_it_was(cupy, rounded):
    array = np.random.default_rng(2).normal(290, 5, (30, 70))
    on_gpu = cupy.asarray(array)
    assert_same(rounded(on_gpu, 0.3, engine="gpu"), np.round(array * 2) / 2)
    assert_same(rounded(array.astype(">f8"), 0.3, engine="gpu"), rounded(array.astype(">f8"), 0.3))
    assert_same(on_gpu, array)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_instruction_set_gives_the_same_values(rounded, dtype):
    array = floats_around(dtype, 0.01, np.random.default_rng(3))
    expected = rounded(array, 0.01)
    try:
        for name in _native.available_kernels():
            _native.use_kernels(name)
            assert_same(rounded(array, 0.01), expected, name)
    finally:
        _native.use_kernels(_native.available_kernels()[-1])


@pytest.mark.parametrize("dtype", FLOATS[:4])
def test_the_step_is_the_largest_that_keeps_the_bound(rounded, dtype):
    array = np.array([0.25, 0.375, 0.75, 1.25, -1.75, -0.125, -0.0, 100], dtype)
    for bound in (0.25, 0.499):
        assert_same(rounded(array, bound), np.array([0, 0.5, 1, 1, -2, 0, 0, 100], dtype))
    assert rounded(array, 0.249).tolist() == [0.25, 0.5, 0.75, 1.25, -1.75, 0, 0, 100]


def test_a_complex_step_allows_for_both_parts(rounded):
    array = np.array([0.5 + 1.5j])
    assert rounded(array, 0.71).tolist() == [2j]
    assert rounded(array, 0.70).tolist() == [0.5 + 1.5j]


def test_a_value_that_would_round_to_infinity_stays(rounded):
    assert rounded(np.float16([65504, -65100, 65000]), 512).tolist() == [65504, -65088, 64512]


def test_with_keep_bits_each_value_gets_the_finer_rounding(rounded):
    array = np.float32([1000.3, 1.3, 0.013])
    assert rounded(array, 0.25, keep_bits=2).tolist() == [1000.5, 1.25, 7 / 512]
    assert_same(rounded(array, 0.25, keep_bits=23), array)


@pytest.mark.parametrize("dtype", [">f2", ">f4", ">f8", ">c8", ">c16"])
def test_big_endian_floats_are_rounded_alike(rounded, dtype):
    array = floats_around(dtype[1:], 0.01, np.random.default_rng(4))
    expected = rounded(array, 0.01).byteswap().view(dtype)
    assert_same(rounded(array.byteswap().view(dtype), 0.01), expected)


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_gives_other_readers_the_rounded_values(tmp_path, small_grid, codec):
    array, path = np.random.default_rng(5).normal(290, 5, (60, 70)), tmp_path / "a.h5"
    views = {"whole": array, "strided": array[::-2, 3:], "scalar": array[4, 5, ...]}
    gpuarr.save(views, path, abs_error=0.3, codec=codec, sync=False)
    with h5py.File(path) as file:
        for name, view in views.items():
            assert (file[name][...] == np.round(view * 2) / 2).all()
    assert (array != np.round(array * 2) / 2).all()


def test_it_shrinks_the_file_and_is_recorded(path):
    array = np.random.default_rng(6).normal(0, 5, 50_000)
    assert gpuarr.save(array, path, abs_error=np.float32(0.125)).ratio > 4
    assert manifest_of(path)["arrays"][0]["abs_error"] == 0.125


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_values_at_one_place_are_refused_since_their_errors_add_up(rounded, monkeypatch, form):
    kind = getattr(pytest.importorskip("scipy.sparse"), f"{form}_array")
    monkeypatch.setattr("gpuarr.reading.sparse.CHUNK_BYTES", 16)  # two values at a time
    indptr, indices = [0, 0, 3, 4, 7], [2, 0, 3, 3, 3, 1, 2]  # out of order, which is harmless
    matrix = kind(([0.7] * 7, indices, indptr), shape=(4, 4))
    assert abs(rounded(matrix, 0.5) - matrix).max() <= 0.5
    assert rounded(kind((4, 4)), 0.5).nnz == 0
    for place, index in ((2, 2), (6, 3)):
        matrix = kind(([0.7] * 7, indices, indptr), shape=(4, 4))
        matrix.indices[place] = index
        with pytest.raises(ValueError, match="sum_duplicates"):
            rounded(matrix, 0.5)


@pytest.mark.parametrize(
    "bound",
    [0, -1e-3, math.inf, math.nan, "1e-3", True, np.True_, 1j, np.complex64(1), np.ones(2)],
    ids=repr,
)
def test_a_bound_must_be_a_positive_number(rounded, bound):
    with pytest.raises((ValueError, TypeError), match="abs_error must be"):
        rounded(np.ones(3), bound)
