"""Between a checkpoint's tree and the flat keys that torch gives its values, as in "model.bias"."""

import argparse
import pathlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gpuarr.checkpoint import tree
from gpuarr.formats.tree_spec import MAX_DEPTH, PLAIN, Leaf, Path

_DEEPEST = MAX_DEPTH // 2  # for a path, and for the value at its end
_OWN_VALUES = (*PLAIN, pathlib.PosixPath, torch.dtype, torch.Size, torch.device)


def is_tensor(node: Any) -> bool:
    return isinstance(node, Leaf) and node.framework == "torch"


def flatten(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The values that torch gives a key. It goes into mappings, and into some lists."""
    if isinstance(node, Mapping):
        for key, item in node.items():
            yield from flatten(item, (*path, str(key)))
    elif _is_entered(node):
        for position, item in enumerate(node):
            yield from flatten(item, (*path, position))
    else:
        yield path, node


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def paths_of(keys: list[str], hints: Mapping[str, Any]) -> dict[str, Path]:
    """`hints` are the planner's. The result has their order, which is the state's."""
    paths = {key: path for key, path in hints.items() if _spells(path, key)}
    wanted = set(keys)
    paths = {key: path for key, path in paths.items() if key in wanted}
    paths |= {key: (key,) for key in keys if key not in paths}
    return paths if _fit_one_tree(paths.values()) else {key: (key,) for key in paths}


def nest(values: Mapping[Path, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, for the paths that `paths_of` gave."""
    root: dict[Any, Any] = {}
    for path, value in values.items():
        parent = root
        for part in path[:-1]:
            parent = parent.setdefault(part, _Branch())
        parent[path[-1]] = value
    return {key: _finished(node) for key, node in root.items()}


def is_plain(value: Any, most_bytes: int) -> bool:
    """Whether the tree can hold it, so that it comes back the same in any process."""
    if isinstance(value, Mapping) or not _has_only_own_types(value, 0) or _is_entered(value):
        return False
    try:
        return len(tree.describe(value, lambda *_: None)) <= most_bytes
    except (TypeError, ValueError):
        return False


class _Branch(dict[Any, Any]):
    """A dict or a list to be."""


def _finished(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    items = {key: _finished(item) for key, item in node.items()}
    if isinstance(next(iter(items)), str):
        return items
    return [items.get(at) for at in range(max(items) + 1)]  # an empty mapping leaves a gap


def _is_entered(node: Any) -> bool:
    return isinstance(node, list) and any(
        isinstance(item, Mapping) or is_tensor(item) or _is_entered(item) for item in node
    )


def _spells(path: Any, key: str) -> bool:
    """A planner of the user's may have renamed the key."""
    if not isinstance(path, tuple) or not 0 < len(path) < _DEEPEST:
        return False
    is_typed = all(type(part) is str or (type(part) is int and part >= 0) for part in path)
    return is_typed and type(path[0]) is str and key_of(path) == key


def _fit_one_tree(paths: Any) -> bool:
    """Each rank has a state of its own, so one's list may be another's dict or value."""
    kinds: dict[Path, type | None] = {}
    for path in paths:
        for depth, kind in enumerate([*map(type, path[1:]), None], 1):
            if kinds.setdefault(path[:depth], kind) is not kind:
                return False
    return True


def _has_only_own_types(value: Any, depth: int) -> bool:
    """A class of the user's comes back only where it is imported, but a pickle imports it."""
    kind = type(value)
    if kind in _OWN_VALUES or isinstance(value, np.generic):
        return True
    if kind in (list, tuple):
        items = value
    elif kind in (dict, OrderedDict, Counter):
        items = value.items()
    elif kind is argparse.Namespace:
        items = vars(value).items()
    else:
        return False
    return depth < _DEEPEST and all(_has_only_own_types(i, depth + 1) for i in items)
