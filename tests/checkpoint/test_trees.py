"""Checkpoints of plain values and NumPy arrays."""

import json
import re
from collections import OrderedDict, defaultdict, namedtuple

import h5py
import numpy as np
import pytest

import gpuarr
from gpuarr import checkpoint
from gpuarr.checkpoint import tree
from gpuarr.formats import tree_spec
from gpuarr.formats.manifest import TREE_NAME
from tests.support.samples import assert_same, flip
from tests.support.trees import Pair, assert_same_tree, blank, random_tree

W = np.random.default_rng(0).random((6, 5), "f4")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.h5"


def round_trip(state, path, **options):
    checkpoint.save(state, path, sync=False, **options)
    return checkpoint.load(path)


@pytest.mark.parametrize("seed", range(8))
def test_any_tree_comes_back_as_it_was(path, seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        state = random_tree(rng)
        assert_same_tree(round_trip(state, path), state)
        live = blank(state)
        result = checkpoint.load(path, out=live)
        assert_same_tree(result, state)
        assert result is live or isinstance(live, tuple)
        gpuarr.verify(path)


@pytest.mark.parametrize("state", [None, 7, "text", {}, [], (), W, np.array(1.5), np.ones((0, 2))])
def test_the_root_may_be_anything(path, state):
    assert_same_tree(round_trip(state, path), state)


def test_the_arrays_show_under_readable_paths(path):
    state = {"model": {"fc.weight": W}, "state": {0: Pair(W + 1, [W + 2])}, "a/b": W + 3, "n": 1}
    checkpoint.save(state, path, attrs={"run": "a"}, chunks=2)
    names = ["model/fc.weight", "state/0/first", "state/0/second/0", "a/b"]
    assert list(gpuarr.load(path, "cpu")) == names
    with h5py.File(path) as file:
        assert file.attrs["run"] == b"a"
        assert json.loads(file[TREE_NAME][:].tobytes())["tree"]["dict"][-1] == ["n", 1]
        assert file[TREE_NAME].chunks[0] > 2
        for step, name in enumerate(names):
            assert_same(file[name][:], W + step)


def test_keys_that_spell_one_path_stay_apart(path):
    keys = [0, "0", "a", "a/b", "a/b/c", "a.b~3", "", "_", "x" * 1500, "x" * 1501, TREE_NAME]
    for order in (keys, keys[::-1]):
        state = {key: W + at for at, key in enumerate(order)}
        assert_same_tree(round_trip(state, path), state)


def test_identical_arrays_are_stored_once_and_views_are_not_confused(path):
    square = np.random.default_rng(0).random((4, 4), "f4")
    state = [square, square[:], square.T, square[:2], square.view("i4"), square.copy()]
    loaded = round_trip(state, path)
    assert_same_tree(loaded, state)
    assert len(set(map(id, gpuarr.load(path, "cpu").values()))) == len(set(map(id, loaded))) == 5
    assert loaded[0] is loaded[1] and loaded[2].flags.f_contiguous
    assert_same_tree(checkpoint.load(path, out=blank(state)), state)


def test_a_named_tuple_whose_class_is_out_of_reach_keeps_its_fields(path):
    local = namedtuple("Local", "count mu")
    loaded = round_trip([local(1, W), local(2, None)], path)
    assert type(loaded[0]) is type(loaded[1]) is not local
    assert (type(loaded[0]).__name__, loaded[1].count) == ("Local", 2)
    assert type(checkpoint.load(path, out=[local(0, W.copy()), None])[0]) is local


def looped():
    items = []
    items += [items, items]
    return items


def with_attribute():
    mapping = OrderedDict()
    mapping.extra = 1
    return mapping


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({1, 2}, "type set"),
        (1j, "type complex"),
        (defaultdict(list), "dict(x)"),
        (type("Text", (str,), {})("a"), "type Text"),
        (np.random.default_rng(0), "bit_generator.state"),
        (np.array([None]), "never pickles"),
        (np.ma.masked_array([1]), "mask"),
        (np.zeros((1,) * 17), "16 axes"),
        (np.str_("a\0"), "NUL"),
        ({frozenset(): 1}, "the key of"),
        (with_attribute(), "'extra'"),
        (looped(), "contains itself"),
    ],
)
def test_anything_else_is_refused_by_its_path_with_nothing_written(path, value, words):
    for wait in (True, False):
        with pytest.raises((TypeError, ValueError, gpuarr.UnsupportedError)) as caught:
            checkpoint.save({"a": W, "b": [0, value]}, path, wait=wait)
        assert "state['b'][1]" in str(caught.value) and words in str(caught.value)
    assert not list(path.parent.iterdir())


def test_the_limits(path, monkeypatch):
    deep = W
    for _ in range(tree.MAX_DEPTH):
        deep = {"a": deep}
    assert_same_tree(round_trip(deep, path), deep)
    with pytest.raises(ValueError, match="over 64 deep"):
        checkpoint.save([deep], path)
    monkeypatch.setattr(tree, "MAX_VALUES", 100)
    monkeypatch.setattr(tree, "MAX_BYTES", 500)
    monkeypatch.setattr(tree_spec, "MAX_BYTES", 500)
    for state in ([0] * 100, b"x" * 400, "x" * 501):
        with pytest.raises(ValueError, match="in arrays"):
            checkpoint.save(state, path)
    with pytest.raises(gpuarr.UnsupportedError, match="limit"):
        checkpoint.load(path)


def test_out_is_filled_in_place(path):
    checkpoint.save({"w": W, "pair": Pair(W + 1, 3), "losses": [1.0, 2.0], "new": {0: W + 2}}, path)
    w, first, losses = np.zeros((5, 6), "f4").T, np.zeros_like(W), []
    live = {"new": None, "losses": losses, "w": w, "pair": Pair(first, 0)}
    assert checkpoint.load(path, out=live) is live
    assert live["w"] is w and live["pair"].first is first and live["losses"] is losses
    expected = {"new": {0: W + 2}, "losses": [1.0, 2.0], "w": W, "pair": Pair(W + 1, 3)}
    assert_same_tree(live, expected)


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ({}, "out['z'] lacks the key 'p'"),
        ({"p": None, "q": 1}, "out['z'] has the key 'q'"),
        ({"p": [W.copy()]}, "out['z']['p'] has 1 items"),
        ({"p": namedtuple("Other", "second first")(None, 1)}, "has the fields"),
        ({"p": (W.astype("f8"), 1)}, "out['z']['p']['first']: out= must have shape (6, 5)"),
        ({"p": (np.broadcast_to(W, W.shape), 1)}, "read-only"),
        ({"p": (0, 1)}, "but an array was saved"),
        ({"p": (None, W.copy())}, "what was saved is of type int"),
        ({"p": (None, object())}, "is of type object"),
    ],
)
def test_out_is_checked_whole_before_it_changes(path, last, words):
    checkpoint.save({"a": W, "step": 5, "z": {"p": Pair(W + 1, 3)}}, path)
    live = {"a": np.zeros_like(W), "step": 0, "z": last}
    with pytest.raises(ValueError, match=re.escape(words)):
        checkpoint.load(path, out=live)
    assert not live["a"].any() and live["step"] == 0


def test_one_out_array_cannot_take_two_values(path):
    checkpoint.save([W, W + 1], path)
    with pytest.raises(ValueError, match="untie"):
        checkpoint.load(path, out=[tied := np.zeros_like(W), tied])
    assert not tied.any()


def test_the_wrong_call_names_the_right_one(path):
    with pytest.raises(TypeError, match=r"gpuarr\.checkpoint\.save"):
        gpuarr.save({0: {"a": W}}, path)
    with pytest.raises(ValueError, match=r"\.h5"):
        checkpoint.save(W, path.with_suffix(".b2nd"))
    gpuarr.save({"a": W}, path)
    with pytest.raises(gpuarr.UnsupportedError, match=r"not a checkpoint.*gpuarr\.load"):
        checkpoint.load(path)
    with pytest.raises(TypeError, match=r"checkpoint\.load"):
        gpuarr.load(path, out={"a": {"b": W}})


def test_it_survives_a_copy_and_an_edit_but_not_the_loss_of_an_array(path):
    checkpoint.save({"w": W, "step": 2}, path)
    with gpuarr.open(path) as file:
        gpuarr.save(file, copy := path.with_name("copy.h5"), codec="gzip")
    with gpuarr.open(copy, mode="r+") as file:
        file["w"][...] = W + 1
    assert_same_tree(checkpoint.load(copy), {"w": W + 1, "step": 2})
    with gpuarr.open(copy, mode="r+") as file:
        del file["w"]
    with pytest.raises(gpuarr.CorruptFileError, match="lacks the dense array 'w'"):
        checkpoint.load(copy)


def test_damage_gives_the_right_tree_or_an_error(path):
    checkpoint.save(state := {"w": W, "step": 12345, "name": "run"}, path)
    caught = 0
    for offset in range(0, path.stat().st_size, 23):
        flip(path, offset)
        try:
            assert_same_tree(checkpoint.load(path), state)
        except (gpuarr.CorruptFileError, gpuarr.UnsupportedError):
            caught += 1
        flip(path, offset)
    assert caught > 20


@pytest.mark.parametrize(
    "node",
    [
        '{"array":"w"}',
        '{"array":["w"],"framework":"numpy"}',
        '{"array":"w","framework":"os"}',
        '{"dict":[[[],1]]}',
        '{"float":"00"}',
        '{"scalar":"AAAAAAAAAAA=","dtype":"O"}',
        '{"set":[]}',
        '{"kind":"code","module":"os","class":"system","value":"ls"}',
        '{"kind":"path","module":"pathlib","class":"PosixPath","value":[]}',
        '{"dict":[[{"array":"w","framework":"numpy"},1]]}',
        "[" * 100 + "]" * 100,
    ],
)
def test_an_invalid_description_is_damage(path, node):
    text = f'{{"version":1,"tree":{node}}}'
    forge(path, text)
    with pytest.raises(gpuarr.CorruptFileError, match="invalid description"):
        checkpoint.load(path)


def forge(path, text):
    gpuarr.save(np.frombuffer(text.encode(), "u1"), path)
    gpuarr.save({"w": W, TREE_NAME: gpuarr.open(path)["data"]}, path)


def test_an_array_cannot_take_the_name_of_the_tree(path):
    with pytest.raises(ValueError, match="rename"):
        gpuarr.save({TREE_NAME: W}, path)


def test_a_container_that_is_twice_in_out_comes_apart(path):
    checkpoint.save({"a": [1], "b": [2], "c": {"w": W, "n": 3}, "d": {"w": W, "n": 4}}, path)
    plain, mixed = [0], {"w": np.zeros_like(W), "n": 0}
    got = checkpoint.load(path, out={"a": plain, "b": plain, "c": mixed, "d": mixed})
    assert (got["a"], got["b"], got["c"]["n"], got["d"]["n"]) == ([1], [2], 3, 4)
    assert got["a"] is plain and got["d"]["w"] is mixed["w"]


def test_out_gets_the_order_of_an_ordered_dict(path):
    checkpoint.save(OrderedDict(a=1, b=2), path)
    assert checkpoint.load(path, out=OrderedDict(b=0, a=0)) == OrderedDict(a=1, b=2)


def test_overlapping_targets_must_agree(path):
    square = np.arange(16.0).reshape(4, 4)
    out = {"a": (live := np.zeros((4, 4))), "b": live.T, "corner": live[0, 0, ...]}
    checkpoint.save({"a": square, "b": square.T, "corner": square[0, 0, ...]}, path)
    assert np.array_equal(checkpoint.load(path, out=out)["b"], square.T)
    checkpoint.save({"a": square, "b": square + 0, "corner": square[0, 0, ...]}, path)
    with pytest.raises(ValueError, match="share memory"):
        checkpoint.load(path, out=out)


def test_keep_bits_leaves_counters_alone(path):
    checkpoint.save({"step": np.array(1001, "f4"), "w": np.full(9, 1001, "f4")}, path, keep_bits=3)
    loaded = checkpoint.load(path)
    assert (loaded["step"], loaded["w"][0]) == (1001, 1024)
    loaded = round_trip({"step": np.array(1001.0), "w": np.full(9, 1001.0)}, path, abs_error=50)
    assert loaded["step"] == 1001 and 0 < abs(loaded["w"][0] - 1001) <= 50


def test_a_description_cannot_name_code_to_run(path):
    node = {"namedtuple": [["command", "exit 1"]], "module": "os", "class": "system"}
    for version in (1, tree_spec.VERSION + 1):
        forge(path, json.dumps({"version": version, "tree": node}))
        if version == 1:
            assert checkpoint.load(path) == ("exit 1",)
    with pytest.raises(gpuarr.UnsupportedError, match="upgrade"):
        checkpoint.load(path)
