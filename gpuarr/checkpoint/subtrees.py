"""Finding a part of a checkpoint's tree by its keys."""

from collections.abc import Hashable
from typing import Any

from gpuarr.checkpoint.classes import as_saved_key
from gpuarr.checkpoint.tree import show
from gpuarr.errors import some_of
from gpuarr.formats.tree_names import key_text
from gpuarr.formats.tree_spec import Path, children


def find(root: Any, name: Any, file: str) -> Any:
    """`name` is a key, a tuple or list of keys, or their text between slashes."""
    path = _keys_to(root, name) or (tuple(name) if isinstance(name, list | tuple) else (name,))
    node = root
    for depth, key in enumerate(path):
        items = children(node)
        if not isinstance(key, Hashable) or as_saved_key(key) not in items:
            raise KeyError(
                f"{file} has nothing named {name!r:.200}. {show(path[:depth])} has the keys: "
                f"{some_of(items, 20)}."
            )
        node = items[as_saved_key(key)]
    return node


def _keys_to(node: Any, name: Any) -> Path:
    """For a key of `node`, or for text. If the text leads nowhere, its rest is the last key."""
    items = children(node)
    if any(key == as_saved_key(name) for key in items):
        return (name,)
    if not isinstance(name, str):
        return ()
    nearest: Path = ()
    for key, item in items.items():
        text = key_text(key)
        if name.removesuffix("/") == text:
            return (key,)
        if name.startswith(f"{text}/"):
            rest = name.removeprefix(f"{text}/")
            path = (key, *(_keys_to(item, rest) or (rest,)))
            if _leads_somewhere(node, path):
                return path
            nearest = nearest or path
    return nearest


def _leads_somewhere(node: Any, path: Path) -> bool:
    for key in path:
        if key not in children(node):
            return False
        node = children(node)[key]
    return True
