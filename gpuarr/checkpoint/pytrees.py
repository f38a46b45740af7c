"""Classes that are registered with JAX, one level at a time."""

import sys
from typing import Any

from gpuarr.formats.tree_spec import Instance, is_named_tuple


def take_apart(value: Any) -> Instance | None:
    kind = type(value)
    # Python's own containers must not be saved differently because JAX is imported.
    if kind.__module__ in ("builtins", "collections") or is_named_tuple(value):
        return None
    tree_util = sys.modules.get("jax.tree_util")
    if tree_util is None or tree_util.all_leaves([value]):
        return None
    pairs, structure = _flatten(value)
    items = {_key(step): child for (step,), child in pairs}
    if len(items) < len(pairs):
        items = {at: child for at, (_, child) in enumerate(pairs)}
    return Instance("pytree", kind.__module__, kind.__qualname__, items, structure.node_data()[1])


def build(kind: type, items: dict[Any, Any], static: Any) -> Any:
    """None for a class that is not registered, or no longer has these children in this order."""
    # JAX's public way to make a node trusts its static data to fit, and can crash otherwise.
    entry = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {}).get(kind)
    # JAX's internal ones, and Partial, stand for calls, and call their children's methods.
    if entry is None or kind.__module__.startswith(("jax._src.", "jax.tree_util")):
        return None
    try:
        value = entry.from_iter(static, tuple(items.values()))
        found = take_apart(value)
    except Exception:  # a class that has changed can fail in any way
        return None
    return value if found is not None and list(found.items) == list(items) else None


def with_children(value: Any, children: list[Any]) -> Any:
    return _flatten(value)[1].unflatten(children)


def _flatten(value: Any) -> Any:
    tree_util = sys.modules["jax.tree_util"]
    return tree_util.tree_flatten_with_path(value, lambda part: part is not value)


def _key(step: Any) -> Any:
    for name in ("key", "name", "idx"):
        if hasattr(step, name):
            return getattr(step, name)
    return step if type(step) is int else str(step)
