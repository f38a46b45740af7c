"""Describing a state as JSON, with a `Leaf` in place of each array."""

import base64
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuarr.checkpoint import classes
from gpuarr.errors import naming
from gpuarr.formats.tree_spec import (
    DOUBLE,
    MAPPINGS,
    MAX_BYTES,
    MAX_DEPTH,
    PLAIN,
    VERSION,
    Instance,
    Leaf,
    Omitted,
    Path,
    Value,
    is_named_tuple,
)
from gpuarr.layout import dtypes

MAX_VALUES = 4_000_000

Take = Callable[[Any, Path], Leaf | Value | None]

_TOO_LARGE = "hold long lists, text and bytes in arrays"


def show(path: Path, root: str = "state") -> str:
    return root + "".join(f"[{key!r:.80}]" for key in path)


def describe(
    state: Any, take: Take, may_omit: Callable[[Any], bool] = lambda value: False
) -> bytes:
    """`take` gets whatever is not plain, and gives None unless it is an array.

    `may_omit` gets what no checkpoint can hold. The state may also be a tree that was parsed.
    """
    describer = _Describer(take, may_omit)
    root = describer.node(state, ())
    document = {"version": describer.version, "tree": root}
    # With escapes, two lone surrogates would come back as one character.
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"), check_circular=False)
    if len(data := text.encode(errors="surrogatepass")) > MAX_BYTES:
        raise ValueError(f"the state's plain values take over 64 MiB as JSON: {_TOO_LARGE}")
    return data


class _Describer:
    def __init__(self, take: Take, may_omit: Callable[[Any], bool]) -> None:
        self._take, self._may_omit = take, may_omit
        self._values = self._bytes = 0
        self.version = 1  # the earliest that has every node so far

    def node(self, value: Any, path: Path, within: str = "") -> Any:
        """`within` names a part that cannot hold arrays or objects."""
        kind = type(value)
        self._values += 1
        self._bytes += len(value) if kind in (str, bytes) else 0
        if self._values > MAX_VALUES or self._bytes > MAX_BYTES:
            raise ValueError(
                f"{show(path)} takes the state over {MAX_VALUES:,} values, or 64 MiB of plain "
                f"ones: {_TOO_LARGE}"
            )
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"{show(path[:4])} contains itself, or is nested over {MAX_DEPTH} deep: flatten it"
            )
        if kind in PLAIN:
            return _plain(value)
        if kind in (list, tuple):
            items = [self.node(item, (*path, at), within) for at, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind in MAPPINGS.values():
            return self._mapping(value, path, within)
        if is_named_tuple(value):
            _refuse_attributes(value, path)
            fields = zip(kind._fields, value, strict=True)
            named = [[field, self.node(item, (*path, field), within)] for field, item in fields]
            return {"namedtuple": named, "module": kind.__module__, "class": kind.__qualname__}
        if isinstance(value, np.generic):
            with naming(lambda: show(path)):
                return _scalar(value)
        if kind in (Value, Instance, Omitted):
            return self._object(value, path, within)
        leaf = None if within else self._take(value, path)
        if isinstance(leaf, Leaf):
            self.version = VERSION if leaf.pickled else self.version
            return {name: fact for name, fact in vars(leaf).items() if fact}
        with naming(lambda: show(path)):
            found = leaf or classes.take_apart(value)
        if isinstance(found, Value) or (found is not None and not within):
            return self._object(found, path, within)
        if not within and self._may_omit(value):
            return self._object(Omitted(kind.__name__), path, within)
        raise TypeError(
            f"{within}{show(path)} is of type {kind.__name__}, which a checkpoint cannot hold"
            f"{' there' if within else ''}: {_way_out(value)}"
        )

    def _object(self, found: Value | Instance | Omitted, path: Path, within: str) -> Any:
        self.version = VERSION
        if isinstance(found, Omitted):
            return {"omitted": found.type_name}
        node: dict[str, Any] = {"kind": found.kind, "module": found.module, "class": found.qualname}
        if isinstance(found, Value):
            node["value"] = self.node(found.plain, path)
            return node | {"member": found.member} if found.member else node
        node["items"] = self._pairs(found.items, path, within)
        if found.static is not None:
            node["static"] = self.node(found.static, (*path, "static"), "the static data ")
        return node

    def _pairs(self, items: Mapping[Any, Any], path: Path, within: str) -> list[Any]:
        pairs = []
        for key, item in items.items():
            place = (*path, classes.as_saved_key(key))
            pairs.append([self.node(key, place, "the key of "), self.node(item, place, within)])
        return pairs

    def _mapping(self, value: Any, path: Path, within: str) -> Any:
        _refuse_attributes(value, path, "_metadata")
        node: dict[str, Any] = {type(value).__name__: self._pairs(value, path, within)}
        if hasattr(value, "_metadata"):
            node["metadata"] = self.node(value._metadata, (*path, "_metadata"), "the attribute ")
        return node


def _plain(value: Any) -> Any:
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if type(value) is int and value.bit_length() > 63:
        return {"int": hex(value)}  # Python refuses long decimal text
    if type(value) is float and not math.isfinite(value):
        return {"float": DOUBLE.pack(value).hex()}
    return value


def _scalar(value: np.generic) -> Any:
    array = np.array(value)
    dtypes.check_storable(array.dtype)
    if isinstance(value, str | bytes) and len(array.item()) != len(value):
        raise ValueError("NumPy would drop the NULs at its end: give a str or bytes")
    bits = array.view(dtypes.bits_dtype(array.dtype)).tobytes()
    return {"scalar": base64.b64encode(bits).decode(), "dtype": dtypes.to_json(array.dtype)}


def _refuse_attributes(value: Any, path: Path, *kept: str) -> None:
    for name in getattr(value, "__dict__", ()):
        if name not in kept:
            raise TypeError(
                f"{show(path)} has the attribute {name!r}, which would be lost: make it an item"
            )


def _way_out(value: Any) -> str:
    if callable(getattr(type(value), "state_dict", None)):
        return "give its state_dict()"
    if isinstance(value, np.random.Generator):
        return "give its bit_generator.state"
    if type(value).__module__.startswith("omegaconf."):
        return "give OmegaConf.to_container(x, resolve=True)"
    if isinstance(value, Mapping):
        return "give dict(x)"
    return (
        "use dicts, lists, tuples, dataclasses, None, booleans, integers, floats, strings, bytes, "
        "and arrays of NumPy, CuPy, PyTorch or JAX"
    )
