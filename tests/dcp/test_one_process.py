"""Values, options, planners and other files, none of which needs a second rank."""

import argparse
import dataclasses
import io
import os
import pickle
import random
import shutil
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

import gpuarr
from gpuarr.devices import intake
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.kinds.sharded import files
from gpuarr.pipeline.read import CpuReader
from gpuarr.pipeline.write import CpuWriter
from gpuarr.storage.kept_open import MOST_OPEN
from tests.support.samples import drop_index, manifest_of, resources

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint import planner as planning  # noqa: E402
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties  # noqa: E402

from gpuarr.dcp import Reader, Writer  # noqa: E402
from tests.dcp.checks import assert_same, rank_files  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

X = torch.arange(2400.0).reshape(60, 40).sin()
GOLDEN = Path(__file__).parents[1] / "golden" / "format-1-ranks"


def save(state, path, planner=None, **options):
    dcp.save(state, storage_writer=Writer(path, **options), planner=planner)


def load(state, path, planner=None, **options):
    dcp.load(state, storage_reader=Reader(path, **options), planner=planner)
    return state


def refused(message):
    return pytest.raises(dcp.CheckpointException, match=message)


@dataclasses.dataclass
class Config:
    depth: int


def plain_state(number=1):
    return {
        "model": {"a.weight": X * number, "b/c%d": X[:0], "steps": torch.tensor(number).bfloat16()},
        "groups": [{"lr": 0.1 * number, "betas": (0.9, number), "params": ["a"]}, {"n": None}],
        "mixed": [number, X[0] * number],
        "args": argparse.Namespace(out=Path("run"), dtype=torch.bfloat16, n=number),
        "best": np.float32(number),
        "random": random.Random(number).getstate(),
    }


def test_plain_values_need_no_pickle(path, monkeypatch):
    save(plain_state(), path)
    assert_same(load(plain_state(2), path), plain_state())
    for unpickler in ("torch.load", "pickle.load", "pickle.loads", "pickle.Unpickler"):
        monkeypatch.setattr(unpickler, None)
    assert_same(gpuarr.checkpoint.load(path), plain_state())
    assert_same(gpuarr.checkpoint.load(path, name="model"), plain_state()["model"])
    assert set(gpuarr.load(path, "cpu")) == {
        *(f"model/{name}" for name in plain_state()["model"]),
        "mixed/1",
    }
    with h5py.File(path) as file:
        assert file["model/b/c%d"].shape == (0, 40) and file["model/steps"][()] == 1


def test_the_names_of_thousands_of_parameters_stay_plain(path):
    names = [f"model.layers.{n // 100}.mlp.experts.{n % 100}.gate_proj.weight" for n in range(5000)]
    group = {"params": names, **{f"option {n}": n for n in range(30)}}
    save(state := {"param_groups": [group]}, path)
    assert gpuarr.checkpoint.load(path) == state


@pytest.mark.parametrize("value", [Config(3), {1, 2}, (X, 1), np.arange(3), bytes(999)], ids=type)
def test_other_values_stay_as_torch_pickled_them(path, value, monkeypatch):
    monkeypatch.setattr("gpuarr.dcp.planning._PLAIN_BYTES", 999)
    save({"x": X, "more": {"value": value}}, path)
    assert_same(load({"more": {"value": None}}, path), {"more": {"value": value}})
    gpuarr.verify(path)
    with monkeypatch.context() as patch:
        patch.setattr("torch.load", None)
        pickled = gpuarr.checkpoint.load(path)["more"]["value"]
    assert_same(torch.load(io.BytesIO(pickled), weights_only=False), value)


def test_a_converted_copy_is_one_file_with_the_same_state(path, tmp_path):
    save(state := {**plain_state(), "config": Config(3)}, path)
    with gpuarr.open(path) as file:
        gpuarr.save(file, copy := tmp_path / "copy.h5")
    shutil.rmtree(rank_files(path)[0].parent)
    assert_same(load({**plain_state(2), "config": None}, copy), state)


def test_the_reader_gives_a_one_file_checkpoints_values(path):
    def state(number):
        tied = X * number
        rest = {"rng": (np.arange(3) * number, X[1] * number), "array": np.full(2, number)}
        return {**plain_state(number), "w": tied, "tied": tied, "optim": {0: X[2] * number}, **rest}

    gpuarr.checkpoint.save(state(1), path)
    assert_same(load(state(2), path), state(1))
    with refused("'array': it was not saved as a dense.*checkpoint.load"):
        load({"array": torch.zeros(2, dtype=torch.int64)}, path)
    assert gpuarr.checkpoint.load(path, name="array", out=torch.zeros(2, dtype=torch.int64)).all()


def test_a_sparse_tensor_is_never_left_unfilled(path):
    gpuarr.checkpoint.save({"x": X.to_sparse()}, path)
    live = (X * 2).to_sparse()
    with refused("'x': it was not saved as a dense.*checkpoint.load"):
        load({"x": live}, path)
    gpuarr.checkpoint.load(path, out={"x": live})
    assert live.to_dense().equal(X)


def test_the_reader_takes_any_file_of_named_arrays(path):
    gpuarr.save({"model/w": X, "b.c": X[0]}, path)
    assert_same(
        load({"model": {"w": X * 0}, "b.c": X[0] * 0}, path), {"model": {"w": X}, "b.c": X[0]}
    )


def test_a_folder_that_torch_wrote_is_named_as_such(tmp_path):
    dcp.save({"x": X}, checkpoint_id=tmp_path)
    with refused("PyTorch's own format.*checkpoint_id=path"):
        load(state := {"x": X * 0}, tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    assert state["x"].equal(X)


@pytest.mark.parametrize(
    ("state", "message"), [([X], "torch loads a dict"), ({0: X, "0": X}, "would call both")]
)
def test_a_tree_that_torch_cannot_name_is_refused(path, state, message):
    gpuarr.checkpoint.save(state, path)
    with refused(f"{message}.*checkpoint.load"):
        load({"0": X * 0}, path)


def test_targets_may_be_strided_tied_or_of_another_dtype(path, monkeypatch):
    monkeypatch.setattr("gpuarr.dcp.reading.STREAMED_BYTES", 1000)
    save({"a": X, "b": X, "c": X, "d": X, "e": X[0, 0], "other": X + 1}, path)
    tied, half = torch.nn.Parameter(X * 0), torch.zeros(60, 40, dtype=torch.bfloat16)
    state = {"a": tied, "b": tied, "c": half, "d": torch.zeros(40, 60).T, "e": half.new_ones(())}
    load(state, path)
    assert tied.equal(X) and state["d"].equal(X) and half.equal(X.bfloat16()) and state["e"] == 0
    with refused("one array for both"):
        load({"a": tied, "other": tied}, path)


def test_another_shape_or_a_missing_key_changes_nothing(path):
    save({"a": X, "b": X}, path)
    for other, message in (({"b": X[1:] * 0}, "Size mismatch"), ({"c": X * 0}, "Missing key")):
        with refused(message):
            load(state := {"a": X * 0, **other}, path)
        assert not state["a"].any()


def test_the_options_mean_what_they_do_for_one_file(path, tmp_path):
    state = {"a": {"w": X}, "b": X + 1, "step": torch.tensor(1001.0), "config": Config(1)}
    options = {"codec": "zstd", "keep_bits": 3, "chunks": {"a/w": 7}, "attrs": {"run": "é"}}
    save(state, path, **options)
    del state["config"]
    gpuarr.checkpoint.save(state, single := tmp_path / "single.h5", **options)
    found = gpuarr.checkpoint.load(path)
    assert not found["b"].equal(X + 1) and found["step"] == 1001
    assert_same({key: found[key] for key in state}, gpuarr.checkpoint.load(single))
    assert gpuarr.open(path).attrs == {"run": "é"}
    assert gpuarr.open(rank_files(path)[0])["0/a/w"].chunks == (7, 40)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("a.b2nd", {}, ValueError),
        ("a.pt", {}, ValueError),
        ("a.h5", {"codec": "zip"}, ValueError),
        ("a.h5", {"attrs": {"a": X}}, TypeError),
    ],
)
def test_a_bad_option_is_refused_at_once(tmp_path, name, options, error):
    with pytest.raises(error):
        Writer(tmp_path / name, **options)


def test_what_cannot_work_is_refused_with_the_old_checkpoint_whole(path):
    save({"x": X}, path)
    with refused("without enable_plan_caching"):
        save({"x": X + 1}, path, dcp.DefaultSavePlanner(enable_plan_caching=True))
    with pytest.raises(gpuarr.UnsupportedError, match="drop use_collectives"):
        dcp.save({"x": X + 1}, storage_writer=Writer(path), use_collectives=False)
    with refused("'x': a sparse"):
        save({"x": X.to_sparse()}, path)
    with refused("chunks names 'y'"):
        save({"x": X + 1}, path, chunks={"y": 1})
    with refused("give the Writer a path"):
        save({"x": X + 1}, None)
    assert_same(gpuarr.checkpoint.load(path), {"x": X})
    save({"x": X + 1}, path)
    assert len(list(path.parent.iterdir())) == 2


def test_one_writer_and_one_reader_serve_many_checkpoint_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer, reader, state = Writer(), Reader(), {"x": X * 0}
    for number in (1, 2):
        dcp.save({"x": X * number}, storage_writer=writer, checkpoint_id=f"run/{number}/a.h5")
    for number in (1, 2):
        dcp.load(state, storage_reader=reader, checkpoint_id=f"run/{number}/a.h5")
        assert state["x"].equal(X * number)


class Overtaken(dcp.DefaultSavePlanner):
    """Its first save lets the second one run first, if the Writer allows that."""

    def __init__(self):
        super().__init__()
        self.has_begun, self.has_ended = threading.Event(), threading.Event()

    def create_local_plan(self):
        if not self.has_begun.is_set():
            self.has_begun.set()
            self.has_ended.wait(0.2)
        return super().create_local_plan()


@pytest.mark.parametrize("names", ["aa", "ab"])
@pytest.mark.parametrize("second", [dcp.save, dcp.async_save])
def test_a_save_waits_for_an_earlier_async_save(tmp_path, names, second):
    shared = {"storage_writer": Writer(), "planner": Overtaken()}
    paths = [tmp_path / f"{name}.h5" for name in names]
    first = dcp.async_save({"x": X}, checkpoint_id=paths[0], **shared)
    shared["planner"].has_begun.wait()
    saving = second({"x": X + 1}, checkpoint_id=paths[1], **shared)
    if second is dcp.async_save:
        saving.result()
    shared["planner"].has_ended.set()
    first.result()
    for path, expected in dict(zip(paths, (X, X + 1), strict=True)).items():
        assert_same(gpuarr.checkpoint.load(path), {"x": expected})


def test_only_a_pickle_for_a_worker_holds_credentials():
    pytest.importorskip("obstore")
    keys = {"access_key_id": "id", "secret_access_key": "very-secret", "region": "us-east-1"}
    options = {"endpoint": "http://127.0.0.1:1", **keys}
    for kind in (Writer, Reader):
        storage = kind("s3://bucket/a.h5", storage_options=options)
        assert b"very-secret" not in pickle.dumps(storage)
        assert b"very-secret" in bytes(ForkingPickler.dumps(storage))


class HalvingSaver(dcp.DefaultSavePlanner):
    def __init__(self, says_so):
        super().__init__()
        self.says_so = says_so

    def create_local_plan(self):
        plan = super().create_local_plan()
        for item in plan.items:
            if item.tensor_data and self.says_so:
                item.tensor_data.properties.dtype = torch.float16
        return plan

    def transform_object(self, item, value):
        return value.half() if item.tensor_data else super().transform_object(item, value * 2)


class LendingLoader(dcp.DefaultLoadPlanner):
    buffer = X * 0

    def resolve_tensor(self, item):
        return self.buffer

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(-tensor)


def test_a_planner_of_the_users_gets_its_way(path):
    save({"a": X, "n": 2}, path, HalvingSaver(True))
    assert_same(load({"a": X.half() * 0, "n": 0}, path), {"a": X.half(), "n": 4})
    with refused("'a': .*create_local_plan"):
        save({"a": X}, path, HalvingSaver(False))
    save({"a": X, "b": X + 1}, path)
    assert_same(load({"a": X * 0, "b": X * 0}, path, LendingLoader()), {"a": -X, "b": -(X + 1)})
    state = {"a.b": X, "nested": {"n": 1}}
    save(state, path, dcp.DefaultSavePlanner(flatten_state_dict=False))
    unflattened = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    assert_same(load({"a.b": X * 0, "nested": {}}, path, unflattened), state)


def save_as_ranks(path, whole, boxes_by_rank, keys="x"):
    """Play each rank in turn, with any boxes of the tensor, as a ShardedTensor may have."""

    class Planner:
        def resolve_data(self, item):
            chunk = item.tensor_data.chunk
            return whole[tuple(map(slice, chunk.offsets, np.add(chunk.offsets, chunk.sizes)))]

    def item(key, offsets, sizes):
        chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        data = planning.TensorWriteData(chunk, TensorProperties(whole.dtype), whole.shape)
        return dcp.WriteItem(MetadataIndex(key, offsets), planning.WriteItemType.SHARD, None, data)

    writer = Writer(path, sync=False)
    items = ([item(key, *box) for key in keys for box in boxes] for boxes in boxes_by_rank)
    plans = writer.prepare_global_plan(list(map(dcp.SavePlan, items)))
    writer.finish(None, [writer.write_data(plan, Planner()).wait() for plan in plans])


def test_parts_need_not_form_a_grid(path):
    first = [((0, 0), (25, 40)), ((50, 7), (10, 33))]
    save_as_ranks(path, X, [first, [], [((25, 0), (35, 7)), ((25, 7), (25, 33))]])
    assert len(rank_files(path)) == 2
    assert_same(gpuarr.checkpoint.load(path), {"x": X})
    with h5py.File(path) as file:
        assert np.array_equal(file["x"], X)
    with pytest.raises(ValueError, match="ranks 0 and 1 both write"):
        save_as_ranks(path, X, [[((0, 0), (31, 40))], [((30, 0), (30, 40))]])


def test_more_ranks_than_files_that_stay_open(path, monkeypatch):
    whole, keys = torch.arange(3.0 * (MOST_OPEN + 6)).reshape(-1, 3), "abcde"
    save_as_ranks(path, whole, [[((row, 0), (1, 3))] for row in range(len(whole))], keys)
    before, parsed, open_indexed = resources()[1], [], files.open_indexed
    monkeypatch.setattr(files, "open_indexed", lambda *a: parsed.append(1) or open_indexed(*a))
    assert_same(load(dict.fromkeys(keys, whole * 0), path), dict.fromkeys(keys, whole))
    assert resources()[1] <= before and len(parsed) <= 2 * len(whole)


@pytest.mark.parametrize("harm", ["missing", "swapped", "stale"])
def test_a_wrong_rank_file_is_an_error_that_names_it(path, harm):
    halves = [[((0, 0), (30, 40))], [((30, 0), (30, 40))]]
    for each in (path, other := path.with_name("other.h5")):
        save_as_ranks(each, X, halves)
    first, second = rank_files(path)
    second.unlink()
    if harm != "missing":
        shutil.copy(first if harm == "swapped" else rank_files(other)[1], second)
    with refused(second.name):
        load({"x": X * 0}, path, verify=False)
    with pytest.raises(gpuarr.CorruptFileError, match=second.name):
        gpuarr.verify(path)


def test_rank_files_go_with_their_checkpoint_unless_a_copy_lists_them(path):
    state = {f"a rather long name, {n}": X[n % 60] for n in range(900)}
    save(state, path, sync=False)
    shutil.copy(path, backup := path.with_name("backup.h5"))
    save({"x": X}, path)
    assert_same(gpuarr.checkpoint.load(backup), state)
    with h5py.File(backup) as file:
        assert np.array_equal(file["a rather long name, 899"], X[59])
    for each in (path, backup):
        gpuarr.checkpoint.save({}, each)
    assert sorted(os.listdir(path.parent)) == ["backup.h5", "last.h5"]


def test_an_earlier_release_is_told_to_upgrade(path):
    save({"x": X}, path)
    assert "ranks" in manifest_of(path)["requires"]
    assert not path.read_bytes().endswith((b"GAINDEX\x01", b"GAINDEX\x02"))


def test_the_gpu_engine_writes_a_rank_file(path, cupy, monkeypatch):
    on_the_cpu, jobs = [], CpuWriter.jobs

    def noting(self, writes):
        on_the_cpu.extend(write.spec.name for write in writes)
        return jobs(self, writes)

    monkeypatch.setattr(CpuWriter, "jobs", noting)
    save({"x": X}, path, engine="gpu")
    assert on_the_cpu == [TREE_NAME]
    assert np.array_equal(gpuarr.load(path, 0, engine="gpu")["x"].get(), X)


@pytest.mark.parametrize("box", [np.s_[:30, :40], np.s_[7:41, :40], np.s_[25:60, 3:9]])
def test_the_gpu_engine_fills_a_ranks_part(path, cupy, monkeypatch, box):
    """A CuPy array stands in for the tensor's memory, so that the simulator can run it."""
    save_as_ranks(path, X, [[((0, 0), (30, 40))], [((30, 0), (30, 40))]])
    target, reader = cupy.zeros(X[box].shape, "f4"), Reader(path, engine="gpu")
    metadata = reader.read_metadata()
    monkeypatch.setattr(intake, "writable", lambda _, real=intake.writable: real(target))
    monkeypatch.setattr(CpuReader, "jobs", lambda _, reads: iter(()))
    planner, origin = dcp.DefaultLoadPlanner(), [side.start or 0 for side in box]
    planner.set_up_planner({"x": X[box] * 0}, metadata)
    index, kind = MetadataIndex("x"), planning.LoadItemType.TENSOR
    item = dcp.ReadItem(kind, index, (0, 0), index, tuple(origin), target.shape)
    reader.read_data(dcp.LoadPlan([item]), planner).wait()
    assert np.array_equal(target.get(), X[box])


def golden_state():
    whole = torch.arange(35).reshape(7, 5)
    model = {
        "rows": whole.float(),
        "columns": whole.bfloat16(),
        "one row": whole[:1],
        "none": whole[:0],
    }
    return {
        "model": model,
        "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}],
        "step": torch.tensor(3.0),
    }


@pytest.mark.parametrize("is_indexed", [True, False])
def test_the_golden_checkpoint_loads_whole(tmp_path, is_indexed):
    """Three ranks saved it, with a set that torch pickled."""
    path = Path(shutil.copytree(GOLDEN, tmp_path / "copy")) / "state.h5"
    for file in () if is_indexed else (path, *rank_files(path)):
        drop_index(file)
    gpuarr.verify(path)
    found = gpuarr.checkpoint.load(path)
    assert type(found.pop("seen")) is bytes
    assert_same(found, golden_state())
    for tensor in found["model"].values():
        tensor.zero_()
    assert_same(load(found | {"seen": None}, path), golden_state() | {"seen": {1, 2}})
    with h5py.File(path) as file:
        assert np.array_equal(file["model/rows"], golden_state()["model"]["rows"])
