"""The advice in the errors of `pack` and `convert` works when it is followed."""

import argparse
import glob
import os
import pickle
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import gpuarr
from tests.support import cli_runner

pandas = pytest.importorskip("pandas")
run = cli_runner.run

X = np.zeros(2)
PATHS = ["in/0.jpg", "in/1.jpg", "in/2.jpg"]
FRAME = pandas.DataFrame({"path": PATHS[::-1], "y": [7, 6, 5], "z": [1, 1, 0]})
RENUMBERED = FRAME["y"].set_axis([2, 0, 1])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    for path in PATHS:
        Path(path).write_text(path)


def pack(sources="in", table=None, **options):
    """`table` is a header and each file's cells."""
    if table:
        rows = zip(["file", *PATHS, "Total"], table, strict=False)
        Path("y.csv").write_text("".join(f"{name},{cells}\n" for name, cells in rows))
        options["labels"] = "y.csv"
    gpuarr.pack(sources, "out.h5", **options)
    return labels()


def labels():
    with gpuarr.open("out.h5") as file:
        return file["labels"][:].tolist()


JOINED = {"table": ["tags", "rot", "rust", "rust rot"]}
TWO_COLUMNS = {"table": ["a,b", "1,x", "2,y", "3,x"]}

# The call, the advice, what following it changes, and the labels then.
LABEL_ADVICE = [
    (
        JOINED,
        "like ['rust', 'rot']",
        {"table": ["tags", "rot", "rust", "\"['rust', 'rot']\""]},
        [[1, 0], [0, 1], [1, 1]],
    ),
    (JOINED, "in classes=", {"classes": ["rust rot", "rot", "rust"]}, [1, 2, 0]),
    (TWO_COLUMNS, "name them in columns=", {"columns": ["b"]}, [0, 1, 0]),
    (TWO_COLUMNS, 'the heading "label"', {"table": ["label,b", "1,x", "2,y", "3,x"]}, [1, 2, 3]),
    (TWO_COLUMNS | {"columns": ["a", "b"]}, "columns= only one", {"columns": ["a"]}, [1, 2, 3]),
    (TWO_COLUMNS | {"columns": ["c"]}, "as the header spells", {"columns": ["a"]}, [1, 2, 3]),
    (
        {"table": ["a,b", "1,0", "0,1", "1,1"], "columns": ["a", "b"], "classes": ["b", "a"]},
        "classes= the same names",
        {"classes": ["a", "b"]},
        [[1, 0], [0, 1], [1, 1]],
    ),
    (
        {"table": ["y", "1.1", "1.10", "2"]},
        "in classes=",
        {"classes": ["2", "1.1", "1.10"]},
        [1, 2, 0],
    ),
    ({"table": ["y", "CO", "Co", "CO"]}, "in classes=", {"classes": ["Co", "CO"]}, [1, 0, 1]),
    ({"table": ["y", "EU", "NA", "EU"]}, "pass classes=", {"classes": ["EU", "NA"]}, [0, 1, 0]),
    ({"table": ["y", "5%", "9%", "5%"]}, "in classes=", {"classes": ["5%", "9%"]}, [0, 1, 0]),
    ({"table": ["y", "4", "", "6"]}, "on_error='skip'", {"on_error": "skip"}, [4, 6]),
    (
        {"table": ["y", "a", "b", "a", "3"]},
        "delete totals",
        {"table": ["y", "a", "b", "a"]},
        [0, 1, 0],
    ),
    ({"labels": [5, 6, 7]}, "the paths as a list", {"sources": PATHS}, [5, 6, 7]),
    (
        {"labels": FRAME["y"]},
        "frame.set_index(files)[labels]",
        {"labels": FRAME.set_index("path")["y"]},
        [5, 6, 7],
    ),
    (
        {"labels": FRAME["y"]},
        "column of paths as the sources",
        {"sources": FRAME["path"]},
        [7, 6, 5],
    ),
    ({"labels": FRAME["y"]}, "dict(labels)", {"labels": dict(FRAME["y"])}, [7, 6, 5]),
    (
        {"sources": PATHS, "labels": RENUMBERED},
        "list(labels)",
        {"labels": list(RENUMBERED)},
        [7, 6, 5],
    ),
    (
        {"sources": PATHS, "labels": RENUMBERED},
        "dict(labels)",
        {"labels": dict(RENUMBERED)},
        [6, 5, 7],
    ),
    (
        {"sources": pandas.Series([X] * 3), "labels": RENUMBERED},
        "[labels[key] for key in sources.index]",
        {"labels": [RENUMBERED[key] for key in FRAME.index]},
        [6, 5, 7],
    ),
    (
        {"sources": PATHS, "labels": FRAME[["y", "z"]]},
        "labels.to_numpy()",
        {"labels": FRAME[["y", "z"]].to_numpy()},
        [[7, 1], [6, 1], [5, 0]],
    ),
    ({"sources": [(X, 1)], "labels": [2]}, "drop labels=", {"labels": None}, [1]),
    ({"sources": [(X, 1)], "labels": [2]}, "by key", {"key": 0}, [2]),
    ({"sources": [X], "classes": ["a", "b"]}, "pass labels= too", {"labels": ["b"]}, [1]),
    (
        {"sources": [X], "labels": "folder"},
        "as (data, label)",
        {"sources": [(X, 3)], "labels": None},
        [3],
    ),
    ({"sources": [(X, ["b"])]}, "pass classes=", {"classes": ["a", "b"]}, [[0, 1]]),
    ({"sources": [(X, 1)], "classes": ["1", "2"]}, "classes as numbers", {"classes": [1, 2]}, [0]),
    ({"sources": [(X, 1)], "classes": ["1", "2"]}, "labels as text", {"sources": [(X, "1")]}, [0]),
    (
        {"sources": [(X, [1, 1])], "classes": [0, 1]},
        "classes as text",
        {"classes": ["0", "1"]},
        [[1, 1]],
    ),
    ({"sources": [(X, [1, 1])], "classes": [0, 1]}, "as a set", {"sources": [(X, {1})]}, [[0, 1]]),
    ({"sources": [(X, 1, 2)]}, "give a dict", {"sources": [{"x": X, "labels": 1, "z": 2}]}, [1]),
    ({"sources": [{"a": X, "b": None}], "labels": [4]}, "with a key", {"key": "a"}, [4]),
    (
        {"sources": [(X, 1), (X[:1], 2)], "ragged": False},
        "declare it ragged",
        {"ragged": True},
        [1, 2],
    ),
]


@pytest.mark.parametrize(("call", "advice", "change", "expected"), LABEL_ADVICE)
def test_pack(call, advice, change, expected):
    with pytest.raises((KeyError, TypeError, ValueError)) as caught:
        pack(**call)
    assert advice in caught.value.args[0]
    assert pack(**call | change) == expected


@pytest.mark.parametrize(
    ("table", "advice", "options", "expected"),
    [
        ("file,a,b\n0,1,0\n1,0,1\n2,1,1", "--columns", "--columns b,a", [[0, 1], [1, 0], [1, 1]]),
        ('0,a\n1,b\n2,"a,b"', "--classes", '--classes b,"a,b",a', [2, 0, 1]),
        ("0.jpg,4\n1.jpg,\n2.jpg,6", "--on-error skip", "--on-error skip", [4, 6]),
    ],
)
def test_the_pack_command_names_its_own_options(run, table, advice, options, expected):
    Path("y.csv").write_text(table)
    assert run("pack in out.h5 --labels y.csv").failed_with(advice)
    assert run(f"pack in out.h5 --labels y.csv {options}").status == 0
    assert labels() == expected


@pytest.mark.parametrize(
    "options", [{"sources": "s3://b/in"}, {"sources": ["s3://b/0"]}, {"labels": "s3://b/y.csv"}]
)
def test_a_url_to_read_is_not_sent_to_convert(options):
    with pytest.raises(gpuarr.UnsupportedError, match="download them"):
        pack(**options)


def test_brackets_are_escaped():
    os.rename("in", "in[1]")
    with pytest.raises(FileNotFoundError, match=r"glob\.escape"):
        pack("*[1]/*", labels="folder")
    assert pack("*" + glob.escape("[1]") + "/*", labels="folder") == [0, 0, 0]


def stop_at_the_second(done, total):
    if done == 2:
        raise KeyboardInterrupt


def test_a_dataset_resumes_with_the_option():
    dataset = range(3)
    with pytest.raises(KeyboardInterrupt) as caught:
        gpuarr.pack(dataset, "out.h5", progress=stop_at_the_second)
    assert "with resume=True goes on" in caught.value.__notes__[0]
    assert gpuarr.pack(dataset, "out.h5", resume=True).resumed_rows == 2
    assert gpuarr.load("out.h5", "cpu")["data"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("always")
def test_restored_files_resume_with_the_option(run):
    def interrupt_and_restore():
        with pytest.raises(KeyboardInterrupt):
            gpuarr.pack("in", "out.h5", progress=stop_at_the_second)
        os.replace(shutil.copy2(PATHS[0], "copy"), PATHS[0])

    interrupt_and_restore()
    assert "--resume" in run("pack in out.h5").err
    interrupt_and_restore()
    assert "2 of them from an earlier run" in run("pack in out.h5 --force --resume").out


def test_packs_with_different_classes_are_packed_again():
    data = pytest.importorskip("torch.utils.data")

    def both(suffix):
        return data.ConcatDataset([gpuarr.Dataset(name + suffix) for name in "ab"])

    for name in "ab":
        gpuarr.pack([X], f"{name}.h5", labels=[name])
        gpuarr.pack(gpuarr.Dataset(f"{name}.h5"), f"{name}2.h5", classes=["a", "b"])
    with pytest.raises(ValueError, match="with the same classes="):
        pack(both(".h5"))
    assert pack(both("2.h5")) == [0, 1]


def test_a_class_is_permitted():
    torch = pytest.importorskip("torch")
    torch.save({"x": torch.ones(2), "options": argparse.Namespace(rate=1)}, "a.pt")
    with pytest.raises(gpuarr.UnsupportedError, match="add_safe_globals"):
        pack(["a.pt"], key="x", labels=[3])
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert pack(["a.pt"], key="x", labels=[3]) == [3]


def arrays():
    with gpuarr.open("out.h5") as file:
        return {name: list(array[:]) for name, array in file.items()}


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_is_joined(run, monkeypatch):
    torch = pytest.importorskip("torch")
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    dcp.save({"a": torch.ones(2), "b": torch.zeros(1)}, checkpoint_id="FOLDER", no_dist=True)
    error = run("convert FOLDER/__0_0.distcp out.h5").err
    module, *arguments = error.split("`")[1].removeprefix("python -m ").split()
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    runpy.run_module(module, run_name="__main__")
    assert run("convert whole.pt out.h5").status == 0
    assert arrays() == {"a": [1, 1], "b": [0]}


@pytest.mark.filterwarnings("ignore")
def test_what_torch_saved_is_saved_again_or_left_out(run):
    torch = pytest.importorskip("torch")
    state = {"w": torch.ones(2), "size": torch.Size([2]), "kind": torch.uint16}
    torch.save(state, "a.pt", pickle_protocol=4)
    assert run("convert a.pt out.h5").failed_with("without pickle_protocol=")
    torch.save({"step": 1, "w": torch.nested.nested_tensor([[1.0], [1.0, 2.0]])}, "a.pt")
    assert run("convert a.pt out.h5").err.endswith("unbind()\n")  # no option would help
    torch.save({**state, "seen": {1, 2}}, "a.pt")
    assert run("convert a.pt out.h5").failed_with("--drop-attrs")
    assert run("convert a.pt out.h5 --drop-attrs").status == 0
    assert arrays() == {"w": [1, 1]}

    module = torch.jit.script(torch.nn.PReLU(init=0.5))
    module.save("a.pt")
    assert run("convert a.pt out.h5 -f").failed_with("state_dict()")
    torch.save(module.state_dict(), "a.pt")
    assert run("convert a.pt out.h5 -f").status == 0
    assert arrays() == {"weight": [0.5]}


GAPS = pandas.DataFrame({"a": pandas.array([1, None]), "b": ["x", "y"]})
MIXED = pandas.Series([1, "x"], index=[5, 6])


@pytest.mark.parametrize(
    ("value", "advice", "repaired", "expected"),
    [
        (
            GAPS,
            "fillna()",
            GAPS.fillna(0),
            {"data/a": [1, 0], "data/b": ["x", "y"], "columns": ["a", "b"]},
        ),
        (MIXED, "astype()", MIXED.astype(str), {"data": ["1", "x"], "index": [5, 6]}),
    ],
)
def test_a_table_is_repaired_and_pickled_again(run, value, advice, repaired, expected):
    value.to_pickle("a.pkl")
    assert run("convert --allow-pickle a.pkl out.h5").failed_with(advice)
    repaired.to_pickle("a.pkl")
    assert run("convert --allow-pickle a.pkl out.h5").status == 0
    assert arrays() == expected


def test_strings_of_unlike_lengths_go_to_a_writer(run):
    texts = ["x" * 20_000, *["y"] * 5000]
    Path("a.pkl").write_bytes(pickle.dumps(texts))
    assert run("convert --allow-pickle a.pkl out.h5").failed_with("gpuarr.Writer as a list")
    with gpuarr.Writer("out.h5") as writer:
        writer.append({"texts": texts})
    assert arrays() == {"texts": texts}


def test_the_arrays_of_an_archive_that_holds_more_are_named(run):
    np.savez("a.npz", x=[1, 2])
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("notes.txt", "checked")
    assert run("convert a.npz out.h5").failed_with("--name")
    assert run("convert a.npz out.h5 --name x").status == 0
    assert arrays() == {"x": [1, 2]}


@pytest.mark.parametrize("attrs", [{"z": 1j}, {"g/units": "cm"}])
def test_attributes_that_cannot_be_kept_are_dropped(run, attrs):
    with h5py.File("a.h5", "w") as file:
        file["x"] = [1, 2]
        file.create_group("g").attrs["units"] = "mm"
        file.attrs.update(attrs)
    assert run("convert a.h5 out.h5").failed_with("--drop-attrs")
    assert run("convert a.h5 out.h5 --drop-attrs").status == 0
    assert arrays() == {"x": [1, 2]}
