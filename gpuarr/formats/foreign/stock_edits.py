"""gpuarr's own HDF5 files after a stock tool changed them.

Saved arrays are read as another program's only under verify=False, and only once gpuarr's own
reader has failed on them, so intact files pay nothing.
"""

import contextlib
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from h5py import h5d

from gpuarr.engines.spec import ArraySpec
from gpuarr.errors import CorruptFileError, GpuarrError
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.contents import Unreadable, attempt
from gpuarr.formats.foreign.hdf5.datasets import open_dataset
from gpuarr.formats.foreign.hdf5.filters import list_chunks
from gpuarr.formats.foreign.hdf5.links import Hdf5File, as_link
from gpuarr.formats.foreign.hdf5.listing import Listing
from gpuarr.formats.hdf5.reading import Arrays, own_datasets
from gpuarr.formats.hdf5.snapshot import Snapshot, read_consistently
from gpuarr.formats.manifest import RESERVED_PREFIX, Manifest, damaged_metadata
from gpuarr.formats.own_arrays import CheckedArray
from gpuarr.storage.source import ByteSource


def amend_hdf5(
    file: ByteSource, manifest: Manifest, saved: Arrays, verify: bool, to_list: Snapshot | None
) -> tuple[Arrays, Arrays]:
    added = _open_added(file, manifest, verify, to_list) if to_list else {}
    return saved if verify else _tolerate(file, manifest, saved), added


def _tolerate(file: ByteSource, manifest: Manifest, saved: Arrays) -> Arrays:
    """What a stock reader would find under the saved names."""
    dense = dict(saved.items())
    root = cache(partial(Hdf5File, file, False))

    def find(name: str) -> tuple[Hdf5File, tuple[bytes, ...]] | None:
        with root().guard(repr(name)):
            return root().follow((), name.encode(), [])

    def open_stock(name: str, dtype: Any) -> StoredArray:
        if found := find(name):
            return open_dataset(*found, name, dtype)
        raise damaged_metadata(file.path, f"{name!r} is gone")

    for spec in manifest.arrays:
        array = dense[spec.name]
        if isinstance(array, CheckedArray):
            array.fall_back_on(partial(open_stock, spec.name, spec.dtype))
        elif isinstance(array, Unreadable):
            found = attempt(open_stock, spec.name, spec.dtype)
            whole = spec.name.rpartition("/")[0]
            if whole in manifest.ragged or whole in manifest.sparse:
                if _can_be_part(found, spec):
                    dense[spec.name] = found
                continue
            dense[spec.name] = found
            with contextlib.suppress(GpuarrError):
                if not find(spec.name):
                    del dense[spec.name]
    if manifest.arrays and not dense:
        raise damaged_metadata(file.path, "none of its arrays is left")
    return dense


def _can_be_part(found: StoredArray | Unreadable, spec: ArraySpec) -> bool:
    if isinstance(found, Unreadable):
        return False
    is_alike = found.dtype == spec.dtype and len(found.shape) == len(spec.shape)
    return is_alike and (found.shape[0] > 0 or not spec.name.endswith("/offsets"))


def _open_added(file: ByteSource, manifest: Manifest, verify: bool, snapshot: Snapshot) -> Arrays:
    """The datasets that gpuarr did not save."""
    status = file.status()
    try:
        source = Hdf5File(file, verify, snapshot)
        with source.guard("its structure"):
            own = own_datasets(source.hdf5, manifest)
        listing = Listing(source, skip=own)
        found = dict(listing.open_some(listing.found))
        places = {} if file.is_remote else _places(source, found)
    except GpuarrError:
        return {}

    def places_now(later: Snapshot) -> dict[str, object]:
        with contextlib.closing(Hdf5File(file, verify, later)) as now:
            return _places(now, places)

    # A Writer changes the file, but leaves these datasets where they are.
    source.watch.start(status, lambda: read_consistently(file, places_now) == places)
    return {name: array for name, array in found.items() if not name.startswith(RESERVED_PREFIX)}


def _places(source: Hdf5File, names: Iterable[str]) -> dict[str, object]:
    """What tells whether each dataset's values still lie in the same bytes."""
    places: dict[str, object] = {}
    for name in names:
        with contextlib.suppress(CorruptFileError), source.guard(repr(name)):
            found = source.follow((), name.encode(errors="surrogateescape"), [])
            if found and found[0] is source:
                source.check_mappings(found[1])
                dataset = h5d.open(source.hdf5.id, as_link(found[1]))
                is_chunked = dataset.get_create_plist().get_layout() == h5d.CHUNKED
                where = hash(tuple(list_chunks(dataset))) if is_chunked else dataset.get_offset()
                places[name] = dataset.shape, dataset.get_type().encode(), where
    return places
