"""Reading `.pt` files without ever running code from them.

`torch.load(weights_only=True)` interprets the pickle in Python, which holds the GIL for longer than
a fast drive needs to deliver the file. Plain tensors in plain containers are rebuilt here instead,
as NumPy arrays, under a shorter list of permitted names. PyTorch gets every other file.
"""

import io
import operator
import pickle
import struct
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import deflate
import numpy as np

from gpuarr.errors import CorruptFileError, UnsupportedError, naming
from gpuarr.formats import limits
from gpuarr.formats.foreign.zip_member import ZipMember
from gpuarr.layout.dtypes import extension_dtype
from gpuarr.layout.grid import Shape
from gpuarr.packing.pickle_limits import check_sample
from gpuarr.packing.torch_fallback import SUBJECT, list_only_archive, read_with_torch
from gpuarr.storage.source import ByteSource

_ZIP_END = struct.Struct("<4s6xH4xI2x")  # mark, entries, where they start
_ZIP64_END_BYTES = 76  # of the two records that may come before it
# Mark, method, CRC, size, the lengths of its name, extras and comment, and where its header is.
_ZIP_ENTRY = struct.Struct("<4s6xH4xI4xIHHH8xI")
_ZIP_HEADER = struct.Struct("<26xHH")  # the lengths of the name and extras that precede the data

_STORAGE_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "ShortStorage": "int16",
}
# These have no class of storage, and come beside an untyped one.
_NEWER_DTYPES = frozenset(
    {"uint16", "uint32", "uint64"}
    | {f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")}
)


def read_torch(data: bytes) -> Any:
    try:
        return _read_plain(_Archive(data), SUBJECT, len(data))
    except (CorruptFileError, UnsupportedError):
        raise
    except Exception:  # a pickle can fail in any way, and PyTorch has the last word on it
        return read_with_torch(data)


def read_lazily(file: ByteSource, verify: bool) -> Any:
    """Each plain tensor comes as a `TensorInFile`."""
    try:
        return _read_plain(_LazyArchive(file, verify), file.path, file.size())
    except (CorruptFileError, UnsupportedError, OSError, MemoryError):
        raise
    except Exception:
        with naming(lambda: file.path):
            return read_with_torch(file.read_at(0, file.size()))


def _read_plain(archive: "_Archive | _LazyArchive", path: str, file_bytes: int) -> Any:
    order = archive.read("byteorder") if "byteorder" in archive.members else b"little"
    if sys.byteorder != "little" or order != b"little" or "constants.pkl" in archive.members:
        raise ValueError("not a plain little-endian file")
    pickled = archive.read("data.pkl")
    check_sample(pickled, path, file_bytes)
    return _Unpickler(pickled, archive.storage).load()


@dataclass(frozen=True, repr=False)
class TensorInFile:
    """The offset and the strides are in bytes, and lie within the member."""

    member: ZipMember
    shape: Shape
    dtype: np.dtype
    offset: int
    strides: Shape
    requires_grad: bool = field(compare=False)
    parameter: bool = field(default=False, compare=False)

    __setstate__ = None  # or the pickle could change it after the checks


class _Archive:
    """A zip archive as torch.save writes it, in a fraction of the time that zipfile takes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.members: dict[str, tuple[int, int, int]] = {}
        mark, count, at = _ZIP_END.unpack_from(data, len(data) - _ZIP_END.size)
        if mark != b"PK\5\6" or count == 0xFFFF or not data.startswith(b"PK\3\4"):
            raise ValueError("not a small zip archive")
        total = 0
        for _ in range(count):
            mark, method, crc, size, name, extras, note, header = _ZIP_ENTRY.unpack_from(data, at)
            at += _ZIP_ENTRY.size
            if mark != b"PK\1\2" or method:
                raise ValueError("compressed, or over 4 GiB")
            self.members[data[at : at + name].partition(b"/")[2].decode()] = header, size, crc
            at, total = at + name + extras + note, total + size
        if len(data) - _ZIP_END.size - at not in (0, _ZIP64_END_BYTES) or total > len(data):
            raise ValueError("several archives in a row, or members that overlap")

    def read(self, name: str) -> bytes:
        header, size, crc = self.members[name]
        start = header + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(self._data, header))
        member = self._data[start : start + size]
        # torch.save can be told to leave the checksums at zero.
        if len(member) < size or (crc and deflate.crc32(member) != crc):
            raise CorruptFileError(f"it is damaged ({name} does not match its checksum)")
        return member

    storage = read


class _LazyArchive:
    """Leaves the tensors' bytes in the file, which may be too large to hold."""

    def __init__(self, file: ByteSource, verify: bool) -> None:
        if file.read_at(0, 4) != b"PK\3\4":
            raise ValueError("not a zip archive")
        self._file, self._verify = file, verify
        self.members = {info.filename.partition("/")[2]: info for info in list_only_archive(file)}

    def read(self, name: str) -> bytes:
        member = self.storage(name)
        limits.check_room(self._file.path, name, member.size, self._file.size())
        return member.read_start(member.size)

    def storage(self, name: str) -> ZipMember:
        info = self.members[name]
        return ZipMember(self._file, info, self._verify and info.CRC != 0)


@dataclass(slots=True, eq=False)
class TorchDtype:
    """Or a class of storage. It is no string, which would pass for the file's text."""

    name: str

    def __repr__(self) -> str:
        return f"torch.{self.name}"


@dataclass(slots=True, eq=False)
class _Storage:
    """Only the source of a tensor. It is no tuple, which would pass for a sample's parts."""

    dtype: TorchDtype
    data: bytes | ZipMember

    def __repr__(self) -> str:
        return "a torch storage"


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, open_storage: Callable[[str], bytes | ZipMember]) -> None:
        super().__init__(io.BytesIO(pickled), encoding="utf-8")
        self._open_storage = open_storage
        self._storages: dict[str, bytes | ZipMember] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is handed, so it gets nothing shared and mutable.
        if module == "torch" and name in _STORAGE_DTYPES:
            return TorchDtype(_STORAGE_DTYPES[name])
        if (module == "torch" and name in _NEWER_DTYPES) or name == "UntypedStorage":
            return TorchDtype(name)
        return partial(_BUILDERS[module, name])  # any other name is not plain data

    def persistent_load(self, reference: Any) -> _Storage:
        _, dtype, key, _device, _count = reference
        if key not in self._storages:
            self._storages[key] = self._open_storage(f"data/{key}")
        return _Storage(dtype, self._storages[key])


def _new_counter(counts: Any) -> Counter[Any]:
    if type(counts) is not dict:  # with a stride of 0, a tensor can have any length
        raise ValueError("not a plain Counter")
    return Counter(counts)


def _new_ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:
    if type(pairs) not in (list, tuple):
        raise ValueError("not a plain OrderedDict")
    return OrderedDict(pairs)


@cache
def _numpy_dtype(name: str) -> np.dtype:
    if name not in _NEWER_DTYPES and name not in _STORAGE_DTYPES.values():
        raise ValueError("not a plain dtype")
    return np.dtype(name) if hasattr(np, name) else extension_dtype(name)


def _rebuild_tensor(
    storage: _Storage,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    hooks: Any,
    lazy_signs: Any = None,
) -> Any:
    dtype, data = _numpy_dtype(storage.dtype.name), storage.data
    if lazy_signs or not isinstance(data, bytes | ZipMember):
        raise ValueError("not a plain tensor")
    if type(shape) is not tuple or type(strides) is not tuple or len(shape) > limits.MAX_READ_RANK:
        raise ValueError("not a plain shape")
    numbers = (offset, *shape, *strides)
    if len(shape) != len(strides) or set(map(type, numbers)) != {int}:
        raise ValueError("not a plain shape")
    size, stored_bytes = dtype.itemsize, len(data) if isinstance(data, bytes) else data.size
    if min(shape, default=1) == 0:
        offset, strides = 0, (0,) * len(shape)
    else:
        # In Python's integers: NumPy's own check can overflow, and passes any empty buffer.
        last = offset + sum(map(operator.mul, shape, strides)) - sum(strides)
        if min(numbers) < 0 or (last + 1) * size > stored_bytes:
            raise CorruptFileError("it is damaged (a tensor lies outside its storage)")
    steps = tuple([step * size for step in strides])
    if isinstance(data, bytes):
        return np.ndarray(shape, dtype, data, offset * size, steps)
    return TensorInFile(data, shape, dtype, offset * size, steps, bool(requires_grad))


def _rebuild_parameter(tensor: Any, requires_grad: bool, hooks: Any) -> Any:
    if isinstance(tensor, TensorInFile):
        return replace(tensor, parameter=True, requires_grad=bool(requires_grad))
    return tensor


def _rebuild_with_dtype(storage: _Storage, *rest: Any) -> Any:
    return _rebuild_tensor(_Storage(rest[5], storage.data), *rest[:5], *rest[6:])


_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch._utils", "_rebuild_tensor_v3"): _rebuild_with_dtype,
    ("torch._utils", "_rebuild_parameter"): _rebuild_parameter,
    ("collections", "Counter"): _new_counter,  # a scheduler's milestones
    ("collections", "OrderedDict"): _new_ordered_dict,
}
