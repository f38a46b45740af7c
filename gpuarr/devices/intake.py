"""Accepting other libraries' arrays as plain memory, without copying them."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuarr import process
from gpuarr.devices import cuda, dlpack, jax_arrays, torch_tensors
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import Addressable, LazyArray, Memory, check_memory
from gpuarr.errors import DeviceError
from gpuarr.layout.dtypes import check_storable
from gpuarr.layout.grid import Box, Shape, c_strides

_SPARSE = ("scipy.sparse.spmatrix", "scipy.sparse.sparray", "cupyx.scipy.sparse.spmatrix")
_WAYS_OUT = {
    "numpy.ma.MaskedArray": 'save {"data": x.data, "mask": np.ma.getmaskarray(x)}',
    "pandas.DataFrame": "save x.to_numpy(), with the labels as further arrays or as attrs",
    "pandas.Series": "save x.to_numpy(), with the index as a further array",
    **dict.fromkeys(_SPARSE, "store it whole with gpuarr.save, or give x.toarray()"),
    "dask.array.Array": "use gpuarr.dask.save",
}
_XARRAY = ("DataArray", "Dataset", "DataTree", "Variable")
_ON_DISK = ("h5py.Dataset", "zarr.Array", "blosc2.NDArray")


def is_a(value: object, qualified_name: str) -> bool:
    """Like isinstance, but never imports the library."""
    module, _, name = qualified_name.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def check_plain(value: object) -> None:
    """Refuse what would lose a part, or crash, if it were taken for an array."""
    if is_a(value, "torch.Tensor"):
        torch_tensors.check_has_values(value)
    elif is_a(value, "jax.Array"):
        jax_arrays.check_has_values(value)
    elif isinstance(value, list | tuple):  # NumPy would stack masked arrays without their masks
        if not set(map(type, value)) <= {bool, int, float, complex, str, bytes, np.ndarray}:
            for item in value:
                check_plain(item)
    elif not isinstance(value, np.generic):
        for kind, way_out in _WAYS_OUT.items():
            if is_a(value, kind):
                raise TypeError(f"a {type(value).__name__} is not a plain array: {way_out}")


def is_xarray(value: object) -> bool:
    return "xarray" in sys.modules and any(is_a(value, f"xarray.{kind}") for kind in _XARRAY)


def holds_xarray(value: object) -> bool:
    """Whether it is an xarray object, or a mapping with one among its values."""
    if "xarray" not in sys.modules:
        return False
    return is_xarray(value) or (isinstance(value, Mapping) and any(map(is_xarray, value.values())))


def lost_labels(value: Any) -> str | None:
    """What taking only the values of an xarray object would leave out."""
    if not is_xarray(value):
        return None
    coordinates = list(getattr(value, "coords", ()))
    parts = [f"coordinates {coordinates}"] if coordinates else []
    parts += ["attributes"] if value.attrs else []
    if not parts:
        return None
    values = "each variable's data" if isinstance(value, Mapping) else "x.data"
    return (
        f"the {' and '.join(parts)} of an xarray object are left out. Store it whole with "
        f"gpuarr.save, or give {values}, with each coordinate's values as a further array."
    )


def numpy_takes(value: Any) -> bool:
    """Whether `np.asarray` accepts this plain array: not CuPy's, or torch's in bfloat16."""
    if is_a(value, "torch.Tensor"):
        try:
            value.numpy()
        except (TypeError, RuntimeError):
            return False
    return not cuda.is_cupy_array(value)


def is_mapping(value: object) -> bool:
    """Whether it maps names to arrays. SciPy's dictionary-of-keys matrix is a dict too."""
    return isinstance(value, Mapping) and not any(is_a(value, kind) for kind in _WAYS_OUT)


def readable(value: Any) -> Memory:
    """The memory of an array to save."""
    if type(value) is np.ndarray:
        return _from_numpy(value)
    if is_a(value, "torch.Tensor"):
        return torch_tensors.memory_of(value, writing=False)
    if is_a(value, "jax.Array"):
        return jax_arrays.memory_of(value)
    check_plain(value)
    if message := lost_labels(value):
        process.warn_user(message)
    if is_a(value, "PIL.Image.Image") and value.mode in ("P", "PA"):
        process.warn_user(
            "a palette image is stored as indices into its palette, which is left out: give "
            'image.convert("RGB") for the colours, or numpy.asarray(image) for a mask'
        )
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
        "Small values fit in attrs=; pass rows of different lengths as a list of arrays."
    )


def streamed(value: Any) -> LazyArray | None:
    """Another library's array on disk, to be read a box at a time."""
    if is_in_memory(value) or not any(is_a(value, kind) for kind in _ON_DISK):
        return None
    shape, dtype = value.shape, np.dtype(value.dtype)
    if not shape or not all(shape) or dtype.hasobject or dtype.subdtype:
        return None
    check_storable(dtype)

    def read(box: Box, out: np.ndarray) -> None:
        values = np.asarray(value[box]).astype(dtype, casting="equiv", copy=False)
        if values.shape != out.shape:
            raise ValueError(f"the {type(value).__name__} changed its shape while it was saved")
        out[...] = values.view(out.dtype)

    return LazyArray(tuple(shape), dtype, read, value.chunks, on_workers=False)


def is_in_memory(value: Any) -> bool:
    """True of the values that come by the thousand, and take no work to accept."""
    return type(value).__module__ in ("numpy", "cupy", "torch", "torch.nn.parameter")


def _rounds_integers(values: list[Any] | tuple[Any, ...], array: np.ndarray) -> bool:
    """NumPy turns large integers among floats, or of both signs, into floats without a word."""
    if array.dtype.kind not in "fc" or not (large := np.abs(array) >= 2.0**53).any():
        return False
    given = np.array(values, object)[large]
    exact = (value.item() if hasattr(value, "item") else value for value in given)
    return any(a != b for a, b in zip(exact, array[large].tolist(), strict=True) if a == a)


def writable(value: Any) -> Addressable:
    """The memory of an `out=` array."""
    memory: Addressable | None = None
    if is_a(value, "torch.Tensor"):
        memory = torch_tensors.memory_of(value, writing=True)
    elif not is_a(value, "jax.Array") and not is_a(value, "numpy.ma.MaskedArray"):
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


def _from_protocols(value: Any, *, writing: bool) -> Addressable | None:
    if cuda.is_cupy_array(value):
        check_storable(value.dtype)
        return DeviceArray.of(value)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return dlpack.memory_of(value, writing=writing)
    if hasattr(value, "__cuda_array_interface__"):
        return _from_cuda_interface(value, writing=writing)
    if hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        read_only = not array.flags.writeable or np.isscalar(value)
        check_memory(value, array.ctypes.data, array.shape, writing and read_only)
        return _from_numpy(array)
    return None


def _from_numpy(array: np.ndarray) -> HostArray:
    check_storable(array.dtype)
    return HostArray.of(array)


def _from_cuda_interface(value: Any, *, writing: bool) -> DeviceArray:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a masked array is not a plain array: save its data and its mask")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":  # ambiguous: a record, or a type such as bfloat16
        dtype = np.dtype(getattr(value, "dtype", interface.get("descr", dtype)))
    check_storable(dtype)
    (pointer, read_only), shape = interface["data"], tuple(interface["shape"])
    check_memory(value, pointer, shape, writing and read_only)
    strides = tuple(interface.get("strides") or c_strides(shape, dtype.itemsize))
    runtime = cuda.require_cupy("move the array to the host first").cuda.runtime
    device = cuda.check_device(None)
    try:
        device = runtime.pointerGetAttributes(pointer).device if pointer else device
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"CUDA does not know this array's memory: {error}") from error
    # Version 2 names no stream; its producers use the legacy default one.
    ready = cuda.events_after(cuda.check_device(device), interface.get("stream") or 1)
    return DeviceArray(pointer, shape, strides, dtype, device, value, ready)
