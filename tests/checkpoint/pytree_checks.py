"""The checks that test_pytrees.py runs."""

import json
import sys
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.core import freeze
from flax.training.train_state import TrainState

import gpuarr
from gpuarr import checkpoint
from gpuarr.devices import jax_arrays
from tests.checkpoint.test_golden import GOLDEN
from tests.checkpoint.test_trees import forge
from tests.golden import real_state


def run_all(path):
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(path)
            print(name)


def assert_same_pytree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.all(a == b), actual, expected)))


def check_a_train_state(path):
    params = freeze({"layer": {"w": np.zeros(3, "f4")}})
    fresh = TrainState.create(apply_fn=jnp.tanh, params=jax.device_put(params), tx=optax.adam(0.1))
    step = jax.jit(lambda state: state.apply_gradients(grads=jax.tree.map(jnp.cos, state.params)))
    checkpoint.save(later := step(fresh), path)
    assert "params/layer/w" in gpuarr.open(path)
    for template in (fresh, jax.eval_shape(lambda: fresh)):
        assert_same_pytree(step(checkpoint.load(path, out=template)), step(later))
    assert not fresh.params["layer"]["w"].any(), "a FrozenDict was changed"
    assert_same_pytree(checkpoint.load(path, name="params"), later.params)

    alone = checkpoint.load(path)
    with pytest.raises(AttributeError, match="out="):
        alone.apply_gradients(grads=alone.params)
    with pytest.raises(TypeError, match="out="):
        alone.apply_fn(1)
    assert_same_pytree(alone.replace(apply_fn=fresh.apply_fn, tx=fresh.tx), later)
    checkpoint.save(alone, path)
    assert_same_pytree(checkpoint.load(path, out=fresh), later)

    with mock.patch.dict(sys.modules, {TrainState.__module__: None, type(params).__module__: None}):
        plain = checkpoint.load(path)
    assert list(plain) == ["step", "params", "opt_state"] and type(plain["params"]) is dict
    checkpoint.save(plain, path)
    assert_same_pytree(checkpoint.load(path, out=fresh), later)

    checkpoint.save(fresh, path)  # whose step is still a number
    assert checkpoint.load(path, out=later).step == 0


class Model(nnx.Module):
    def __init__(self, seed):
        self.w = nnx.Param(jax.device_put(np.full(2, seed, "f4")), note="kept")
        self.key = nnx.RngKey(jax.random.key(seed))
        self.act = jnp.tanh


def check_nnx(path):
    checkpoint.save(state := nnx.state(Model(1)), path)
    assert_same_pytree(checkpoint.load(path), state)
    nnx.update(model := Model(2), checkpoint.load(path, out=nnx.state(Model(2))))
    assert_same_pytree(nnx.state(model), state)
    checkpoint.save(Model(1), path)
    model = checkpoint.load(path, out=Model(2))
    assert type(model) is Model and model.act is jnp.tanh
    assert_same_pytree(nnx.state(model), state)


@jax.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, values, scale):
        self.values, self.scale = values, scale

    def tree_flatten(self):
        return (self.values,), self.scale

    @classmethod
    def tree_unflatten(cls, scale, children):
        return cls(*children, scale)


@struct.dataclass
class Rounded:
    values: jax.Array
    bits: int = struct.field(pytree_node=False)


@dataclass
class Call:
    def __call__(self):
        sys.exit("a file called this")


def check_a_file_cannot_have_a_pytree_call_its_objects(path):
    def node(kind, of, *items, **more):
        return {"kind": kind, "module": of.__module__, "class": of.__name__, "items": items} | more

    mapping = node("namespace", SimpleNamespace, ["keys", node("dataclass", Call)])
    partial = node("pytree", jax.tree_util.Partial, [0, []], [1, mapping])
    forge(path, json.dumps({"version": 2, "tree": partial}))
    assert list(checkpoint.load(path)) == [0, 1]
    variable = node("pytree", nnx.Param, ["value", 1], static=mapping)
    forge(path, json.dumps({"version": 2, "tree": variable}))
    with pytest.raises(gpuarr.CorruptFileError):
        checkpoint.load(path)


def check_plain_static_data_is_saved(path):
    ones = jnp.ones(2)
    checkpoint.save(saved := [Scaled(ones, 0.5), Rounded(ones, 4)], path)
    assert_same_pytree(checkpoint.load(path), saved)
    live = [Scaled(jnp.zeros(2), 1.0), Rounded(jnp.zeros(2), 8)]
    assert_same_pytree(checkpoint.load(path, out=live), saved)
    with mock.patch.object(Scaled, "__init__", lambda self: None):  # the class has changed
        assert list(checkpoint.load(path)[0]) == [0]
    with mock.patch.dict(sys.modules, {"jax._src.tree_util": None}):  # or JAX has
        assert_same_pytree(checkpoint.load(path, out=saved), saved)
        with pytest.raises(ValueError, match=r"out\[0\] cannot take the static data 0.5"):
            checkpoint.load(path, out=[Scaled(ones, 1.0), None])


def check_other_static_data_comes_from_out(path):
    checkpoint.save(Scaled(jnp.ones(2), abs), path)
    assert list(checkpoint.load(path)) == [0]
    loaded = checkpoint.load(path, out=Scaled(jnp.zeros(2), round))
    assert loaded.scale is round and loaded.values.tolist() == [1, 1]
    checkpoint.save(Scaled(jnp.ones(2), Call()), path)
    assert checkpoint.load(path, out=loaded).scale is round
    for refused in (Scaled(abs, 1), defaultdict(list)):
        with pytest.raises(TypeError, match="cannot hold"):
            checkpoint.save(refused, path)


def check_a_template_under_a_mesh(path):
    def start():
        return {"w": jnp.ones((4, 2), out_sharding=jax.P("rows")), "key": jax.random.key(1)}

    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        checkpoint.save(state := start(), path)
        loaded = checkpoint.load(path, out=jax.eval_shape(start))
        template = jax.eval_shape(start)
        assert loaded["w"].sharding.is_equivalent_to(state["w"].sharding, 2)
        assert_same_pytree(loaded, state)
    with pytest.raises(ValueError, match=r"out\['w'\].*set_mesh"):
        checkpoint.load(path, out=template)


def check_results_under_a_mesh(path):
    gpuarr.save(np.ones((4, 2), "f4"), path)
    gpus = dict(enumerate(jax.devices()))  # CPUs stand in for them
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        results = [
            gpuarr.load(path, framework="jax"),
            gpuarr.open(path)["data"].read(np.s_[:], framework="jax"),
            next(iter(gpuarr.Loader(path, 4, framework="jax"))),
        ]
        assert [jax.tree.leaves(each)[0].sum() for each in results] == [8, 8, 8]
        with mock.patch.object(jax_arrays, "_gpus", lambda: gpus):
            for rows in (1, 1 << 18):
                array, _ = jax_arrays.allocate((rows,), np.dtype("f4"), 1, committed=False)
                assert array.devices() == {gpus[1]} and array.sum() == 0


def check_the_golden_file(path):
    loaded = checkpoint.load(GOLDEN, name="jax")
    assert_same_pytree(loaded.replace(apply_fn=np.tanh), real_state.pytrees())
