"""Reading HDF5 files that h5py and others wrote."""

import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

import gpuarr
from gpuarr.kinds.opening import open_stored
from tests.support.foreign_checks import assert_identical, assert_reads, assert_same_objects, noise

# If netCDF4 was imported first, HDF5 has found its Blosc plugin, which cannot write under h5py.
hdf5plugin.register("blosc")

X = noise((45, 70, 3))
DIRECT = {
    "contiguous": {},
    "chunked": {"chunks": (7, 16, 2)},
    "shuffle": {"chunks": (7, 16, 2), "shuffle": True},
    "gzip": {"chunks": (7, 16, 2), "compression": "gzip"},
    "gzip+": {"chunks": (7, 16, 2), "compression": "gzip", "shuffle": True, "fletcher32": True},
    "zstd": {"chunks": (7, 16, 2), **hdf5plugin.Zstd(), "shuffle": True},
    "blosc2": {"chunks": (7, 16, 2), **hdf5plugin.Blosc2(), "fletcher32": True},
}
THROUGH_H5PY = {
    "lzf": {"compression": "lzf", "chunks": (7, 16, 2)},
    "blosc": hdf5plugin.Blosc(),
    "grows on axis 1": {"chunks": (7, 16, 2), "compression": "gzip", "maxshape": (45, None, 3)},
}
LAYOUTS = DIRECT | THROUGH_H5PY


@pytest.fixture
def path(tmp_path):
    return tmp_path / "other.h5"


def write(path, x=X, file_options=None, **options):
    with h5py.File(path, "w", **file_options or {}) as file:
        file.create_dataset("x", data=x, **options)
    return path


@pytest.mark.parametrize("user_block", [0, 2048])
@pytest.mark.parametrize("libver", ["earliest", "v110"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_filters(path, layout, libver, user_block):
    write(path, X, {"libver": libver, "userblock_size": user_block}, **LAYOUTS[layout])
    assert_reads(path, X)
    gpuarr.verify(path)


@pytest.mark.parametrize("layout", DIRECT)
def test_direct_reads_do_not_wait_for_h5pys_lock(path, layout):
    x = X[:42, :64, :2]  # no chunk at an edge
    array = gpuarr.open(write(path, x, **DIRECT[layout]))["x"]
    array[0]
    with ThreadPoolExecutor(1) as pool, h5py._objects.phil:
        assert_identical(pool.submit(array.read).result(timeout=20), x)


@pytest.mark.parametrize("layout", ["contiguous", "gzip+", "blosc2", "lzf"])
@pytest.mark.parametrize(
    "dtype", ["?", ">i2", "f2", "c8", "S5", "V20", np.dtype([("a", "u1"), ("b", "f8")], align=True)]
)
def test_dtypes(path, layout, dtype):
    x = noise((45, 70, 60), "u1").view("V20") if dtype == "V20" else X.astype("u1").astype(dtype)
    assert_reads(write(path, x, **LAYOUTS[layout]), x)


@pytest.mark.parametrize("shape, chunks", [((300_000,), (70_001,)), ((700, 900), (611, 777))])
def test_blosc2_chunks_of_many_blocks_or_of_zeros(path, shape, chunks):
    x = noise(shape, "f8")
    x[chunks[0] :] = 0
    assert_reads(write(path, x, chunks=chunks, **hdf5plugin.Blosc2()), x)


def test_checksum_before_compression_as_netcdf_writes_it(path):
    options = h5p.create(h5p.DATASET_CREATE)
    options.set_chunk((7, 16, 2))
    options.set_fletcher32()
    options.set_shuffle()
    options.set_deflate(1)
    with h5py.File(path, "w") as file:
        h5d.create(file.id, b"x", h5t.IEEE_F64LE, h5s.create_simple(X.shape), options)
        file["x"][...] = X
    assert_reads(path, X.astype("f8"))


@pytest.mark.parametrize("layout", ["contiguous", "gzip", "lzf"])
def test_unwritten_parts_are_the_fill_value(path, layout):
    with h5py.File(path, "w", userblock_size=512) as file:
        dataset = file.create_dataset("x", X.shape, "f4", fillvalue=-7, **LAYOUTS[layout])
        if layout != "contiguous":
            dataset[10:20, 30] = 1
        expected = dataset[...]
    assert_reads(path, expected)


def test_chunk_that_skipped_a_filter(path):
    x = np.arange(12, dtype="i4")
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (12,), "i4", chunks=(4,), compression=1, shuffle=True)
        dataset[:4] = x[:4]
        dataset.id.write_direct_chunk((4,), zlib.compress(x[4:8].tobytes()), 0b01)
        dataset.id.write_direct_chunk((8,), x[8:].tobytes(), 0b11)
    assert_reads(path, x)


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": 1}])
def test_damaged_chunk_is_named_and_spares_the_others(path, options):
    with h5py.File(write(path, chunks=(9, 70, 3), **options)) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    data = bytearray(path.read_bytes())
    data[offset + 50] ^= 4
    path.write_bytes(data)
    for check in (gpuarr.load, gpuarr.verify):
        with pytest.raises(gpuarr.CorruptFileError, match="rows 9 to 17"):
            check(path)
    assert_identical(gpuarr.open(path)["x"][18:], X[18:])


def test_missing_filter_is_named_and_blocks_nothing_else(path):
    with h5py.File(write(path), "a") as file:
        dataset = file.create_dataset("y", (4,), "u1", compression=399, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"abc")
    with pytest.raises(gpuarr.UnsupportedError, match=r"filter.*399.*not installed"):
        gpuarr.load(path)
    assert_identical(gpuarr.load(path, name="x"), X)


def test_names_and_links(path):
    with h5py.File(path.with_name("linked.h5"), "w") as file:
        file["deep/x"] = X + 1
    with h5py.File(path, "w") as file:
        file["deep/x"], file["deep/ü"] = X, 5
        file["hard"] = file["deep/x"]
        file["alias"], file["deep/loop"] = h5py.SoftLink("deep"), file["deep"]
        file["dangling"], file["circle"] = h5py.SoftLink("/x/y"), h5py.SoftLink("/circle")
        file["out"] = h5py.ExternalLink("linked.h5", "/deep")
        file["through"] = h5py.SoftLink("/out/x")
        file["itself"] = h5py.ExternalLink(path.name, "/")
        file["type"] = np.dtype("f4")
    found = gpuarr.load(path)
    assert set(found) == {"deep/x", "deep/ü", "hard", "alias/x", "alias/ü", "out/x", "through"}
    with h5py.File(path) as file:
        for name, values in found.items():
            assert_identical(values, file[name][...])
    path.with_name("linked.h5").unlink()
    with pytest.raises(gpuarr.CorruptFileError, match=r"linked\.h5, which is missing.*name="):
        gpuarr.load(path)
    assert_identical(gpuarr.load(path, name="hard"), X)


def test_strings_sequences_and_references(path):
    words = np.array([["a", "bé"], ["", "xyz"]], object)
    rows = np.array([np.arange(3), np.arange(1)], object)
    with h5py.File(path, "w") as file:
        file["words"], file["word"], file["raw"] = words, "one", np.array([b"\xff"], object)
        file.create_dataset("rows", data=rows, dtype=h5py.vlen_dtype("i8"), compression=1)
        file["records"] = np.array([(1, "é")], [("n", "i2"), ("s", h5py.string_dtype())])
        file["cells"] = np.array([file["rows"].ref, h5py.Reference()], h5py.ref_dtype)
        file["nothing"] = h5py.Empty("f4")
        file.create_dataset("triples", (2,), "3f4")[...] = np.ones((2, 3))
    found = gpuarr.load(path)
    assert_same_objects(found["words"], words)
    assert_same_objects(found["rows"], rows)
    assert found["raw"].tolist() == [b"\xff"]
    assert found["records"].tolist() == [(1, "é")]
    assert found["cells"].tolist() == ["rows", None]
    assert found["nothing"].shape == (0,)
    assert_reads(path, np.ones((2, 3), "f4"), "triples")
    with gpuarr.open(path) as file:
        assert (file["word"][()], file["words"][1, 1]) == ("one", "xyz")
        assert_same_objects(file["words"][[1, 0, 1], ::-1], words[[1, 0, 1], ::-1])
        assert_identical(file["rows"][0], rows[0])
    gpuarr.verify(path)


def test_attrs_are_plain_values(path):
    with h5py.File(write(path), "a") as file:
        file.attrs.update(n=np.int8(3), text="é", fixed=np.bytes_("ab"), grid=np.eye(2), yes=True)
        file.attrs.update(words=["a", "b"], none=h5py.Empty("f4"), to=file["x"].ref)
        file["x"].attrs["units"] = "m"
    expected = {"n": 3, "text": "é", "fixed": "ab", "grid": [[1, 0], [0, 1]], "yes": True}
    expected |= {"words": ["a", "b"], "none": None, "to": "x"}
    assert json.loads(json.dumps(gpuarr.open(path).attrs)) == expected
    assert open_stored(str(path), True).get("x").details()["attrs"] == {"units": "m"}


def write_virtual(path):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for number in range(3):
        rows = slice(15 * number, 15 * number + 15)
        write(path.with_name(f"part{number}.h5"), X[rows], compression="gzip")
        source = h5py.VirtualSource(f"part{number}.h5", "x", X[rows].shape)
        layout[rows] = source[:15] if number == 2 else source
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
        file["other"] = 1


def test_virtual_dataset(path):
    write_virtual(path)
    assert_reads(path, X, "x")


@pytest.mark.parametrize("part", ["part1.h5", "part2.h5"])
@pytest.mark.parametrize("harm", ["deleted", "emptied", "no dataset", "shorter"])
@pytest.mark.parametrize("verify", [True, False])
def test_virtual_dataset_never_gives_fill_values_for_a_lost_source(path, part, harm, verify):
    write_virtual(path)
    opened_before, source = gpuarr.open(path, verify=verify)["x"], path.with_name(part)
    source.unlink()
    if harm == "emptied":
        source.touch()
    elif harm == "no dataset":
        h5py.File(source, "w").close()
    elif harm == "shorter":
        write(source, X[:14])
    for read in (opened_before.read, lambda: gpuarr.load(path, name="x", verify=verify)):
        with pytest.raises(gpuarr.CorruptFileError, match=part):
            read()
    assert gpuarr.load(path, name="other") == 1


def test_virtual_dataset_that_is_its_own_source(path):
    layout = h5py.VirtualLayout((3,), "f4")
    layout[:] = h5py.VirtualSource(".", "x", (3,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(gpuarr.CorruptFileError, match="its own source"):
        gpuarr.load(path)


def test_virtual_datasets_that_can_grow(path):
    write(path.with_name("part0.h5"), X[0], maxshape=(None, 3))
    with h5py.File(path, "w") as file:
        layout = h5py.VirtualLayout((5, 3), X.dtype, (None, 3))
        source = h5py.VirtualSource("part0.h5", "x", (5, 3), maxshape=(None, 3))
        layout[: h5s.UNLIMITED] = source[: h5s.UNLIMITED]
        file.create_virtual_dataset("x", layout)
        options, space = h5p.create(h5p.DATASET_CREATE), file["x"].id.get_space()
        space.select_hyperslab((0, 0), (h5s.UNLIMITED, 1), (70, 1), (70, 3))
        options.set_virtual(space, b"part%b.h5", b"x", h5s.create_simple((70, 3)))
        h5d.create(file.id, b"pattern", h5t.IEEE_F32LE, space, options)
    assert_reads(path, X[0], "x")
    with pytest.raises(gpuarr.UnsupportedError, match="by a pattern"):
        gpuarr.load(path, name="pattern")


def test_file_that_is_still_being_written(path):
    with h5py.File(path, "w", libver="v110") as file:
        file["x"] = X
        file.flush()
        with pytest.raises(gpuarr.CorruptFileError, match="open for write"):
            gpuarr.load(path)
        assert_identical(gpuarr.load(path, verify=False), X)


def test_values_in_an_external_file(path):
    assert_reads(write(path, external=str(path.with_name("raw"))), X)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("layout", ["gzip", "lzf"])
def test_threads_pickle_and_fork(path, layout):
    array = gpuarr.open(write(path, **LAYOUTS[layout]))["x"]
    assert_identical(pickle.loads(pickle.dumps(array))[...], X)
    stop = threading.Event()

    def keep_reading():
        while not stop.is_set():
            assert_identical(array[::2], X[::2])

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(keep_reading) for _ in range(2)]
        try:
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(
                    target=lambda: assert_identical(array[...], X), daemon=True
                )
                child.start()
                child.join(30)
                assert child.exitcode == 0
        finally:
            stop.set()
    for reader in readers:
        reader.result()


def test_reader_survives_replacement_and_does_not_lock_the_file(path):
    array = gpuarr.open(write(path, compression="lzf"))["x"]
    gpuarr.save(X + 1, path)
    assert_identical(array[...], X)


def test_a_process_may_exit_with_a_file_open(path):
    code = "import gpuarr, sys; assert 'h5py' not in sys.modules; f = gpuarr.open(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, write(path, compression="lzf")], check=True)


@pytest.mark.parametrize("layout", ["contiguous", "gzip+", "blosc2", "lzf"])
def test_loads_to_the_gpu(path, cupy, layout):
    with h5py.File(write(path, **LAYOUTS[layout]), "a") as file:
        file["label"] = ["stays", "here"]
    found = gpuarr.load(path, device=0)
    assert_identical(found["x"].get(), X)
    assert found["label"].tolist() == ["stays", "here"]
    assert_identical(gpuarr.open(path, 0)["x"][[9, 2], 5:].get(), X[[9, 2], 5:])
