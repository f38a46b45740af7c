"""`gpuarr pack`."""

import argparse
import csv
import os
import re
from functools import partial
from typing import Any

import gpuarr
from gpuarr import pending_saves
from gpuarr.cli import options
from gpuarr.cli.text import complain, say
from gpuarr.globs import may_be_glob
from gpuarr.packing.listing import absolute, list_location, local_path
from gpuarr.packing.partial import own_files
from gpuarr.packing.readers import is_array_file


class _Once(argparse.Action):
    """argparse would keep the last of several values without a word."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            hint = ": leave it out to keep every part" if self.dest == "key" else ""
            parser.error(f"{option} can be given only once{hint}")
        setattr(namespace, self.dest, value)


def _names(text: str) -> list[str]:
    """As a row of CSV, so that a name in quotes may hold a comma."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "pack",
        help="gather many small files into one",
        description="Gather many small files into one HDF5 file, with a row for each. .pt, .npy, "
        ".npz and .safetensors files give their arrays, and others their bytes. Run an "
        "interrupted pack again to resume it.",
        epilog="Example: gpuarr pack embeddings/ all.h5 --key mean_representations/33",
    )
    add, add_once = parser.add_argument, partial(parser.add_argument, action=_Once)
    add_names = partial(add_once, type=_names, metavar="A,B,...")
    add("sources", nargs="+", metavar="SOURCE", help="a folder, a file or a quoted glob")
    add("output", metavar="OUTPUT", help="the .h5 file to write")
    add_once("--key", metavar="PATH", help="the part of each file to keep, as outer/33")
    add_once(
        "--labels",
        metavar="folder|FILE",
        help="label each file by its folder, or by a CSV, TSV or JSON file of names and labels",
    )
    add_names("--columns", help="the headings of the columns that hold the labels")
    add_names("--classes", help="the classes, in the order of their numbers")
    add("--shuffle", action="store_true", help="store the rows in a random order")
    add("--seed", type=int, default=0, metavar="N", help="for --shuffle; default: 0")
    add("--ragged", action="store_true", default=None, help="let the arrays differ in length")
    add(
        "--workers",
        type=options.count,
        metavar="N",
        help="reads in flight; default: 64 if they are slow",
    )
    add(
        "--on-error",
        choices=("raise", "skip"),
        default="raise",
        help="stop at an unreadable or misshapen file (the default), or list it and go on",
    )
    add(
        "--resume",
        action=argparse.BooleanOptionalAction,
        help="go on even if the files were copied or restored since, or always start again",
    )
    options.add_output(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    try:
        return _pack(arguments)
    except (KeyError, TypeError, ValueError) as error:
        error.args = tuple(_in_options(arg) if isinstance(arg, str) else arg for arg in error.args)
        raise


def _in_options(message: str) -> str:
    """The advice of `gpuarr.pack`, in the command's own words."""
    message = message.replace("on_error='skip'", "--on-error skip")
    return re.sub(r"(?<= )(classes|columns|labels)=(?![^ ,.:])", r"--\1", message)


def _pack(arguments: argparse.Namespace) -> int:
    output = options.located(arguments.output, arguments)
    options.refuse_overwrite(output, arguments.force)
    sources = arguments.sources
    report = gpuarr.pack(
        sources[0] if len(sources) == 1 else _merge(sources, str(output)),
        output,
        key=arguments.key,
        labels=arguments.labels,
        columns=arguments.columns,
        classes=arguments.classes,
        shuffle=arguments.shuffle,
        seed=arguments.seed,
        ragged=arguments.ragged,
        workers=arguments.workers,
        resume=arguments.resume,
        on_error=arguments.on_error,
        codec=arguments.codec,
        level=arguments.level,
        progress=arguments.progress,
    )
    for name, reason in report.skipped:
        complain(f"skipped {name}: {reason}")
    say(str(report))
    return 0


def _merge(sources: list[str], output: str) -> set[str]:
    """A set, so that a glob which the shell expanded packs in the same order as a quoted one."""
    pending_saves.wait_for_all()
    here, paths = os.getcwd(), set[str]()
    for source in sources:
        # Asking a slow drive about each of thousands of files would take long.
        if may_be_glob(source) or (not is_array_file(source) and os.path.isdir(source)):
            listing = list_location(source, own_files(output), may_be_empty=True)
            paths.update(map(listing.path, listing.names))
        else:
            paths.add(absolute(here, local_path(source)))
    if not paths:
        raise ValueError("found no files to pack: the folders are empty")
    return paths
