"""Files of every released format open whole. Never regenerate one: add a new folder."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import gpuarr
from tests.golden.contents import (
    ATTRS,
    CHECKPOINT,
    COPIES,
    EDITED,
    FIELD_ATTRS,
    FORMAT_1,
    INDEXED,
    LABELLED,
    MANY_ATTRS,
    OWN_STRUCTURES,
    SPARSE,
    csr_parts,
    edited,
    labelled,
    many,
    repeated_rows,
    state,
    table,
    wide_rows,
)
from tests.support.labelled import labels_in
from tests.support.samples import drop_index
from tests.support.trees import assert_same_tree
from tests.support.writer_checks import assert_rows

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def folder(tmp_path):
    """A copy, since opening may repair a file."""
    return Path(shutil.copytree(GOLDEN / "format-1", tmp_path / "copy"))


def test_every_file_is_listed(folder):
    assert {path.name for path in folder.iterdir() if path.is_file()} == set(FORMAT_1)


@pytest.mark.parametrize("name", FORMAT_1)
def test_it_loads_whole(name, folder):
    assert_rows(gpuarr.load(folder / name, device="cpu"), FORMAT_1[name]())
    gpuarr.verify(folder / name)
    with gpuarr.open(folder / name) as file:
        assert file.attrs == ATTRS


@pytest.mark.parametrize("name", ["chunked.h5", "gzip.h5", "appended.b2nd", "killed-in-commit.h5"])
def test_it_can_be_continued(name, folder):
    rows = FORMAT_1[name]()
    with gpuarr.Writer(folder / name, mode="a") as writer:
        writer.append(rows[:3])
    assert_rows(gpuarr.load(folder / name, device="cpu"), np.concatenate([rows, rows[:3]]))


@pytest.mark.parametrize("name", ["gpu-engine.h5", "sparse.b2nd", "none.h5"])
def test_the_gpu_engine_reads_it(name, folder, cupy):
    assert_rows(gpuarr.load(folder / name, device=0, engine="gpu"), FORMAT_1[name]())


@pytest.fixture
def later(tmp_path):
    return Path(shutil.copytree(GOLDEN / "format-1-sparse-and-edited", tmp_path / "copy"))


@pytest.mark.parametrize("name", EDITED)
def test_an_edited_file_loads_whole_and_can_be_edited(name, later):
    assert {path.name for path in later.iterdir()} == {*EDITED, SPARSE}
    assert_rows(gpuarr.load(later / name, device="cpu"), edited())
    gpuarr.verify(later / name)
    with gpuarr.open(later / name, mode="r+") as file:
        assert file.attrs == ATTRS
        file["x"][10] = edited()["x"][10]
    assert_rows(gpuarr.load(later / name, device="cpu"), edited())


def test_sparse_matrices_load_whole(later):
    pytest.importorskip("scipy")
    loaded = gpuarr.load(later / SPARSE, device="cpu")
    assert [(type(m).__name__, m.shape) for m in loaded.values()] == [
        ("csr_array", (40, 50)),
        ("csc_matrix", (50, 40)),
    ]
    for matrix in loaded.values():
        assert all(map(np.array_equal, (matrix.data, matrix.indices, matrix.indptr), csr_parts()))


@pytest.mark.parametrize("name", ["mapping.h5", "gzip.h5", "ragged.h5", "killed-in-commit.h5"])
def test_it_can_be_edited(name, folder):
    expected = FORMAT_1[name]()
    with gpuarr.open(folder / name, mode="r+") as file:
        file["more"] = more = np.arange(3)
    expected = expected if isinstance(expected, dict) else {"data": expected}
    assert_rows(gpuarr.load(folder / name, device="cpu"), expected | {"more": more})


def test_a_checkpoint_loads_whole():
    loaded = gpuarr.checkpoint.load(GOLDEN / CHECKPOINT)
    assert_same_tree(loaded, state())
    assert loaded["model"]["w"] is loaded["model"]["tied"]
    gpuarr.verify(GOLDEN / CHECKPOINT)


def test_a_file_with_copies_of_our_own_loads_whole():
    assert_rows(gpuarr.load(GOLDEN / COPIES, device="cpu"), repeated_rows())
    gpuarr.verify(GOLDEN / COPIES)


@pytest.mark.parametrize("name", ["wide-rows.h5", "wide-rows.b2nd", "padded-inside.h5"])
def test_rows_that_end_in_a_padded_block_load_whole_and_can_be_continued(name, tmp_path):
    path, rows = shutil.copy(GOLDEN / "format-1-wide-rows" / name, tmp_path), wide_rows()
    assert_rows(gpuarr.load(path, device="cpu"), rows)
    with gpuarr.Writer(path, mode="a") as writer:
        writer.append(rows)
    assert_rows(gpuarr.load(path, device="cpu"), np.concatenate([rows, rows]))
    gpuarr.verify(path)


def test_a_file_with_structures_of_our_own_loads_whole_and_can_be_edited(tmp_path):
    path = shutil.copy(GOLDEN / OWN_STRUCTURES, tmp_path)
    assert_rows(gpuarr.load(path, device="cpu"), expected := many())
    gpuarr.verify(path)
    with gpuarr.open(path, mode="r+") as file:
        assert file.attrs == ATTRS
        file["thin"][-1] = expected["thin"][-1] = 7
        file["a group/more"] = expected["a group/more"] = np.arange(3)
    assert_rows(gpuarr.load(path, device="cpu"), expected)


@pytest.mark.parametrize("is_indexed", [True, False])
@pytest.mark.parametrize("name", ["sparse.h5", "sharded.h5"])
def test_a_file_with_the_second_index_loads_whole(name, is_indexed, tmp_path):
    pytest.importorskip("scipy")
    path = Path(shutil.copytree(GOLDEN / INDEXED, tmp_path / "copy")) / name
    assert path.read_bytes().endswith(b"GAINDEX\x02")
    if not is_indexed:
        drop_index(path)
    loaded = gpuarr.load(path, device="cpu")
    if name == "sparse.h5":
        assert_rows(loaded["matrix"].toarray(), np.where(table() >= 12, table(), 0))
        loaded = loaded["table"]
    assert_rows(loaded, table())
    assert gpuarr.open(path).attrs == MANY_ATTRS
    gpuarr.verify(path)


@pytest.mark.parametrize("name", ["saved.h5", "edited.h5", "field.b2nd"])
def test_a_labelled_file_loads_whole_and_can_be_continued(name, tmp_path):
    path = shutil.copy(GOLDEN / LABELLED / name, tmp_path)
    expected = labelled() if name.endswith(".h5") else {"data": labelled()["field"]}
    values = {key: each[0] for key, each in expected.items()}
    assert_rows(gpuarr.load(path, device="cpu", name=list(values)), values)
    for _ in range(2):
        gpuarr.verify(path)
        assert labels_in(path) == {key: (each[1], repr(each[2])) for key, each in expected.items()}
        assert repr(gpuarr.open(path).attrs.typed()) == repr(FIELD_ATTRS)
        with gpuarr.Writer(path, mode="a") as writer:
            writer.append(values)
