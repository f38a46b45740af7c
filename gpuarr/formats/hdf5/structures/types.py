"""The HDF5 type that holds each dtype's bits, encoded as the library encodes h5py's choice."""

import contextlib
import itertools
import struct

import numpy as np

from gpuarr.layout.dtypes import bits_dtype, is_extension

_INTEGER, _FLOAT, _STRING, _OPAQUE, _COMPOUND, _ENUM, _ARRAY = 0, 1, 3, 5, 6, 8, 10
_MOST_BYTES, _MOST_AXES = 59_997, 32
_X87_MANTISSA_BITS = 63
_REFERENCE, _VARIABLE_LENGTH = 7, 9

# For dimension scales: a list of references to datasets, and a record of one with an axis.
_REFERENCE_TYPE = struct.pack("<II", 0x10 | _REFERENCE, 8)
SCALE_LIST_TYPE = struct.pack("<II", 0x10 | _VARIABLE_LENGTH, 16) + _REFERENCE_TYPE
USER_TYPE = b"".join(
    [
        struct.pack("<II", 0x30 | _COMPOUND | 2 << 8, 16),
        b"dataset\0\0" + _REFERENCE_TYPE,
        b"dimension\0\x08" + struct.pack("<II2xH", 0x10 | _INTEGER, 4, 32),
    ]
)

# Exponent and mantissa bits of the extension floats that follow IEEE's rules, as HDF5's do.
_IEEE_LIKE = {"bfloat16": (8, 7), "float8_e5m2": (5, 2)}


def encode_type(dtype: np.dtype) -> bytes:
    if is_extension(dtype) and dtype.isnative and dtype.name in _IEEE_LIKE:
        return _float(dtype, *_IEEE_LIKE[dtype.name])
    with contextlib.suppress(ValueError):
        if len(encoded := _encode(dtype, 1)) <= _MOST_BYTES:
            return encoded
    return _head(_OPAQUE, 0, dtype)  # a record with overlapping, empty or very many fields


def text_type(size: int) -> bytes:
    """UTF-8, padded with zeros. Its length is fixed, since the global heap has no checksum."""
    return struct.pack("<BBxxI", 0x10 | _STRING, 0x11, size)


def c_string_type(size: int) -> bytes:
    """ASCII, ended by a zero."""
    return struct.pack("<B3xI", 0x10 | _STRING, size)


def _head(kind: int, bits: int, dtype: np.dtype, version: int = 1) -> bytes:
    return struct.pack("<II", kind | version << 4 | bits << 8, dtype.itemsize)


def _is_big_endian(dtype: np.dtype) -> bool:
    return dtype.str[0] == ">"


def _encode(dtype: np.dtype, version: int) -> bytes:
    if not dtype.itemsize or dtype.names == () or dtype.ndim > _MOST_AXES:
        raise ValueError("HDF5 has no such type")
    if dtype.subdtype is not None:
        axes = struct.pack(f"<{2 * dtype.ndim + 1}I", dtype.ndim, *dtype.shape, *range(dtype.ndim))
        return _head(_ARRAY, 0, dtype, 2) + axes + _encode(dtype.base, version)
    if dtype.names is not None:
        return _compound(dtype, version)
    if is_extension(dtype):
        dtype = bits_dtype(dtype)
    if dtype.kind == "c":
        order = "=" if dtype.char == "G" else dtype.byteorder  # h5py ignores a long double's
        part = f"{order}f{dtype.itemsize // 2}"
        return _compound(np.dtype([("r", part), ("i", part)]), version)
    if dtype.kind == "f":
        return _float(dtype, np.finfo(dtype).nexp, np.finfo(dtype).nmant)
    if dtype.kind == "b":
        members = b"FALSE\0\0\0TRUE\0\0\0\0\0\1"
        return _head(_ENUM, 2, dtype, version) + _encode(np.dtype("i1"), 1) + members
    if dtype.kind in "iumM":
        bits = _is_big_endian(dtype) | (0 if dtype.kind == "u" else 8)
        return _head(_INTEGER, bits, dtype) + struct.pack("<2xH", 8 * dtype.itemsize)
    return _head(_STRING, 1, dtype) if dtype.kind == "S" else _head(_OPAQUE, 0, dtype)


def _float(dtype: np.dtype, exponent: int, mantissa: int) -> bytes:
    # Only x87 stores the mantissa's leading bit.
    mantissa, implied = (64, 0) if mantissa == _X87_MANTISSA_BITS else (mantissa, 0x20)
    sign, bias = exponent + mantissa, 2 ** (exponent - 1) - 1
    fields = struct.pack("<2xHBBxBI", sign + 1, mantissa, exponent, mantissa, bias)
    return _head(_FLOAT, _is_big_endian(dtype) | implied | sign << 8, dtype) + fields


def _compound(dtype: np.dtype, version: int) -> bytes:
    assert dtype.names is not None and dtype.fields is not None
    names = [name.encode().partition(b"\0")[0] for name in dtype.names]
    fields = [dtype.fields[name][:2] for name in dtype.names]
    spans = sorted((offset, offset + field.itemsize) for field, offset in fields)
    overlaps = any(first[1] > second[0] for first, second in itertools.pairwise(spans))
    if overlaps or len(set(names) - {b""}) < len(names) or len(names) > _MOST_BYTES:
        raise ValueError("HDF5 has no such record")
    members = [_encode(field, version) for field, _ in fields]
    # The first member that holds an array needs version 2, and takes those before it along.
    first_array = next((at for at, member in enumerate(members) if member[0] >> 4 == 2), None)
    if version == 1 and first_array is not None:
        version = 2
        members[: first_array + 1] = [_encode(field, 2) for field, _ in fields[: first_array + 1]]
    place = struct.Struct("<I28x" if version == 1 else "<I")
    return _head(_COMPOUND, len(names), dtype, version) + b"".join(
        name + bytes(8 - len(name) % 8) + place.pack(offset) + member
        for name, (_, offset), member in zip(names, fields, members, strict=True)
    )
