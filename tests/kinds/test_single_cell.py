"""Files of anndata and 10x Genomics: their matrices stay sparse, and their text converts."""

import os
import pickle

import h5py
import numpy as np
import pytest

import gpuarr
from tests.support import cli_runner
from tests.support.samples import assert_same
from tests.support.sparse_samples import assert_same_matrix, mostly_zeros

sparse = pytest.importorskip("scipy.sparse")
run = cli_runner.run

X = mostly_zeros((40, 30))
TEXT = h5py.string_dtype()


def write_h5ad(path, **more):
    write_elem = pytest.importorskip("anndata.io").write_elem
    with h5py.File(path, "w") as file:
        elements = {"X": sparse.csr_matrix(X), "layers": {"raw": sparse.csc_matrix(X)}, **more}
        for name, value in elements.items():
            write_elem(file, name, value, dataset_kwargs={"compression": "gzip"})


def write_10x(path, group="matrix", matrix=None, barcodes=True):
    matrix = sparse.csc_array(X) if matrix is None else matrix
    with h5py.File(path, "w") as file:
        for part in ("data", "indices", "indptr"):
            file[f"{group}/{part}"] = getattr(matrix, part)
        file[f"{group}/shape"] = np.int32(matrix.shape)
        if barcodes:
            file[f"{group}/barcodes"] = np.arange(matrix.shape[1]).astype("S")
            file[f"{group}/features/id"] = np.arange(matrix.shape[0]).astype("S")


def test_convert_keeps_anndatas_matrices_sparse(run):
    write_h5ad("a.h5ad")
    assert run("convert a.h5ad a.h5").status == 0
    found = gpuarr.load("a.h5", "cpu")
    assert set(found) == {"X", "layers/raw"}
    assert_same_matrix(found["X"], sparse.csr_array(X))
    assert_same_matrix(found["layers/raw"], sparse.csc_array(X))
    assert run("convert a.h5ad x.h5 --name X").status == 0
    assert_same_matrix(gpuarr.load("x.h5", "cpu")["X"], sparse.csr_array(X))
    assert run("convert a.h5ad x.npy --name X --drop-attrs").failed_with("sparse")
    assert run("convert a.h5ad parts.npz --drop-attrs").status == 0
    assert_same(np.load("parts.npz")["X/data"], sparse.csr_array(X).data)


def test_anndata_reads_a_copy_in_zarr(run):
    anndata, pandas = pytest.importorskip("anndata"), pytest.importorskip("pandas")
    pytest.importorskip("zarr")
    obs = pandas.DataFrame({"kind": pandas.Categorical(["a", "bé"] * 20), "size": X[:, 0]})
    obs.index = pandas.Index([f"cell-{n}" for n in range(40)], dtype=object)
    var = pandas.DataFrame(index=pandas.Index([f"gene-{n}" for n in range(30)], dtype=object))
    uns = {"method": "umap", "steps": {"k": 3, "none": {}}}
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(sparse.csr_matrix(X), obs, var, uns).write_h5ad("a.h5ad")
    assert run("convert a.h5ad b.h5ad").failed_with("Use .zarr")
    assert run("convert a.h5ad a.h5").status == 0
    for path in ("a.h5ad", "a.h5"):
        assert run(f"convert -f {path} a.zarr").status == 0
        found = anndata.read_zarr("a.zarr")
        assert_same(found.X.toarray(), X)
        pandas.testing.assert_frame_equal(found.obs, anndata.read_h5ad("a.h5ad").obs)
        assert found.uns == uns
    assert (
        run("convert -f a.h5ad a.zarr").err == ""
    )  # all its text is of a type that Zarr specifies


@pytest.mark.parametrize("group", ["matrix", "GRCh38"])
def test_convert_moves_what_shares_a_matrixs_group(run, group):
    write_10x("in.h5", group)
    assert run("convert in.h5 out.h5").status == 0
    found = gpuarr.load("out.h5", "cpu")
    assert set(found) == {group, f"{group}_barcodes", f"{group}_features/id"}
    assert_same_matrix(found[group], sparse.csc_array(X))
    with h5py.File("in.h5", "a") as file:
        file[f"{group}_barcodes"] = [1]
    assert run("convert in.h5 clash.h5").failed_with(f"{group}/barcodes")


def test_10xs_file_reaches_zarr_with_its_groups_attributes(run):
    zarr = pytest.importorskip("zarr")
    write_10x("in.h5")
    with h5py.File("in.h5", "a") as file:
        file["matrix/features"].attrs["genome"] = "GRCh38"
    assert run("convert in.h5 out.zarr").status == 0
    assert dict(zarr.open_group("out.zarr/matrix_features").attrs) == {"genome": "GRCh38"}
    assert run("convert out.zarr out.h5").status == 0
    assert_same_matrix(gpuarr.load("out.h5", "cpu", name="matrix"), sparse.csc_array(X))


def test_only_what_is_surely_10xs_is_taken_for_columns(tmp_path):
    path, square = tmp_path / "a.h5", sparse.csr_array(X[:30])
    write_10x(path, barcodes=False)
    assert_same_matrix(gpuarr.load(path, "cpu", sparse=True)["matrix"], sparse.csc_array(X))
    for matrix in (square, sparse.csr_array(X)):
        write_10x(path, matrix=matrix, barcodes=False)
        assert "matrix" not in gpuarr.load(path, "cpu", sparse=True)
    write_10x(path, matrix=square.tocsc())
    assert_same_matrix(gpuarr.load(path, "cpu", sparse=True)["matrix"], square.tocsc())


def test_convert_assembles_scipys_file_only_if_that_loses_nothing(run):
    sparse.save_npz("csc.npz", matrix := sparse.csc_matrix(X))
    assert run("convert csc.npz csc.h5").status == 0
    assert_same_matrix(gpuarr.load("csc.h5", "cpu"), matrix)
    sparse.save_npz("dia.npz", sparse.dia_array(np.eye(3)))
    np.savez("more.npz", **np.load("csc.npz"), labels=[1, 2])
    for name in ("dia", "more"):
        assert run(f"convert {name}.npz {name}.h5").status == 0
        assert set(gpuarr.load(f"{name}.h5", "cpu")) == set(np.load(f"{name}.npz"))


def test_text_of_any_shape_converts(run):
    ranking = np.rec.fromarrays([["g1", "géne"], ["", "g4"], [0.5, 2]], dtype="O,O,f4")
    grid = np.array([["a", "bcd"], ["", "é"]], object)
    write_h5ad("a.h5ad", uns={"ranking": ranking, "method": "umap", "grid": grid})
    with h5py.File("a.h5ad", "a") as file:
        inner = [("pair", h5py.string_dtype("ascii"), (2,)), ("n", ">i2")]
        file["nested"] = np.array([(([b"a", b"bc"], 7),)], [("inner", inner)])
        file.create_dataset("none", (0, 2), TEXT)
    assert run("convert a.h5ad a.h5").status == 0
    found = gpuarr.load("a.h5", "cpu")
    assert found["uns/ranking"].tolist() == ranking.tolist()
    assert found["uns/ranking"].dtype == "U4,U2,f4"
    assert (found["uns/method"].tolist(), found["uns/grid"].tolist()) == ("umap", grid.tolist())
    assert found["nested"]["inner"]["pair"].tolist() == [[b"a", b"bc"]]
    assert (found["nested"]["inner"]["n"].tolist(), found["none"].shape) == ([7], (0, 2))


def test_tables_that_cannot_have_a_width_are_refused(run):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("uneven", (1000, 2), TEXT)[0, 0] = "x" * 100_000
        file.create_dataset("rows", (1, 1), h5py.vlen_dtype("i2"))
        file.create_dataset("latin", data=[b"caf\xe9"], dtype=TEXT)
        file["fine"] = [1]
    for name, message in (("uneven", "padding"), ("rows", "lengths"), ("latin", "UTF-8")):
        assert run(f"convert in.h5 out.h5 --name {name}").failed_with(message)
    assert os.listdir() == ["in.h5"]
    assert run("convert in.h5 out.h5 --name fine").status == 0


def test_open_and_dataset_reach_anndatas_matrices(run):
    write_h5ad("a.h5ad")
    with gpuarr.open("a.h5ad") as file:
        assert list(file) == ["X", "layers/raw"]
        assert_same(file["X"][[7, 2]].toarray(), X[[7, 2]])
        assert_same(pickle.loads(pickle.dumps(file["layers/raw"]))[:, 3:9].toarray(), X[:, 3:9])
        assert_same(file["X/indptr"][:], sparse.csr_array(X).indptr)
    assert_same_matrix(gpuarr.load("a.h5ad", "cpu", name="X"), sparse.csr_array(X))
    assert "X/data" in gpuarr.load("a.h5ad", "cpu")
    assert_same(gpuarr.Dataset(["a.h5ad", "a.h5ad"], arrays="X")[43]["X"], X[3])
    batches = gpuarr.Loader(gpuarr.Dataset("a.h5ad"), 16, shuffle=False, device="cpu")
    assert_same(np.concatenate([batch["X"] for batch in batches]), X)
    assert "csr with" in run("info a.h5ad").out


def test_a_broken_matrix_blocks_only_itself(run):
    write_h5ad("a.h5ad")
    with h5py.File("a.h5ad", "a") as file:
        file["X"].attrs["shape"] = [41, 30]
    with gpuarr.open("a.h5ad") as file:
        with pytest.raises(gpuarr.CorruptFileError, match="shape"):
            file["X"]
        assert file["layers/raw"].shape == X.shape and len(file["X/indptr"]) == 41
    assert run("convert a.h5ad a.h5").failed_with("damaged")


def test_saving_an_open_file_gives_what_convert_does(run):
    write_h5ad("a.h5ad", uns={"method": "umap", "table": np.rec.fromarrays([["a"]], dtype="O,")})
    write_10x("b.h5")
    for path in ("a.h5ad", "b.h5"):
        gpuarr.save(gpuarr.open(path), "saved.h5")
        assert run(f"convert -f {path} converted.h5").status == 0
        saved, converted = gpuarr.open("saved.h5"), gpuarr.open("converted.h5")
        assert saved.attrs == converted.attrs
        assert {n: (a.dtype, a.shape, a.attrs) for n, a in saved.items()} == {
            n: (a.dtype, a.shape, a.attrs) for n, a in converted.items()
        }
    assert_same(gpuarr.Dataset("b.h5", arrays="matrix")[3]["matrix"], X[3])
