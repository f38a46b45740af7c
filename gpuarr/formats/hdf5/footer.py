"""An index after the end of a new HDF5 file, so that opening an array takes a read or two.

It repeats the manifest and the places of the chunks. HDF5 never looks there, and cuts it off when
anything changes the file. A file whose index is absent or invalid is read through the library.
"""

import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuarr import _native
from gpuarr.engines.spec import ArraySpec
from gpuarr.formats import frames
from gpuarr.formats.arrays import Attrs, StoredArray, as_attrs
from gpuarr.formats.contents import Catalog, DenseFile, StoredFile, Unreadable, attempt
from gpuarr.formats.hdf5.footer_table import read_table, write_pages
from gpuarr.formats.hdf5.last_chunks import open_chunked
from gpuarr.formats.hdf5.superblock import SUPERBLOCK_BYTES, has_extension
from gpuarr.formats.labels import Labels
from gpuarr.formats.manifest import (
    Manifest,
    damaged_metadata,
    parsing,
    spec_from_json,
    spec_to_json,
    to_json,
)
from gpuarr.formats.own_arrays import ChunkIndex, Chunks, Origin, open_scalar
from gpuarr.formats.sharded_spec import ShardedSpec
from gpuarr.formats.sparse_spec import SparseSpec
from gpuarr.storage.source import ByteSource, Storage

_ARRAYS_IN_PAGE = 128
_MOST_SCALAR_BYTES = 64
_RAGGED_PARTS = re.compile(r"(/values|/offsets)+\Z")


def _page_of(name: str, count: int) -> int:
    """The first page is the summary. A ragged array's parts share a page."""
    key = _RAGGED_PARTS.sub("", name).encode(errors="replace")
    return 1 + _native.crc32c(key) % (count - 1)


def write_index(storage: Storage, manifest: Manifest, places: Mapping[str, list[int]]) -> None:
    """`places` has the offset and the size of each chunk in turn."""
    # A matrix's parts must share a page, and their names do not show that they belong together.
    count = 2 if manifest.sparse else 2 + len(manifest.arrays) // _ARRAYS_IN_PAGE
    pages: list[Any] = [
        {"uuid": manifest.uuid, **as_attrs(manifest.attrs).to_json(), "ragged": manifest.ragged}
    ]
    pages += (
        {"uuid": manifest.uuid, "ragged": {}, "layouts": [], "arrays": {}} for _ in range(1, count)
    )
    if manifest.lone:
        pages[0]["lone"] = True
    if manifest.xarray:
        pages[0]["xarray"] = manifest.xarray
    if manifest.sharded:
        pages[0]["sharded"] = [spec.to_json() for spec in manifest.sharded]
    if manifest.sparse:
        rows = {name: spec[:3] for name, spec in manifest.sparse.items()}
        pages[0]["sparse"] = pages[1]["sparse"] = rows
    coo = [name for name, spec in manifest.sparse.items() if spec.is_coo]
    if coo:  # not in the rows, where an earlier release would take a fourth item for damage
        pages[0]["coo"] = pages[1]["coo"] = coo
    layouts: dict[tuple[int, int], int] = {}
    for order, spec in enumerate(manifest.arrays):
        number = _page_of(spec.name, count)
        page = pages[number]
        layout = layouts.setdefault((number, id(spec.cache)), len(page["layouts"]))
        if layout == len(page["layouts"]):
            page["layouts"].append(spec_to_json(spec.copy("", 0)))
        page["arrays"][spec.name] = order, layout, spec.salt, spec.checksum, places[spec.name]
        if spec.encoding == "scalar" and spec.dtype.itemsize <= _MOST_SCALAR_BYTES:
            page["arrays"][spec.name] += (storage.read_at(*places[spec.name]).hex(),)
    for name, kind in manifest.ragged.items():
        pages[_page_of(name, count)]["ragged"][name] = kind
    for name, labels in manifest.labels.items():
        pages[_page_of(name, count)].setdefault("labels", {})[name] = labels.to_json()
    texts = [to_json(page).encode() for page in pages]
    write_pages(storage, texts, manifest.has_labels or manifest.has_ranks)


def open_indexed(source: ByteSource, verify: bool, only: str | None = None) -> DenseFile | None:
    """With `only`, the result may lack the attributes and any other array."""
    texts = _read_pages(source, only)
    if not texts:
        return None
    with parsing(source.path):
        first = json.loads(texts[0])
        uuid, attrs, ragged = first["uuid"], Attrs.from_json(first), dict(first["ragged"])
        index = _Index(source, texts if len(texts) > 1 else [b"", *texts], uuid, verify)
        sparse = {name: SparseSpec.parse(*row) for name, row in first.get("sparse", {}).items()}
        sparse |= {name: sparse[name]._replace(is_coo=True) for name in first.get("coo", ())}
        sharded = tuple(map(ShardedSpec.from_json, first.get("sharded", ())))
        xarray = dict(first.get("xarray", {}))
        if len(texts) == 1:
            index.pages[1], wholes = first, ragged.keys() | sparse.keys()
            is_dense = only in first["arrays"] and str(only).rpartition("/")[0] not in wholes
            if not (is_dense or only in wholes):
                return open_indexed(source, verify)  # it is sharded, or an error lists the names
    arrays = Catalog(index.names, index.open_some)
    facts = first.get("lone") is True, lambda: attrs, uuid, source.close
    kinds: Any = {"ragged": ragged, "sharded": sharded, "sparse": sparse, "xarray": xarray}
    return StoredFile(source.path, "hdf5", arrays, *facts, **kinds, read_labels=index.labels)


def _read_pages(source: ByteSource, only: str | None) -> list[bytes]:
    """All at once, since a Writer would cut them off. Empty unless they are valid."""
    entries = read_table(source)
    if not entries:
        return []
    if isinstance(only, str):
        entries = [entries[_page_of(only, len(entries))]]
    offsets, sizes, checksums = zip(*entries, strict=True)
    stored, edges = source.read_at(offsets[0], sum(sizes)), itertools.accumulate(sizes, initial=0)
    texts = [stored[start:stop] for start, stop in itertools.pairwise(edges)]
    return texts if tuple(map(_native.crc32c, texts)) == checksums else []


class _Index:
    def __init__(self, source: ByteSource, texts: list[bytes], uuid: str, verify: bool) -> None:
        self._source, self._texts, self._verify = source, texts, verify
        self._origin = _FirstEdition(uuid)
        self.pages: dict[int, Any] = {}  # those parsed so far
        self._specs: dict[str, ArraySpec] = {}

    def names(self) -> list[str]:
        with parsing(self._source.path):
            pages = map(self._page, range(1, len(self._texts)))
            order = {name: row[0] for page in pages for name, row in page["arrays"].items()}
            return sorted(order, key=order.__getitem__)

    def open_some(self, names: Collection[str]) -> Iterator[tuple[str, StoredArray | Unreadable]]:
        with parsing(self._source.path):
            for name in names:
                page = self._page(_page_of(name, len(self._texts)))
                if row := page["arrays"].get(name):
                    yield name, attempt(self._open, page["layouts"], name, row)

    def labels(self, name: str) -> Labels:
        with parsing(self._source.path):
            page = self._page(_page_of(name, len(self._texts)))
            return Labels.from_json(dict(dict(page.get("labels", {})).get(name, {})))

    def _page(self, number: int) -> Any:
        if number not in self.pages:
            self.pages[number] = json.loads(self._texts[number])
        return self.pages[number]

    def _open(self, layouts: list[Any], name: str, row: list[Any]) -> StoredArray:
        _, layout, salt, checksum, places, *bits = row  # only a small scalar has its bits here
        source, entry = self._source, layouts[layout]
        if not isinstance(entry, ArraySpec):
            if (key := repr(entry)) not in self._specs:  # pages repeat each other's layouts
                self._specs[key] = spec_from_json(entry, source.path)
            layouts[layout] = entry = self._specs[key]
        spec = entry.copy(name, salt, checksum)
        if len(places) != 2 * spec.grid.count:
            raise damaged_metadata(source.path, f"its index lacks chunks of {name!r}")
        if spec.encoding == "scalar":
            size = spec.dtype.itemsize
            value = bytes.fromhex(bits[0]) if bits else source.read_at(places[0], size)
            value = value[:size].ljust(size)
            self._origin.check_unchanged(source)
            return open_scalar(source.path, spec, np.frombuffer(value, np.uint8), self._verify)
        table = np.array(places, np.int64)
        index = ChunkIndex(table[::2], table[1::2], frames.hdf5_framing(spec), self._origin)
        return open_chunked(source, spec, index, self._verify)


class _FirstEdition(NamedTuple):
    """An `Origin` that imports h5py only when it must. An edited file has no index."""

    uuid: str

    def refetch(self, file: ByteSource, specs: Sequence[ArraySpec]) -> dict[str, Chunks]:
        return self._commit().refetch(file, specs)

    def check_unchanged(self, file: ByteSource) -> None:
        if has_extension(file.read_at(0, SUPERBLOCK_BYTES)):
            self._commit().check_unchanged(file)

    def _commit(self) -> Origin:
        from gpuarr.formats.hdf5.reading import Commit

        return Commit(self.uuid, 0)
