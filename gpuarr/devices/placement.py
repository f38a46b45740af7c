"""Where a loaded array goes, and as which library's type."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarr.devices import cuda, host
from gpuarr.devices.intake import Memory
from gpuarr.errors import DeviceError, UnsupportedError
from gpuarr.layout.dtypes import bits_dtype, is_extension
from gpuarr.layout.grid import Shape

_JAX_ALIGNMENT = 64  # JAX copies host memory that is aligned less


@dataclass(frozen=True)
class Placement:
    gpu: int | None  # None is the host
    named: bool  # the user asked for this place, rather than "auto"
    framework: str | None = None

    def __post_init__(self) -> None:
        if self.framework not in (None, "torch", "jax"):
            raise ValueError(f'framework must be None, "torch" or "jax", not {self.framework!r}')

    @classmethod
    def parse(cls, device: Any, framework: str | None = None) -> "Placement":
        if _is_auto(device):
            try:
                return cls(cuda.check_device(None), False, framework)
            except DeviceError:
                return cls(None, False, framework)
        return cls(_parse_device(device), True, framework)

    @classmethod
    def beside_out(cls, device: Any) -> "Placement | None":
        """With `out=`, "auto" means wherever that is."""
        return None if _is_auto(device) else cls.parse(device)

    def for_dtype(self, dtype: np.dtype, *, among_others: bool = False) -> "Placement":
        """Where this dtype goes. Strings beside other arrays may always stay on the host."""
        if among_others and dtype.kind in "SUTO":
            return Placement(None, self.named)
        if self.framework:
            _framework_dtype(self.framework, dtype)
            return self
        if self.gpu is None or cuda.can_compute_on(dtype):
            return self
        if not self.named:
            return Placement(None, False)
        raise UnsupportedError(
            f'CuPy cannot compute on dtype {dtype}. Load it with device="cpu" and convert it'
            + (', or pass framework="torch".' if is_extension(dtype) else ".")
        )

    def allocate(self, shape: Shape, dtype: np.dtype) -> tuple[Any, Memory]:
        """A new array and its memory. Once that is filled, `finish` gives what the user gets."""
        if self.gpu is None:
            values = host.allocate(shape, dtype, _JAX_ALIGNMENT if self.framework == "jax" else 0)
            return values, host.HostArray.of(values, zeroed=True)
        holder = dtype if cuda.can_compute_on(dtype) else bits_dtype(dtype)
        values = cuda.allocate(shape, holder, self.gpu)
        return values, cuda.DeviceArray.of(values, dtype)

    def finish(self, values: Any, dtype: np.dtype) -> Any:
        if self.framework is None:
            return values
        if self.gpu is None:
            return _convert(self.framework, values, dtype)
        with cuda.on_device(self.gpu):
            try:
                return _convert(self.framework, values, dtype)
            except (RuntimeError, AssertionError) as error:
                raise DeviceError(
                    f"{self.framework} cannot take an array on GPU {self.gpu} ({error}). "
                    'Install its CUDA build, or pass device="cpu".'
                ) from error


def _is_auto(device: Any) -> bool:
    return isinstance(device, str) and device.strip().lower() == "auto"


def _parse_device(device: Any) -> int | None:
    if type(device).__module__.partition(".")[0] == "cupy" and hasattr(device, "id"):
        device = device.id
    if isinstance(device, int | np.integer) and not isinstance(device, bool):
        return cuda.check_device(int(device))
    is_text = isinstance(device, str) or type(device).__module__ == "torch"
    text = str(device).strip().lower() if is_text else ""
    if text in ("cpu", "cpu:0"):
        return None
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", text):
        return cuda.check_device(int(match[1]) if match[1] else None)
    raise (ValueError if is_text else TypeError)(
        'device must be a GPU\'s index, "cuda", "cuda:1", a CuPy or PyTorch device, "cpu" or '
        f'"auto", not {device!r}'
    )


def _framework_dtype(framework: str, dtype: np.dtype) -> Any:
    way_out = "load it without framework="
    if framework == "torch":
        import torch

        found = getattr(torch, dtype.name, None)
        if isinstance(found, torch.dtype) and dtype.isnative:
            return found
    else:
        import jax

        if dtype.isnative and (is_extension(dtype) or dtype.char in "?bhilqBHILQefdFD"):
            if jax.dtypes.canonicalize_dtype(dtype) == dtype:
                return dtype
            way_out = 'call jax.config.update("jax_enable_x64", True) first'
    raise UnsupportedError(f"{framework} cannot hold dtype {dtype} exactly: {way_out}")


def _convert(framework: str, values: Any, dtype: np.dtype) -> Any:
    on_host = isinstance(values, np.ndarray)
    if framework == "jax":
        import jax

        if on_host:
            return jax.device_put(values, jax.devices("cpu")[0], may_alias=True)
        return jax.dlpack.from_dlpack(values).view(dtype)
    import torch

    if is_extension(dtype):
        values = values.view(f"i{dtype.itemsize}")
    tensor = torch.from_numpy(values) if on_host else torch.from_dlpack(values)
    return tensor.view(_framework_dtype(framework, dtype))
