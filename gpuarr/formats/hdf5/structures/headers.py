"""What all structures share: addresses, checksums, and the messages of an object's header."""

import struct

from gpuarr import _native
from gpuarr.formats.hdf5.superblock import SIGNATURE, SUPERBLOCK_BYTES
from gpuarr.storage.source import Storage

UNDEFINED = (1 << 64) - 1  # as an address or a length
MOST_MESSAGE_BYTES = (1 << 16) - 1

_GATHERED_BYTES = 1 << 20
_LEAST_DIRECT_BYTES = 64 << 10  # below this, a copy costs less than a write


class Output:
    """A new file's bytes, in order. Its superblock comes last."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._gathered = storage, bytearray()
        self._start = self.end = SUPERBLOCK_BYTES

    def add(self, data: bytes) -> int:
        """Returns its address."""
        self._gathered += data
        address, self.end = self.end, self.end + len(data)
        return address

    def replace(self, address: int, data: bytes) -> None:
        """Only what was added since the last `write`."""
        assert address >= self._start
        self._gathered[address - self._start : address - self._start + len(data)] = data

    def write(self, data: bytes | memoryview) -> int:
        """As `add`, but it and all before it may go to the file at once."""
        address, size = self.end, len(data)
        if size < _LEAST_DIRECT_BYTES and address - self._start < _GATHERED_BYTES:
            self._gathered += data
        else:
            if self._gathered:
                self._flush()
            self._storage.write_at(address, data)
            self._start = address + size
        self.end += size
        return address

    def skip(self, size: int) -> int:
        """Leave room for `fill`. Returns its address."""
        self._flush()
        address = self.end
        self._start = self.end = address + size
        return address

    def fill(self, address: int, data: bytes) -> None:
        self._storage.write_at(address, data)

    def finish(self, root: int) -> None:
        self._flush()
        fields = struct.pack("<4B4Q", 3, 8, 8, 0, 0, UNDEFINED, self.end, root)
        self._storage.write_at(0, sealed(SIGNATURE + fields))

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, bytearray()
        self._storage.write_at(self._start, gathered)


def sealed(data: bytes) -> bytes:
    return data + _native.lookup3(data).to_bytes(4, "little")


def bytes_for(number: int) -> int:
    return max(1, (number.bit_length() + 7) // 8)


def addresses(known: list[int], count: int) -> bytes:
    return struct.pack(f"<{len(known)}Q", *known).ljust(8 * count, b"\xff")


def message(kind: int, body: bytes, flags: int = 0) -> bytes:
    return struct.pack("<BHB", kind, len(body), flags) + body


_ROOM_TO_CONTINUE = message(0, bytes(16))


def object_header(messages: bytes) -> bytes:
    messages += _ROOM_TO_CONTINUE
    return sealed(struct.pack("<4sBBI", b"OHDR", 2, 2, len(messages)) + messages)
