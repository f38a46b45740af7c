"""A part of a checkpoint as a file of its own, for `gpuarr convert --name`."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuarr.checkpoint import subtrees, tree
from gpuarr.checkpoint.loading import dense_array, read_tree, tied_names
from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import Attrs, InMemoryArray
from gpuarr.formats.contents import StoredFile
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.formats.tree_names import Names
from gpuarr.formats.tree_spec import Leaf, Omitted, Path, children, leaves_of
from gpuarr.kinds.opening import OpenFile


def pick_subtrees(file: OpenFile, names: list[str], kind: str, drop_attrs: bool) -> OpenFile | None:
    """None unless the file is a checkpoint, and a name is not an array's. `kind` is the output's.

    One subtree becomes the root. If it is a state dict, its keys are the names, tied or not.
    """
    if TREE_NAME not in file.arrays:
        return None
    arrays = {*file.names(), *tied_names(file)}
    if arrays.issuperset(names):
        return None
    root = read_tree(file)
    parts = {name: subtrees.find(root, name, file.path) for name in names}
    node = parts if len(parts) > 1 else parts[names[0]]
    leaves = list(leaves_of(node))
    is_flat = isinstance(node, dict) and all(
        isinstance(key, str) and isinstance(item, Leaf) for key, item in node.items()
    )
    if drop_attrs or (is_flat and kind != "h5"):
        unique = Names()
        named = {path[0] if is_flat else unique.new(path): leaf for path, leaf in leaves}
        picked = {name: dense_array(file, leaf.array) for name, leaf in named.items()}
    else:
        picked = _as_checkpoint(file, node)
    attrs = Attrs() if drop_attrs else file.attrs.copy()
    if kind == "safetensors" and {leaf.framework for _, leaf in leaves} == {"torch"}:
        attrs.setdefault("format", "pt")  # before version 5, transformers asks for this
    return StoredFile(file.path, "checkpoint", picked, False, lambda: attrs)


def _as_checkpoint(file: OpenFile, node: Any) -> dict[str, Any]:
    if file.format == "torch":
        _refuse_omitted(node, ())
    arrays: dict[str, Any] = {}
    names, renamed = Names(), dict[str, str]()

    def take(leaf: Leaf, path: Path) -> Leaf:
        if leaf.array not in renamed:
            renamed[leaf.array] = names.new(path)
            arrays[renamed[leaf.array]] = dense_array(file, leaf.array)
        return replace(leaf, array=renamed[leaf.array])

    description = np.frombuffer(tree.describe(node, take), np.uint8)
    return arrays | {TREE_NAME: InMemoryArray(file.path, TREE_NAME, description)}


def _refuse_omitted(node: Any, path: Path) -> None:
    if isinstance(node, Omitted):
        raise UnsupportedError(
            f"{tree.show(path, 'the part')} is of type {node.type_name}, which a checkpoint cannot "
            "hold: pass --drop-attrs, for the tensors alone"
        )
    for key, item in children(node).items():
        _refuse_omitted(item, (*path, key))
