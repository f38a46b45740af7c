"""From a file's bytes to the value that it holds, and from there to the part that `key` names."""

import io
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from gpuarr.errors import UnsupportedError, some_of
from gpuarr.formats import limits
from gpuarr.formats.foreign import npy, refusals, safetensors
from gpuarr.formats.foreign.common import damaged
from gpuarr.formats.manifest import LONE_NAME
from gpuarr.packing.torch_fallback import SUBJECT, is_only_archive
from gpuarr.packing.torch_files import read_torch
from gpuarr.storage.source import MemorySource

_MOST_KEYS_NAMED = 30
_CHECKED_MEMBER_BYTES = 1 << 20  # a smaller one costs less to read than to check first
_SIP_BYTES = 32
_ARRAY_BYTES = 16 << 10  # the least that a pack takes for each of a sample's parts

Key = tuple[Any, ...]


def is_array_file(name: str) -> bool:
    return name.lower().endswith(tuple(_READERS))


def read_value(name: str, data: bytes, key: Key) -> Any:
    """The suffix picks the reader. A file that has none is its bytes."""
    if data.startswith(refusals.LFS_MARK):
        raise UnsupportedError(f"it is {refusals.LFS_POINTER}")
    reader = _READERS.get(name[name.rfind(".") :].lower())
    if reader is None:
        if key:
            raise ValueError(f"a key reaches only into {', '.join(_READERS)} files")
        return data
    value = select(reader(data), key)
    if reader is read_torch:
        _check_expansion(value, len(data))
    return value


def _read_npy(data: bytes) -> np.ndarray:
    shape, dtype, offset, fortran = _read_header(lambda count: data[:count], len(data), LONE_NAME)
    return np.ndarray(shape, dtype, data, offset, order="F" if fortran else "C")


def _read_header(read_start: Callable[[int], bytes], size: int, name: str) -> npy.Header:
    header = npy.read_header(read_start, size, SUBJECT, name)
    if header.offset + math.prod(header.shape) * header.dtype.itemsize != size:
        if rest := npy.describe_rest(SUBJECT, name, header, size):
            raise UnsupportedError(rest[0])
        raise damaged(SUBJECT, f"it is too short for {header.dtype} {header.shape}")
    if size == header.offset:
        limits.check_array(SUBJECT, name, header.shape, header.dtype.itemsize or 1)
    return header


class _Npz(Mapping[str, np.ndarray]):
    """Decompresses only the members that are asked for, and no more than their headers claim."""

    def __init__(self, data: bytes) -> None:
        with _reporting_zip_damage():
            self._archive, self._size = zipfile.ZipFile(io.BytesIO(data)), len(data)
        members = self._archive.infolist()
        self._members = {info.filename.removesuffix(".npy"): info for info in members}
        if len(self._members) < len(members):
            raise UnsupportedError("it has several arrays of one name: save it again with one")
        if sum(info.compress_size for info in members) > len(data):
            raise damaged(SUBJECT, "its members overlap, or reach beyond its end")
        if not is_only_archive(MemorySource(SUBJECT, data), members):
            raise UnsupportedError(
                "it holds more data than one .npz, which would be lost: save all of its arrays "
                "with one call of numpy.savez"
            )

    def __getitem__(self, name: str) -> np.ndarray:
        info = self._members[name]
        if info.file_size > _CHECKED_MEMBER_BYTES:
            if info.compress_type != zipfile.ZIP_DEFLATED:
                limits.check_room(SUBJECT, f"{name!r}, with bytes", info.file_size, self._size)
            _read_header(partial(self._read, info), info.file_size, name)
        return _read_npy(self._read(info, info.file_size))

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def _read(self, info: zipfile.ZipInfo, count: int) -> bytes:
        with _reporting_zip_damage(), self._archive.open(info) as member:
            if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                return member.read(count)
            # With other methods, zipfile inflates all that it has taken in, however much that is.
            member.MIN_READ_SIZE, data = _SIP_BYTES, bytearray()  # type: ignore[attr-defined]
            while len(data) < count and (more := member.read1(_SIP_BYTES)):  # type: ignore[attr-defined]
                data += more
            return bytes(data[:count])


@contextmanager
def _reporting_zip_damage() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise UnsupportedError(f"its zip archive cannot be read ({error}): unzip it") from error
    except Exception as error:  # zipfile passes on whatever its parsers raise
        raise damaged(SUBJECT, f"its zip archive is cut short or invalid ({error})") from error


def _read_safetensors(data: bytes) -> dict[str, np.ndarray]:
    checked = safetensors.open_safetensors(MemorySource(SUBJECT, data))
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    return {
        name: np.ndarray(tensor.shape, tensor.dtype, data, start + entries[name]["data_offsets"][0])
        for name, tensor in checked.get_all().items()
    }


def _check_expansion(value: Any, file_bytes: int) -> None:
    """A stride of 0 repeats a value without end, and each entry of a dict becomes an array."""
    pending, needed, room = [value], 0, limits.room(file_bytes)
    while pending and needed <= room:
        item = pending.pop()
        if isinstance(item, Mapping):
            needed += _ARRAY_BYTES * len(item)
            pending += item.values()
        elif isinstance(item, list | tuple):
            needed += limits.OBJECT_BYTES * len(item)
            pending += item
        elif hasattr(item, "itemsize"):
            needed += math.prod(getattr(item, "shape", ())) * item.itemsize
        elif isinstance(item, str | bytes | bytearray):
            needed += len(item)
    limits.check_room(SUBJECT, "values", needed, file_bytes)


_READERS: dict[str, Callable[[bytes], Any]] = {
    ".pt": read_torch,
    ".pth": read_torch,
    ".npy": _read_npy,
    ".npz": _Npz,
    ".safetensors": _read_safetensors,
}


def parse_key(key: Any) -> Key:
    if key is None:
        return ()
    steps = key.split("/") if isinstance(key, str) else key
    steps = tuple(steps) if isinstance(steps, list | tuple) else (steps,)
    if not all(isinstance(step, str | int | np.integer) for step in steps):
        raise TypeError(f'key must be a path such as "a/33" or ("a", 33), not {key!r}')
    return tuple(step if isinstance(step, str) else int(step) for step in steps)


def select(value: Any, key: Key) -> Any:
    """Follow `key` through dicts and lists. "33" finds 33, and ("a", "b") finds "a/b"."""
    taken = 0
    while taken < len(key):
        if isinstance(value, Mapping):
            choices = list(value)
        else:
            choices = list(range(len(value))) if isinstance(value, list | tuple) else []
        choice, taken = _match(choices, key, taken)
        value = value[choice]
    return value


def _match(choices: list[Any], key: Key, taken: int) -> tuple[Any, int]:
    """The choice that the next steps of `key` name, and how many steps are taken with those."""
    if key[taken] in choices:
        return key[taken], taken + 1
    by_text = {str(choice): choice for choice in choices}
    for end in range(taken + 1, len(key) + 1):
        if (text := "/".join(map(str, key[taken:end]))) in by_text:
            return by_text[text], end
    place = f" under {'/'.join(map(str, key[:taken]))!r}" if taken else ""
    named = some_of(choices, _MOST_KEYS_NAMED)
    there = f"the keys there are {named}" if choices else "what is there has no keys"
    raise KeyError(f"it has no key {key[taken]!r}{place}; {there}")
