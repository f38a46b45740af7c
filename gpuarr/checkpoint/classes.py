"""Objects that are data: taking them apart, and building them again in a class that is imported."""

import contextlib
import dataclasses
import enum
import inspect
import pathlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from gpuarr.checkpoint import pytrees, sparse_tensors
from gpuarr.devices import intake, sparse_matrices
from gpuarr.formats.tree_spec import (
    MAPPINGS,
    MAX_DEPTH,
    PLAIN,
    Instance,
    Omitted,
    Value,
    imported_class,
    is_named_tuple,
)

_PATHS = {
    kind.__name__: kind
    for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
}


def take_apart(value: Any) -> Value | Instance | None:
    """Static data that no checkpoint can hold, such as a function, comes as `Omitted`."""
    found = _take_apart(value)
    if isinstance(found, Instance) and found.kind == "pytree":
        return replace(found, static=_or_omitted(found.static, objects=False))
    if isinstance(found, Instance) and found.kind == "dataclass":
        static = {name: _or_omitted(found.items[name]) for name in found.static or ()}
        return replace(found, items=found.items | static, static=None)
    return found


def as_saved_key(key: Any) -> Any:
    """Equal to what a parsed tree has for this key."""
    if type(key) in PLAIN:
        return key
    if type(key) is tuple or is_named_tuple(key):
        return tuple(map(as_saved_key, key))
    return _as_value(key) or key


def is_plain(value: Any, exact: bool = False, objects: bool = True, depth: int = 0) -> bool:
    """Whether it holds no array, and nothing else that would be lost if it were replaced.

    With `exact`, a subclass of a plain type does not count, since it could not be saved.
    """
    if type(value) in PLAIN or isinstance(value, np.generic) or _as_value(value):
        return True
    is_container = type(value) in (list, tuple, *MAPPINGS.values()) or is_named_tuple(value)
    if is_container or (not exact and isinstance(value, dict | list | tuple)):
        parts = value.values() if isinstance(value, dict) else value
        if exact and isinstance(value, dict):
            parts = [*value, *parts]
    else:
        found = _take_apart(value) if objects else None
        if not isinstance(found, Instance):
            return not exact and isinstance(value, PLAIN)
        parts = [*found.items.values(), found.static]
    return depth <= MAX_DEPTH and all(is_plain(part, exact, objects, depth + 1) for part in parts)


def _or_omitted(value: Any, objects: bool = True) -> Any:
    if isinstance(value, Omitted) or is_plain(value, exact=True, objects=objects):
        return value
    return Omitted(type(value).__name__)


def _take_apart(value: Any) -> Value | Instance | None:
    """A dataclass has the names of its static fields as `static`."""
    kind = type(value)
    if intake.is_a(value, "torch.Tensor"):
        return sparse_tensors.take_apart(value) if sparse_matrices.is_sparse(value) else None
    found = _as_value(value)
    if found is not None:
        return found
    node = pytrees.take_apart(value)
    if _holds_only_attributes(kind):
        attributes = _attributes(value)
        form = "dataclass" if dataclasses.is_dataclass(kind) else "namespace"
        if node is None:
            return Instance(form, kind.__module__, kind.__qualname__, attributes)
        if form == "dataclass" and all(
            key in attributes and attributes[key] is item for key, item in node.items.items()
        ):
            static = [name for name in attributes if name not in node.items]
            return replace(node, kind=form, items=attributes, static=static)
    return node


def _as_value(value: Any) -> Value | None:
    kind = type(value)
    names = kind.__module__, kind.__qualname__
    if isinstance(value, enum.Enum):
        plain = value.value if type(value.value) in PLAIN else value.name
        return Value("enum", plain, *names, value.name or "")
    if kind in _PATHS.values():
        return Value("path", str(value), "pathlib", kind.__name__)
    if names == ("torch", "Size"):
        return Value("size", tuple(value), *names)
    if names in (("torch", "dtype"), ("torch", "device")):
        return Value(kind.__name__, str(value).removeprefix("torch."), *names)
    return None


def _holds_only_attributes(kind: Any) -> bool:
    """So that one can be made with none of its own code running, now or when it is dropped."""
    if kind is SimpleNamespace:
        return True
    if kind.__module__.startswith("gpuarr."):  # these stand for something else, as a Leaf does
        return False
    namespace = getattr(sys.modules.get("argparse"), "Namespace", ())
    if not (dataclasses.is_dataclass(kind) or issubclass(kind, namespace)):
        return False
    return kind.__new__ is object.__new__ and not hasattr(kind, "__del__")


def _attributes(value: Any) -> dict[str, Any]:
    """Its fields, and whatever else it has been given, but for what it computes on demand."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    found = {f.name: getattr(value, f.name) for f in fields if hasattr(value, f.name)}
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    for name, item in ((in_dict or {}) | in_slots).items():
        if name != "__orig_class__" and not _is_cached(type(value), name):
            found[name] = item
    return found


def _is_cached(kind: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(kind, name, None), cached_property)


def build_value(saved: Value, live: Any = None) -> Any:
    """`live` is what `out=` has in its place."""
    if saved.kind == "enum":
        return _member(saved, live)
    if saved.kind == "path":
        return _PATHS.get(saved.qualname, str)(saved.plain)
    torch = sys.modules.get("torch")
    if torch is None:
        return saved.plain
    if saved.kind == "dtype":
        found = vars(torch).get(saved.plain)  # getattr would import a submodule of that name
        return found if isinstance(found, torch.dtype) else saved.plain
    with contextlib.suppress(RuntimeError, TypeError):  # as for a plugin's kind of device
        return (torch.Size if saved.kind == "size" else torch.device)(saved.plain)
    return saved.plain


def _member(saved: Value, live: Any) -> Any:
    """By name first, since auto() numbers members anew when one is added."""
    own = imported_class(saved.module, saved.qualname)
    is_alike = type(live).__name__ == saved.qualname.rpartition(".")[2]
    for kind in (type(live), own) if is_alike or own is None else (own,):
        if kind is None or not issubclass(kind, enum.Enum):
            continue
        if saved.member in kind.__members__:
            return kind[saved.member]
        if issubclass(kind, enum.Flag):
            with contextlib.suppress(KeyError):
                return kind(sum(kind[name].value for name in saved.member.split("|")))
            with contextlib.suppress(TypeError, ValueError):
                return kind(saved.plain)
    return saved.plain


def build(saved: Instance, items: dict[Any, Any], static: Any, live: Any = None) -> Any:
    """In the class of `live` or its own, and where that cannot take these items, as a dict."""
    if saved.kind == "sparse":
        return sparse_tensors.build(items, static)
    kind = imported_class(saved.module, saved.qualname) if live is None else type(live)
    built = None
    if kind is not None and saved.kind == "pytree":
        built = None if isinstance(static, Omitted) else pytrees.build(kind, items, static)
    elif kind is not None and _holds_only_attributes(kind):
        built = _new(kind, items, live)
    return without_omitted(items) if built is None else built


def without_omitted(items: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: item for key, item in items.items() if not isinstance(item, Omitted)}


def _new(kind: Any, items: dict[Any, Any], live: Any) -> Any:
    """Not by calling the class, whose `__post_init__` would change the values a second time."""
    items = dict(items)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name in items:
            continue
        # The class has gained this field since.
        if field.default is not dataclasses.MISSING:
            items[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            items[field.name] = field.default_factory()
        elif live is not None and hasattr(live, field.name):
            items[field.name] = getattr(live, field.name)
        elif field.init:
            return None
    if not kind.__dictoffset__ and not all(_slot(kind, name) for name in items):
        return None
    return _set(kind.__new__(kind), items)


def update(live: Any, own: Instance, items: dict[Any, Any]) -> Any:
    """`live` with these items: itself, unless it is a pytree. `own` is what it was before."""
    if own.kind == "sparse":
        sparse_tensors.check(items, own.static)
        return live
    if own.kind == "pytree":
        return pytrees.with_children(live, [items[key] for key in own.items])
    for name in [name for name in getattr(live, "__dict__", ()) if _is_cached(type(live), name)]:
        del vars(live)[name]
    return _set(live, items)


def can_change(value: Any) -> bool:
    """Whether all that it holds is in a `__dict__` that may be changed."""
    kind = type(value)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_open = _holds_only_attributes(kind) and hasattr(value, "__dict__") and not has_slots
    return is_open and not is_frozen(value)


def is_frozen(value: Any) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return options is not None and options.frozen


def _set(value: Any, items: dict[Any, Any]) -> Any:
    """Past `__setattr__` and properties, which a file must not be able to call."""
    for name, item in items.items():
        slot = _slot(type(value), name)
        if slot is None:
            vars(value)[name] = item
        else:
            slot.__set__(value, item)
    return value


def _slot(kind: type, name: Any) -> Any:
    found = (vars(base).get(name) for base in kind.__mro__ if "__slots__" in vars(base))
    return next((each for each in found if isinstance(each, MemberDescriptorType)), None)
