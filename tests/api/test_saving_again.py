"""`save` takes back whatever `load` or `open` gave, and copies arrays on disk a part at a time."""

import pickle
import tracemalloc

import h5py
import numpy as np
import pytest

import gpuarr
from gpuarr.pipeline import call
from tests.support.optional import skip_without
from tests.support.samples import assert_same, filled
from tests.support.writer_checks import assert_holds

ROWS = {
    "points": [filled((n, 3), "f4", seed=n) for n in (2, 0, 700, 1)],
    "jpeg": [b"", b"\0a\0", bytes(range(256)) * 40, b"z"],
    "name": ["", "é\0", "b" * 3000, "c"],
    "label": np.arange(4),
}


@pytest.mark.parametrize("take", [lambda path: gpuarr.load(path, "cpu"), gpuarr.open])
@pytest.mark.parametrize("codec", ["auto", "gzip"])
def test_ragged_rows_and_strings_come_round_again(tmp_path, small_grid, tiny_jobs, take, codec):
    with gpuarr.Writer(tmp_path / "a.h5") as writer:
        writer.append(ROWS)
    gpuarr.save(take(tmp_path / "a.h5"), tmp_path / "a.h5", codec=codec, chunks=2)
    assert_holds(tmp_path / "a.h5", ROWS)
    with gpuarr.Writer(tmp_path / "a.h5", "a") as writer:
        writer.append(ROWS)
    assert gpuarr.load(tmp_path / "a.h5", name="name") == ROWS["name"] * 2


def test_a_lone_list_of_rows(tmp_path):
    for rows in (ROWS["name"], [""], np.array(["a", "bc"], "T"), np.array([b"a", b""], object)):
        gpuarr.save(rows, tmp_path / "a.h5")
        assert gpuarr.load(tmp_path / "a.h5") == list(rows)
    with pytest.raises(ValueError, match=r"ragged rows .* as \.h5"):
        gpuarr.save(["a"], tmp_path / "a.b2nd")
    with pytest.raises(TypeError, match="cannot also hold"):
        gpuarr.save(["a", b"b"], tmp_path / "a.h5")
    with pytest.raises(ValueError, match="astype"):
        gpuarr.save([np.ones(1, "f4"), np.ones(2)], tmp_path / "a.h5")


def test_arrays_of_one_shape_are_still_stacked(path):
    gpuarr.save([np.ones(3), np.zeros(3)], path)
    assert_same(gpuarr.load(path, "cpu"), np.array([[1.0] * 3, [0.0] * 3]))


@pytest.mark.parametrize("take", [lambda path: gpuarr.load(path, "cpu"), gpuarr.open, h5py.File])
def test_another_programs_strings_and_sequences(tmp_path, take):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["flat"], file["square"], file["one"] = ["a", "bc"], [["a"], ["bc"]], "a"
        file.create_dataset("rows", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2]
    gpuarr.save(take(tmp_path / "a.h5"), tmp_path / "b.h5")
    found = gpuarr.load(tmp_path / "b.h5", "cpu")
    a, bc = (b"a", b"bc") if take is h5py.File else ("a", "bc")
    assert (found["flat"], found["square"].tolist(), found["one"]) == ([a, bc], [[a], [bc]], a)
    assert [row.tolist() for row in found["rows"]] == [[1, 2], []]


def test_a_handle_saves_the_rows_that_it_was_opened_with(tmp_path):
    gpuarr.save(ROWS, tmp_path / "a.h5")
    handle = pickle.dumps(gpuarr.open(tmp_path / "a.h5"))
    with gpuarr.Writer(tmp_path / "a.h5", "a") as writer:
        writer.append(ROWS)
    gpuarr.save(pickle.loads(handle), tmp_path / "b.h5")
    assert_holds(tmp_path / "b.h5", ROWS)


def on_disk(library, folder, values, chunks):
    if library == "gpuarr":
        gpuarr.save(values, folder / "in.h5", chunks=chunks)
        return gpuarr.open(folder / "in.h5")["data"]
    if library == "zarr":
        skip_without("zarr")
        import zarr

        return zarr.create_array(folder / "in.zarr", data=values, chunks=chunks)
    with h5py.File(folder / "in.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunks, compression="lzf")
    return (h5py.File if library == "h5py" else gpuarr.open)(folder / "in.h5")["x"]


@pytest.mark.parametrize("library", ["gpuarr", "h5py", "gpuarr through h5py", "zarr"])
def test_an_array_on_disk_is_copied_in_bounded_memory(tmp_path, monkeypatch, library):
    monkeypatch.setattr(call, "_JOB_BYTES", 4 << 20)
    values = np.broadcast_to(np.arange(1600, dtype="f4")[:, None], (1600, 1 << 14))
    source = on_disk(library, tmp_path, values, (50, 1 << 12))
    tracemalloc.start()
    try:
        gpuarr.save(source, tmp_path / "out.h5", threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes * 0.55
    assert np.array_equal(gpuarr.load(tmp_path / "out.h5", "cpu"), values)


def test_a_source_chunked_by_column_is_read_once(tmp_path, monkeypatch):
    values = np.broadcast_to(np.arange(1000, dtype="f8"), (8000, 1000))
    source, boxes, real = (
        on_disk("h5py", tmp_path, values, (8000, 10)),
        [],
        h5py.Dataset.__getitem__,
    )
    monkeypatch.setattr(
        h5py.Dataset, "__getitem__", lambda d, box: boxes.append(box) or real(d, box)
    )
    gpuarr.save(source, tmp_path / "out.h5")
    assert {box[0].stop - box[0].start for box in boxes} == {8000} and len(boxes) > 1
    assert np.array_equal(gpuarr.load(tmp_path / "out.h5", "cpu"), values)


def test_chunks_larger_than_a_band_are_not_decoded_again_for_each_row(tmp_path, monkeypatch):
    for module in ("api.planning", "pipeline.write"):
        monkeypatch.setattr(f"gpuarr.{module}.BAND_BYTES", 2 << 20)
    monkeypatch.setattr("gpuarr.api.planning.CHUNK_BYTES", 1 << 18)
    values = np.broadcast_to(np.arange(8192, dtype="f4"), (16, 64, 8192))
    source = on_disk("h5py", tmp_path, values, (16, 64, 1024))
    boxes, real = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(
        h5py.Dataset, "__getitem__", lambda d, box: boxes.append(box) or real(d, box)
    )
    gpuarr.save(source, tmp_path / "out.h5")
    assert [box[2].stop - box[2].start for box in boxes] == [1024] * 16  # two for each chunk
    assert np.array_equal(gpuarr.load(tmp_path / "out.h5", "cpu"), values)
