"""The self-description that every gpuarr file carries: JSON under a checksum."""

import contextlib
import json
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuarr import _native
from gpuarr.engines.spec import ArraySpec, Compression, shared
from gpuarr.errors import CorruptFileError, UnsupportedError
from gpuarr.formats import limits
from gpuarr.formats.arrays import Attrs, as_attrs, dtype_to_keep
from gpuarr.formats.group_attrs import split_attrs
from gpuarr.formats.labels import Dims, Labels, Scales
from gpuarr.formats.sharded_spec import ShardedSpec
from gpuarr.formats.sparse_spec import PARTS, SparseSpec, sparse_parts
from gpuarr.layout import dtypes
from gpuarr.layout.grid import MAX_CHUNK_BYTES, MAX_RANK, Shape, lead_axis, with_extent

FORMAT_VERSION = 1
RESERVED_PREFIX = "__gpuarr"
MANIFEST_NAME = "__gpuarr__"
# On every HDF5 dataset: the true dtype's name, and a second sign that the file is gpuarr's.
DTYPE_ATTRIBUTE = "__gpuarr_dtype__"
LONE_NAME = "data"
TREE_NAME = "__gpuarr_tree__"  # the array that describes a checkpoint
MAX_ATTRS_BYTES = 1 << 20
MAX_NAME_BYTES = 1024
ROW_KINDS = ("array", "bytes", "str")
KNOWN_FEATURES = frozenset({"editions", "labels", "abs_error", "ranks"})

# What json and np.dtype raise, and taking a value of the wrong type apart.
_INVALID = (LookupError, TypeError, ValueError, OverflowError, SyntaxError, RecursionError)
_WIDENED = "blosc2-widened"  # a name of its own, so that an earlier release asks for an upgrade
_OPENING = b'{"crc32c":"%08x","manifest":'
_OPENING_BYTES = len(_OPENING % 0)

to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Manifest:
    arrays: tuple[ArraySpec, ...]  # with each ragged array as its two `ragged_parts`
    lone: bool  # one array, rather than a mapping
    attrs: dict[str, Any]  # an `Attrs`, if any has a dtype
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))
    edition: int = 0  # how many commits have edited it
    ragged: dict[str, str] = field(default_factory=dict)  # names, and their `ROW_KINDS`
    sharded: tuple[ShardedSpec, ...] = ()  # arrays whose data lies in other files
    sparse: dict[str, SparseSpec] = field(default_factory=dict)  # their parts are in `arrays`
    labels: Mapping[str, Labels] = field(default_factory=dict)  # of the arrays that have any
    scales: Scales = field(default_factory=dict)  # what the HDF5 file shows of their dims
    xarray: Mapping[str, Any] = field(default_factory=dict)  # as in `Labels`, for the whole file

    def encode(self, entries: str | None = None) -> bytes:
        """`entries` is the JSON for its arrays, between the brackets, if that is at hand."""
        if entries is None:
            listed = nest([spec_to_json(spec) for spec in self.arrays], self)
            entries = to_json(listed + [spec.to_json() for spec in self.sharded])[1:-1]
        features = {
            "editions": self.edition,
            "labels": self.has_labels,
            "abs_error": '"abs_error":' in entries,
            "ranks": self.has_ranks,
        }
        document = {
            "format": FORMAT_VERSION,
            "requires": [feature for feature, is_used in features.items() if is_used],
            **({"edition": self.edition} if self.edition else {}),
            "uuid": self.uuid,
            "form": "array" if self.lone else "mapping",
            "arrays": [],
            **as_attrs(self.attrs).to_json(),
        }
        if self.labels or self.scales or self.xarray:
            labels = {name: each.to_json() for name, each in self.labels.items()}
            optional = {"labels": labels, "scales": self.scales, "xarray": self.xarray}
            document |= {key: value for key, value in optional.items() if value}
        body = to_json(document).replace('"arrays":[]', f'"arrays":[{entries}]', 1).encode()
        return _OPENING % _native.crc32c(body) + body + b"}"

    @classmethod
    def decode(cls, text: bytes, path: str) -> "Manifest":
        text = text.rstrip(b" ")
        body = text[_OPENING_BYTES:-1]
        if text != _OPENING % _native.crc32c(body) + body + b"}":
            raise damaged_metadata(path, "its manifest does not match its checksum")
        with parsing(path):
            document = json.loads(body)
            if document["format"] > FORMAT_VERSION:
                raise needs_upgrade(path, f"format version {document['format']}")
            if unknown := sorted(set(document["requires"]) - KNOWN_FEATURES):
                raise needs_upgrade(path, f"the feature {unknown[0]!r}")
            entries, ragged, sparse = _flatten(document["arrays"], path)
            arrays = tuple(_parse_specs((e for e in entries if e["kind"] != "sharded"), path))
            sharded = tuple(ShardedSpec.from_json(e) for e in entries if e["kind"] == "sharded")
            lone, attrs = document["form"] == "array", Attrs.from_json(document)
            names = {entry.name for entry in arrays} | {entry.name for entry in sharded}
            if (lone and len(document["arrays"]) != 1) or len(names) != len(entries):
                raise ValueError("it lists too many or too few arrays")
            for spec in sharded:
                limits.check_array(path, spec.name, spec.shape, spec.dtype.itemsize)
            identity = document["uuid"], document.get("edition", 0)
            if type(identity[1]) is not int or not 0 <= identity[1] < 1 << 24:
                raise ValueError("its edition is impossible")
            return cls(arrays, lone, attrs, *identity, ragged, sharded, sparse)._labelled(document)

    def _labelled(self, document: dict[str, Any]) -> "Manifest":
        entries, listed = dict(document.get("labels", {})), dict(document.get("scales", {}))
        labels = {name: Labels.from_json(entry) for name, entry in entries.items()}
        scales = {path: [(name, axis) for name, axis in users] for path, users in listed.items()}
        shapes = self.shapes if labels or scales else {}
        for name, each in labels.items():
            check_dims(each.dims, len(shapes[name]), name)
        for users in scales.values():
            if not all(axis in range(len(shapes[name])) for name, axis in users):
                raise ValueError("its dimension scales are impossible")
        return replace(self, labels=labels, scales=scales, xarray=dict(document.get("xarray", {})))

    @property
    def bare_scales(self) -> set[str]:
        """The datasets that only stand for a dimension."""
        return self.scales.keys() - self.names if self.scales else set()

    @property
    def has_labels(self) -> bool:
        return bool(self.labels or self.xarray)

    @property
    def attr_groups(self) -> list[str]:
        """The HDF5 groups that show their own attributes, which are "g/units" in `attrs`."""
        return list(self.xarray.get("attr_groups", ()))

    def with_attr_groups(self, groups: Iterable[str]) -> "Manifest":
        """Only those of them that have any attribute."""
        xarray = {key: note for key, note in self.xarray.items() if key != "attr_groups"}
        owned = split_attrs(as_attrs(self.attrs), groups)
        kept = sorted(group for group in owned if group and owned[group])
        return replace(self, xarray={**xarray, "attr_groups": kept} if kept else xarray)

    @property
    def has_ranks(self) -> bool:
        return bool(self.sharded) and any(spec.ranks is not None for spec in self.sharded)

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of its arrays, as users know them."""
        specs: Iterable[ArraySpec | ShardedSpec] = (*self.arrays, *self.sharded)
        shapes = {spec.name: spec.shape for spec in specs}
        for name in self.ragged:
            _, offsets = map(shapes.pop, ragged_parts(name))
            shapes[name] = (max(0, offsets[0] - 1),)
        for name, sparse in self.sparse.items():
            for part in sparse_parts(name):
                del shapes[part]
            shapes[name] = sparse.shape
        return shapes

    @property
    def names(self) -> set[str]:
        """Of its datasets."""
        return {spec.name for spec in self.arrays} | {spec.name for spec in self.sharded}

    def with_checksums(self, checksums: Mapping[str, int]) -> "Manifest":
        arrays = (
            spec.copy(spec.name, spec.salt, checksums[spec.name])
            if spec.name in checksums
            else spec
            for spec in self.arrays
        )
        return replace(self, arrays=tuple(arrays))


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    try:
        yield
    except _INVALID as error:
        raise damaged_metadata(path, f"its manifest is invalid ({error!r})") from error


def _parse_specs(entries: Iterable[dict[str, Any]], path: str) -> Iterator[ArraySpec]:
    """Arrays that differ only in name, salt and checksum are checked once."""
    known: dict[str, ArraySpec] = {}
    for entry in entries:
        name, salt, checksum = entry.pop("name"), entry.pop("salt"), entry.pop("checksum", None)
        if (key := repr(entry)) not in known or not _is_identity(name, salt):
            known[key] = spec_from_json({**entry, "name": name, "salt": salt}, path)
        yield known[key].copy(name, salt, checksum)


def _is_identity(name: Any, salt: Any) -> bool:
    return isinstance(name, str) and type(salt) is int and 0 <= salt < 1 << 32


def ragged_parts(name: str) -> tuple[str, str]:
    """The names of the dense arrays that hold a ragged one."""
    return f"{name}/values", f"{name}/offsets"


def same_attrs(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Unlike ==, it tells 1 from 1.0, and takes NaN for itself."""
    texts = {json.dumps(as_attrs(attrs).to_json(), default=repr) for attrs in (first, second)}
    return len(texts) == 1


def nest(entries: list[dict[str, Any]], manifest: Manifest) -> list[dict[str, Any]]:
    nested: dict[str, dict[str, Any]] = {}
    for entry in entries:
        name, _, part = entry["name"].rpartition("/")
        if name in manifest.ragged:
            whole = {"name": name, "kind": "ragged", "rows": manifest.ragged[name]}
            nested.setdefault(name, whole)[part] = entry
        elif name in manifest.sparse:
            nested.setdefault(name, {"name": name, **manifest.sparse[name].to_json()})[part] = entry
        else:
            nested[entry["name"]] = entry
    return list(nested.values())


def _flatten(nested: Any, path: str) -> tuple[list[Any], dict[str, str], dict[str, SparseSpec]]:
    entries, ragged, sparse = [], {}, {}
    for entry in nested:
        if entry["kind"] == "sparse":
            facts = entry["form"], entry["shape"], entry["matrix"], entry.get("coo")
            sparse[entry["name"]] = SparseSpec.parse(*facts)
            entries += (parts := [entry[part] for part in PARTS])
            if [part["name"] for part in parts] != sparse_parts(entry["name"]):
                raise ValueError(f"the layout of {entry['name']!r} is impossible")
            continue
        if entry["kind"] != "ragged":
            entries.append(entry)
            continue
        name, rows, values, offsets = (entry[key] for key in ("name", "rows", "values", "offsets"))
        if rows not in ROW_KINDS:
            raise needs_upgrade(path, f"ragged rows of the kind {rows!r}")
        if not (
            isinstance(name, str)
            and (values["name"], offsets["name"]) == ragged_parts(name)
            and (offsets["dtype"], len(offsets["shape"])) == ("<i8", 1)
            and offsets["shape"][0] > 0
            and values["shape"]
            and (rows == "array" or (values["dtype"], len(values["shape"])) == ("|u1", 1))
        ):
            raise ValueError(f"the layout of {name!r} is impossible")
        entries += [values, offsets]
        ragged[name] = rows
    return entries, ragged, sparse


def damaged_metadata(path: str, what: str) -> CorruptFileError:
    return CorruptFileError(
        f"{path} is damaged: {what}. Restore it from a copy. If another program changed the "
        "file on purpose, read it with verify=False."
    )


def needs_upgrade(path: str, what: str) -> UnsupportedError:
    return UnsupportedError(f"{path} uses {what}, from a newer gpuarr: upgrade gpuarr to read it")


def spec_to_json(spec: ArraySpec) -> dict[str, Any]:
    entry = {"name": spec.name, **_layout_to_json(spec), "salt": spec.salt}
    return entry if spec.checksum is None else {**entry, "checksum": spec.checksum}


@shared
def _layout_to_json(spec: ArraySpec) -> dict[str, Any]:
    entry = {
        "kind": "dense",
        "dtype": dtypes.to_json(spec.dtype),
        "shape": spec.shape,
        "encoding": _WIDENED if spec.is_widened else spec.encoding,
        "chunks": spec.declared_chunks,
        "blocks": spec.blocks,
        **vars(spec.compression),
    }
    return {key: value for key, value in entry.items() if value is not None}


def spec_from_json(entry: dict[str, Any], path: str) -> ArraySpec:
    if entry["kind"] != "dense":
        raise needs_upgrade(path, f"arrays of the kind {entry['kind']!r}")
    is_widened = entry["encoding"] == _WIDENED
    encoding = "blosc2" if is_widened else entry["encoding"]
    if encoding not in ("blosc2", "deflate", "scalar"):
        raise needs_upgrade(path, f"the encoding {encoding!r}")
    shape, chunks, blocks = (tuple(entry[key]) for key in ("shape", "chunks", "blocks"))
    dtype, axis = dtypes.from_json(entry["dtype"]), lead_axis(blocks)
    if not (
        _is_identity(entry["name"], entry["salt"])
        and all(type(extent) is int and extent >= 0 for extent in shape)
        and all(type(extent) is int and extent > 0 for extent in chunks + blocks)
        and len(chunks) == len(blocks) == max(1, len(shape)) <= MAX_RANK
        and blocks[axis] <= chunks[axis]
        and blocks[axis + 1 :] == chunks[axis + 1 :]
        and 0 < math.prod(chunks) * dtype.itemsize <= MAX_CHUNK_BYTES
        and dtype.subdtype is None
        and not (shape and encoding == "scalar")
    ):
        raise ValueError(f"the layout of {entry['name']!r} is impossible")
    options = map(entry.get, ("level", "keep_bits", "abs_error"))
    compression = Compression.parse(entry["codec"], *options)
    name = entry["name"]
    limits.check_array(path, name, shape, dtype.itemsize)
    spec = ArraySpec(name, dtype, shape, encoding, chunks, blocks, compression, entry["salt"])
    if is_widened:
        spec = replace(spec, chunks=with_extent(chunks, axis, shape[axis]), is_widened=True)
        if not axis or spec.declared_chunks != chunks:
            raise ValueError(f"the chunks of {name!r} are impossible")
    if encoding == "blosc2":
        _ = spec.layout  # which refuses blocks that the native reader cannot hold
    return spec


def _check_name(name: Any, what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {name!r}")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{what} must be valid Unicode, not {name!r}") from None
    if not 0 < size <= MAX_NAME_BYTES or "\0" in name:
        raise ValueError(f"{what} needs 1 to {MAX_NAME_BYTES} bytes and no NUL, not {name!r:.80}")
    if name.startswith(RESERVED_PREFIX):
        raise ValueError(f"{what} cannot start with {RESERVED_PREFIX!r}: rename {name!r}")
    return name


def check_array_names(names: Iterable[Any]) -> None:
    """A slash in a name makes an HDF5 group, so names must also be distinct as paths."""
    names = {_check_name(name, "an array's name") for name in names}
    for name in names:
        parts = name.split("/")
        if "" in parts or "." in parts:
            raise ValueError(f"{name!r} has an empty or '.' part between its slashes: rename it")
        for depth in range(1, len(parts)):
            if (group := "/".join(parts[:depth])) in names:
                raise ValueError(f"{group!r} cannot be an array and also hold {name!r}: rename one")


def check_dims(dims: Any, rank: int, name: str) -> Dims | None:
    """Of the array `name`. A string is the name of its only axis."""
    if dims is None:
        return None
    if isinstance(dims, str):
        dims = (dims,)
    if isinstance(dims, Mapping | Set) or not isinstance(dims, Iterable):
        raise TypeError(f'the dims of {name!r} must be names, such as ("y", "x"), not {dims!r:.60}')
    dims = tuple(map(_check_dim, dims))
    if len(dims) != rank:
        raise ValueError(
            f"{name!r} has {rank} {'axis' if rank == 1 else 'axes'}, but its dims are {dims}: give "
            "a name, or None, for each"
        )
    return dims if any(dims) else None


def _check_dim(dim: Any) -> str | None:
    if dim is None or (isinstance(dim, str) and not dim):
        return None
    return str(_check_name(dim, "an axis's name"))


def check_attrs(attrs: Any) -> Attrs:
    """The attributes as they will read back."""
    if attrs is None or (isinstance(attrs, dict) and not attrs):
        return Attrs()
    if not isinstance(attrs, Mapping):
        raise TypeError(f"attrs must map names to JSON values, not be a {type(attrs).__name__}")
    for name in attrs:
        _check_name(name, "an attribute's name")
    try:
        attrs = attrs.typed() if isinstance(attrs, Attrs) else attrs
        plain = Attrs({name: _json_value(value, name) for name, value in attrs.items()})
        size = len(to_json(plain))
    except RecursionError:
        raise ValueError("attrs contains itself, or is nested too deeply: flatten it") from None
    if size > MAX_ATTRS_BYTES:
        raise ValueError(
            f"attrs take {size:,} bytes as JSON, over the limit of 1 MiB: "
            "store large values as arrays, in a mapping"
        )
    dtypes = {name: dtype_to_keep(value) for name, value in attrs.items()}
    plain.dtypes = {name: dtype for name, dtype in dtypes.items() if dtype}
    return plain


def _json_value(value: Any, name: str, depth: int = 0) -> Any:
    if depth > 64:
        raise RecursionError
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind == "S":
        value = np.char.decode(np.asarray(value), "utf-8", "surrogateescape")
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufUTO":
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_json_value(item, name, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _json_value(item, name, depth + 1) for key, item in value.items()}
    raise TypeError(
        f"attrs[{name!r}] holds {value!r:.60}, which is not JSON: use numbers, strings, booleans, "
        "None, lists, and dicts with string keys"
    )
