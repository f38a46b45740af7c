"""What the readers of other programs' files share."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuarr.errors import CorruptFileError, GpuarrError
from gpuarr.formats.files import OpenFile
from gpuarr.formats.stored import StoredArray, StoredFile, Unreadable

# What `ast.literal_eval` and `np.dtype` raise between them for bad text.
BAD_TEXT = (
    ValueError,
    TypeError,
    SyntaxError,
    LookupError,
    AttributeError,
    OverflowError,
    MemoryError,
    RecursionError,
    Warning,  # where the user turned warnings into errors
)


def damaged(path: str, what: str) -> CorruptFileError:
    return CorruptFileError(f"{path} is damaged: {what}. Restore it from a copy.")


def attempt(open_array: Callable[..., StoredArray], *arguments: Any) -> StoredArray | Unreadable:
    try:
        return open_array(*arguments)
    except GpuarrError as error:
        # A fresh error, whose traceback does not keep the file open.
        return Unreadable(type(error)(*error.args))


def foreign_file(
    file: OpenFile, kind: str, arrays: dict[str, Any], attrs: dict[str, Any] | None = None
) -> StoredFile:
    return StoredFile(file.path, kind, arrays, len(arrays) == 1, attrs or {}, None, file.close)


def read_exactly(file: OpenFile, offset: int, out: np.ndarray) -> None:
    """Fill a flat uint8 array from a position in the file."""
    rest = out.data
    while rest:
        try:
            count = os.preadv(file.descriptor, [rest[: 1 << 30]], offset)
        except OSError as error:
            error.filename = file.path
            raise
        if not count:
            raise damaged(file.path, "it was cut short after it was opened")
        rest, offset = rest[count:], offset + count


def is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(
        type(extent) is int and 0 <= extent < 1 << 64 for extent in value
    )
