"""The nodes of a checkpoint's tree, and reading them from its JSON."""

import base64
import inspect
import json
import keyword
import struct
import sys
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NoReturn

import numpy as np

from gpuarr.errors import CorruptFileError
from gpuarr.formats.manifest import needs_upgrade
from gpuarr.layout import dtypes

VERSION = 2
MAX_DEPTH = 64
MAX_BYTES = 64 << 20

Path = tuple[Any, ...]  # keys, positions and fields, from the root

MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
PLAIN = (type(None), bool, int, float, str, bytes)
DOUBLE = struct.Struct(">d")

_VALUE_TYPES = {"enum": PLAIN, "path": str, "dtype": str, "device": str, "size": tuple}
_INSTANCE_KINDS = ("dataclass", "namespace", "pytree", "sparse")
_NOT_SAVED = (
    "this static field was not saved, since a checkpoint holds no code: load with out= a live "
    "state, or replace the field"
)


@dataclass(frozen=True)
class Leaf:
    """What an array was, beyond its values."""

    array: str  # its name in the file
    framework: str  # "numpy", "cupy", "torch" or "jax"
    gpu: bool = False
    order: tuple[int, ...] = ()  # its axes from the slowest in memory, if not in C order
    parameter: bool = False
    requires_grad: bool = False
    weak_type: bool = False
    key_impl: str = ""  # of a JAX random key
    pickled: bool = False  # it holds the bytes of a value that torch.distributed pickled


@dataclass(frozen=True, repr=False)
class Value:
    """An enum's member, a path, or torch's dtype, Size or device."""

    kind: str
    plain: Any  # what it comes back as without its class
    module: str
    qualname: str
    member: str = ""

    def __repr__(self) -> str:
        return self.member or str(self.plain)


@dataclass(frozen=True, eq=False)
class Instance:
    """A dataclass, a namespace, one of JAX's pytrees, or a sparse tensor."""

    kind: str
    module: str
    qualname: str
    items: dict[Any, Any]
    static: Any = None  # a pytree's auxiliary data, or a sparse tensor's layout


@dataclass(frozen=True, repr=False)
class Omitted:
    """Stands for a pytree's static data that could not be saved, and fails if it is used."""

    type_name: str

    def __repr__(self) -> str:
        return f"<a {self.type_name} that was not saved>"

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(_NOT_SAVED)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_SAVED)


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and isinstance(getattr(type(value), "_fields", None), tuple)


def children(node: Any) -> Mapping[Any, Any]:
    """By key, position or field. Only a container has any."""
    return node if isinstance(node, dict) else dict(_pairs(node))


def _pairs(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, list | tuple):
        return zip(getattr(node, "_fields", range(len(node))), node, strict=True)
    return node.items.items() if isinstance(node, Instance) else ()


def leaves_of(node: Any, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(node, Leaf):
        yield path, node
    for key, item in _pairs(node):
        if type(item) not in PLAIN:
            yield from leaves_of(item, (*path, key))


def map_leaves(node: Any, change: Callable[[Leaf, Path], Leaf], path: Path = ()) -> Any:
    if isinstance(node, Leaf):
        return change(node, path)
    items = {key: map_leaves(item, change, (*path, key)) for key, item in _pairs(node)}
    if isinstance(node, dict):
        return with_metadata(type(node)(items), node)
    if isinstance(node, tuple):
        return tuple.__new__(type(node), items.values())
    if isinstance(node, list):
        return list(items.values())
    return replace(node, items=items) if isinstance(node, Instance) else node


def with_metadata(target: Any, source: Any, convert: Callable[[Any], Any] = lambda x: x) -> Any:
    """PyTorch keeps its modules' versions in this attribute of a state dict."""
    if hasattr(source, "_metadata") and hasattr(target, "__dict__"):
        target._metadata = convert(source._metadata)
    return target


def parse(data: bytes, path: str) -> Any:
    """The tree, with its leaves still in the file at `path`."""
    try:
        document = json.loads(data.decode(errors="surrogatepass"))
        if document["version"] > VERSION:
            raise needs_upgrade(path, f"checkpoint version {document['version']}")
        return _parse(document["tree"], 0)
    except (LookupError, TypeError, ValueError, RecursionError, struct.error) as error:
        raise invalid(path, repr(error)) from error


def invalid(path: str, why: str) -> CorruptFileError:
    return CorruptFileError(
        f"{path} has an invalid description of its tree ({why:.200}). gpuarr.open can still read "
        "its arrays."
    )


def _parse(node: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise RecursionError
    if type(node) is list:
        return [_parse(item, depth + 1) for item in node]
    if type(node) is not dict:
        return node
    if "array" in node:
        leaf = Leaf(**{**node, "order": tuple(node.get("order", ()))})
        hash(leaf)
        if leaf.framework not in ("numpy", "cupy", "torch", "jax"):
            raise ValueError("an unknown framework")
        return leaf
    if "tuple" in node:
        return tuple(_parse(list(node["tuple"]), depth))
    if "namedtuple" in node:
        fields = tuple(field for field, _ in node["namedtuple"])
        items = _parse([item for _, item in node["namedtuple"]], depth)
        return tuple.__new__(_named_tuple(node["module"], node["class"], fields), items)
    if "bytes" in node:
        return base64.b64decode(node["bytes"], validate=True)
    if "int" in node:
        return int(node["int"], 16)
    if "float" in node:
        return DOUBLE.unpack(bytes.fromhex(node["float"]))[0]
    if "scalar" in node:
        bits = bytearray(base64.b64decode(node["scalar"], validate=True))
        return np.frombuffer(bits, dtypes.from_json(node["dtype"])).reshape(())[()]
    if "omitted" in node:
        return Omitted(str(node["omitted"]))
    if "kind" in node:
        return _parse_object(node, depth)
    (name,) = node.keys() & MAPPINGS.keys()
    mapping = _fill(MAPPINGS[name](), node[name], depth)
    if "metadata" in node and name != "dict":
        mapping._metadata = _only_values(node["metadata"], depth)
    return mapping


def _parse_object(node: dict[str, Any], depth: int) -> Value | Instance:
    kind, names = node["kind"], (str(node["module"]), str(node["class"]))
    if kind in _INSTANCE_KINDS:
        items = _fill({}, node["items"], depth)
        if kind == "sparse" and not all(isinstance(item, Leaf) for item in items.values()):
            raise ValueError("a sparse tensor that is not made of arrays")
        return Instance(kind, *names, items, _only_values(node.get("static"), depth))
    plain = _parse(node["value"], depth)
    if not isinstance(plain, _VALUE_TYPES[kind]):  # type: ignore[arg-type]
        raise ValueError(f"an impossible {kind}")
    return Value(kind, plain, *names, str(node.get("member", "")))


def _fill(mapping: Any, pairs: Any, depth: int) -> Any:
    for key, item in pairs:
        key = key if type(key) is str else _only_values(key, depth)
        mapping[key] = _parse(item, depth + 1)
    return mapping


def _only_values(node: Any, depth: int) -> Any:
    """Keys and static data get hashed or looked into, which would run an object's methods."""
    parsed = _parse(node, depth + 1) if type(node) in (list, dict) else node
    if type(parsed) not in PLAIN and _holds_objects(parsed):
        raise ValueError("an array or an object where none can be")
    return parsed


def _holds_objects(node: Any) -> bool:
    return isinstance(node, Leaf | Instance) or any(_holds_objects(x) for _, x in _pairs(node))


def imported_class(module: str, qualname: str) -> Any:
    """None unless this process has it. Nothing is imported or called to find out."""
    found: Any = sys.modules.get(module)
    for part in str(qualname).split("."):
        found = inspect.getattr_static(found, part, None)
    return found if issubclass(type(found), type) else None


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    found = imported_class(module, name)
    is_tuple = found is not None and issubclass(found, tuple)
    if is_tuple and inspect.getattr_static(found, "_fields", None) == fields:
        return found
    return _look_alike(module, name, fields)


@cache
def _look_alike(module: str, name: str, fields: tuple[str, ...]) -> Any:
    short = str(name).rpartition(".")[2]
    short = short if short.isidentifier() and not keyword.iskeyword(short) else "NamedTuple"
    kind = namedtuple(short, fields, rename=True, module=module)  # type: ignore[misc]
    kind.__qualname__ = name  # so that saving it again still names the real one
    return kind
