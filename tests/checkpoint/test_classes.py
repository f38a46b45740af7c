"""Dataclasses, namespaces, paths and enums in a checkpoint, and loading a part by its name."""

import enum
import json
import sys
from argparse import Namespace
from dataclasses import dataclass, field, make_dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import gpuarr
from gpuarr import checkpoint
from gpuarr.formats.manifest import TREE_NAME
from tests.checkpoint.test_trees import forge, round_trip
from tests.support.samples import assert_same, block_spans, flip
from tests.support.trees import Pair, assert_same_tree

W = np.arange(6.0)

Mode = enum.Enum("Mode", {"TRAIN": "train", "SHAPE": (2, [3])})
Level = enum.IntEnum("Level", "LOW HIGH")
Parts = enum.Flag("Parts", "HEAD BODY")


@dataclass
class Run:
    weights: object
    step: int = 0

    def __post_init__(self):
        self.step += 1
        self.note = "set later"

    @cached_property
    def twice(self):
        return {2 * self.step}


@dataclass(frozen=True, slots=True)
class Config:
    rate: float
    mode: Mode = Mode.TRAIN


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.h5"


@pytest.fixture
def module(monkeypatch):
    """Classes that a test can change or take away between a save and a load."""
    monkeypatch.setitem(sys.modules, "settings", module := ModuleType("settings"))
    return module


def define(module, fields, **options):
    module.Options = make_dataclass("Options", fields, **options)
    module.Options.__module__ = "settings"
    return module.Options


def version_of(path):
    return json.loads(gpuarr.load(path, "cpu", name=TREE_NAME).tobytes())["version"]


def test_values_come_back_in_their_classes(path):
    state = {
        "config": Config(0.1),
        "args": [
            Namespace(data=Path("a/é"), sizes=[1]),
            SimpleNamespace(at=PureWindowsPath("C:/x")),
        ],
        "members": (Mode.SHAPE, Level.HIGH, Parts.HEAD | Parts.BODY, Parts(0)),
        Level.LOW: {(Mode.TRAIN, Path("b")): Pair(1, Mode.TRAIN)},
    }
    assert_same_tree(round_trip(state, path), state)
    assert_same_tree(checkpoint.load(path, out=dict.fromkeys(state)), state)


def test_an_earlier_release_is_shut_out_only_by_what_it_cannot_read(path):
    round_trip({"w": W, "pair": Pair(1, b"")}, path)
    assert version_of(path) == 1
    round_trip({Level.LOW: W}, path)
    assert version_of(path) == 2


def test_a_dataclass_is_rebuilt_as_it_was_without_running_its_code(path):
    run = Run(W, 4)
    run.note, _ = "changed", run.twice
    loaded = round_trip([run, W], path)
    assert type(loaded[0]) is Run and loaded[0].weights is loaded[1]
    assert (loaded[0].step, loaded[0].note, loaded[0].twice) == (5, "changed", {10})
    assert "0/weights" in gpuarr.open(path)


def test_out_changes_an_object_in_place_unless_it_is_frozen(path):
    checkpoint.save({"run": Run(W, 4), "config": Config(W + 1), "args": Namespace(a=1)}, path)
    run, config, args = Run(np.zeros(6)), Config(np.zeros(6), Mode.SHAPE), Namespace(b=2)
    assert run.twice == {2}
    got = checkpoint.load(path, out={"run": run, "config": config, "args": args})
    assert got["run"] is run and (run.step, run.twice) == (5, {10})
    assert got["args"] is args and args == Namespace(a=1)
    assert got["config"].rate is config.rate
    assert (got["config"].mode, config.mode) == (Mode.TRAIN, Mode.SHAPE)
    assert_same(run.weights, W)
    assert_same(config.rate, W + 1)


def test_out_fills_all_of_what_can_change_within_a_frozen_object(path):
    checkpoint.save(Config(Run(W, 4)), path)
    checkpoint.load(path, out=Config(run := Run(np.zeros(6))))
    assert run.step == 5
    assert_same(run.weights, W)


def test_an_attribute_in_a_slot_of_a_base_class_is_kept(path, module):
    base = type("Base", (), {"__slots__": ("hidden",)})
    value = define(module, ["a"], bases=(base,))(1)
    value.hidden = W
    assert_same(round_trip(value, path).hidden, W)


def test_an_object_that_is_twice_in_out_comes_apart(path):
    checkpoint.save([Namespace(n=1), Namespace(n=2)], path)
    assert [each.n for each in checkpoint.load(path, out=[Namespace(n=0)] * 2)] == [1, 2]


def test_a_mismatch_inside_an_object_changes_nothing(path):
    checkpoint.save([W, Namespace(w=W + 1, n=1)], path)
    live = [np.zeros(6), Namespace(w=np.zeros(6))]
    with pytest.raises(ValueError, match=r"out\[1\] lacks the key 'n'"):
        checkpoint.load(path, out=live)
    assert not live[0].any()


def test_a_class_out_of_reach_gives_plain_values_or_comes_from_out(path):
    local, side = make_dataclass("Local", ["w", "side"]), enum.Enum("Side", "LEFT RIGHT")
    state = {side.LEFT: local(W, side.RIGHT)}
    assert_same_tree(round_trip(state, path), {1: {"w": W, "side": 2}})
    got = checkpoint.load(path, out={side.LEFT: local(np.zeros(6), side.LEFT)})
    assert type(got[side.LEFT]) is local and got[side.LEFT].side is side.RIGHT
    # What came back plain can be saved again, and still fills the class.
    checkpoint.save(checkpoint.load(path)[1], path)
    assert_same(checkpoint.load(path, out=local(np.zeros(6), 0)).w, W)
    with pytest.raises(gpuarr.UnsupportedError, match="import the modules"):
        round_trip({side.LEFT: "a", 1: "b"}, path)


def test_a_class_may_change_between_the_save_and_the_load(path, module):
    module.Kind = enum.Enum("Kind", "A B C", module="settings")
    checkpoint.save(define(module, ["kind", "gone"])(module.Kind.B, module.Kind.C), path)
    module.Kind = enum.Enum("Kind", "NEW A B", module="settings")
    added = [("rate", float, 0.5), ("tags", list, field(default_factory=list))]
    define(module, ["kind", *added])
    expected = {"kind": module.Kind.B, "gone": 3}
    assert vars(checkpoint.load(path)) == expected | {"rate": 0.5, "tags": []}
    for fields, options in [(["kind", "gone", "needed"], {}), (["kind"], {"slots": True})]:
        define(module, fields, **options)
        assert checkpoint.load(path) == expected
    live = define(module, ["kind", "needed"])(module.Kind.A, 7)
    assert checkpoint.load(path, out=live) is live and vars(live) == expected | {"needed": 7}


@pytest.mark.parametrize("kind", ["dataclass", "namespace", "pytree", "enum", "path", "dtype"])
def test_a_file_can_have_nothing_imported_or_called(path, module, tmp_path, monkeypatch, kind):
    calls = []

    class Plain:
        def __new__(cls, *arguments):
            calls.append("new")

    module.Plain, module.function, module.__getattr__ = Plain, calls.append, calls.append
    define(module, ["a"], namespace={"__del__": lambda self: calls.append("del")})
    (tmp_path / "not_imported.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    names = [("settings", name) for name in ("Plain", "function", "lazy", "Options")]
    for owner, name in [*names, ("not_imported", "Options")]:
        node = {"kind": kind, "module": owner, "class": name, "items": [["a", 1]], "value": "x"}
        forge(path, json.dumps({"version": 2, "tree": node}))
        assert checkpoint.load(path) in ({"a": 1}, "x")
    assert not calls and "not_imported" not in sys.modules


@pytest.mark.parametrize("place", ["key", "static", "part"])
def test_a_file_cannot_put_an_object_where_its_methods_would_run(path, module, place):
    calls = []
    methods = dict.fromkeys(["__hash__", "__getitem__", "cpu"], lambda *_: calls.append(1))
    define(module, [], eq=False, namespace=methods)
    node = {"kind": "dataclass", "module": "settings", "class": "Options", "items": []}
    sparse = node | {"kind": "sparse", "static": {"dict": [["layout", "coo"]]}}
    trees = {
        "key": {"dict": [[{"tuple": [node]}, 1]]},
        "static": sparse | {"static": node},
        "part": sparse | {"items": [["indices", node]]},
    }
    forge(path, json.dumps({"version": 2, "tree": trees[place]}))
    with pytest.raises(gpuarr.CorruptFileError, match="invalid description"):
        checkpoint.load(path)
    assert not calls


def test_a_file_cannot_call_a_property_or_change_a_class(path, module):
    calls = []
    setter = property(None, lambda self, value: calls.append(value))
    kind = define(module, ["a"], namespace={"command": setter})
    items = [["a", 1], ["command", "run"], ["__class__", 2], ["__dict__", {"dict": []}]]
    node = {"kind": "dataclass", "module": "settings", "class": "Options", "items": items}
    forge(path, json.dumps({"version": 2, "tree": node}))
    loaded = checkpoint.load(path)
    assert type(loaded) is kind and loaded.a == 1 and not calls


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (Namespace(act=print), r"\['act'\] is of type builtin"),
        ({Config(1): 2}, "the key of"),
        (make_dataclass("Output", ["a"], bases=(dict,))(1), r"dict\(x\)"),
        (Config, "of type type"),
    ],
)
def test_what_would_lose_a_part_is_refused(path, value, words):
    with pytest.raises(TypeError, match=words):
        checkpoint.save(value, path)


def test_a_number_in_out_takes_an_array_of_one_value(path):
    checkpoint.save({"step": np.array(7)}, path)
    assert_same(checkpoint.load(path, out={"step": 0})["step"], np.array(7))


NAMED = {"a": {"b": [10, Pair(11, Run(12))], 0: 13}, "a/b": 14, "a/c": {"d": 15}, (1, 2): 16}
NAMED |= {1: {2: 17}, Mode.TRAIN: 18, None: {"x": 19}}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (("a", "b", 0), 10),
        ("a/b/1/first", 11),
        (["a", "b", 1, "second", "weights"], 12),
        ("a/0", 13),
        ("a/b", 14),
        ("a/c/d", 15),
        ((1, 2), 16),
        ([1, 2], 17),
        (Mode.TRAIN, 18),
        ([None, "x"], 19),
        (1, {2: 17}),
    ],
)
def test_a_name_is_a_key_or_a_path_of_keys(path, name, expected):
    checkpoint.save(NAMED, path, sync=False)
    assert checkpoint.load(path, name=name) == expected


def test_a_part_has_its_tied_names_and_reads_nothing_else(path):
    noise = np.random.default_rng(0).random(5000)
    state = {"optimizer": {"first": W, "moment": noise}, "model": {"embed": W, "head": W, "n": 1}}
    checkpoint.save(state, path, codec="none")
    flip(path, block_spans(path, 0, "optimizer/moment")[0].start + 400)
    with pytest.raises(gpuarr.CorruptFileError):
        checkpoint.load(path)
    totals = set()
    model = checkpoint.load(path, name="model", progress=lambda done, total: totals.add(total))
    assert_same_tree(model, state["model"])
    assert model["embed"] is model["head"] and totals == {W.nbytes}
    live = {"embed": np.zeros(6), "head": np.zeros(6), "n": 0}
    assert_same_tree(checkpoint.load(path, name="model", out=live), state["model"])
    for name in ("model/tail", ("model", "tail")):
        with pytest.raises(KeyError, match=r"state\['model'\] has the keys: 'embed', 'head', 'n'"):
            checkpoint.load(path, name=name)
