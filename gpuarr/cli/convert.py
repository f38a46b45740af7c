"""`gpuarr convert`."""

import argparse
import contextlib
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpuarr.api.convert_source import ConvertSource, exact_arrays
from gpuarr.api.converting import FLAT_SUFFIXES, plan_output, plan_zarr
from gpuarr.api.saving import Report
from gpuarr.api.uploading import new_file
from gpuarr.checkpoint.loading import tied_names
from gpuarr.checkpoint.picking import pick_subtrees
from gpuarr.cli import options
from gpuarr.cli.text import say
from gpuarr.engines.spec import Compression
from gpuarr.errors import GpuarrError, UnsupportedError
from gpuarr.formats.foreign.zarr import open_zarr
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.formats.registry import format_for
from gpuarr.formats.zarr import stores
from gpuarr.kinds.foreign_sparse import is_scipys, with_sparse, with_sparse_groups
from gpuarr.kinds.opening import OpenFile, omissions_of, open_stored, summarise
from gpuarr.pipeline.call import Call, Settings
from gpuarr.storage.folders import folder_bytes, replacing_folder
from gpuarr.storage.location import Location, exists, open_location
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
    add("output", metavar="OUTPUT", help=".b2nd, .npy, .npz, .safetensors or .zarr; else HDF5")
    add(
        "--name",
        action="append",
        help="copy only this array, or this part of a checkpoint; may be repeated",
    )
    add(
        "--drop-attrs",
        action="store_true",
        help="leave out the attributes, a checkpoint's plain values and structure, and any names "
        "of axes that OUTPUT cannot hold",
    )
    add(
        "--keep-bits",
        type=int,
        metavar="N",
        help="round floats to N mantissa bits, in .h5 or .b2nd. This loses data. "
        "Coordinates stay exact",
    )
    add(
        "--abs-error",
        type=float,
        metavar="X",
        help="likewise round floats, so that none changes by more than X",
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
    origin = options.located(arguments.input, arguments)
    path = options.located(arguments.output, arguments)
    kind = _output_format(str(path))
    compression = Compression.parse(
        arguments.codec, arguments.level, arguments.keep_bits, arguments.abs_error
    )
    settings = Settings.parse("cpu", arguments.threads)
    if kind == "zarr":
        _refuse_input_inside(origin, _local(path))
        stores.check_replaceable(path, arguments.force)
    else:
        options.refuse_overwrite(path, arguments.force)
    with contextlib.closing(_open(origin, arguments)) as whole:
        source = _pick(whole, kind, arguments.name, arguments.drop_attrs)
        if compression.is_lossy:
            source = replace(source, exact=exact_arrays(whole, compression.abs_error is not None))
        if kind == "zarr":
            sizes = _write_store(source, path, compression, settings, arguments)
        else:
            sizes = _write_file(source, path, compression, settings, arguments)
    say(str(Report(str(path), *sizes, time.perf_counter() - started)))
    return 0


def _write_file(
    source: ConvertSource,
    path: Location,
    compression: Compression,
    settings: Settings,
    arguments: argparse.Namespace,
) -> tuple[int, int]:
    """Returns the raw and the stored bytes, as does `_write_store`."""
    write, total = plan_output(source, _output_format(str(path)), compression)
    with new_file(path, True, arguments.progress, total) as (file, progress):
        with Call(settings, progress, total, "converting") as call:
            write(file, call)
        stored_bytes = file.size()
        options.refuse_overwrite(path, arguments.force)  # one may have appeared meanwhile
    return total, stored_bytes


def _write_store(
    source: ConvertSource,
    path: str,
    compression: Compression,
    settings: Settings,
    arguments: argparse.Namespace,
) -> tuple[int, int]:
    plan = plan_zarr(source, compression)
    check_old = partial(stores.check_replaceable, path, arguments.force)
    with replacing_folder(path, check_old) as folder:
        with Call(settings, arguments.progress, plan.raw_bytes, "converting") as call:
            plan.write(folder, call)
        stored_bytes = folder_bytes(folder)
    return plan.raw_bytes, stored_bytes


def _output_format(path: str) -> str:
    if _is_named_zarr(path):
        return "zarr"
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".h5ad":
        raise ValueError(
            f"{path}: anndata cannot read text as gpuarr stores it in HDF5. Use .zarr for "
            "anndata.read_zarr, or .h5 for gpuarr."
        )
    try:
        if suffix in FLAT_SUFFIXES:
            return suffix[1:]
        return "h5" if format_for(path).holds_mappings else "b2nd"
    except ValueError:
        raise ValueError(
            f"{path}: gpuarr does not write {suffix} files. "
            f"Use .h5, .b2nd, .zarr, {', '.join(FLAT_SUFFIXES)}."
        ) from None


def _is_named_zarr(path: str) -> bool:
    return path.rstrip("/").lower().endswith(".zarr")  # a shell adds the slash to a folder


def _local(store: Location) -> str:
    if not isinstance(store, str):
        raise UnsupportedError(
            f"{store}: gpuarr converts only Zarr stores that are local folders. Use one, and copy "
            "it with your storage's own tool."
        )
    return store


def _refuse_input_inside(origin: Location, store: str) -> None:
    around = Path(os.path.realpath(origin)).parents if isinstance(origin, str) else ()
    if Path(os.path.realpath(store)) in around:
        raise ValueError(f"{origin} is inside {store}, and would be deleted: choose another name")


def _pick(whole: OpenFile, kind: str, names: list[str] | None, drop_attrs: bool) -> ConvertSource:
    part = pick_subtrees(whole, names, kind, drop_attrs) if names else None
    if part is not None:  # it has already lost what drop_attrs leaves out
        return ConvertSource.of(part, kind, is_whole=True, drop_attrs=False)
    # An output that cannot hold another program's matrices gets their parts.
    holds_matrices = kind in ("h5", "zarr")
    if holds_matrices and not names and is_scipys(whole):
        whole = with_sparse(whole)
    elif holds_matrices or names:
        whole = with_sparse_groups(whole)
    tied = tied_names(whole) if TREE_NAME in whole.arrays and (names or drop_attrs) else {}
    wanted = names or [*whole.names(), *tied]
    arrays: dict[str, Any] = {name: whole.get(tied.get(name, name)) for name in wanted}
    if drop_attrs and not names:
        arrays.pop(TREE_NAME, None)
    lone = whole.lone and arrays.keys() == set(whole.arrays) and not (kind == "zarr" and names)
    lost = omissions_of(whole, arrays.values(), whole=True)
    if lost and not names:
        raise UnsupportedError(f"{summarise(lost)} Or name the arrays to copy with --name.")
    return ConvertSource.of(replace(whole, arrays=arrays, lone=lone), kind, not names, drop_attrs)


def _open(path: Location, arguments: argparse.Namespace) -> OpenFile:
    from gpuarr.cli import pickles, torch_input

    verify = not arguments.no_verify
    if isinstance(path, str) and stores.is_store(path):
        return open_zarr(path)
    if _is_named_zarr(str(path)):
        _local(path)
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
