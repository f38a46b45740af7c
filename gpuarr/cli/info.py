"""`gpuarr info`."""

import argparse
import contextlib
import itertools
import json
from typing import Any

from gpuarr.cli import options
from gpuarr.cli.text import say, say_json, say_table
from gpuarr.errors import GpuarrError
from gpuarr.kinds.foreign_sparse import with_sparse_groups
from gpuarr.kinds.opening import OpenFile, labels_of, open_stored
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.layout.sizes import format_bytes, format_ratio
from gpuarr.packing.partial import pack_state

_LONGEST_VALUE = 200


def add_parser(commands: Any) -> argparse.ArgumentParser:
    summary = "list a file's arrays and attributes"
    parser = commands.add_parser("info", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("file", metavar="FILE", help="HDF5, .b2nd, .npy, .npz or safetensors")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    options.add_storage(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    path = options.located(arguments.file, arguments)
    with contextlib.closing(open_stored(path, True, unpack=False)) as file:
        facts = _describe_file(with_sparse_groups(file))
    (say_json if arguments.json else _show)(facts)
    return int(any("error" in array for array in facts["arrays"]))


def is_unfinished_pack(file: OpenFile) -> bool:
    state = pack_state(file.attrs)
    return state is not None and not state["finished"]


def _describe_file(file: OpenFile) -> dict[str, Any]:
    arrays = [_describe_array(file, name) for name in file.names()]
    raw_bytes = sum(array.get("raw_bytes", 0) for array in arrays)
    in_shards = sum(array["stored_bytes"] for array in arrays if "shards" in array)
    assert file.source is not None
    stored_bytes = file.source.size() + in_shards
    return {
        "path": file.path,
        "format": file.format,
        "written_by_gpuarr": file.uuid is not None,
        "unfinished_pack": is_unfinished_pack(file),
        "raw_bytes": raw_bytes,
        "stored_bytes": stored_bytes,
        "ratio": raw_bytes / stored_bytes,
        "arrays": arrays,
        "attrs": file.attrs,
        "left_out": [
            *file.omissions,
            *file.attrs.omissions,
            *(s for a in arrays for s in a.pop("left_out", ())),
        ],
    }


def _describe_array(file: OpenFile, name: str) -> dict[str, Any]:
    try:
        array = file.get(name)
        details, labels = array.details(), labels_of(file, name)
    except GpuarrError as error:
        return {"name": name, "error": str(error)}
    values = array.values
    raw_bytes = array.part_bytes if isinstance(array, StoredSparse) else array.raw_bytes
    shape: list[int | None] = list(array.shape)
    dtype = str(values.dtype)
    if isinstance(array, StoredRagged):
        if array.row_kind == "array":
            shape += [None, *values.shape[1:]]
        else:
            dtype = array.row_kind
    stored_bytes = details.get("stored_bytes")
    attrs = details.get("attrs", labels.attrs)  # another program's as they are stored
    return {
        **details,
        "attrs": attrs,
        "left_out": values.omissions + attrs.omissions,
        "name": name,
        "shape": shape,
        "dims": labels.dims,
        "dtype": dtype,
        "ragged": array is not values,
        "chunks": values.chunks,
        "raw_bytes": raw_bytes,
        "stored_bytes": stored_bytes,
        "ratio": raw_bytes / stored_bytes if stored_bytes else None,
    }


def _show(facts: dict[str, Any]) -> None:
    origin = "by gpuarr" if facts["written_by_gpuarr"] else "by another program"
    say(
        f"{facts['path']}: {facts['format']}, written {origin}, {format_bytes(facts['raw_bytes'])} "
        f"stored in {format_bytes(facts['stored_bytes'])} ({format_ratio(facts['ratio'])})"
    )
    if facts["unfinished_pack"]:
        say("This pack is unfinished: run the same pack again to complete it.")
    for omission in facts["left_out"]:
        say(f"Note: {omission}")
    if facts["arrays"]:
        say()
        heading = ["array", "shape", "dtype", "chunks", "size", "stored", "ratio", "coding"]
        say_table([heading, *map(_row, facts["arrays"])])
    attrs = list(facts["attrs"].items())
    for array in facts["arrays"]:
        attrs += [(f"{array['name']}/{n}", value) for n, value in array.get("attrs", {}).items()]
    if attrs:
        say()
        say_table([["attribute", "value"], *([name, _brief(value)] for name, value in attrs)])


def _row(array: dict[str, Any]) -> list[str]:
    if "error" in array:
        return [array["name"], f"unreadable: {array['error']}"]
    stored, ratio = array["stored_bytes"], array["ratio"]
    return [
        array["name"],
        _extents(array["shape"], array["dims"] or ()) or "scalar",
        array["dtype"],
        _extents(array["chunks"] or ()) or "-",
        format_bytes(array["raw_bytes"]),
        "-" if stored is None else format_bytes(stored),
        "-" if ratio is None else format_ratio(ratio),
        _coding(array),
    ]


def _extents(extents: Any, dims: Any = ()) -> str:
    lengths = ("ragged" if extent is None else str(extent) for extent in extents)
    return " x ".join(f"{dim}={n}" if dim else n for n, dim in itertools.zip_longest(lengths, dims))


def _coding(array: dict[str, Any]) -> str:
    if array.get("codec") == "auto" and array.get("recipes"):
        parts = [f"{recipe} ({count})" for recipe, count in array["recipes"].items()]
    else:
        words = array.get("codec") or "-", array.get("level")
        parts = [" ".join(str(word) for word in words if word is not None)]
    if array.get("keep_bits") is not None:
        parts.append(f"rounded to {array['keep_bits']} bits")
    if array.get("abs_error") is not None:
        parts.append(f"rounded to within {array['abs_error']}")
    if "sparse" in array:
        parts.insert(0, f"{array['sparse']} with {array['nonzeros']:,} values")
    if "shards" in array:
        parts.append(f"{array['shards']} shards")
    return ", ".join(parts)


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... (see --json)"
