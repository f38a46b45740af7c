"""Groups. A few links lie in the header; more lie in a fractal heap, with a B-tree of names."""

import itertools
import struct
from collections.abc import Mapping
from typing import Any

from gpuarr import _native
from gpuarr.formats.hdf5.structures.headers import (
    UNDEFINED,
    Output,
    addresses,
    bytes_for,
    message,
    object_header,
    sealed,
)
from gpuarr.layout.grid import divide_up

_LINK_INFO, _LINK, _GROUP_INFO = 0x02, 0x06, 0x0A
_MOST_LINKS_IN_HEADER = 8

# A heap's blocks lie in rows of four. After the second row, each row's are twice as large.
_ROW_BLOCKS, _DIRECT_ROWS = 4, 7
_FIRST_BLOCK_BYTES = 2048  # any link fits
_HEAP_HEADER = struct.Struct("<4sBHHBI12QHQQHHQH")
_HEAP_BLOCK = struct.Struct("<4sBQI")
_HEAP_ID = struct.Struct("<xIH")

_NODE_BYTES, _NODE_FRAME_BYTES, _RECORD_BYTES = 512, 10, 4 + _HEAP_ID.size
_BY_NAME = 5


def write_groups(out: Output, objects: Mapping[str, int]) -> int:
    """Link each address under its path. Returns the root's address."""
    root: dict[str, Any] = {}
    for path, address in objects.items():
        *folders, name = path.split("/")
        group = root
        for folder in folders:
            group = group.setdefault(folder, {})
        assert name not in group
        group[name] = address
    # A path can be deeper than Python's stack.
    groups = [({"": root}, "")]
    for parent, name in groups:
        groups += ((parent[name], key) for key, to in parent[name].items() if type(to) is dict)
    for parent, name in reversed(groups):
        parent[name] = address = _write_group(out, parent[name])
    return address


def _write_group(out: Output, members: Mapping[str, int]) -> int:
    names = [name.encode() for name in members]
    # Its version; flags for a two-byte length and a character set; and that set, UTF-8.
    links = [
        struct.pack(f"<BBBH{len(name)}sQ", 1, 0x11, 1, len(name), name, address)
        for name, address in zip(names, members.values(), strict=True)
    ]
    heap = tree = UNDEFINED
    if len(links) > _MOST_LINKS_IN_HEADER:
        heap, ids = _Heap(out, links).write()
        ordered = sorted(zip(map(_native.lookup3, names), names, ids, strict=True))
        tree = _write_tree(out, [key.to_bytes(4, "little") + found for key, _, found in ordered])
        links = []
    facts = message(_LINK_INFO, struct.pack("<2x2Q", heap, tree)) + message(_GROUP_INFO, bytes(2))
    return out.write(object_header(facts + b"".join(message(_LINK, link) for link in links)))


class _Heap:
    """The room left in its blocks is not listed, so the library adds new links in new blocks."""

    def __init__(self, out: Output, objects: list[bytes]) -> None:
        self._out, self._objects, self._header = out, objects, out.add(bytes(_HEAP_HEADER.size + 4))
        self._ids: list[bytes] = []
        self._end = 0  # of the direct blocks so far, in the heap's own addresses

    def write(self) -> tuple[int, list[bytes]]:
        if _HEAP_BLOCK.size + 4 + sum(map(len, self._objects)) <= _FIRST_BLOCK_BYTES:
            root, rows, span, cursor = self._direct(_FIRST_BLOCK_BYTES), 0, _FIRST_BLOCK_BYTES, 0
        else:
            root, rows = self._indirect(None)
            span, cursor = _ROW_BLOCKS * _block_bytes(rows), self._end
        header = _HEAP_HEADER.pack(
            *(b"FRHP", 0, _HEAP_ID.size, 0, 2, 4096),  # no filters; checksums; the largest object
            *(0, UNDEFINED, span - self._end, UNDEFINED),  # huge objects; free space
            *(span, self._end, cursor, len(self._ids), 0, 0, 0, 0),
            *(_ROW_BLOCKS, _FIRST_BLOCK_BYTES, _block_bytes(_DIRECT_ROWS - 1), 32, 1, root, rows),
        )
        self._out.replace(self._header, sealed(header))
        return self._header, self._ids

    def _indirect(self, rows: int | None) -> tuple[int, int]:
        """Its address and rows. The root has as many as it needs."""
        opening = _HEAP_BLOCK.pack(b"FHIB", 0, self._header, self._end)
        children: list[int] = []
        while len(self._ids) < len(self._objects) and (row := len(children) // _ROW_BLOCKS) != rows:
            is_direct = row < _DIRECT_ROWS
            children.append(
                self._direct(_block_bytes(row)) if is_direct else self._indirect(row - 2)[0]
            )
        rows = rows or divide_up(len(children), _ROW_BLOCKS)
        return self._out.add(sealed(opening + addresses(children, rows * _ROW_BLOCKS))), rows

    def _direct(self, size: int) -> int:
        opening, ids = _HEAP_BLOCK.pack(b"FHDB", 0, self._header, self._end), self._ids
        first, used = len(ids), len(opening) + 4
        for number in range(first, len(self._objects)):
            if used + (more := len(self._objects[number])) > size:
                break
            ids.append(_HEAP_ID.pack(self._end + used, more))
            used += more
        self._end += size
        content = b"".join(self._objects[first : len(ids)]) + bytes(size - used)
        checksum = _native.lookup3(opening + bytes(4) + content)
        return self._out.add(opening + checksum.to_bytes(4, "little") + content)


def _block_bytes(row: int) -> int:
    return _FIRST_BLOCK_BYTES << max(0, row - 1)


def _write_tree(out: Output, records: list[bytes]) -> int:
    """Every node but the root is about half full or more, as the library's removals expect."""
    room = _NODE_BYTES - _NODE_FRAME_BYTES
    most, total_bytes = [room // _RECORD_BYTES], [0]  # for a node of each depth, with all below it
    while most[-1] < len(records):
        pointer = 8 + 1 + total_bytes[-1]
        own = (room - pointer) // (_RECORD_BYTES + pointer)
        most.append(own + (own + 1) * most[-1])
        total_bytes.append(bytes_for(most[-1]))

    def write_node(below: list[bytes], depth: int) -> tuple[int, int]:
        """Its address, and the number of its own records."""
        own, pointers = below, []
        if depth:
            count = divide_up(len(below) + 1, most[depth - 1] + 1)
            edges = [(len(below) + 1) * number // count for number in range(count + 1)]
            own = [below[edge - 1] for edge in edges[1:-1]]
            for start, stop in itertools.pairwise(edges):
                child = struct.pack("<QB", *write_node(below[start : stop - 1], depth - 1))
                total = (stop - 1 - start).to_bytes(8, "little")
                pointers.append(child + total[: total_bytes[depth - 1]])
        node = b"".join([b"BTIN" if depth else b"BTLF", bytes([0, _BY_NAME]), *own, *pointers])
        return out.add(sealed(node).ljust(_NODE_BYTES, b"\0")), len(own)

    depth = len(most) - 1
    settings = _BY_NAME, _NODE_BYTES, _RECORD_BYTES, depth, 100, 40  # % full, to split and to merge
    root = *write_node(records, depth), len(records)
    return out.add(sealed(struct.pack("<4sxBIHHBBQHQ", b"BTHD", *settings, *root)))
