"""Finding a part of a checkpoint's tree by its keys."""

from collections.abc import Iterator
from typing import Any

from gpuarr.checkpoint.classes import as_saved_key
from gpuarr.checkpoint.tree import show
from gpuarr.errors import some_of
from gpuarr.formats.tree_names import key_text
from gpuarr.formats.tree_spec import Path, children


def find(root: Any, name: Any, file: str) -> Any:
    """`name` is a key, a tuple or list of keys, or their text between slashes."""
    deepest: tuple[Path, Any] = (), root
    for path, node, rest in _walk(root, name, ()):
        if isinstance(rest, list | tuple) and not rest:
            return node
        if len(path) > len(deepest[0]):
            deepest = path, node
    raise KeyError(
        f"{file} has nothing named {name!r:.200}. {show(deepest[0])} has the keys: "
        f"{some_of(children(deepest[1]), 20)}."
    )


def _walk(node: Any, name: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    """Each place that the name's start may lead to, with its rest. A key may hold slashes."""
    yield path, node, name
    items, whole = children(node), as_saved_key(name)
    steps: list[tuple[Any, Any]] = [(key, ()) for key in items if key == whole]
    if isinstance(name, list | tuple) and name:
        first = as_saved_key(name[0])
        steps += [(key, list(name[1:])) for key in items if key == first]
    elif isinstance(name, str):
        for key in items:
            start = f"{key_text(key)}/"
            if f"{name}/".startswith(start):
                steps.append((key, name[len(start) :] or ()))
    for key, rest in steps:
        yield from _walk(items[key], rest, (*path, key))
