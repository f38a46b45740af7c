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


def write_groups(
    out: Output,
    objects: Mapping[str, int],
    attributes: Mapping[str, Mapping[str, Value]],
    more_groups: Iterable[str] = (),  # which may hold no object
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
        parent[name] = address = _write_group(out, parent[name], its_attributes)
    return address


def _write_group(out: Output, members: Mapping[str, int], attributes: bytes) -> int:
    names = [name.encode() for name in members]
    # Its version; flags for a two-byte length and a character set; and that set, UTF-8.
    links = [
        struct.pack(f"<BBBH{len(name)}sQ", 1, 0x11, 1, len(name), name, address)
        for name, address in zip(names, members.values(), strict=True)
    ]
    heap = tree = UNDEFINED
    if len(links) > _MOST_LINKS_IN_HEADER:
        heap, ids = Heap(out, links, _ID_BYTES).write()
        ordered = sorted(zip(map(_native.lookup3, names), names, ids, strict=True))
        records = [key.to_bytes(4, "little") + found for key, _, found in ordered]
        tree, links = write_tree(out, LINKS_BY_NAME, records), []
    facts = message(_LINK_INFO, struct.pack("<2x2Q", heap, tree)) + message(_GROUP_INFO, bytes(2))
    listed = b"".join(message(_LINK, link) for link in links)
    return out.write(object_header(facts + listed + attributes))
