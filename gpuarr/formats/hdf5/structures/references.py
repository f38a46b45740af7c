"""The references between datasets and their dimension scales, some through the global heap."""

import struct
from collections.abc import Mapping, Sequence

from gpuarr.formats.hdf5.structures.attributes import Encoded
from gpuarr.formats.hdf5.structures.headers import Output
from gpuarr.formats.hdf5.structures.types import SCALE_LIST_TYPE, USER_TYPE
from gpuarr.layout.grid import divide_up, round_up

LEAST_COLLECTION_BYTES = 4096
_COLLECTION = struct.Struct("<4sB3xQ")
_OBJECT = struct.Struct("<H6xQ")  # its index and size
_ADDRESSES_IN_COLLECTION = (LEAST_COLLECTION_BYTES - _COLLECTION.size - _OBJECT.size) // 24


def heap_object(index: int, data: bytes) -> bytes:
    return _OBJECT.pack(index, len(data)) + data.ljust(round_up(len(data), 8), b"\0")


def collection(objects: bytes) -> bytes:
    used = _COLLECTION.size + len(objects)
    size = max(used + _OBJECT.size, LEAST_COLLECTION_BYTES)
    free_space = _OBJECT.pack(0, size - used).ljust(size - used, b"\0")
    return _COLLECTION.pack(b"GCOL", 1, size) + objects + free_space


class ScaleLists:
    """A dataset and its scales refer to each other, so the heap gets its room first."""

    def __init__(self, out: Output, axes: int) -> None:
        self._out, self._scales = out, list[str]()
        self._start = out.skip(divide_up(axes, _ADDRESSES_IN_COLLECTION) * LEAST_COLLECTION_BYTES)

    def add(self, scales: Sequence[str]) -> Encoded:
        """The attribute of a dataset whose axes have these scales."""
        data = b""
        for scale in scales:
            number, index = divmod(len(self._scales), _ADDRESSES_IN_COLLECTION)
            data += struct.pack("<IQI", 1, self._start + number * LEAST_COLLECTION_BYTES, index + 1)
            self._scales.append(scale)
        return Encoded(SCALE_LIST_TYPE, len(scales), data)

    def finish(self, addresses: Mapping[str, int]) -> None:
        collections = []
        for first in range(0, len(self._scales), _ADDRESSES_IN_COLLECTION):
            scales = enumerate(self._scales[first : first + _ADDRESSES_IN_COLLECTION], 1)
            objects = (heap_object(n, struct.pack("<Q", addresses[path])) for n, path in scales)
            collections.append(collection(b"".join(objects)))
        self._out.fill(self._start, b"".join(collections))


def user_list(users: Sequence[tuple[str, int]], addresses: Mapping[str, int]) -> Encoded:
    """The attribute of a scale for these datasets' axes."""
    rows = (struct.pack("<QI4x", addresses[name], axis) for name, axis in users)
    return Encoded(USER_TYPE, len(users), b"".join(rows))
