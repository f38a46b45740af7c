"""Reading a `.pt` file for `convert`. No code from it runs."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarr.checkpoint import leaves, tree
from gpuarr.cli import torch_extras
from gpuarr.devices import intake, sparse_matrices
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import place_of
from gpuarr.errors import UnsupportedError, naming
from gpuarr.formats import limits
from gpuarr.formats.arrays import InMemoryArray, StoredArray
from gpuarr.formats.contents import StoredFile
from gpuarr.formats.foreign import refusals
from gpuarr.formats.foreign.flat import FlatArray
from gpuarr.formats.foreign.npz import list_members
from gpuarr.formats.foreign.zip_member import ZipMember
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.formats.tree_names import Names
from gpuarr.layout.grid import c_strides
from gpuarr.packing.torch_files import TensorInFile, TorchDtype, read_lazily
from gpuarr.storage.source import ByteSource

_START_BYTES = 512
# The reader names classes of storage by the other dtypes.
_DTYPES_WITHOUT_STORAGE = ("uint16", "uint32", "uint64", "float8")


def is_torch(file: ByteSource) -> bool:
    start = file.read_at(0, _START_BYTES)
    if not start.startswith(b"PK\3\4"):
        return start.startswith(b"\x80") and refusals.OLD_TORCH_MARK in start[:32]
    # torch.save writes the pickle first. That shows even if other data hides the zip directory.
    first_name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
    if first_name.endswith(b"/data.pkl"):
        return True
    return any(info.filename.endswith("/data.pkl") for info in list_members(file))


def open_torch(file: ByteSource, verify: bool, keep_tree: bool) -> StoredFile:
    """One tensor, or a flat dict of them, gives just the arrays. Any other tree is a checkpoint.

    Without `keep_tree`, it leaves out the values that a checkpoint cannot hold.
    """
    state = _read(file, verify)
    is_flat = isinstance(state, dict) and all(
        isinstance(key, str) and _is_tensor(value) for key, value in state.items()
    )
    has_tree = not (is_flat or _is_tensor(state))
    arrays: dict[str, Any] = {}
    names, stored = Names(), dict[Hashable, str]()
    raw_bytes, has_other_value = 0, False

    def take(value: Any, where: tree.Path) -> tree.Leaf | tree.Value | None:
        nonlocal raw_bytes
        if isinstance(value, TorchDtype) and value.name.startswith(_DTYPES_WITHOUT_STORAGE):
            return tree.Value("dtype", value.name, "torch", "dtype")
        with naming(lambda: tree.show(where)):
            parts = _take_apart(value)
        if parts is None:
            return None
        leaf, tensor = parts
        identity = tensor if isinstance(tensor, TensorInFile) else place_of(tensor)
        if not has_tree or identity not in stored:
            name = stored[identity] = where[0] if is_flat else names.new(where)
            arrays[name] = _open(tensor, file, name)
            raw_bytes += arrays[name].raw_bytes
            limits.check_room(file.path, "tensors", raw_bytes, file.size())
        return replace(leaf, array=stored[identity])

    def may_omit(value: Any) -> bool:
        nonlocal has_other_value
        has_other_value = not (isinstance(value, set) and any(map(_is_tensor, value)))
        return has_other_value and not keep_tree

    try:
        description = np.frombuffer(tree.describe(state, take, may_omit), np.uint8)
    except TypeError as error:
        if keep_tree and has_other_value:
            error.add_note("Or pass --drop-attrs, for the tensors alone.")
        raise
    if has_tree:
        arrays[TREE_NAME] = InMemoryArray(file.path, TREE_NAME, description)
    return StoredFile(file.path, "torch", arrays, _is_tensor(state), close=file.close)


def _read(file: ByteSource, verify: bool) -> Any:
    """PyTorch is imported only for a file that needs it."""
    try:
        return read_lazily(file, verify)
    except UnsupportedError as error:
        if "weights_only" not in str(error):
            raise
    import torch

    with torch.serialization.safe_globals(torch_extras.permitted()):
        return read_lazily(file, verify)


def _is_tensor(value: Any) -> bool:
    """A sparse one is several arrays."""
    is_dense = intake.is_a(value, "torch.Tensor") and not sparse_matrices.is_sparse(value)
    return is_dense or isinstance(value, TensorInFile)


def _take_apart(value: Any) -> tuple[tree.Leaf, Any] | None:
    if isinstance(value, torch_extras.NumpyArray):
        return leaves.take_apart(value.values)  # which is None for one of objects or records
    if not isinstance(value, TensorInFile):
        return leaves.take_apart(value)
    order = leaves.axis_order(value.shape, value.strides)
    return tree.Leaf("", "torch", False, order, value.parameter, value.requires_grad), value


def _open(tensor: TensorInFile | HostArray, file: ByteSource, name: str) -> StoredArray:
    if isinstance(tensor, HostArray):
        return InMemoryArray(file.path, name, tensor.bits.view(tensor.dtype))
    member, shape, dtype, strides = tensor.member, tensor.shape, tensor.dtype, tensor.strides
    axes = zip(shape, strides, c_strides(shape, dtype.itemsize), strict=True)
    if 0 in shape or all(size == 1 or step == wanted for size, step, wanted in axes):
        return _FlatTensor(member, file, name, shape, dtype, tensor.offset)
    limits.check_array(file.path, name, shape, dtype.itemsize)
    reach = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    limits.check_room(file.path, repr(name), reach, file.size())
    member.check()
    span = np.empty(reach + dtype.itemsize, np.uint8)
    member.read_into(tensor.offset, span)
    view = np.ndarray(shape, dtype, span, 0, strides)
    return InMemoryArray(file.path, name, view.copy() if view.nbytes < reach else view)


class _FlatTensor(FlatArray):
    def __init__(self, member: ZipMember, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._member, self.is_remote = member, False  # its offsets are not the file's
        member.check()

    @property
    def sequential(self) -> bool:
        return self._member.deflated

    def _fetch(self, offset: int, out: np.ndarray) -> None:
        self._member.read_into(offset, out)
