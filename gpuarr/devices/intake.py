"""Accepting other libraries' arrays as plain memory, without copying them."""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarr.devices import cuda, dlpack
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.host import HostArray, view_memory
from gpuarr.errors import UnsupportedError
from gpuarr.layout.dtypes import check_storable, extension_dtype
from gpuarr.layout.grid import Shape, c_strides

Memory = HostArray | DeviceArray

_WAYS_OUT = {
    "numpy.ma.MaskedArray": 'save {"data": x.data, "mask": np.ma.getmaskarray(x)}',
    "pandas.DataFrame": "save x.to_numpy(), with the labels as further arrays or as attrs",
    "pandas.Series": "save x.to_numpy(), with the index as a further array",
    "scipy.sparse.spmatrix": "save x.toarray(), whose zeros cost next to nothing on disk",
    "scipy.sparse.sparray": "save x.toarray(), whose zeros cost next to nothing on disk",
    "cupyx.scipy.sparse.spmatrix": "save x.toarray(), whose zeros cost next to nothing on disk",
    "dask.array.Array": "use gpuarr.dask.save",
}


def _is_a(value: object, qualified_name: str) -> bool:
    """Like isinstance, but never imports the library."""
    module, _, name = qualified_name.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _refuse_unless_plain(value: object) -> None:
    for kind, way_out in _WAYS_OUT.items():
        if _is_a(value, kind):
            raise TypeError(f"a {type(value).__name__} is not a plain array: {way_out}")
    if isinstance(value, list | tuple):  # NumPy would stack masked arrays without their masks
        for item in {type(item): item for item in value}.values():
            _refuse_unless_plain(item)


def is_mapping(value: object) -> bool:
    """Whether it maps names to arrays. SciPy's dictionary-of-keys matrix is a dict too."""
    return isinstance(value, Mapping) and not any(_is_a(value, kind) for kind in _WAYS_OUT)


def readable(value: Any) -> Memory:
    """The memory of an array to save."""
    if type(value) is np.ndarray:
        return _from_numpy(value)
    _refuse_unless_plain(value)
    if _is_a(value, "torch.Tensor"):
        return _from_torch(value.resolve_conj().resolve_neg())
    if _is_a(value, "jax.Array"):
        one_gpu = len(value.devices()) == 1 and value.device.platform == "gpu"
        return _from_dlpack(value, writing=False) if one_gpu else _from_numpy(np.asarray(value))
    if (memory := _from_protocols(value, writing=False)) is not None:
        return memory
    if hasattr(value, "__array__"):
        return _from_numpy(np.asarray(value))
    if isinstance(value, int | float | complex | list | tuple | range | memoryview):
        numbers = None
        with contextlib.suppress(ValueError):  # rows of different lengths
            numbers = np.asarray(value)
        if numbers is not None and (numbers.dtype.kind in "biufc" or isinstance(value, memoryview)):
            if isinstance(value, list | tuple) and _rounds_integers(value, numbers):
                raise ValueError(
                    f"the list has integers that {numbers.dtype} would round: give an array"
                )
            return _from_numpy(numbers)
    raise TypeError(
        f"cannot store this {type(value).__name__}: expected an array, or numbers that make one. "
        "Small values fit in attrs=; gpuarr.Writer takes strings and rows of different lengths."
    )


def _rounds_integers(values: list[Any] | tuple[Any, ...], array: np.ndarray) -> bool:
    """NumPy turns large integers among floats, or of both signs, into floats without a word."""
    if array.dtype.kind not in "fc" or not (large := np.abs(array) >= 2.0**53).any():
        return False
    given = np.array(values, object)[large]
    exact = (value.item() if hasattr(value, "item") else value for value in given)
    return any(a != b for a, b in zip(exact, array[large].tolist(), strict=True) if a == a)


def writable(value: Any) -> Memory:
    """The memory of an `out=` array."""
    memory = None
    if _is_a(value, "torch.Tensor"):
        if value.is_conj() or value.is_neg():
            raise ValueError("out= is a conjugate or negative view: pass a plain tensor")
        memory = _from_torch(value)
        if not value.is_inference():  # lets autograd refuse gradients that needed the old values
            sys.modules["torch"].autograd.graph.increment_version(value)
    elif not _is_a(value, "jax.Array") and not _is_a(value, "numpy.ma.MaskedArray"):
        memory = _from_protocols(value, writing=True)
    if memory is None:
        raise TypeError(
            f"out= must be a writable NumPy, CuPy or PyTorch array, not {type(value).__name__}"
        )
    if _overlaps_itself(memory.shape, memory.strides, memory.dtype.itemsize):
        raise ValueError("out= has elements that share memory, as a broadcast does: pass a copy")
    return memory


def _overlaps_itself(shape: Shape, strides: Shape, span: int) -> bool:
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride < span and 0 not in shape:
            return True
        span += stride * (length - 1)
    return False


def _require_writable(is_writable: bool) -> None:
    if not is_writable:
        raise ValueError("out= is read-only: pass a writable array")


def _from_protocols(value: Any, *, writing: bool) -> Memory | None:
    if cuda.is_cupy_array(value):
        check_storable(value.dtype)
        return DeviceArray.of(value)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return _from_dlpack(value, writing=writing)
    if hasattr(value, "__cuda_array_interface__"):
        return _from_cuda_interface(value, writing=writing)
    if hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        _require_writable(not writing or (array.flags.writeable and not np.isscalar(value)))
        return _from_numpy(array)
    return None


def _from_numpy(array: np.ndarray) -> HostArray:
    check_storable(array.dtype)
    return HostArray.of(array)


def _from_torch(tensor: Any) -> Memory:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            "a sparse, quantized or nested tensor is not a plain array: "
            "save to_dense(), dequantize() or the result of unbind()"
        )
    if tensor.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"cannot read a tensor on {tensor.device}: save x.cpu()")
    tensor, name = tensor.detach(), str(tensor.dtype).removeprefix("torch.")
    dtype = np.dtype(name) if hasattr(np, name) else extension_dtype(name)
    if dtype.isbuiltin == 2:  # older versions of PyTorch cannot export these
        tensor = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    with torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext():
        return replace(_from_dlpack(tensor, writing=False), dtype=dtype)


def _from_dlpack(value: Any, *, writing: bool) -> Memory:
    kind, device = map(int, value.__dlpack_device__())
    if kind in dlpack.HOST_TYPES:
        found = dlpack.export(value, None)
        _require_writable(found.writable or not writing)
        return _from_numpy(view_memory(*found[:5]))
    if kind not in dlpack.CUDA_TYPES:
        raise UnsupportedError(f"DLPack device type {kind} is not supported: move it to the CPU")
    with cuda.on_device(cuda.check_device(device)) as cupy:
        stream = cupy.cuda.Stream(non_blocking=True)
        found = dlpack.export(value, stream.ptr)
        ready = _events_on(stream.ptr)
    _require_writable(found.writable or not writing)
    return DeviceArray(*found[:4], device, (value, found.capsule, stream), ready)


def _from_cuda_interface(value: Any, *, writing: bool) -> DeviceArray:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a masked array is not a plain array: save its data and its mask")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":  # ambiguous: a record, or a type such as bfloat16
        dtype = np.dtype(getattr(value, "dtype", interface.get("descr", dtype)))
    check_storable(dtype)
    (pointer, read_only), shape = interface["data"], tuple(interface["shape"])
    _require_writable(not (writing and read_only))
    strides = tuple(interface.get("strides") or c_strides(shape, dtype.itemsize))
    device = cuda.check_device(None)
    with cuda.on_device(device) as cupy:
        if pointer:
            device = cupy.cuda.runtime.pointerGetAttributes(pointer).device
    with cuda.on_device(cuda.check_device(device)):
        # Version 2 names no stream; its producers use the legacy default one.
        ready = _events_on(interface.get("stream") or 1)
    return DeviceArray(pointer, shape, strides, dtype, device, value, ready)


def _events_on(producer_stream: int) -> tuple[Any, ...]:
    """Events after the work on the producer's stream and on the caller's."""
    cupy = cuda.require_cupy()
    produced = cuda.new_event()
    cupy.cuda.runtime.eventRecord(produced.ptr, producer_stream)
    return produced, cupy.cuda.get_current_stream().record(cuda.new_event())
