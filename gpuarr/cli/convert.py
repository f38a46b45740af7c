"""`gpuarr convert`."""

import argparse
import contextlib
import os
import time
from dataclasses import replace
from typing import Any

from gpuarr.api.converting import FLAT_SUFFIXES, plan_output
from gpuarr.api.saving import Report
from gpuarr.api.uploading import new_file
from gpuarr.checkpoint.loading import tied_names
from gpuarr.cli import options
from gpuarr.cli.text import say
from gpuarr.engines.spec import Compression
from gpuarr.errors import GpuarrError, UnsupportedError
from gpuarr.formats.arrays import Attrs, StoredArray
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.formats.registry import format_for
from gpuarr.kinds.foreign_sparse import beside_matrices, is_scipys, with_sparse, with_sparse_groups
from gpuarr.kinds.opening import OpenFile, omissions_of, open_stored, summarise
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.kinds.variable_length import without_objects
from gpuarr.pipeline.call import Call, Settings
from gpuarr.storage.location import (
    Location,
    exists,
    open_location,
)
from gpuarr.storage.source import faults_first


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "convert",
        help="copy a file's arrays to another format",
        description="Copy a file's arrays and attributes to another format, a part at a time. "
        "If OUTPUT's format cannot hold something, nothing is written.",
        epilog="Example: gpuarr convert --allow-pickle matrix.pkl.gz matrix.h5",
    )
    add = parser.add_argument
    add("input", metavar="INPUT", help="its content decides its format")
    add("output", metavar="OUTPUT", help=".b2nd, .npy, .npz or .safetensors; else HDF5")
    add("--name", action="append", help="copy only this array; may be repeated")
    add(
        "--drop-attrs",
        action="store_true",
        help="leave out the attributes, and a checkpoint's plain values and structure",
    )
    add(
        "--keep-bits",
        type=int,
        metavar="N",
        help="round floats to N mantissa bits, in .h5 or .b2nd. This loses data",
    )
    add(
        "--no-verify",
        action="store_true",
        help="skip INPUT's checksums. Any damage is copied, under new checksums",
    )
    add(
        "--allow-pickle",
        action="store_true",
        help="also read pickles, such as pandas writes. A pickle can run any code: "
        "use this only on files that you trust",
    )
    add("--threads", type=options.count, metavar="N", help="default: every core")
    options.add_output(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    started = time.perf_counter()
    path = options.located(arguments.output, arguments)
    kind = _output_format(str(path))
    compression = Compression.parse(arguments.codec, arguments.level, arguments.keep_bits)
    settings = Settings.parse("cpu", arguments.threads)
    options.refuse_overwrite(path, arguments.force)
    with contextlib.closing(_open(options.located(arguments.input, arguments), arguments)) as whole:
        if is_scipys(whole) and kind == "h5" and not arguments.name:
            whole = with_sparse(whole)
        elif kind == "h5" or arguments.name:
            whole = with_sparse_groups(whole)
        source = _pick(whole, arguments.name, arguments.drop_attrs)
        write, total = plan_output(source, kind, compression)
        with new_file(path, True, arguments.progress, total) as (file, progress):
            with Call(settings, progress, total, "converting") as call:
                write(file, call)
            stored_bytes = file.size()
            options.refuse_overwrite(path, arguments.force)  # one may have appeared meanwhile
    say(str(Report(str(path), total, stored_bytes, time.perf_counter() - started)))
    return 0


def _output_format(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    try:
        if suffix in FLAT_SUFFIXES:
            return suffix[1:]
        return "h5" if format_for(path).holds_mappings else "b2nd"
    except ValueError:
        raise ValueError(
            f"{path}: gpuarr does not write {suffix} files. "
            f"Use .h5, .b2nd, {', '.join(FLAT_SUFFIXES)}."
        ) from None


def _pick(whole: OpenFile, names: list[str] | None, drop_attrs: bool) -> OpenFile:
    tied = tied_names(whole) if TREE_NAME in whole.arrays and (names or drop_attrs) else {}
    wanted = names or [*whole.names(), *tied]
    arrays: dict[str, Any] = {name: whole.get(tied.get(name, name)) for name in wanted}
    if drop_attrs and not names:
        arrays.pop(TREE_NAME, None)
    lone = whole.lone and arrays.keys() == set(whole.arrays)
    lost = omissions_of(whole, arrays.values(), whole=True)
    if lost and not names:
        raise UnsupportedError(f"{summarise(lost)} Or name the arrays to copy with --name.")
    source = replace(whole, arrays=arrays, lone=lone)
    attrs = Attrs() if drop_attrs else whole.attrs
    if whole.format == "hdf5":  # another program may have written it, or added to it
        from gpuarr.api import hdf5_attrs

        attrs = attrs if drop_attrs else hdf5_attrs.all_attrs(source, every_group=not names)
        for name, array in arrays.items():
            if isinstance(array, StoredArray) and array.dtype.hasobject:
                arrays[name] = without_objects(array)
    if attrs.omissions:
        raise UnsupportedError(f"{summarise(attrs.omissions)} Or pass --drop-attrs.")
    matrices = {name for name, array in arrays.items() if isinstance(array, StoredSparse)}
    return replace(source, arrays=beside_matrices(arrays, matrices), read_attrs=lambda: attrs)


def _open(path: Location, arguments: argparse.Namespace) -> OpenFile:
    from gpuarr.cli import pickles, torch_input

    verify = not arguments.no_verify
    try:
        return open_stored(path, verify)
    except GpuarrError:
        if not exists(path):
            raise
        with faults_first():
            if torch_input.is_torch(file := open_location(path)):
                keep_tree = not (arguments.drop_attrs or arguments.name)
                return torch_input.open_torch(file, verify, keep_tree)
        if not (arguments.allow_pickle and pickles.may_be_pickle(file)):
            raise
    with faults_first():
        return pickles.open_pickle(file)
