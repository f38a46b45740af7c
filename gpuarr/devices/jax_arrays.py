"""JAX's arrays as plain memory, and new ones in the memory that it has preallocated."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from gpuarr.devices import cuda, dlpack
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import Addressable, Memory, Tile, TiledArray, with_unit_axes
from gpuarr.errors import DeviceError, UnsupportedError
from gpuarr.layout.dtypes import check_storable, is_extension
from gpuarr.layout.grid import Box, Shape, box_shape, c_strides

_WORTH_COMPILING_BYTES = 1 << 20  # JAX compiles a kernel for each shape that it fills


def check_has_values(array: Any) -> None:
    import jax

    if isinstance(array, jax.core.Tracer):
        raise TypeError("a traced JAX array has no values yet: save it outside jit, vmap and grad")
    if not isinstance(array.dtype, np.dtype):
        raise TypeError(f"a JAX array of {array.dtype} is opaque: use jax.random.key_data(x)")
    if array.is_deleted():
        raise ValueError("this JAX array was deleted or donated: save it before that, or a copy")


def memory_of(array: Any) -> Memory:
    """Each shard stays where it is."""
    check_has_values(array)
    check_storable(array.dtype)
    shape = tuple(array.shape)
    if not math.prod(shape):
        return HostArray.of(np.empty(shape, array.dtype))
    if len(array.devices()) == 1 and array.is_fully_addressable:
        # In older versions of JAX, asking for its one shard ties it in a reference cycle.
        return _tile(tuple(slice(0, size) for size in shape), array).memory
    shards: dict[Any, Any] = {}
    for shard in array.addressable_shards:
        shards.setdefault(tuple(map(_span, shard.index, shape)), shard.data)  # one of its replicas
    if sum(data.size for data in shards.values()) < math.prod(shape):
        raise TypeError(
            "other processes hold parts of this JAX array: save each of x.addressable_shards, or "
            "the result of jax.experimental.multihost_utils.process_allgather"
        )
    tiles = [_tile(tuple(slice(*span) for span in key), shards[key]) for key in sorted(shards)]
    return tiles[0].memory if len(tiles) == 1 else TiledArray(shape, array.dtype, tiles)


def _span(index: slice | int, size: int) -> tuple[int, int]:
    """In older versions of JAX, pmap's shards have a position on its axis, which they lack."""
    return index.indices(size)[:2] if isinstance(index, slice) else (index, index + 1)


def _tile(box: Box, data: Any) -> Tile:
    memory: Addressable
    (device,) = data.devices()
    on_gpu = device.platform == "gpu" and data.sharding.memory_kind in (None, "device")
    if on_gpu and not _is_packed(data.dtype) and cuda.has_cupy():
        # A computation that failed raises here. A stream that waited for it would not.
        memory = dlpack.memory_of(data.block_until_ready(), writing=False)
    else:
        memory = HostArray.of(np.asarray(data))
    return Tile(box, with_unit_axes(memory, box_shape(box)))


def _is_packed(dtype: np.dtype) -> bool:
    """On a GPU, several such items share a byte."""
    return is_extension(dtype) and dtype.itemsize == 1 and not dtype.name.startswith("float8")


def check_dtype(dtype: np.dtype, *, on_gpu: bool) -> None:
    import jax

    way_out = "load it without framework="
    if on_gpu and _is_packed(dtype):
        way_out = 'load it with device="cpu", and move it with jax.device_put'
    elif dtype.isnative and (is_extension(dtype) or dtype.char in "?bhilqBHILQefdFD"):
        if jax.dtypes.canonicalize_dtype(dtype) == dtype:
            return
        way_out = 'call jax.config.update("jax_enable_x64", True) first'
    raise UnsupportedError(f"jax cannot hold dtype {dtype} exactly: {way_out}")


def held_dtype(dtype: np.dtype) -> np.dtype:
    """Unless `jax_enable_x64` is set, JAX holds 64-bit numbers in 32 bits."""
    import jax

    if dtype.isnative and dtype.char in "lqLQdD":
        return np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    return dtype


def narrowed(array: np.ndarray, name: Any) -> np.ndarray:
    """The same values in the dtype that JAX holds them in. It would itself cut them silently."""
    dtype = held_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype)
        changed = (narrow != array) & ~np.isnan(array)
    if changed.any():
        way_out = 'call jax.config.update("jax_enable_x64", True) first'
        if dtype.kind in "fc":
            way_out += f', or round it with astype("{dtype}") in transform='
        raise UnsupportedError(
            f"{name!r} has the value {array[changed][0]}, which jax's {dtype} cannot hold "
            f"exactly: {way_out}"
        )
    return narrow


def sees_gpu() -> bool:
    import jax

    return bool(jax.default_backend() == "gpu")


def _gpus() -> dict[int, Any]:
    import jax

    return {each.local_hardware_id: each for each in jax.local_devices(backend="gpu")}


def choose_gpu(current: int) -> int:
    """jax.distributed gives each process its GPUs without making one of them current."""
    with suppress(RuntimeError):  # it has none
        return current if current in _gpus() else min(_gpus())
    return current


@contextmanager
def _making(shape: Shape, dtype: np.dtype, index: int) -> Iterator[Any]:
    """Gives JAX's device for a new array."""
    try:
        place = _gpus()[index]
    except (RuntimeError, KeyError) as error:
        raise DeviceError(
            f"jax cannot make an array on GPU {index} ({error!r}). "
            'Install its CUDA build, or pass device="cpu".'
        ) from error
    try:
        yield place
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise cuda.DeviceMemoryError(
            f"JAX has no room on GPU {index} for {dtype} of shape {shape}. Free some, raise "
            "XLA_PYTHON_CLIENT_MEM_FRACTION, or read it in parts with gpuarr.open(path)."
        ) from error


def allocate(
    shape: Shape, dtype: np.dtype, device: int, committed: bool = True
) -> tuple[Any, Addressable]:
    """An array that nothing else has seen, so that filling it in place changes no value in use."""
    import jax

    # Looking for NaNs would leave a host copy of the zeros in the array, to be shown for ever.
    with _making(shape, dtype, device) as place, jax.debug_nans(False), jax.debug_infs(False):
        # Once it is ready, XLA is done with whatever the memory held before.
        array = _zeros(shape, dtype, place, committed).block_until_ready()
    pointer = array.unsafe_buffer_pointer() if array.size else 0
    strides = c_strides(shape, dtype.itemsize)
    return array, DeviceArray(pointer, shape, strides, dtype, device, array, ())


def _zeros(shape: Shape, dtype: np.dtype, place: Any, committed: bool) -> Any:
    import jax

    with jax.ensure_compile_time_eval(), jax.default_device(place):
        if math.prod(shape) * dtype.itemsize >= _WORTH_COMPILING_BYTES:
            # Under a mesh, JAX computes on all its GPUs. Within jit, leaving it is a ValueError.
            with suppress(ValueError), getattr(jax, "set_mesh", nullcontext)(None):
                return jax.lax.broadcast(_put(np.zeros((), dtype), place, committed), shape)
        return _put(np.zeros(shape, dtype), place, committed)


def from_numpy(array: np.ndarray, gpu: int | None = None, committed: bool = True) -> Any:
    """On the host, the result may share the array's memory."""
    import jax

    if gpu is None:
        # Where JAX has only CPUs, "cpu" singles out none of them.
        committed = committed and jax.default_backend() != "cpu"
        return _put(array, jax.local_devices(backend="cpu")[0], committed, may_alias=True)
    with _making(array.shape, array.dtype, gpu) as place:
        return _put(array, place, committed).block_until_ready()


def _put(array: np.ndarray, place: Any, committed: bool, **options: Any) -> Any:
    """JAX never moves an array that is committed to its device, so a mesh could not use it."""
    import jax

    with jax.default_device(place):
        return jax.device_put(array, place if committed else None, **options)
