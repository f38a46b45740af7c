"""Saving and loading on several ranks, and what a failed or a killed one leaves."""

import itertools
import shutil

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

import gpuarr
from tests.dcp.ranks import KILLED
from tests.support.samples import flip

torch = pytest.importorskip("torch")

from tests.dcp import jobs  # noqa: E402
from tests.dcp.checks import assert_same, rank_files  # noqa: E402


def test_fsdp2_with_adamw_saved_by_3_ranks_resumes_exactly_on_1_2_and_4(ranks, device, path):
    torchs = path.with_name("torch")
    saved = jobs.joined(ranks(3, jobs.train_and_save, device, path, torchs))
    assert len(rank_files(path)) == 3
    assert_same(gpuarr.checkpoint.load(path, "cpu"), saved)
    assert saved["run"]["optim"]["param_groups"][0]["lr"] == 1e-2
    for count in (1, 2, 4):
        states = zip(*ranks(count, jobs.resume, device, path, torchs), strict=True)
        loaded, stepped, _, stepped_from_torchs = map(jobs.joined, states)
        assert_same(loaded, saved)
        assert_same(stepped, stepped_from_torchs)
        assert not stepped["model"]["0.weight"].equal(saved["run"]["model"]["0.weight"])


def test_tensor_parallel_loads_under_another_plan(ranks, device, path):
    whole, *_ = ranks(4, jobs.save_tensor_parallel, device, path)
    assert_same(gpuarr.checkpoint.load(path, "cpu"), whole)
    for count in (3, 4):
        assert_same(jobs.joined(ranks(count, jobs.load_tensor_parallel, device, path)), whole)


def test_a_part_that_is_not_one_box_is_refused(ranks, path):
    gpuarr.checkpoint.save(state := {"x": jobs.noise((8, 2))}, path)
    assert_same(jobs.joined(ranks(2, jobs.load_strided, path)), state)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [(((3,), [0]), ((2, 2), [1, None])), (((2, 2), [0, 1]), ((3,), [1])), (((2,), [None]),) * 2],
)
def test_uneven_and_empty_parts_are_whole_for_every_reader(ranks, device, path, saved, loaded):
    expected = jobs.odd_tensors()
    ranks(torch.Size(saved[0]).numel(), jobs.save_odd, device, path, *saved)
    parts = ranks(torch.Size(loaded[0]).numel(), jobs.load_odd, device, path, *loaded)
    assert_same(jobs.joined(parts), expected)
    assert_same(gpuarr.checkpoint.load(path, "cpu"), expected)
    assert_same(gpuarr.load(path, "cpu", framework="torch"), expected)
    gpuarr.verify(path)
    with h5py.File(path) as file:
        for name, tensor in expected.items():
            assert file[name].shape == tensor.shape
            assert np.array_equal(file[name][...], tensor.double())


def test_ranks_read_their_parts_of_a_one_file_checkpoint(ranks, device, path):
    gpuarr.checkpoint.save(expected := jobs.odd_tensors(), path)
    assert_same(jobs.joined(ranks(3, jobs.load_odd, device, path, (3,), [0])), expected)


def test_async_save_keeps_the_values_at_the_time_of_the_call(ranks, device, path):
    ranks(2, jobs.save_in_the_background, device, path)
    assert_same(gpuarr.checkpoint.load(path), jobs.odd_tensors())


def test_a_rank_reads_only_the_chunks_under_its_part(ranks, path):
    shape = (120, 50)
    ranks(2, jobs.save_rows, path, shape, {"chunks": 10})
    second = rank_files(path)[1]
    with h5py.File(second) as file:
        rows_90_to_99 = file["1/x"].id.get_chunk_info(3)
    flip(second, rows_90_to_99.byte_offset + rows_90_to_99.size // 2)
    failures, *_ = ranks(4, jobs.load_rows, [path] * 4, shape)
    assert list(failures) == [3] and "CorruptFileError" in failures[3]
    with pytest.raises(gpuarr.CorruptFileError, match=f"'x', rows 90 to 99 .*{second.name}"):
        gpuarr.verify(path)


def test_ranks_never_mix_two_checkpoints(ranks, path):
    for each in (paths := [path, path.with_name("other.h5")]):
        gpuarr.checkpoint.save({"x": torch.ones(4, 2)}, each)
    assert "different checkpoints" in ranks(2, jobs.load_rows, paths, (4, 2))[0][0]


def test_a_rank_that_saves_its_part_alone_is_refused(ranks, path):
    for message in ranks(2, jobs.save_alone, path):
        assert "'x': no rank writes a part of it" in message
    assert not list(path.parent.iterdir())


def test_a_bucket_keeps_one_set_of_rank_files(ranks, bucket):
    url = bucket.at("run/last.h5")
    for seed in (1, 0):
        ranks(3, jobs.save_odd, "cpu", url, (3,), [0], bucket.options, seed)
    assert len(bucket.keys()) == 4
    parts = ranks(2, jobs.load_odd, "cpu", url, (2,), [1], bucket.options)
    assert_same(jobs.joined(parts), jobs.odd_tensors())
    assert_same(gpuarr.checkpoint.load(url, **bucket.options), jobs.odd_tensors())
    gpuarr.verify(url, **bucket.options)

    before = bucket.keys()
    bucket.fault = lambda method, target: 403 if method == "PUT" and "/000001-" in target else None
    outcomes = ranks(2, jobs.save_with_a_fault, "cpu", url, 1, None, 0, False, bucket.options)
    assert [failed for _, failed in outcomes] == [True, True]
    assert bucket.keys() == before
    gpuarr.checkpoint.save({}, url, **bucket.options)
    assert bucket.keys() == ["run/last.h5"]


def assert_old_or_new(found, old, new, failed):
    """A save can fail once its file is in place, as when the folder's flush does."""
    assert found["number"] in ((old, new) if failed else (new,))
    assert_same(found, jobs.version(found["number"]))
    return found["number"]


@pytest.mark.parametrize("victim", range(3))
def test_a_failure_at_any_step_leaves_a_whole_checkpoint(ranks, device, path, victim):
    gpuarr.checkpoint.save(jobs.version(old := 0), path)
    outcomes = ranks(3, jobs.fail_at_each_step, device, path, victim)
    for on_each_rank in zip(*outcomes, strict=True):
        reached, failed, number, found = on_each_rank[0]
        assert {outcome[1] for outcome in on_each_rank} == {failed}
        if victim and reached and reached != ["unlink"]:
            assert found["number"] == (old if failed else number)
        old = assert_old_or_new(found, old, number, failed)
    steps = {step for reached, *_ in outcomes[0] for step in reached}
    assert steps >= {"before write_data", "pwrite", "fsync", "replace", "after write_data"}
    assert ("after finish" in steps) == (victim == 0)
    if victim:  # the coordinator's own clearing up was not made to fail
        assert len(list(path.parent.iterdir())) == 2


@pytest.mark.parametrize("victim", range(2))
def test_a_kill_at_any_step_leaves_a_whole_checkpoint(ranks, device, path, victim):
    def save(number, victim, nth):
        # Each job starts CUDA anew, so there the steps within the files are left out.
        step = victim, nth, True, None, device == "cpu"
        return ranks(2, jobs.save_with_a_fault, device, path, number, *step)

    save(0, None, 0)
    pristine, found = shutil.copytree(path.parent, f"{path.parent}-copy"), set()
    for nth in itertools.count():
        outcomes = save(1, victim, nth)
        if outcomes[victim] != KILLED:
            break
        _, failed = outcomes[1 - victim]
        found.add(assert_old_or_new(gpuarr.checkpoint.load(path, "cpu"), 0, 1, failed))
        shutil.rmtree(path.parent)
        shutil.copytree(pristine, path.parent)
    assert nth >= 6 and found == ({0} if victim else {0, 1})
    assert_same(gpuarr.checkpoint.load(path, "cpu"), jobs.version(1))


def test_the_next_save_removes_what_a_killed_coordinator_left(ranks, path):
    assert ranks(2, jobs.save_with_a_fault, "cpu", path, 1, 0, 7, True, None, False)[0] == KILLED
    (left,) = path.parent.iterdir()
    ranks(2, jobs.save_odd, "cpu", path, (2,), [0])
    assert not left.exists() and len(list(path.parent.iterdir())) == 2


def test_the_example_keeps_three_checkpoints_and_resumes_exactly(ranks, device, tmp_path):
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    ranks(2, jobs.run_example, device, unbroken, 9)
    ranks(2, jobs.run_example, device, resumed, 4)
    (resumed / "step-000000005" / "state.h5.shards-0").mkdir(parents=True)  # of a killed save
    assert "resumed after step 4" in ranks(2, jobs.run_example, device, resumed, 9)[0]
    assert sorted(folder.name[-2:] for folder in resumed.iterdir()) == ["06", "08", "09"]
    last = (folder / "step-000000009" / "state.h5" for folder in (resumed, unbroken))
    assert_same(*(gpuarr.checkpoint.load(path, "cpu") for path in last))
