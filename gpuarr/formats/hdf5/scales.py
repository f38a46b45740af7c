"""Dimension scales, through which NetCDF's readers see the names of axes.

They only repeat the manifest's dims. Each dimension is a dataset: its coordinate if it has one,
and otherwise a *bare* one, which has the dimension's length and no values.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuarr import _native
from gpuarr.engines.spec import ArraySpec, Compression
from gpuarr.formats.hdf5.structures.attributes import c_string
from gpuarr.formats.labels import Labels, Scales, axis_coordinates, beside, in_sight_of
from gpuarr.formats.manifest import Manifest
from gpuarr.layout.grid import Shape

# The attributes that hold references. In `Marks`, they have names in place of those.
SCALES, USERS = "DIMENSION_LIST", "REFERENCE_LIST"
NUMBER = "_Netcdf4Dimid"
RESERVED_ATTRS = (SCALES, USERS, NUMBER, "_Netcdf4Coordinates")
BARE_NAME = b"This is a netCDF dimension but not a netCDF variable."
_MOST_NAME_BYTES = 240  # NetCDF cannot open a file with a name of over 256

Marks = dict[str, Any]  # the attributes that a dataset has for the scales' sake


class Bare(NamedTuple):
    length: int
    is_unlimited: bool


def dense_shapes(manifest: Manifest) -> dict[str, Shape]:
    """Of the arrays that are one dataset each. NetCDF sees the others as groups."""
    wholes = manifest.ragged.keys() | manifest.sparse.keys()
    shapes = {s.name: s.shape for s in manifest.arrays if s.name.rpartition("/")[0] not in wholes}
    return shapes | {spec.name: spec.shape for spec in manifest.sharded}


def plan_scales(
    shapes: Mapping[str, Shape],
    labels: Mapping[str, Labels],
    is_free: Callable[[str, int], bool],
    is_exempt: Callable[[str], bool] = lambda name: False,
) -> dict[str, list[tuple[str, int]]]:
    """In a group that has any dims, every axis gets a scale, as h5netcdf demands.

    `is_free` tells whether a bare scale of some length can have a path, and `is_exempt` whether
    to leave alone an array that has no dims.
    """
    named = {name: each for name, each in labels.items() if each.dims and name in shapes}
    groups = {_group(name) for name in named}
    # h5netcdf takes an array without scales for the coordinate of any dimension of its name.
    all_dims = {dim for each in named.values() for dim in each.dims or ()}
    groups |= {_group(name) for name in shapes if name.rpartition("/")[2] in all_dims}
    coordinates = axis_coordinates(named, shapes)
    lengths = {name: shape[0] for name, shape in shapes.items() if name in coordinates}
    scales: dict[str, list[tuple[str, int]]] = {name: [] for name in lengths}
    chosen = {name: name for name in lengths}  # by the path that the dimension would have

    def add_bare(array: str, leaf: str, length: int) -> str:
        path = beside(array, _shortened(leaf.replace("/", "_")))
        while leaf == "." or path in scales or path in shapes or not is_free(path, length):
            path, leaf = path + "_", ""
        scales[path], lengths[path] = [], length
        return path

    def choose(array: str, dim: str, length: int) -> str:
        nearest = next((chosen[path] for path in in_sight_of(array, dim) if path in chosen), "")
        if nearest in coordinates and lengths[nearest] == length:
            return nearest
        return add_bare(array, dim, length)

    left_over = []
    members = (name for name in shapes if _group(name) in groups)
    for name in sorted(members, key=lambda name: name.count("/")):
        leaf = name.rpartition("/")[2]
        dims = named[name].dims if name in named else (leaf,) if name in coordinates else None
        if dims is None and is_exempt(name):
            continue
        for axis, length in enumerate(shapes[name]):
            dim = dims[axis] if dims else None
            if dim is None:
                left_over.append((name, axis, f"{leaf}_dim_{axis}"))
                continue
            wanted = beside(name, dim.replace("/", "_"))
            if wanted not in chosen:
                chosen[wanted] = choose(name, dim.replace("/", "_"), length)
            if lengths[chosen[wanted]] == length:
                scales[chosen[wanted]].append((name, axis))
            else:  # NetCDF would fill the shorter arrays out with values that they lack
                left_over.append((name, axis, f"{leaf}_{dim}"))
    for name, axis, leaf in left_over:
        scales[add_bare(name, leaf, shapes[name][axis])].append((name, axis))
    return scales


def marks_for(
    scales: Scales, bare: Collection[str], numbers: Mapping[str, int] = {}
) -> dict[str, Marks]:
    """By the name of each dataset that has any. By default, the scales are numbered in order."""
    numbers = numbers or {path: number for number, path in enumerate(scales)}
    axes: dict[str, dict[int, str]] = {}
    for path, users in scales.items():
        for name, axis in users:
            axes.setdefault(name, {})[axis] = path
    paths = {name: tuple(found[axis] for axis in sorted(found)) for name, found in axes.items()}
    marks: dict[str, Marks] = {name: {SCALES: paths[name]} for name in paths if name not in scales}
    for path, users in scales.items():
        title = BARE_NAME if path in bare else path.rpartition("/")[2].encode()
        marks[path] = {"CLASS": c_string(b"DIMENSION_SCALE"), "NAME": c_string(title)}
        marks[path][NUMBER] = np.array(numbers[path], "<i4")
        # A scale cannot have others attached, so NetCDF has it list their numbers.
        if len(paths.get(path, ())) > 1:
            marks[path]["_Netcdf4Coordinates"] = np.array([numbers[p] for p in paths[path]], "<i4")
        attached = tuple((name, axis) for name, axis in users if name not in scales)
        if attached:
            marks[path][USERS] = attached
    return marks


def describe_bare(scales: Scales, shapes: Mapping[str, Shape]) -> dict[str, Bare]:
    """Only an array's first axis can grow, and NetCDF has no fixed dimension of length 0."""
    found = {}
    for path, users in scales.items():
        if path not in shapes:
            length = shapes[users[0][0]][users[0][1]]
            found[path] = Bare(length, not length or any(axis == 0 for _, axis in users))
    return found


def bare_spec(path: str, length: int) -> ArraySpec:
    """Of an unlimited one. No chunk of it is ever written, and it needs no plug-in."""
    shape, chunks, how = (length,), (1024,), Compression("gzip", 1)
    return ArraySpec(path, np.dtype("<f4"), shape, "deflate", chunks, chunks, how, 0)


def _shortened(leaf: str) -> str:
    text = leaf.encode()
    if len(text) <= _MOST_NAME_BYTES:
        return leaf
    return f"{text[:_MOST_NAME_BYTES].decode(errors='ignore')}_{_native.crc32c(text):08x}"


def _group(name: str) -> str:
    return name.rpartition("/")[0]
