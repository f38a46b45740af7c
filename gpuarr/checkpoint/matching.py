"""Matching a saved tree with a live one. Nothing changes until the plan is carried out."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from gpuarr.checkpoint import classes, leaves, pytrees, sparse_tensors
from gpuarr.checkpoint.classes import is_plain
from gpuarr.checkpoint.tree import show
from gpuarr.errors import UnsupportedError
from gpuarr.formats.tree_spec import (
    PLAIN,
    Instance,
    Leaf,
    Omitted,
    Path,
    Value,
    children,
    is_named_tuple,
    leaves_of,
    with_metadata,
)
from gpuarr.reading.results import Pending

PlanLeaf = Callable[[Leaf, Any, Path], Pending]

_WAY_OUT = "give it the same structure, or put None in place of a part to get that as it was saved"
NUMBERS = (bool, int, float, np.number, np.bool_)


def plan(saved: Any, live: Any, plan_leaf: PlanLeaf) -> Pending:
    """Once the arrays are read, the result gives the tree. With no `live`, it is a new one."""
    return _Matcher(plan_leaf).plan(saved, live, ())


def rebuild(node: Any) -> Any:
    """The value of a node that holds no array."""
    return node if _is_finished(node) else plan(node, None, _no_leaf)()


def _no_leaf(leaf: Leaf, live: Any, path: Path) -> Pending:
    raise AssertionError(f"{show(path)} is an array")


class _Matcher:
    def __init__(self, plan_leaf: PlanLeaf) -> None:
        self._plan_leaf = plan_leaf
        self._seen: dict[int, Any] = {}
        self._within_pytree = False

    def plan(self, saved: Any, live: Any, path: Path) -> Pending:
        if type(saved) in PLAIN and type(live) in PLAIN:  # which may come by the million
            return lambda: saved
        if live is None or isinstance(live, Omitted):
            return self._new(saved, path)
        if isinstance(saved, Leaf):
            return self._leaf(saved, live, path)
        if isinstance(saved, dict | Instance):
            return self._keyed(saved, live, path)
        if isinstance(saved, list | tuple):
            return self._sequence(saved, live, path)
        # A step counter starts as a number, and is an array once it has been through jit.
        if isinstance(saved, NUMBERS) and leaves.is_jax_template(live) and not live.shape:
            return lambda: saved
        return self._replaced(saved, live, path, _other_type(saved, live))

    def _new(self, saved: Any, path: Path, alike: Any = None) -> Pending:
        """Classes are looked up last, since reading the arrays may import their framework."""
        if isinstance(saved, Leaf):
            return self._plan_leaf(saved, None, path)
        if isinstance(saved, Value):
            return lambda: classes.build_value(saved)
        if _is_finished(saved):
            return lambda: saved
        parts = {key: self._new(item, (*path, key)) for key, item in children(saved).items()}

        def build() -> Any:
            if isinstance(saved, list | tuple):
                return _like(saved, [part() for part in parts.values()])
            items = {rebuild(key): part() for key, part in parts.items()}
            if len(items) < len(parts):
                raise UnsupportedError(
                    f"{show(path)} has keys that are equal without their classes: import the "
                    "modules that define those, and load again"
                )
            if isinstance(saved, Instance):
                return classes.build(saved, items, rebuild(saved.static), alike)
            return with_metadata(type(saved)(items), saved, rebuild)

        return build

    def _leaf(self, saved: Leaf, live: Any, path: Path) -> Pending:
        if saved.pickled and not isinstance(live, bytes):
            raise ValueError(
                f"{show(path, 'out')} was pickled by torch.distributed.checkpoint, and gpuarr "
                "never unpickles: load it with gpuarr.dcp.Reader, or put None there for its bytes"
            )
        if saved.pickled:
            return self._new(saved, path)
        if is_plain(live) and not isinstance(live, NUMBERS):
            raise array_was_saved(path, live)
        return self._plan_leaf(saved, live, path)

    def _sequence(self, saved: Any, live: Any, path: Path) -> Pending:
        if not (isinstance(live, list) or type(live) is tuple or is_named_tuple(live)):
            return self._replaced(saved, live, path, _other_type(saved, live))
        live = self._unshared(live)
        if len(live) != len(saved):
            difference = f"has {len(live)} items, but {len(saved)} were saved"
            return self._replaced(saved, live, path, difference)
        fields = [getattr(each, "_fields", ()) for each in (live, saved)]
        if all(fields) and fields[0] != fields[1]:
            difference = f"has the fields {fields[0]}, but {fields[1]} were saved"
            return self._replaced(saved, live, path, difference)
        pairs = zip(children(saved).items(), live, strict=True)
        parts = [self.plan(item, own, (*path, key)) for (key, item), own in pairs]

        def build() -> Any:
            if isinstance(live, tuple):
                return _like(live, [part() for part in parts])
            live[:] = [part() for part in parts]
            return live

        return build

    def _keyed(self, saved: Any, live: Any, path: Path) -> Pending:
        """Dicts and objects stand in for each other, if their keys are the same."""
        are_mappings = isinstance(saved, dict) and isinstance(live, MutableMapping)
        own = None if are_mappings else classes.take_apart(live)
        if isinstance(own, Instance) and _is_sparse(own) == _is_sparse(saved):
            is_frozen_pytree = classes.is_frozen(live) and pytrees.take_apart(live) is not None
            outside = self._within_pytree
            self._within_pytree = outside or own.kind == "pytree" or is_frozen_pytree
            pending = self._instance(saved, live, own, path)
            self._within_pytree = outside
            return pending
        if own is not None or not isinstance(live, MutableMapping) or _is_sparse(saved):
            return self._replaced(saved, live, path, _other_type(saved, live))
        live, items = self._unshared(live), classes.without_omitted(children(saved))
        keys, difference = _match_keys(items, live)
        if difference:
            return self._replaced(saved, live, path, difference)
        parts = {key: self.plan(items[at], live[key], (*path, at)) for at, key in keys.items()}

        def build() -> Any:
            for key, part in parts.items():
                live[key] = part()
                if isinstance(live, OrderedDict):
                    live.move_to_end(key)
            return with_metadata(live, saved, rebuild)

        return build

    def _instance(self, saved: Any, live: Any, own: Instance, path: Path) -> Pending:
        """Static data that either side could not save stays as the live object has it."""
        if own.kind in ("dataclass", "namespace"):
            live = copy.copy(live) if classes.is_frozen(live) else self._unshared(live)
        both = *children(saved).items(), *own.items.items()
        kept = {key for key, item in both if isinstance(item, Omitted)}
        items = {key: item for key, item in children(saved).items() if key not in kept}
        keys, difference = _match_keys(items, {k: v for k, v in own.items.items() if k not in kept})
        if own.kind == "sparse":
            difference = sparse_tensors.difference(saved.static, own.static) or difference
        if difference:
            return self._replaced(saved, live, path, difference)
        parts = {key: self.plan(items[at], own.items[key], (*path, at)) for at, key in keys.items()}
        planned: Pending | None = None
        is_same_pytree = own.kind == "pytree" and _is_alike(saved, own)
        if is_same_pytree and Omitted not in (type(saved.static), type(own.static)):
            planned = self.plan(saved.static, own.static, (*path, "static"))

        def build() -> Any:
            built = {key: part() for key, part in parts.items()}
            static = own.static if planned is None else planned()
            if static == own.static:
                return classes.update(live, own, built)
            as_saved = pytrees.build(type(live), built, static)
            if as_saved is None:
                raise _mismatch(path, f"cannot take the static data {static!r:.80} that was saved")
            return as_saved

        return build

    def _replaced(self, saved: Any, live: Any, path: Path, difference: str) -> Pending:
        """What holds only plain values on both sides need not match."""
        if any(leaves_of(saved)) or not is_plain(live):
            raise _mismatch(path, difference)
        if isinstance(saved, Value):
            return lambda: classes.build_value(saved, live)
        own = classes.take_apart(live) if isinstance(saved, Instance) else None
        is_alike = isinstance(own, Instance) and _is_alike(saved, own)
        new = self._new(saved, path, live if is_alike else None)
        return lambda: _replace(live, new())

    def _unshared(self, live: Any) -> Any:
        """One container cannot take what was saved in two places, nor change within a pytree."""
        if (self._within_pytree or id(live) in self._seen) and not isinstance(live, tuple):
            is_other_mapping = isinstance(live, MutableMapping) and not isinstance(live, dict)
            live = dict(live) if is_other_mapping else copy.copy(live)
        self._seen[id(live)] = live
        return live


def _is_finished(node: Any) -> bool:
    """Whether a node is its own value."""
    if isinstance(node, dict):
        parts = *node, *node.values(), getattr(node, "_metadata", None)
        return all(map(_is_finished, parts))
    if isinstance(node, list | tuple):
        return all(type(item) in PLAIN or _is_finished(item) for item in node)
    return isinstance(node, (*PLAIN, np.generic, Omitted))


def _is_sparse(node: Any) -> bool:
    return isinstance(node, Instance) and node.kind == "sparse"


def _is_alike(saved: Any, own: Instance) -> bool:
    """Whether both are of one class, which may have moved to another module."""
    if not isinstance(saved, Instance) or saved.kind != own.kind:
        return False
    return saved.qualname.rpartition(".")[2] == own.qualname.rpartition(".")[2]


def _like(sequence: Any, items: list[Any]) -> Any:
    return items if isinstance(sequence, list) else tuple.__new__(type(sequence), items)


def _match_keys(saved: Mapping[Any, Any], live: Mapping[Any, Any]) -> tuple[dict[Any, Any], str]:
    """The live key for each saved one, or else how they differ."""
    own = {classes.as_saved_key(key): key for key in live}
    keys = {key: own[key] if key in own else rebuild(key) for key in saved}
    for key in keys.values():
        if key not in live:
            return {}, f"lacks the key {key!r:.80}"
    matched = set(keys.values())
    if len(matched) < len(keys):
        return {}, "has one key for two that were saved"
    extra = [key for key in live if key not in matched]
    return keys, f"has the key {extra[0]!r:.80}, which was not saved" if extra else ""


def _other_type(saved: Any, live: Any) -> str:
    name = saved.qualname if isinstance(saved, Value | Instance) else type(saved).__name__
    name = "sparse Tensor" if _is_sparse(saved) else name
    return f"is of type {type(live).__name__}, but what was saved is of type {name}"


def _replace(live: Any, new: Any) -> Any:
    """In place where that can be, since others may hold the same list, dict or object."""
    if isinstance(live, list) and isinstance(new, list):
        live[:] = new
    elif isinstance(live, dict) and isinstance(new, dict):
        live.clear()
        for key, value in new.items():
            live[key] = value
    elif type(new) is type(live) and classes.can_change(live):
        vars(live).clear()
        vars(live).update(vars(new))
    else:
        return new
    return with_metadata(live, new)


def array_was_saved(path: Path, live: Any) -> ValueError:
    return _mismatch(path, f"is of type {type(live).__name__}, but an array was saved there")


def _mismatch(path: Path, what: str) -> ValueError:
    return ValueError(f"{show(path, 'out')} {what}: {_WAY_OUT}")
