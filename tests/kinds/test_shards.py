"""Reading a sharded array: never wrong data, few descriptors, and safe in threads and forks."""

import gzip
import json
import os
import pickle
import re
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import gpuarr
from gpuarr import _native
from gpuarr.formats.manifest import Manifest
from gpuarr.storage.kept_open import MOST_OPEN
from tests.support.samples import (
    assert_same,
    block_spans,
    exit_code,
    filled,
    flip,
    manifest_of,
    resources,
    start_child,
)
from tests.support.shard_checks import read_with_h5py, shard_paths

dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")

ARRAY = filled((30, 20), "f4")


def save(path, array=ARRAY, chunks=10, **options):
    with dask.config.set(scheduler="synchronous"):
        gpuarr.dask.save(da.from_array(array, chunks), path, **options)
    return path


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "a.h5")


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    array = filled((MOST_OPEN + 20, 6), "i2")
    return save(tmp_path_factory.mktemp("many") / "a.h5", array, (1, 6)), array


def swap(shard):
    other = next(shard.parent.glob("000002-*"))
    content = shard.read_bytes()
    shard.write_bytes(other.read_bytes())
    other.write_bytes(content)


HARMS = {
    "missing": lambda shard: shard.unlink(),
    "swapped": swap,
    "stale": lambda shard: shutil.copy(shard_paths(save(shard.parent.parent / "b.h5"))[3], shard),
    "cut short": lambda shard: os.truncate(shard, shard.stat().st_size // 2),
    "emptied": lambda shard: os.truncate(shard, 0),
    "another format": lambda shard: shard.write_bytes(gzip.compress(pickle.dumps(ARRAY))),
    "a folder": lambda shard: (shard.unlink(), shard.mkdir()),
    "the small file": lambda shard: shutil.copy(shard.parent.parent / "a.h5", shard),
    "a flipped bit": lambda shard: flip(shard, block_spans(shard, 0)[0][40]),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_bad_shard_is_an_error_that_names_it(path, harm):
    shard = shard_paths(path)[3]
    HARMS[harm](shard)
    for read in (gpuarr.load, lambda path: gpuarr.dask.load(path).compute(scheduler="sync")):
        with pytest.raises(gpuarr.CorruptFileError, match=r"a\.h5\.shards-\w+/00000[23]-\w+\.h5"):
            read(path)
    named = re.escape(f"rows 10 to 19 (shard {shard.parent.name}/{shard.name} ")
    with pytest.raises(gpuarr.CorruptFileError, match=named):
        gpuarr.verify(path)
    with gpuarr.open(path) as file:
        assert_same(file["data"][[3, 25]], ARRAY[[3, 25]])
        with pytest.raises(gpuarr.CorruptFileError, match=shard.name):
            file["data"][15, 15]


def test_a_file_without_its_folder_never_reads_as_zeros(path):
    shutil.rmtree(shard_paths(path)[0].parent)
    with pytest.raises(gpuarr.CorruptFileError, match=r"is missing.*must stay beside the file"):
        gpuarr.load(path, verify=False)
    assert np.isnan(read_with_h5py(path)).all()


def test_verify_keeps_its_message_short(many, tmp_path):
    shutil.copy(many[0], tmp_path / "a.h5")
    with pytest.raises(gpuarr.CorruptFileError, match=f"; {len(many[1]) - 20} more shards"):
        gpuarr.verify(tmp_path / "a.h5")


def test_flips_in_the_small_file_give_the_right_data_or_an_error(tmp_path):
    path = save(tmp_path / "a.h5", chunks=(30, 10))
    content, rng = path.read_bytes(), np.random.default_rng(0)
    heap = content.index(b"GCOL")
    in_heap = range(heap, content.rindex(b".h5\0data") + 120)
    outcomes = {}
    for offset in [*in_heap[::3], *rng.choice(np.flatnonzero(list(content)), 250).tolist()]:
        flip(path, offset, bit := offset % 8)
        try:
            assert_same(gpuarr.load(path, "cpu"), ARRAY, f"byte {offset}")
            outcomes[offset] = "right"
        except gpuarr.CorruptFileError:
            outcomes[offset] = "error"
        flip(path, offset, bit)
    assert {outcomes[offset] for offset in in_heap[::3]} == {"right"}
    assert "error" in outcomes.values()


def test_the_mappings_are_never_read_even_after_a_stock_tool_adds_to_the_file(path, monkeypatch):
    with h5py.File(path, "r+") as file:
        file["labels"] = np.arange(30)
        file["data"].attrs["scale"] = 2
    heap, offsets, real = path.read_bytes().index(b"GCOL"), [], os.pread

    def pread(descriptor, size, offset):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            offsets.append(offset)
        return real(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", pread)
    gpuarr.verify(path)
    assert_same(gpuarr.load(path, "cpu", name="data"), ARRAY)
    assert offsets and heap not in offsets


@pytest.mark.parametrize(
    "change",
    [
        {"folder": f"../a.h5.shards-{'0' * 16}"},
        {"folder": "."},
        {"shards": [["../a.h5", "", 1]] * 6},
        {"shards": []},
        {"parts": [[10, 20, 0], [10, 10]]},
        {"shape": [31, 20]},
        {"chunks": [10]},
    ],
)
def test_a_manifest_that_cannot_be_true_is_refused(path, change):
    document = manifest_of(path)
    document["arrays"][0].update(change)
    body = json.dumps(document).encode()
    with pytest.raises(gpuarr.CorruptFileError, match="impossible"):
        Manifest.decode(b'{"crc32c":"%08x","manifest":%s}' % (_native.crc32c(body), body), "a.h5")


def test_an_open_reader_gets_the_old_data_or_is_told_of_the_replacement(path):
    with gpuarr.open(path) as file:
        assert_same(file["data"][:10], ARRAY[:10])
        save(path, ARRAY[::-1])
        assert_same(file["data"][:10], ARRAY[:10])
        with pytest.raises(gpuarr.GpuarrError, match="open it again") as caught:
            file["data"][10:]
    assert not isinstance(caught.value, gpuarr.CorruptFileError)


def test_an_open_file_outlives_a_change_of_folder_and_a_pickle(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with gpuarr.open("a.h5") as file:
        monkeypatch.chdir("/")
        assert_same(file["data"][:], ARRAY)
        assert_same(pickle.loads(pickle.dumps(file["data"]))[:], ARRAY)


def test_descriptors_are_bounded_across_files_and_released(many):
    (path, array), (_, before) = many, resources()
    with gpuarr.open(path) as first, gpuarr.open(path) as second:
        assert resources()[1] <= before + 2
        for file in (first, second):
            assert_same(file["data"][:], array)
        assert resources()[1] <= before + 2 + MOST_OPEN
    assert resources()[1] <= before


def test_a_read_never_gets_a_shards_file_while_that_is_closing(many, monkeypatch):
    path, array = many
    close, found = os.close, []

    def close_and_read(descriptor):  # as another thread may, since closing releases the GIL
        close(descriptor)
        if not found:
            found.append(None)
            found[0] = file["data"][:2]

    with gpuarr.open(path) as file:
        monkeypatch.setattr(os, "close", close_and_read)
        for row in range(len(array)):
            assert_same(file["data"][row], array[row])
    assert_same(found[0], array[:2])


def test_threads_and_forked_children_share_an_open_file(many):
    path, array = many
    with gpuarr.open(path) as file, ThreadPoolExecutor(3) as pool:

        def read(seed):
            for rows in np.random.default_rng(seed).integers(0, len(array), (12, 8)):
                assert_same(file["data"][rows], array[rows])

        reads = [pool.submit(read, seed) for seed in range(6)]
        children = [start_child(lambda seed=seed: read(seed)) for seed in (10, 11)]
        assert [exit_code(child) for child in children] == [0, 0]
        for done in reads:
            done.result()


def test_a_dataset_and_a_loader_cross_shards(path):
    dataset = gpuarr.Dataset(path)
    assert_same(dataset[17]["data"], ARRAY[17])
    batches = gpuarr.Loader(dataset, batch_size=7, shuffle=False, device="cpu")
    assert_same(np.concatenate([batch["data"] for batch in batches]), ARRAY)


def test_a_writer_refuses_to_append_and_changes_nothing(path):
    before = path.read_bytes()
    with pytest.raises(gpuarr.UnsupportedError, match="shards"):
        gpuarr.Writer(path, "a")
    assert path.read_bytes() == before


def test_a_load_to_a_gpu_crosses_shards(path, cupy):
    assert_same(gpuarr.load(path, device=0), ARRAY)
    with gpuarr.open(path, device=0) as file:
        assert_same(file["data"][25:3:-2, 5:15], ARRAY[25:3:-2, 5:15])


def write_rows(array, path):
    with gpuarr.Writer(path) as writer:
        writer.append(array)


@pytest.mark.parametrize("replace", [gpuarr.save, write_rows])
def test_a_plain_file_takes_the_place_of_the_shards_too(path, replace):
    replace(ARRAY[:3], path)
    assert list(path.parent.iterdir()) == [path]
    assert_same(gpuarr.load(path, "cpu"), ARRAY[:3])


@pytest.mark.parametrize("edited", ["a.h5", "copy.h5"])
def test_shards_stay_for_a_copy_that_differs_in_size(path, edited):
    shutil.copy(path, copy := path.with_name("copy.h5"))
    with h5py.File(path.with_name(edited), "r+") as file:
        file["extra"] = np.arange(50_000)
        file.attrs.update({f"note{number}": number for number in range(20)})
    save(path, ARRAY[:3])
    assert_same(gpuarr.load(copy, "cpu"), ARRAY)


def test_shards_are_not_removed_through_a_link(path):
    (elsewhere := path.with_name("elsewhere")).mkdir()
    folder = shard_paths(path)[0].parent
    (elsewhere / folder.name).symlink_to(folder)
    copy = shutil.copy(path, elsewhere)
    assert_same(gpuarr.load(copy, "cpu"), ARRAY)
    save(copy, ARRAY[:3])
    assert_same(gpuarr.load(path, "cpu"), ARRAY)


def test_a_file_moved_away_under_a_writer_keeps_its_shards(path):
    (elsewhere := path.with_name("elsewhere")).mkdir()
    folder = shard_paths(path)[0].parent
    with gpuarr.Writer(path) as writer:
        writer.append(ARRAY[:3])
        shutil.move(path, elsewhere)
    shutil.move(folder, elsewhere)
    assert_same(gpuarr.load(elsewhere / path.name, "cpu"), ARRAY)


@pytest.mark.parametrize("harm", ["deleted", "changed"])
def test_without_its_manifest_no_shard_is_trusted_even_unverified(path, harm):
    first, second = shard_paths(path)[:2]
    shutil.copy(first, second)
    with h5py.File(path, "r+") as file:
        text = file.attrs.pop("__gpuarr__")
        if harm == "changed":
            file.attrs["__gpuarr__"] = np.bytes_(text.replace(b"uuid", b"uuie"))
    with pytest.raises(gpuarr.CorruptFileError, match="one by one"):
        gpuarr.load(path, "cpu", verify=False)


def test_a_virtual_dataset_over_more_files_than_may_be_open_is_refused(many, tmp_path):
    path, array = many
    layout = h5py.VirtualLayout(array.shape, array.dtype)
    for row, shard in enumerate(shard_paths(path)):
        layout[row : row + 1] = h5py.VirtualSource(str(shard), "data", (1, 6))
    with h5py.File(joined := tmp_path / "joined.h5", "w") as file:
        file.create_virtual_dataset("data", layout)

    def load_with_few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40,) * 2)
        with pytest.raises(gpuarr.UnsupportedError, match="ulimit"):
            gpuarr.load(joined, "cpu", name="data")

    assert exit_code(start_child(load_with_few_descriptors)) == 0
    assert_same(gpuarr.load(joined, "cpu", name="data"), array)
