"""The CUDA sides of PyTorch and JAX, as far as gpuarr meets them, on the simulator.

They keep what makes the real ones hazardous: allocators that hand out freed memory at once, and
non-blocking streams that CuPy does not know about.
"""

import contextlib
import math
import sys
import threading
import weakref
from collections import defaultdict
from functools import cached_property
from types import SimpleNamespace

import numpy as np

from gpuarr.devices import cuda


def view_as_cupy(pointer, shape, dtype, gpu):
    """It does not keep the memory alive, just as a queued kernel does not."""
    cupy, nbytes = sys.modules["cupy"], math.prod(shape) * np.dtype(dtype).itemsize
    memory = cupy.cuda.UnownedMemory(pointer, nbytes, None, gpu)
    with cuda.on_device(gpu):
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


class Block:
    """Memory that goes back to its allocator with its last reference."""

    def __init__(self, pointer, size, owner=None):
        self.pointer, self.size, self._owner = pointer, size, owner

    def data_ptr(self):
        return self.pointer

    def nbytes(self):
        return self.size


class Allocator:
    """Hands out the last freed block of the same size and key, or else calls `grow`."""

    def __init__(self, grow):
        self._grow, self._lock = grow, threading.RLock()
        self.free, self.in_use = defaultdict(list), 0

    def take(self, size, *key):
        with self._lock:
            free = self.free[size, *key]
            pointer = free.pop() if free else self._grow(size, *key) if size else 0
            self.in_use += size
        block = Block(pointer, size)
        weakref.finalize(block, self._give_back, free, pointer, size)
        return block

    def _give_back(self, free, pointer, size):
        with self._lock:
            free.append(pointer)
            self.in_use -= size


class OnGpu:
    def __init__(self, block, shape, dtype, gpu):
        self.block, self.shape, self.values_dtype, self.gpu = block, shape, np.dtype(dtype), gpu

    def as_cupy(self, dtype=None):
        return view_as_cupy(self.block.pointer, self.shape, dtype or self.values_dtype, self.gpu)

    def get(self):
        """The values, once all queued work is done."""
        with cuda.on_device(self.gpu) as cupy:
            cupy.cuda.runtime.deviceSynchronize()
            return self.as_cupy(f"u{self.values_dtype.itemsize}").get().view(self.values_dtype)

    @classmethod
    def from_dlpack(cls, array):
        """Of a CuPy array, which it holds no longer than it lives itself."""
        block = Block(array.data.ptr, array.nbytes, array)
        return cls(block, array.shape, array.dtype, array.device.id)


# PyTorch


class Dtype(str):
    pass


class Tensor(OnGpu):
    layout, is_cuda = "strided", True
    is_cpu = is_meta = is_nested = is_quantized = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.dtype = Dtype(f"torch.{self.values_dtype}")
        self.device = SimpleNamespace(type="cuda", index=self.gpu)

    def is_conj(self):
        return False

    is_neg = is_inference = is_conj

    def numel(self):
        return math.prod(self.shape)

    def element_size(self):
        return self.values_dtype.itemsize

    def stride(self):
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def storage_offset(self):
        return 0

    def untyped_storage(self):
        return self.block

    def data_ptr(self):
        return self.block.pointer


class TorchCuda:
    """`torch.cuda`. Freed memory is reused only by the stream that allocated it."""

    class OutOfMemoryError(RuntimeError):
        pass

    def __init__(self):
        self.allocator, self._segments = Allocator(self._grow), {}
        self._thread = threading.local()

    def is_initialized(self):
        return True

    def device_count(self):
        return 2

    def set_device(self, gpu):
        """CUDA is not told until the GPU is used."""
        self._thread.gpu = gpu

    def current_device(self):
        return getattr(self._thread, "gpu", sys.modules["cupy"].cuda.runtime.getDevice())

    def current_stream(self, gpu):
        return SimpleNamespace(cuda_stream=getattr(self._thread, "streams", {}).get(gpu, 0))

    @contextlib.contextmanager
    def stream(self, stream):
        self._thread.streams = {stream.device_id: stream.ptr}
        yield
        del self._thread.streams

    def memory_allocated(self):
        return self.allocator.in_use

    def empty_cache(self):
        for pointers in self.allocator.free.values():
            while pointers:
                self._segments.pop(pointers.pop(), None)

    def _grow(self, size, gpu, stream):
        with cuda.on_device(gpu) as cupy:
            try:
                segment = cupy.cuda.Memory(size)
            except cupy.cuda.runtime.CUDARuntimeError:
                raise self.OutOfMemoryError from None
        self._segments[segment.ptr] = segment
        return segment.ptr


class Torch:
    Tensor, dtype, strided = Tensor, Dtype, "strided"
    float32, int64 = Dtype("torch.float32"), Dtype("torch.int64")
    bfloat16, float8_e4m3fn = Dtype("torch.bfloat16"), Dtype("torch.float8_e4m3fn")
    version = SimpleNamespace(cuda="12.9", hip=None)
    autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=id))
    from_dlpack = staticmethod(Tensor.from_dlpack)

    def __init__(self):
        self.cuda = TorchCuda()

    def empty(self, shape, dtype, device):
        gpu, dtype = int(device.removeprefix("cuda:")), np.dtype(dtype.removeprefix("torch."))
        stream = self.cuda.current_stream(gpu).cuda_stream
        block = self.cuda.allocator.take(math.prod(shape) * dtype.itemsize, gpu, stream)
        return Tensor(block, shape, dtype, gpu)

    def from_numpy(self, array):
        return array


# JAX


class JaxArray(OnGpu):
    sharding = SimpleNamespace(memory_kind="device")
    is_fully_addressable = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.jax, self.dtype = sys.modules["jax"], self.values_dtype
        self.size, self.device = math.prod(self.shape), self.jax.gpus[self.gpu]

    def devices(self):
        return [self.device]

    @cached_property
    def addressable_shards(self):
        """A reference cycle, as in older versions of JAX."""
        return [SimpleNamespace(index=(slice(None),) * len(self.shape), data=self)]

    def is_deleted(self):
        return False

    def block_until_ready(self):
        with cuda.on_device(self.gpu):
            self.device.stream.synchronize()
        return self

    def unsafe_buffer_pointer(self):
        return self.block.pointer

    def __array__(self, dtype=None, copy=None):
        self.jax.bytes_copied_to_host += self.size * self.dtype.itemsize
        return self.get()

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, *, stream, **options):
        with self.device.stream:
            return self.as_cupy().__dlpack__(stream=stream, **options)


class ShardedJaxArray(JaxArray):
    def __init__(self, values, boxes):
        """The GPUs get a box each."""
        self.jax, self.shape, self.dtype = sys.modules["jax"], values.shape, values.dtype
        self.size, self._shards = values.size, []
        for box, gpu in zip(boxes, self.jax.gpus.values(), strict=True):
            self._shards.append(
                SimpleNamespace(index=box, data=self.jax.device_put(values[box], gpu))
            )

    def devices(self):
        return list(self.jax.gpus.values())

    @property
    def addressable_shards(self):
        return self._shards

    def get(self):
        values = np.empty(self.shape, self.dtype)
        for shard in self._shards:
            values[shard.index] = shard.data.get()
        return values


class Jax:
    """It takes its memory at the start. Each GPU has one stream, which orders all reuse."""

    Array = JaxArray
    core = SimpleNamespace(Tracer=type("Tracer", (), {}))
    dtypes = SimpleNamespace(canonicalize_dtype=np.dtype)
    dlpack = SimpleNamespace(from_dlpack=JaxArray.from_dlpack)
    ensure_compile_time_eval = debug_nans = debug_infs = contextlib.nullcontext

    def __init__(self, gpus=(0, 1), preallocated=4 << 20):
        self.allocator, self.bytes_copied_to_host, self.gpus = Allocator(self._grow), 0, {}
        self._defaults = []
        self.lax = SimpleNamespace(broadcast=self._broadcast)
        for gpu in gpus:
            with cuda.on_device(gpu) as cupy:
                stream, arena = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Memory(preallocated)
            self.gpus[gpu] = SimpleNamespace(
                platform="gpu", local_hardware_id=gpu, stream=stream, arena=arena, used=0, pinned=[]
            )

    def default_backend(self):
        return "gpu"

    def devices(self, backend):
        return [backend]

    def local_devices(self, backend):
        return list(self.gpus.values()) if backend == "gpu" else [backend]

    @contextlib.contextmanager
    def default_device(self, device):
        self._defaults.append(device)
        try:
            yield
        finally:
            self._defaults.pop()

    def device_put(self, values, device=None, may_alias=None):
        device = device or self._defaults[-1]
        if device == "cpu":
            return values
        gpu = device.local_hardware_id
        array = JaxArray(self.allocator.take(values.nbytes, gpu), values.shape, values.dtype, gpu)
        with cuda.on_device(gpu) as cupy:
            device.pinned.append(pinned := cupy.cuda.alloc_pinned_memory(values.nbytes or 1))
            np.ndarray(values.shape, values.dtype, pinned)[...] = values
            array.as_cupy().data.copy_from_host_async(pinned.ptr, values.nbytes, device.stream)
        return array

    def _broadcast(self, zero, shape):
        return self.device_put(np.zeros(shape, zero.dtype), zero.device)

    def _grow(self, size, gpu):
        device = self.gpus[gpu]
        if device.used + size > device.arena.size:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        start, device.used = device.used, device.used + size + -size % 256
        return device.arena.ptr + start
