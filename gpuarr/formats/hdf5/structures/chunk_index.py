"""The extensible array that lists the chunks of a dataset with one unlimited axis.

Its index block holds the first few entries. The rest lie in data blocks, in tiers that double in
size. The index block lists the blocks of the first tiers, and a secondary block those of each
later one.
"""

import struct
from operator import methodcaller

from gpuarr.formats.hdf5.structures.headers import UNDEFINED, Output, addresses, bytes_for, sealed
from gpuarr.layout.grid import divide_up, round_up

_COUNT_BITS, _FIRST_ENTRIES, _LEAST_BLOCK_ENTRIES, _LEAST_LISTED, _PAGE_BITS = 32, 4, 16, 4, 10
_DIRECT_TIERS, _DIRECT_BLOCKS, _LATER_TIERS = 4, 6, 25  # which follow from those
_FILTERED = 1

# The layout message's last fields but the address.
PARAMETERS = bytes(
    [4, _COUNT_BITS, _FIRST_ENTRIES, _LEAST_LISTED, _LEAST_BLOCK_ENTRIES, _PAGE_BITS]
)
_HEADER = struct.Struct("<4s8B7Q")
_BLOCK = struct.Struct("<4sBBQ")


def write_chunk_index(out: Output, places: list[int], chunk_bytes: int) -> int:
    """`places` has the offset and the size of each chunk in turn. Returns the address."""
    size_bytes = 1 + bytes_for(chunk_bytes)
    sizes, width = places[1::2], 8 + size_bytes + 4  # an address, a size and a filter mask
    assert min(places) > 0 and not max(sizes) >> 8 * size_bytes
    entries = [offset | size << 64 for offset, size in zip(places[::2], sizes, strict=True)]
    blocks = _Blocks(out, out.add(bytes(_HEADER.size + 4)), entries, width)
    index_block = blocks.write()
    settings = _COUNT_BITS, _FIRST_ENTRIES, _LEAST_BLOCK_ENTRIES, _LEAST_LISTED, _PAGE_BITS
    totals = *blocks.secondary, *blocks.data, len(entries), blocks.room
    header = _HEADER.pack(b"EAHD", 0, _FILTERED, width, *settings, *totals, index_block)
    out.replace(blocks.header, sealed(header))
    return blocks.header


class _Blocks:
    def __init__(self, out: Output, header: int, entries: list[int], width: int) -> None:
        self._out, self.header, self._entries, self._width = out, header, entries, width
        self.room = 0  # for entries, in the blocks so far
        self.secondary, self.data = [0, 0], [0, 0]  # their number and their bytes

    def write(self) -> int:
        first, tier = self._take(_FIRST_ENTRIES), 0
        direct: list[int] = []
        later: list[int] = []
        while self.room < len(self._entries):
            count, size = 1 << tier // 2, _LEAST_BLOCK_ENTRIES << (tier + 1) // 2
            if tier < _DIRECT_TIERS:
                # The library counts the earlier tiers' blocks into these offsets.
                direct += self._data_blocks(count, size, len(direct) * size)
            else:
                later.append(self._secondary_block(count, size))
            tier += 1
        listed = addresses(direct, _DIRECT_BLOCKS) + addresses(later, _LATER_TIERS)
        return self._out.add(sealed(self._opening(b"EAIB") + first + listed))

    def _secondary_block(self, count: int, size: int) -> int:
        opening, filled = self._opening(b"EASB", 0), len(self._entries) - self.room
        listed = addresses(self._data_blocks(count, size, 0), count)
        if (pages := size >> _PAGE_BITS) > 1:  # a bit for each page that is in use
            bits = count * round_up(pages, 8)
            used = min(count * pages, divide_up(filled, 1 << _PAGE_BITS))
            opening += ((1 << used) - 1 << bits - used).to_bytes(bits // 8, "big")
        return self._add(sealed(opening + listed), self.secondary)

    def _data_blocks(self, count: int, size: int, shift: int) -> list[int]:
        written: list[int] = []
        while len(written) < count and self.room < len(self._entries):
            opening = self._opening(b"EADB", shift)
            if (pages := size >> _PAGE_BITS) > 1:
                parts = [opening, *(self._take(1 << _PAGE_BITS) for _ in range(pages))]
            else:
                parts = [opening + self._take(size)]
            written.append(self._add(b"".join(map(sealed, parts)), self.data))
        return written

    def _opening(self, mark: bytes, shift: int | None = None) -> bytes:
        """With a `shift`, it has the number of the block's first entry."""
        opening = _BLOCK.pack(mark, 0, _FILTERED, self.header)
        if shift is None:
            return opening
        return opening + (self.room - _FIRST_ENTRIES + shift).to_bytes(4, "little")

    def _take(self, count: int) -> bytes:
        entries = self._entries[self.room : self.room + count]
        self.room += count
        entries += [UNDEFINED] * (count - len(entries))
        return b"".join(map(methodcaller("to_bytes", self._width, "little"), entries))

    def _add(self, block: bytes, totals: list[int]) -> int:
        totals[0] += 1
        totals[1] += len(block)
        return self._out.add(block)
