"""Attributes. A few small ones lie in the header; others in a heap, with a B-tree of names."""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuarr import _native
from gpuarr.formats.hdf5.structures.headers import MOST_MESSAGE_BYTES, UNDEFINED, Output, message
from gpuarr.formats.hdf5.structures.heaps import ATTRIBUTES_BY_NAME, Heap, write_tree
from gpuarr.formats.hdf5.structures.types import c_string_type, encode_type, text_type

SCALAR_SPACE = bytes([2, 0, 0, 0])
_ATTRIBUTE, _ATTRIBUTE_INFO, _NEVER_SHARED = 12, 21, 4
_MOST_IN_HEADER, _ID_BYTES = 8, 8


class Encoded(NamedTuple):
    kind: bytes
    length: int | None  # None for a scalar
    data: bytes


Value = bytes | np.ndarray | Encoded  # bytes are UTF-8 text


def encode(value: Value) -> Encoded:
    if isinstance(value, Encoded):
        return value
    if isinstance(value, bytes):
        data = value.ljust(2, b"\0")  # h5netcdf does not decode a string of one byte
        return Encoded(text_type(len(data)), None, data)
    # NetCDF refuses an object whose attribute has several axes, but passes over an array type.
    item = np.dtype((value.dtype, value.shape[1:])) if value.ndim > 1 else value.dtype
    kind = text_type(item.itemsize) if item.kind == "S" else encode_type(item)
    return Encoded(kind, len(value) if value.ndim else None, value.tobytes())


def c_string(text: bytes) -> Encoded:
    """As the library's functions for dimension scales want them."""
    return Encoded(c_string_type(len(text) + 1), None, text + b"\0")


def write_attributes(out: Output, values: Mapping[str, Value]) -> bytes:
    """Returns the messages for their owner's header."""
    if not values:
        return b""
    names = [name.encode() for name in values]
    bodies = list(map(_body, names, values.values()))
    if len(bodies) <= _MOST_IN_HEADER and max(map(len, bodies)) <= MOST_MESSAGE_BYTES:
        return _messages(bodies, UNDEFINED, UNDEFINED)
    heap, ids = Heap(out, bodies, _ID_BYTES).write()
    ordered = sorted(zip(map(_native.lookup3, names), names, ids, strict=True))
    records = [found + struct.pack("<5xI", key) for key, _, found in ordered]
    return _messages([], heap, write_tree(out, ATTRIBUTES_BY_NAME, records))


@lru_cache(64)
def only_attribute(name: str, text: bytes) -> bytes | None:
    """The messages for one that many datasets have alike. None if it is too long for a header."""
    body = _body(name.encode(), text)
    return _messages([body], UNDEFINED, UNDEFINED) if len(body) <= MOST_MESSAGE_BYTES else None


def _messages(bodies: list[bytes], heap: int, tree: int) -> bytes:
    info = message(_ATTRIBUTE_INFO, struct.pack("<2x2Q", heap, tree), _NEVER_SHARED)
    return info + b"".join(message(_ATTRIBUTE, body) for body in bodies)


def _body(name: bytes, value: Value) -> bytes:
    kind, length, data = encode(value)
    space = SCALAR_SPACE if length is None else struct.pack("<4BQ", 2, 1, 0, 1, length)
    sizes = struct.pack("<Bx3Hx", 3, len(name) + 1, len(kind), len(space))
    return b"".join([sizes, name, b"\0", kind, space, data])
