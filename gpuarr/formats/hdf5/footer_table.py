"""The table that ends the index, and ties its pages to the superblock that they were true for."""

import itertools
import struct

from gpuarr import _native
from gpuarr.formats.hdf5.superblock import SUPERBLOCK_BYTES, declared_size
from gpuarr.storage.source import ByteSource, Storage

# A reader of the first version would overlook sparse matrices and sharded arrays, and one of the
# second, labels and the shards of ranks.
_MAGICS = b"GAINDEX\x01", b"GAINDEX\x02", b"GAINDEX\x03"
_ENTRY = struct.Struct("<QI")  # a page's size and CRC32C
_SEAL = struct.Struct("<II8s")  # the count of pages, CRC32C of the superblock and their entries
_MOST_BYTES = 1 << 30


def write_pages(storage: Storage, texts: list[bytes], needs_third: bool = False) -> None:
    table = b"".join(_ENTRY.pack(len(text), _native.crc32c(text)) for text in texts)
    checksum = _native.crc32c(storage.read_at(0, SUPERBLOCK_BYTES) + table)
    magic = _MAGICS[2 if needs_third else 1]
    index = b"".join([*texts, table, _SEAL.pack(len(texts), checksum, magic)])
    if len(index) <= _MOST_BYTES:
        storage.write_at(storage.size(), index)


def read_table(source: ByteSource | Storage) -> list[tuple[int, int, int]]:
    """Each page's offset, size and checksum. Empty without a valid index."""
    superblock, end = source.read_at(0, SUPERBLOCK_BYTES), source.size() - _SEAL.size
    start = declared_size(superblock)
    if start is None or not 0 < end - start <= _MOST_BYTES:
        return []
    count, checksum, magic = _SEAL.unpack(source.read_at(end, _SEAL.size).ljust(_SEAL.size))
    size = count * _ENTRY.size
    if magic not in _MAGICS or count < 2 or size > end - start:
        return []
    table = source.read_at(end - size, size)
    if len(table) < size or _native.crc32c(superblock + table) != checksum:
        return []
    sizes, checksums = zip(*_ENTRY.iter_unpack(table), strict=True)
    *offsets, last = itertools.accumulate(sizes, initial=start)
    return list(zip(offsets, sizes, checksums, strict=True)) if last == end - size else []
