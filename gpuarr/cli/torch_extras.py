"""What training scripts put in a `.pt` file beside tensors, and PyTorch refuses by default."""

import argparse
import math
import pathlib
from typing import Any

import numpy as np

from gpuarr.formats import limits

_NUMPY_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)


class NumpyDtype:
    """NumPy's own would let a file turn its bytes into pointers to objects."""

    def __init__(self, code: str, *flags: Any) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class NumpyArray:
    """A pickle makes an array empty, and then gives it its values. Only plain ones are kept."""

    def __init__(self, *placeholders: Any) -> None:
        self.values: np.ndarray | None = None

    def __setstate__(self, state: Any) -> None:
        _, shape, kind, is_fortran, data = state
        if not _is_plain(kind):
            return
        if len(shape) > limits.MAX_READ_RANK or math.prod(shape) * kind.dtype.itemsize != len(data):
            raise ValueError("its bytes do not fit its shape")
        self.values = np.ndarray(shape, kind.dtype, data, order="F" if is_fortran else "C")


def _is_plain(kind: Any) -> bool:
    return type(kind) is NumpyDtype and kind.dtype.kind in "biufcSU"


def _scalar(kind: Any, data: bytes) -> Any:
    if not _is_plain(kind):
        return NumpyArray()
    if len(data) != kind.dtype.itemsize:
        raise ValueError("its bytes do not fit its dtype")
    return np.ndarray((), kind.dtype, data)[()]


def permitted() -> list[tuple[Any, str]]:
    """For `torch.serialization.safe_globals`: what stands for each name in a pickle."""
    found: list[tuple[Any, str]] = [
        (argparse.Namespace, "argparse.Namespace"),
        (NumpyDtype, "numpy.dtype"),
        (NumpyArray, "numpy.ndarray"),
    ]
    for module in _NUMPY_MODULES:
        found += [(_scalar, f"{module}.scalar"), (NumpyArray, f"{module}._reconstruct")]
    for module in ("pathlib", "pathlib._local"):
        found += [(kind, f"{module}.{kind.__name__}") for kind in _PATHS]
    return found
