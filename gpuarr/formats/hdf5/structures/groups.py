"""Groups. A few links lie in the header; more lie in a fractal heap, with a B-tree of names."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

from gpuarr import _native
from gpuarr.formats.hdf5.structures.attributes import Value, write_attributes
from gpuarr.formats.hdf5.structures.headers import UNDEFINED, Output, message, object_header
from gpuarr.formats.hdf5.structures.heaps import LINKS_BY_NAME, Heap, write_tree

_LINK_INFO, _LINK, _GROUP_INFO = 0x02, 0x06, 0x0A
_MOST_LINKS_IN_HEADER, _ID_BYTES = 8, 7
_UTF8 = 1


def write_groups(
    out: Output,
    objects: Mapping[str, int],
    attributes: Mapping[str, Mapping[str, Value]],
    more_groups: Iterable[str] = (),  # which may hold no object
    in_order: bool = False,  # whether groups record the order of their links
) -> int:
    """Link each address under its path. Returns the address of the root, whose path is ""."""
    root: dict[str, Any] = {}
    for path in more_groups:
        group = root
        for folder in path.split("/"):
            group = group.setdefault(folder, {})
    for path, address in objects.items():
        *folders, name = path.split("/")
        group = root
        for folder in folders:
            group = group.setdefault(folder, {})
        assert name not in group
        group[name] = address
    # A path can be deeper than Python's stack.
    groups = [({"": root}, "", "")]
    for parent, name, path in groups:
        inner = (key for key, to in parent[name].items() if type(to) is dict)
        groups += ((parent[name], key, f"{path}/{key}") for key in inner)
    for parent, name, path in reversed(groups):
        its_attributes = write_attributes(out, attributes.get(path[1:], {}))
        parent[name] = address = _write_group(out, parent[name], its_attributes, in_order)
    return address


def _write_group(out: Output, members: Mapping[str, int], attributes: bytes, in_order: bool) -> int:
    names = [name.encode() for name in members]
    # A link's version, flags for a two-byte length and a character set, and any place in the order.
    info, starts = bytes(2), [b"\1\x11"] * len(names)
    if in_order:
        info = struct.pack("<xBQ", 1, len(names))
        starts = [struct.pack("<BBQ", 1, 0x15, place) for place in range(len(names))]
    links = [
        start + struct.pack(f"<BH{len(name)}sQ", _UTF8, len(name), name, address)
        for start, name, address in zip(starts, names, members.values(), strict=True)
    ]
    heap = tree = UNDEFINED
    if len(links) > _MOST_LINKS_IN_HEADER:
        heap, ids = Heap(out, links, _ID_BYTES).write()
        ordered = sorted(zip(map(_native.lookup3, names), names, ids, strict=True))
        records = [key.to_bytes(4, "little") + found for key, _, found in ordered]
        tree, links = write_tree(out, LINKS_BY_NAME, records), []
    info += struct.pack("<2Q", heap, tree)
    facts = message(_LINK_INFO, info) + message(_GROUP_INFO, bytes(2))
    listed = b"".join(message(_LINK, link) for link in links)
    return out.write(object_header(facts + listed + attributes))
