"""Where a loaded array goes, and as which library's type."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuarr import process
from gpuarr.devices import cuda, host, jax_arrays, torch_tensors
from gpuarr.devices.memory import Addressable
from gpuarr.errors import DeviceError, UnsupportedError
from gpuarr.layout.dtypes import as_complex, is_extension
from gpuarr.layout.grid import Shape

_FRAMEWORKS: dict[str | None, Any] = {"torch": torch_tensors, "jax": jax_arrays}
_JAX_ALIGNMENT = 64  # JAX copies host memory that is aligned less
_SMALL_BYTES = 16 << 20


@dataclass(frozen=True)
class Placement:
    gpu: int | None  # None is the host
    named: bool  # the user asked for this place, rather than "auto"
    framework: str | None = None

    def __post_init__(self) -> None:
        if self.framework not in (None, "torch", "jax"):
            raise ValueError(f'framework must be None, "torch" or "jax", not {self.framework!r}')
        if self.framework and self.gpu is None and not self.named:
            _warn_if_only_cupy_is_missing(self.framework)

    @classmethod
    def parse(cls, device: Any, framework: str | None = None) -> "Placement":
        if is_auto(device):
            try:
                return cls(_current_gpu(framework), False, framework)
            except DeviceError:
                return cls(None, False, framework)
        return cls(_parse_device(device, framework), True, framework)

    @classmethod
    def beside_out(cls, device: Any) -> "Placement | None":
        """With `out=`, "auto" means wherever that is."""
        return None if is_auto(device) else cls.parse(device)

    def for_dtype(self, dtype: np.dtype, *, among_others: bool = False) -> "Placement":
        """Where this dtype goes. Strings beside other arrays may always stay on the host."""
        if among_others and dtype.kind in "SUTO":
            return Placement(None, self.named)
        if self.framework:
            _FRAMEWORKS[self.framework].check_dtype(as_complex(dtype), on_gpu=self.gpu is not None)
            return self
        if self.gpu is None or cuda.can_compute_on(as_complex(dtype) if self.named else dtype):
            return self
        if not self.named:
            return Placement(None, False)
        raise UnsupportedError(
            f'CuPy cannot compute on dtype {dtype}. Load it with device="cpu" and convert it'
            + (', or pass framework="torch".' if is_extension(dtype) else ".")
        )

    def result_dtype(self, dtype: np.dtype) -> np.dtype:
        """Only NumPy has records."""
        return dtype if self.gpu is None and not self.framework else as_complex(dtype)

    def allocate(self, shape: Shape, dtype: np.dtype) -> tuple[Any, Addressable]:
        """A new array and its memory. Once that is filled, `finish` gives what the user gets.

        On a GPU each library's own allocator provides it, and orders its reuse.
        """
        dtype = self.result_dtype(dtype)
        if self.gpu is None:
            # Small zeros are not free, and would be written here rather than on the threads.
            if self.framework != "jax" and math.prod(shape) * dtype.itemsize <= _SMALL_BYTES:
                return (values := np.empty(shape, dtype)), host.HostArray.of(values)
            values = host.allocate(shape, dtype, _JAX_ALIGNMENT if self.framework == "jax" else 0)
            return values, host.HostArray.of(values, zeroed=True)
        if self.framework == "jax":
            return jax_arrays.allocate(shape, dtype, self.gpu, committed=self.named)
        return _FRAMEWORKS.get(self.framework, cuda).allocate(shape, dtype, self.gpu)

    def allocate_next(self, shape: Shape, dtype: np.dtype) -> tuple[Any, Addressable]:
        """The same for one of many batches, without `wait_for_reuse`, on their consumer's thread.

        It may get an earlier batch's memory, so it follows the work on the consumer's streams.
        """
        values, memory = self.allocate(shape, dtype)
        if isinstance(memory, cuda.DeviceArray) and self.framework is None:
            memory = replace(memory, ready=memory.ready + torch_tensors.events(memory.device))
        return values, memory

    def wait_for_reuse(self) -> None:
        """Call it between allocating results and filling them.

        CuPy hands out a dropped array's memory at once, though any stream may still be reading it.
        """
        if self.gpu is not None and self.framework is None:
            cuda.synchronize(self.gpu)

    def finish(self, values: Any) -> Any:
        if self.framework is None or self.gpu is not None:
            return values
        if self.framework == "jax":
            return jax_arrays.from_numpy(values, committed=self.named)
        return torch_tensors.from_numpy(values)


def _current_gpu(framework: str | None) -> int:
    # PyTorch puts off selecting a GPU until it is used, so CUDA's answer may not be its own.
    gpu = cuda.check_device(torch_tensors.current_gpu() if framework == "torch" else None)
    return jax_arrays.choose_gpu(gpu) if framework == "jax" else gpu


def _warn_if_only_cupy_is_missing(framework: str) -> None:
    if cuda.has_cupy() or not _FRAMEWORKS[framework].sees_gpu():
        return
    process.warn_user(
        f"{framework} sees a GPU, but gpuarr needs CuPy to reach it, so the result is on the "
        'host. Install gpuarr\'s cuda12 or cuda13 extra, or pass device="cpu".',
        RuntimeWarning,
    )


def is_auto(device: Any) -> bool:
    return isinstance(device, str) and device.strip().lower() == "auto"


def _parse_device(device: Any, framework: str | None) -> int | None:
    if type(device).__module__.partition(".")[0] == "cupy" and hasattr(device, "id"):
        device = device.id
    if isinstance(device, int | np.integer) and not isinstance(device, bool):
        return cuda.check_device(int(device))
    is_text = isinstance(device, str) or type(device).__module__ == "torch"
    text = str(device).strip().lower() if is_text else ""
    if text in ("cpu", "cpu:0"):
        return None
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", text):
        return cuda.check_device(int(match[1])) if match[1] else _current_gpu(framework)
    raise (ValueError if is_text else TypeError)(
        'device must be a GPU\'s index, "cuda", "cuda:1", a CuPy or PyTorch device, "cpu" or '
        f'"auto", not {device!r}'
    )
