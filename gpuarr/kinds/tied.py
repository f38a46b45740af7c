"""A checkpoint's tree, and the further names that it gives to tied arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarr.formats import limits, tree_spec
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.contents import StoredFile
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.formats.tree_names import Names
from gpuarr.formats.tree_spec import Leaf, Path
from gpuarr.layout.selection import everything


def read_tree(arrays: Mapping[str, Any], path: str) -> Any:
    """An array that was since stored under a tied name takes the place of the tie."""
    root = _parse(arrays, path)
    untied = {place: alias for place, alias, _ in _ties(root) if alias in arrays}
    if not untied:
        return root
    return tree_spec.map_leaves(
        root, lambda leaf, place: replace(leaf, array=untied.get(place, leaf.array))
    )


def tied_names(arrays: Mapping[str, Any], path: str) -> dict[str, str]:
    """The names that tied arrays would have had if stored apart, and those that they are under."""
    if TREE_NAME not in arrays:
        return {}
    ties = _ties(_parse(arrays, path))
    return {
        alias: leaf.array for _, alias, leaf in ties if alias not in arrays and leaf.array in arrays
    }


def _parse(arrays: Mapping[str, Any], path: str) -> Any:
    array = StoredFile(path, "", arrays, False).get(TREE_NAME)
    if not isinstance(array, StoredArray) or array.dtype != np.uint8 or len(array.shape) != 1:
        raise tree_spec.invalid(path, "it is no array of bytes")
    if array.raw_bytes > tree_spec.MAX_BYTES:
        raise limits.over_limit(path, f"a tree of {array.raw_bytes:,} bytes", "64 MiB")
    data = np.empty(array.shape, np.uint8)
    if data.size:
        array.prepare(everything(array.shape))
        array.read(everything(array.shape), data)
    return tree_spec.parse(data.tobytes(), path)


def _ties(root: Any) -> list[tuple[Path, str, Leaf]]:
    """Each place where an array appears again, with the name that it has there."""
    firsts: dict[str, Path] = {}
    repeats = []
    for place, leaf in tree_spec.leaves_of(root):
        if leaf.array in firsts:
            repeats.append((place, leaf))
        else:
            firsts[leaf.array] = place
    names = Names()
    for place in firsts.values() if repeats else ():
        names.new(place)
    named = ((place, names.new(place), leaf) for place, leaf in repeats)
    return [tie for tie in named if tie[1] not in firsts]
