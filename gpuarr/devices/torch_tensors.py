"""PyTorch's tensors as plain memory, and new ones from its allocator."""

import math
import sys
from functools import cache
from typing import Any

import numpy as np

from gpuarr.devices import cuda
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.host import HostArray, view_memory
from gpuarr.devices.memory import Addressable
from gpuarr.errors import DeviceError, UnsupportedError
from gpuarr.layout.dtypes import bits_dtype, extension_dtype, is_extension
from gpuarr.layout.grid import Box, Shape, box_shape

# For the subclasses that only wrap other tensors, or stand for ones to come.
_WAYS_OUT = {
    "DTensor": (
        "save the state on every rank with torch.distributed.checkpoint.save(state, "
        "storage_writer=gpuarr.dcp.Writer(path)), or save x.full_tensor() or x.to_local()"
    ),
    "ShardedTensor": "use x.gather() for all of it, or x.local_tensor() for this rank's part",
    "AsyncCollectiveTensor": "use x.wait()",
    "UninitializedTensorMixin": "run its module once first",
    "FakeTensor": "make it outside FakeTensorMode",
}


def check_has_values(tensor: Any) -> None:
    """Reading a tensor with no memory behind it would crash, in PyTorch's own calls too."""
    torch, kind = sys.modules["torch"], type(tensor).__name__
    for base in () if type(tensor) is torch.Tensor else type(tensor).__mro__:
        if base.__name__ in _WAYS_OUT:
            raise TypeError(f"a {kind} has no memory of its own: {_WAYS_OUT[base.__name__]}")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            "a sparse, quantized or nested tensor is not a plain array: "
            "give to_dense(), dequantize() or the result of unbind()"
        )
    if tensor.is_meta:
        raise UnsupportedError(
            "a tensor on the meta device has no values: give it memory first, as a module's "
            "to_empty() does"
        )
    if not tensor.numel():
        return
    last = tensor.storage_offset()
    for size, step in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * step
    try:
        storage = tensor.untyped_storage()
        if storage.nbytes() < (last + 1) * tensor.element_size():
            raise ValueError(
                "this tensor's storage was freed or shrunk, as FSDP does to parameters between "
                "steps: take them from state_dict(), or within summon_full_params()"
            )
        has_memory = storage.data_ptr() != 0
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise TypeError(
            f"this {kind} has no storage of its own: pass the plain tensor that it wraps, "
            "outside vmap, grad and compile"
        )


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> tuple[Any, Box]:
    """A DTensor's plain tensor on this rank, and where that lies in the whole."""
    mesh, placements = tensor.device_mesh, tensor.placements
    for at, placement in enumerate(placements):
        later = [i for i, p in enumerate(placements) if i > at and _axis(p) == _axis(placement)]
        # FSDP's strided shards are whole boxes once tensor parallelism has cut them too.
        is_box = getattr(placement, "split_factor", 1) in (1, math.prod(map(mesh.size, later)))
        if placement.is_partial() or not is_box:
            raise UnsupportedError(
                f"a DTensor that is placed as {placement!r} cannot be filled: redistribute it to "
                "Shard or Replicate first"
            )
    box = (slice(0, 0),) * tensor.ndim
    if mesh.get_coordinate() is not None:
        (chunk,) = tensor.__create_chunk_list__()
        spans = zip(chunk.offsets, chunk.sizes, strict=True)
        box = tuple(slice(start, start + size) for start, size in spans)
    with sys.modules["torch"].no_grad():
        local = tensor.to_local()
    # PyTorch gives an empty part any shape.
    return local if local.numel() else local.new_empty(box_shape(box)), box


def _axis(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


def memory_of(tensor: Any, *, writing: bool) -> Addressable:
    if writing and is_dtensor(tensor):
        raise TypeError(
            "only gpuarr.load and gpuarr.checkpoint.load fill a DTensor: use one of those, or read "
            "this rank's part into x.to_local()"
        )
    check_has_values(tensor)
    torch, dtype = sys.modules["torch"], numpy_dtype(tensor.dtype)
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise ValueError("out= is a conjugate or negative view: pass a plain tensor")
        tensor = tensor.resolve_conj().resolve_neg()
    if writing and not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)  # so that it refuses stale gradients
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    pointer, shape, owner = tensor.data_ptr(), tuple(tensor.shape), tensor.untyped_storage()
    if tensor.is_cpu:
        return HostArray(view_memory(pointer, shape, strides, bits_dtype(dtype), owner), dtype)
    way_out = "pass a CPU tensor as out=" if writing else "save x.cpu()"
    if not tensor.is_cuda or torch.version.hip:
        raise UnsupportedError(f"cannot reach a tensor on {tensor.device}: {way_out}")
    cuda.require_cupy(way_out)
    device = cuda.check_device(tensor.device.index)
    ready = cuda.events_after(device, torch.cuda.current_stream(device).cuda_stream)
    return DeviceArray(pointer, shape, strides, dtype, device, owner, ready)


@cache
def numpy_dtype(dtype: Any) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(name) if hasattr(np, name) else extension_dtype(name)
    except UnsupportedError:
        raise UnsupportedError(
            f"NumPy has no dtype for {dtype}: save x.view(torch.uint{8 * dtype.itemsize}), and "
            "view what you load back again"
        ) from None


@cache
def check_dtype(dtype: np.dtype, *, on_gpu: bool = False) -> str:
    """Returns its name, which is PyTorch's too."""
    import torch

    if not (isinstance(getattr(torch, dtype.name, None), torch.dtype) and dtype.isnative):
        raise UnsupportedError(
            f"torch cannot hold dtype {dtype} exactly: load it without framework="
        )
    return dtype.name


@cache
def sees_gpu() -> bool:
    import torch

    # Unlike is_available, counting does not start CUDA, which a forked child could then not use.
    return bool(torch.version.cuda and torch.cuda.device_count())


def current_gpu() -> int | None:
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None


def events(device: int) -> tuple[cuda.Event, ...]:
    """After the work on PyTorch's current stream, if PyTorch is using a GPU."""
    if current_gpu() is None:
        return ()
    return cuda.events_after(device, sys.modules["torch"].cuda.current_stream(device).cuda_stream)


def allocate(shape: Shape, dtype: np.dtype, device: int) -> tuple[Any, Addressable]:
    """On the current stream, after whose work the memory is free to fill."""
    import torch

    kind = getattr(torch, check_dtype(dtype))
    try:
        tensor = torch.empty(shape, dtype=kind, device=f"cuda:{device}")
    except torch.cuda.OutOfMemoryError:
        raise cuda.does_not_fit(shape, dtype, device) from None
    except (RuntimeError, AssertionError) as error:
        raise DeviceError(
            f"torch cannot make a tensor on GPU {device} ({error}). "
            'Install its CUDA build, or pass device="cpu".'
        ) from error
    return tensor, memory_of(tensor, writing=False)


def from_numpy(array: np.ndarray) -> Any:
    import torch

    if not is_extension(array.dtype):
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, check_dtype(array.dtype)))
