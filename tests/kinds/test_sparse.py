"""Sparse matrices go in and come out without ever being dense."""

import os
import tracemalloc

import h5py
import ml_dtypes
import numpy as np
import pytest

import gpuarr
from gpuarr import cli
from gpuarr.api import planning
from gpuarr.formats.own_arrays import Blosc2Array
from tests.support.samples import assert_same, drop_index, flip, pick, random_chunks
from tests.support.sparse_samples import assert_same_matrix, mostly_zeros

sparse = pytest.importorskip("scipy.sparse")

X = mostly_zeros((40, 30))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dok", "lil", "bsr"])
def test_the_form_and_the_class_come_back(path, form, kind):
    matrix = getattr(sparse, f"{form}_{kind}")(X)
    gpuarr.save(matrix, path)
    assert_same_matrix(gpuarr.load(path), matrix if form == "csc" else matrix.tocsr())
    assert_same(gpuarr.load(path, sparse=False), X)
    gpuarr.verify(path)


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (5, 0), (3, 4)])
@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f8", "c8"])
def test_any_dtype_and_empty_matrices(path, shape, dtype):
    for density in (0, 0.5):
        values = mostly_zeros(shape, dtype, density)
        for saved in (values, matrix := sparse.csr_array(values)):
            gpuarr.save(saved, path, sync=False)
            assert_same_matrix(gpuarr.load(path, sparse=True), matrix)
            assert_same(gpuarr.load(path, sparse=False), values)


def test_a_mapping_keeps_its_order_and_options_apply(path, tmp_path):
    arrays = {"a/m": sparse.csr_array(X / 3), **{f"n{n}": X[n] for n in range(20)}, "x": X}
    gpuarr.save(arrays, path, chunks={"a/m": 7, "x": 5}, keep_bits=3, codec="gzip")
    loaded = gpuarr.load(path)
    assert list(loaded) == list(arrays) and 0 < abs(loaded["a/m"] - arrays["a/m"]).max() < 0.2
    assert [k for k, v in gpuarr.load(path, sparse=True).items() if sparse.issparse(v)] == [
        "a/m",
        "x",
    ]
    gpuarr.save(gpuarr.open(path), copy := tmp_path / "copy.h5")
    assert cli.main(["convert", str(copy), str(tmp_path / "converted.h5")]) == 0
    assert_same_matrix(gpuarr.load(tmp_path / "converted.h5", name="a/m"), loaded["a/m"])
    assert gpuarr.open(tmp_path / "converted.h5").attrs == {}


def test_a_huge_shape_is_never_made_dense(path):
    matrix = sparse.csr_array(([1.5, 2.5], [7, 2**40 - 1], [0, 1, 1, 2]), (3, 2**40))
    gpuarr.save(matrix, path)
    assert_same_matrix(loaded := gpuarr.load(path), matrix)
    assert loaded.indices.dtype == np.int64
    assert gpuarr.open(path)["data"][2:, 5:].indices.tolist() == [2**40 - 6]


def test_unsorted_and_repeated_indices_are_kept_and_add_up(path):
    matrix = sparse.csr_array(([1.0, 2, 4, -0.0], [2, 0, 2, 1], [0, 3, 4]), (2, 3))
    gpuarr.save(matrix, path)
    assert_same_matrix(gpuarr.load(path), matrix)
    assert_same(gpuarr.load(path, sparse=False), np.array([[2, 0, 5], [0, -0.0, 0]]))


def test_stock_readers(path):
    gpuarr.save({"r": sparse.csr_matrix(X), "c": sparse.csc_matrix(X)}, path)
    with h5py.File(path) as file:
        parts = [file[f"r/{part}"][:] for part in ("data", "indices", "indptr")]
        assert_same(sparse.csr_array(tuple(parts), tuple(file["r"].attrs["shape"])).toarray(), X)
        read_elem = pytest.importorskip("anndata.io").read_elem
        assert_same_matrix(read_elem(file["r"]), sparse.csr_matrix(X))
        assert_same_matrix(read_elem(file["c"]), sparse.csc_matrix(X))


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_slices_are_scipys(path, form):
    rng = np.random.default_rng(0)
    gpuarr.save(sparse.csr_array(X).asformat(form), path, chunks=9)
    array = gpuarr.open(path)["data"]

    def key(size):
        ends = [pick(rng, (None, int(rng.integers(-size, size)))) for _ in "ab"]
        some = slice(*ends, pick(rng, (None, 2, -1, -3)))
        return some, pick(rng, (some, rng.integers(-size, size, 9), rng.random(size) < 0.3, []))

    for _ in range(100):
        (rows, any_rows), (columns, any_columns) = key(40), key(30)
        for index in (any_rows, (any_rows, columns), (rows, any_columns), (..., any_columns)):
            assert array[index].format == form
            assert_same(array[index].toarray(), X[index])
    assert_same(array[-1].toarray(), X[-1:])
    for index in (np.ix_([5, 1], [2, 2, 0]), np.s_[:2, :9, ...]):
        assert_same(array[index].toarray(), X[index])
    assert array[3, 4] == X[3, 4] and array[[1, 2], [3, 4]].tolist() == X[[1, 2], [3, 4]].tolist()
    assert_same(array.read(np.s_[2:9], out=np.ones((7, 30), "f4")), X[2:9])
    assert form in repr(array) and array.nbytes < X.nbytes
    with pytest.raises(IndexError):
        array[40]
    with pytest.raises(TypeError, match="sparse=False"):
        np.asarray(array)


def test_a_slice_reads_only_its_rows(path, monkeypatch):
    gpuarr.save(sparse.csr_array(mostly_zeros((2000, 500))), path)
    sizes, real = [], Blosc2Array.read_ranges
    monkeypatch.setattr(
        Blosc2Array,
        "read_ranges",
        lambda a, r, *more: sizes.append(r[:, 1].sum()) or real(a, r, *more),
    )
    assert gpuarr.open(path)["data"][[1900, 7]].nnz * 8 <= sum(sizes) < 20_000


def test_a_dataset_gives_dense_rows(path):
    gpuarr.save({"x": sparse.csr_array(X), "id": np.arange(40)}, path)
    for batch in gpuarr.Loader(path, 4, buffer=3000):
        assert_same(batch["x"], X[batch["id"]])


@pytest.mark.parametrize("seed", range(30))
def test_a_dense_matrix_loads_as_csr(tmp_path, seed, small_grid, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("gpuarr.reading.nonzeros._TILE_BYTES", 5000)
    shape, dtype = rng.integers(1, pick(rng, (9, 90, 700)), 2), pick(rng, [*"?bhfdDG", ">f4"])
    values = mostly_zeros(shape := (min(shape[0], 60), shape[1]), dtype, rng.random() ** 3, seed)
    if values.dtype.char in "gG":  # its padding bytes count as bits
        values = np.where(values, values, np.zeros((), dtype))
    path = tmp_path / pick(rng, ("a.h5", "a.b2nd", "a.npy"))
    if path.suffix == ".npy":
        np.save(path, np.asarray(values, order=pick(rng, "CF")))
    else:
        codec = pick(rng, ("auto", "auto", "zstd", "gzip"))
        gpuarr.save(values, path, chunks=random_chunks(rng, shape), codec=codec)
    found = gpuarr.load(path, sparse=True, threads=3)
    assert found.has_canonical_format and np.array_equal(found.toarray(), values)
    assert found.nnz == np.count_nonzero(values) or dtype == "G"


def test_nan_and_negative_zero_are_kept(path):
    gpuarr.save(values := np.array([[0, np.nan], [-0.0, 0]]), path)
    assert gpuarr.load(path, sparse=True).data.tobytes() == values.ravel()[1:3].tobytes()


@pytest.mark.parametrize("chunks", [None, (2048, 256)])
def test_loading_as_csr_never_holds_the_dense_matrix(path, chunks):
    gpuarr.save(
        np.broadcast_to(mostly_zeros(32_768, density=0.001), (2048, 32_768)), path, chunks=chunks
    )
    tracemalloc.start()
    try:
        assert gpuarr.load(path, sparse=True, threads=2).shape == (2048, 32_768)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array"])
def test_scipys_files(tmp_path, kind, compressed):
    sparse.save_npz(path := tmp_path / "a.npz", matrix := getattr(sparse, kind)(X), compressed)
    assert_same_matrix(gpuarr.load(path, sparse=True), matrix.tocsr() if "coo" in kind else matrix)
    assert_same(gpuarr.load(path, sparse=False), X)
    assert "shape" in gpuarr.load(path)


def test_anndatas_and_matlabs_files(path):
    matrix = sparse.csc_array(X)
    with h5py.File(path, "w") as file:
        pytest.importorskip("anndata.io").write_elem(file, "layers/x", sparse.csr_matrix(X))
        for name, kind, data in (
            ("m", "double", matrix.data),
            ("b", "logical", np.uint8(matrix.data)),
        ):
            file[f"{name}/data"], file[f"{name}/ir"] = data, np.uint64(matrix.indices)
            file[f"{name}/jc"] = np.uint64(matrix.indptr)
            file[name].attrs.update(MATLAB_sparse=np.uint64(40), MATLAB_class=np.bytes_(kind))
        file["zeros/jc"], file["plain/indptr"] = np.uint64([0, 0, 0]), [1]
        file["zeros"].attrs["MATLAB_sparse"] = np.uint64(4)
    loaded = gpuarr.load(path, sparse=True)
    assert set(loaded) == {"layers/x", "m", "b", "zeros", "plain/indptr"}
    assert_same_matrix(loaded["layers/x"], sparse.csr_array(X))
    assert_same_matrix(gpuarr.load(path, name="m", sparse=True), matrix)
    assert_same_matrix(loaded["b"], matrix.astype(bool))
    assert (loaded["zeros"].shape, loaded["zeros"].nnz) == ((4, 2), 0)
    assert "m/jc" in gpuarr.load(path)


INVALID = [
    ([0, 3], [0, 1, 2]),
    ([-1, 0], [0, 1, 2]),
    ([0, 1], [0, 3, 2]),
    ([0, 1], [1, 1, 2]),
    ([2**32, 1], [0, 1, 2]),
]


@pytest.mark.parametrize(("indices", "indptr"), INVALID)
def test_invalid_indices_never_reach_a_library(path, tmp_path, monkeypatch, indices, indptr):
    matrix = sparse.csr_array(np.eye(2, 3))
    matrix.indices, matrix.indptr = np.array(indices), np.array(indptr)
    with pytest.raises(ValueError, match="invalid"):
        gpuarr.save(matrix, path)
    monkeypatch.setattr(planning, "check_parts", lambda *arguments: None)
    gpuarr.save(matrix, path)
    sparse.save_npz(tmp_path / "a.npz", matrix)
    array = gpuarr.open(path)["data"]
    for read in (
        lambda: gpuarr.load(path),
        lambda: gpuarr.load(path, sparse=False),
        lambda: gpuarr.load(tmp_path / "a.npz", sparse=True),
        lambda: gpuarr.verify(path),
        lambda: array[[1, 0]],
        lambda: list(array.batches()),
        lambda: array @ np.ones(3),
    ):
        with pytest.raises(gpuarr.CorruptFileError):
            read()


def test_flips_give_the_matrix_or_an_error(path):
    gpuarr.save(matrix := sparse.csr_array(X), path)
    size, rng = drop_index(path), np.random.default_rng(0)
    refused = 0
    for offset in rng.integers(0, size, 150).tolist():
        flip(path, offset, bit := int(rng.integers(8)))
        try:
            assert_same_matrix(gpuarr.load(path), matrix)
        except gpuarr.CorruptFileError:
            refused += 1
            with pytest.raises(gpuarr.CorruptFileError):
                gpuarr.verify(path)
        flip(path, offset, bit)
    assert refused > 50


def test_what_is_refused(path, tmp_path, capsys):
    gpuarr.save(matrix := sparse.csr_array(X), path)
    gpuarr.save(X[0], flat := tmp_path / "flat.h5")
    for call, message in [
        (lambda: gpuarr.save(matrix, tmp_path / "a.b2nd"), "as .h5"),
        (lambda: gpuarr.save(sparse.coo_array(X[0]), path), "two axes"),
        (lambda: gpuarr.load(flat, sparse=True), "needs a matrix"),
        (lambda: gpuarr.load(path, out=X.copy()), "sparse=False"),
        (lambda: gpuarr.load(path, framework="jax"), "sparse=False"),
        (lambda: gpuarr.load(path, sparse="csr"), "True or False"),
        (lambda: gpuarr.Writer(path, "a"), "holds a sparse matrix"),
    ]:
        with pytest.raises((TypeError, ValueError, gpuarr.UnsupportedError), match=message):
            call()
    assert cli.main(["convert", str(path), str(tmp_path / "a.npy")]) == 1
    assert cli.main(["info", str(path)]) == 0
    said = capsys.readouterr()
    assert "cannot hold sparse" in said.err and f"csr with {matrix.nnz} values" in said.out
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "flat.h5"]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["coo", "csr", "csc"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorchs_matrices(path, form, dtype):
    torch = pytest.importorskip("torch")
    dense = torch.from_numpy(X).to(getattr(torch, dtype)).requires_grad_()
    gpuarr.save(dense.to_sparse(layout=getattr(torch, f"sparse_{form}")), path)
    loaded = gpuarr.load(path, framework="torch")
    assert str(loaded.layout)[-3:] == form and loaded.to_dense().equal(dense)
    assert gpuarr.open(path)["data"].read([5, 2], framework="torch").to_dense().equal(dense[[5, 2]])
    if dtype == "bfloat16":
        assert_same(gpuarr.load(path, sparse=False), X.astype(ml_dtypes.bfloat16))
        with pytest.raises(gpuarr.UnsupportedError, match='framework="torch"'):
            gpuarr.load(path)


def test_pytorch_gets_the_order_that_it_relies_on(path):
    pytest.importorskip("torch")
    gpuarr.save(sparse.csr_array(([1.0, 2, 4], [2, 0, 2], [0, 0, 3]), (2, 3)), path)
    loaded = gpuarr.load(path, framework="torch")
    assert (loaded.crow_indices().tolist(), loaded.col_indices().tolist()) == ([0, 0, 2], [0, 2])
    assert loaded.values().tolist() == [2, 5]


@pytest.mark.parametrize("engine", ["cpu", "gpu"])
def test_cupys_matrices(path, cupy, cupyx_sparse, engine):
    matrix = sparse.csr_matrix(X)
    gpuarr.save(cupyx_sparse.csr_matrix(matrix), path, engine=engine)
    loaded = gpuarr.load(path, 0, engine=engine)
    assert isinstance(loaded, cupyx_sparse.csr_matrix)
    assert_same_matrix(loaded.get(), matrix)
    assert_same_matrix(gpuarr.open(path, 0)["data"][[9, 3]].get(), matrix[[9, 3]])
    assert_same(gpuarr.load(path, 0, sparse=False), X)
    gpuarr.save(X, path)
    assert_same(gpuarr.load(path, 0, sparse=True, engine=engine).get().toarray(), X)


@pytest.mark.schedule("lazy")
def test_what_cupy_cannot_hold(path, cupy, cupyx_sparse, monkeypatch):
    gpuarr.save(sparse.csr_array(X.astype("i4")), path)
    assert sparse.issparse(gpuarr.load(path))
    with pytest.raises(gpuarr.UnsupportedError, match="no int32 values"):
        gpuarr.load(path, 0)
    gpuarr.save(sparse.csr_array(([1.5], [2**40 - 1], [0, 1]), (1, 2**40)), path)
    if hasattr(cupyx_sparse, "csr_array"):
        assert gpuarr.load(path, 0).indices.tolist() == [2**40 - 1]
        monkeypatch.delattr(cupyx_sparse, "csr_array")
    with pytest.raises(gpuarr.UnsupportedError, match="64-bit indices"):
        gpuarr.load(path, 0)


def test_spare_room_and_another_byte_order(tmp_path):
    parts = {"data": np.array([1, 2, 9], ">f4"), "indices": [2, 0, 1], "indptr": [0, 2]}
    np.savez(tmp_path / "a.npz", format="csr", shape=[1, 3], **parts)
    assert gpuarr.load(tmp_path / "a.npz", sparse=True).toarray().tolist() == [[2, 0, 1]]
    assert gpuarr.load(tmp_path / "a.npz", sparse=False).tolist() == [[2, 0, 1]]


def test_dask_has_only_dense_blocks(path):
    dask_array = pytest.importorskip("dask.array")
    gpuarr.save(sparse.csr_matrix(X), path)
    assert_same((gpuarr.dask.load(path, chunks=15) ** 2).compute(), X**2)
    with pytest.raises(TypeError, match="is sparse"):
        gpuarr.dask.save(dask_array.from_array(X, 20).map_blocks(sparse.csr_array), path)
    assert_same(gpuarr.load(path, sparse=False), X)
