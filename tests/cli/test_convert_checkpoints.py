"""`gpuarr convert` on `.pt` files and checkpoints, and its lossy flags."""

import argparse
import os
import pickle
import tracemalloc
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import gpuarr
from tests.support.cli_runner import run  # noqa: F401
from tests.support.samples import assert_same, block_spans, flip
from tests.support.trees import assert_same_tree

# ruff: noqa: F811


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def tensors(torch):
    w = torch.randn(6, 8)
    views = {"w": w, "tied": w.detach(), "turned": w.T, "part": w[2:, 1::3], "row": w[3]}
    others = {"half": w.bfloat16(), "step": torch.tensor(3), "empty": torch.ones(0, 2)}
    return views | others | {"wide": torch.arange(3).expand(2, 3), "p": torch.nn.Parameter(w + 1)}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("output", ["b.h5", "b.safetensors"])
def test_a_state_dict_gives_its_arrays(run, torch, zipped, output):
    torch.save(saved := tensors(torch), "a.pt", _use_new_zipfile_serialization=zipped)
    assert run(f"convert a.pt {output}").status == 0
    assert set(gpuarr.open(output)) == set(saved)
    torch.testing.assert_close(gpuarr.load(output, "cpu", framework="torch"), saved, rtol=0, atol=0)


def test_a_lone_tensor_streams(run, torch):
    torch.save(torch.arange(32 << 20), "a.pt")
    tracemalloc.start()
    try:
        assert run("convert a.pt b.b2nd --threads 1").status == 0
        assert tracemalloc.get_traced_memory()[1] < os.path.getsize("a.pt") // 2
    finally:
        tracemalloc.stop()
    assert np.array_equal(gpuarr.load("b.b2nd", "cpu"), np.arange(32 << 20))


def test_a_training_state_becomes_a_checkpoint(run, torch):
    plain = {"milestones": Counter([2, 5]), "betas": (0.9, 0.99), 7: None}
    torch.save({"model": (model := tensors(torch)), "plain": plain}, "a.pt")
    assert run("convert a.pt b.h5").status == run("convert b.h5 c.h5 --codec gzip").status == 0
    loaded = gpuarr.checkpoint.load("c.h5")
    torch.testing.assert_close(loaded["model"], model, rtol=0, atol=0)
    assert loaded["plain"] == plain and loaded["model"]["w"] is loaded["model"]["tied"]
    for source in ("a.pt", "b.h5"):
        assert run(f"convert {source} d.safetensors").failed_with("--drop-attrs")
        assert run(f"convert {source} d.safetensors --drop-attrs").status == 0
        assert all(name.startswith("model/") for name in gpuarr.open("d.safetensors"))
        os.unlink("d.safetensors")
    assert run("convert a.pt e.npy --name model/tied").status == 0
    assert_same(np.load("e.npy"), model["w"].numpy())


class Harmful:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_runs(run, torch, zipped):
    torch.save({"w": torch.ones(2), "x": Harmful()}, "a.pt", _use_new_zipfile_serialization=zipped)
    assert run("convert a.pt b.h5").failed_with("mkdir")
    assert os.listdir() == ["a.pt"]


def test_damage_is_refused_unless_told_not_to_verify(run, torch):
    x = np.random.default_rng(0).random((100, 50), "f4")
    torch.save(torch.from_numpy(x), "a.pt")
    flip(Path("a.pt"), Path("a.pt").read_bytes().index(x.tobytes()) + 400)
    gpuarr.save(x, "a.h5", codec="none")
    flip(Path("a.h5"), block_spans("a.h5", 0)[0].start + 400)
    for source in ("a.pt", "a.h5"):
        assert run(f"convert {source} b.h5 -f").failed_with("damaged")
        assert run(f"convert {source} b.h5 -f --no-verify").status == 0
        assert (gpuarr.load("b.h5", "cpu") != x).sum() == 1


def test_keep_bits(run):
    np.save("a.npy", x := np.random.default_rng(0).random((100, 50), "f4"))
    gpuarr.save(x, "expected.h5", keep_bits=5)
    assert run("convert a.npy b.h5 --keep-bits 5").status == 0
    assert_same(gpuarr.load("b.h5", "cpu"), gpuarr.load("expected.h5", "cpu"))
    assert run("convert a.npy c.npz --keep-bits 5").failed_with("drop --keep-bits")
    assert run("convert a.npy c.h5 --keep-bits -1").failed_with("keep_bits")


def test_tied_names_and_flags_survive(run, torch):
    w = torch.nn.Parameter(torch.ones(3))
    torch.save({"model": {"a": w, "b": w}, "x": torch.ones(2, requires_grad=True)}, "a.pt")
    assert run("convert a.pt b.h5").status == 0
    loaded = gpuarr.checkpoint.load("b.h5")
    assert type(loaded["model"]["b"]) is torch.nn.Parameter and loaded["x"].requires_grad
    assert run("convert b.h5 c.npz --drop-attrs").status == 0
    assert set(np.load("c.npz")) == {"model/a", "model/b", "x"}
    assert run("convert b.h5 c.npy --name model/b").status == 0
    assert np.load("c.npy").tolist() == [1, 1, 1]


def test_tensors_can_be_picked_from_among_other_values(run, torch):
    torch.save({"w": torch.ones(2), "seen": {1, 2}, "dtype": torch.float32}, "a.pt")
    assert run("convert a.pt b.h5").failed_with("seen")
    assert run("convert a.pt b.h5 --drop-attrs").status == 0
    assert list(gpuarr.open("b.h5")) == ["w"]


def test_a_state_dict_is_never_renamed(run, torch):
    torch.save({"a": torch.ones(2), "a/b": torch.ones(1)}, "a.pt")
    assert run("convert a.pt b.h5").failed_with("rename")
    assert run("convert a.pt b.safetensors").status == 0
    assert set(gpuarr.open("b.safetensors")) == {"a", "a/b"}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "uint16", "float32", "FloatStorage"])
def test_a_dtype_never_becomes_text(run, torch, dtype):
    torch.save({"w": torch.ones(2), "kind": getattr(torch, dtype)}, "a.pt")
    if dtype == "FloatStorage":
        assert run("convert a.pt b.h5").failed_with("state['kind'] is of type")
    else:
        assert run("convert a.pt b.h5").status == 0
        assert gpuarr.checkpoint.load("b.h5")["kind"] is getattr(torch, dtype)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("rest", [None, b"step 3", bytes(100_000)], ids=["again", "short", "long"])
def test_more_data_after_a_pt_file_is_refused(run, torch, zipped, rest):
    torch.save(torch.ones(2), "a.pt", _use_new_zipfile_serialization=zipped)
    first = Path("a.pt").read_bytes()
    Path("a.pt").write_bytes(first + (rest or first))
    assert run("convert a.pt b.h5 --drop-attrs").failed_with("data after what")
    assert os.listdir() == ["a.pt"]


@pytest.mark.parametrize("zipped", [True, False])
def test_whatever_torch_permits_can_lie_beside_the_tensors(run, torch, zipped):
    marked = torch.ones(2)
    marked.note = "x"
    plain = [{1}, b"\xff", bytearray(b"a"), bytearray(), 1j, Counter("ab"), torch.device("cpu")]
    state = {"w": torch.ones(2), "plain": plain, "size": torch.Size([2]), "marked": marked}
    torch.save(state, "a.pt", _use_new_zipfile_serialization=zipped)
    assert run("convert a.pt b.npy --name w").status == 0
    torch.save(torch.nn.Linear(2, 2), "a.pt", _use_new_zipfile_serialization=zipped)
    assert run("convert a.pt b.h5").failed_with("holds a torch.nn.modules.linear.Linear")


def test_a_pickle_cannot_move_a_tensor_after_it_was_checked(run, torch):
    torch.save(torch.arange(4), "good.pt")
    moved = b"}" + pickle.dumps("offset", 2)[2:-3] + b"K\x08sb."  # sets the attribute
    with zipfile.ZipFile("good.pt") as good, zipfile.ZipFile("a.pt", "w") as bad:
        for name in good.namelist():
            data = good.read(name)
            bad.writestr(name, data[:-1] + moved if name.endswith("/data.pkl") else data)
    assert run("convert a.pt b.npy").failed_with("damaged")


def test_what_training_scripts_put_beside_tensors(run, torch):
    state = {
        "best": [np.mean([0.5, 1.0]), np.float32(0.1), np.int64(3), np.bool_(True), np.str_("é")],
        "args": argparse.Namespace(lr=0.1, data=Path("a/b")),
        "rng": np.random.RandomState(0).get_state(),
        "counts": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "shape": torch.Size([2]),
    }
    torch.save(state | {"links": (links := torch.eye(2).to_sparse())}, "a.pt")
    assert run("convert a.pt b.h5").status == 0
    loaded = gpuarr.checkpoint.load("b.h5")
    torch.testing.assert_close(loaded.pop("links"), links)
    assert_same_tree(loaded, state)
    assert "Namespace" not in str(torch.serialization.get_safe_globals())
    torch.save({"objects": np.array([None]), "w": torch.ones(1)}, "a.pt")
    assert run("convert a.pt c.h5").failed_with("state['objects'] is of type")
    assert run("convert a.pt c.h5 --drop-attrs").status == 0


@pytest.mark.parametrize("source", ["a.pt", "a.h5"])
def test_a_name_picks_the_weights_as_transformers_wants_them(run, torch, source):
    """`from_pretrained` opens the file with safetensors, and looks for the state dict's keys."""
    safetensors = pytest.importorskip("safetensors")
    w = torch.randn(3, 2).bfloat16()
    model = {"wte.weight": w, "h.0.bias": torch.ones(2), "lm_head.weight": w}
    state = {"ema": {"w": w}, "model": model, "step": 3}
    torch.save(state | {"seen": {1}}, "a.pt")
    gpuarr.checkpoint.save(state, "a.h5")
    assert run(f"convert {source} model.safetensors --name model").status == 0
    with safetensors.safe_open("model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
        found = {name: file.get_tensor(name) for name in file.offset_keys()}
    torch.testing.assert_close(found, model, rtol=0, atol=0)
    assert run(f"convert {source} b.h5 --name modle").failed_with("'ema', 'model', 'step'")


def test_a_name_picks_any_part_as_a_checkpoint(run):
    w = np.arange(3)
    state = {"first": w, "run": {"model": {"a": w, "b": w}, "args": Path("x")}, "step": 3}
    gpuarr.checkpoint.save(state, "a.h5", attrs={"note": "kept"})
    assert run("convert a.h5 b.h5 --name run").status == 0
    assert_same_tree(loaded := gpuarr.checkpoint.load("b.h5"), state["run"])
    assert loaded["model"]["a"] is loaded["model"]["b"]
    assert gpuarr.open("b.h5").attrs == {"note": "kept"}
    assert run("convert a.h5 c.h5 --name first --name step").status == 0
    assert_same_tree(gpuarr.checkpoint.load("c.h5"), {"first": w, "step": 3})
    assert run("convert a.h5 d.npz --name run").failed_with("--drop-attrs")
    assert run("convert a.h5 d.npz --name run --drop-attrs").status == 0
    assert set(np.load("d.npz")) == {"model/a", "model/b"}


def test_a_part_of_a_pt_file_never_loses_a_value_unasked(run, torch):
    torch.save({"run": {"w": torch.ones(2), "seen": {1}}}, "a.pt")
    assert run("convert a.pt b.h5 --name run").failed_with("['seen'] is of type set")
    assert run("convert a.pt b.h5 --name run --drop-attrs").status == 0
    assert list(gpuarr.open("b.h5")) == ["w"]
