"""Opening gpuarr's HDF5 files. h5py lists the chunks once; reads then bypass it and its lock."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d

from gpuarr import interrupts
from gpuarr.engines.spec import ArraySpec
from gpuarr.errors import CorruptFileError
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.contents import FEW_ARRAYS, Catalog, DenseFile, StoredFile, Unreadable
from gpuarr.formats.frames import hdf5_framing
from gpuarr.formats.hdf5 import editions
from gpuarr.formats.hdf5.attributes import COMPLAINTS, read_manifest
from gpuarr.formats.hdf5.declaration import hdf5_type, read_scalar
from gpuarr.formats.hdf5.journal import Undone, find_journal, repair_if_possible
from gpuarr.formats.hdf5.last_chunks import open_chunked, unfilled_chunks
from gpuarr.formats.hdf5.library import opened, reporting_damage
from gpuarr.formats.hdf5.provenance import own_manifest
from gpuarr.formats.hdf5.snapshot import Snapshot, read_consistently
from gpuarr.formats.hdf5.stock_changes import current_attrs, current_labels, damaged_labels
from gpuarr.formats.hdf5.superblock import SUPERBLOCK_BYTES, has_extension, is_marked
from gpuarr.formats.labels import no_labels
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE, RESERVED_PREFIX, Manifest, damaged_metadata
from gpuarr.formats.own_arrays import ChunkIndex, Chunks, open_scalar
from gpuarr.layout.grid import Shape
from gpuarr.storage.local import LocalFile
from gpuarr.storage.source import ByteSource

Arrays = Mapping[str, StoredArray | Unreadable]
# Takes the saved arrays, `verify`, and a snapshot if it has other links. Gives saved and added.
Amend = Callable[[ByteSource, Manifest, Arrays, bool, Snapshot | None], tuple[Arrays, Arrays]]


@dataclass(frozen=True)
class Commit:
    """An `Origin`."""

    uuid: str
    edition: int

    def manifest_in(self, hdf5: h5py.File, path: str) -> Manifest | None:
        """The latest, if it is still of this file. Raises if the file was edited since."""
        manifest = read_manifest(hdf5, path)
        if manifest is None or manifest.uuid != self.uuid:
            return None
        if manifest.edition != self.edition:
            raise editions.changed(path)
        return manifest

    def refetch(self, file: ByteSource, specs: Sequence[ArraySpec]) -> dict[str, Chunks]:
        def fetch(snapshot: Snapshot) -> dict[str, Chunks]:
            found: dict[str, Chunks] = {spec.name: {} for spec in specs}
            with opened(snapshot) as hdf5:
                for spec in specs if self.manifest_in(hdf5, file.path) else ():
                    dataset = h5d.open(hdf5.id, spec.name.encode())
                    for index in unfilled_chunks(spec):
                        with suppress(RuntimeError, OSError, ValueError):  # it stays missing
                            mask, stored = dataset.read_direct_chunk(spec.grid.origin(index))
                            if not editions.skips_filters(mask):
                                salt = editions.salt_for(spec.salt, self.edition, mask)
                                found[spec.name][index] = stored, salt
            return found

        return read_consistently(file, fetch)

    def check_unchanged(self, file: ByteSource) -> None:
        def check(snapshot: Snapshot) -> None:
            with opened(snapshot) as hdf5:
                self.manifest_in(hdf5, file.path)
            journal = snapshot.journal if snapshot.journal and snapshot.journal.is_edit else None
            if getattr(file, "journal", None) != journal:
                raise editions.changed(file.path)

        if isinstance(file, Undone) or has_extension(file.read_at(0, SUPERBLOCK_BYTES)):
            with suppress(CorruptFileError):
                read_consistently(file, check)


def open_own(file: ByteSource, verify: bool, amend: Amend) -> DenseFile | None:
    """None if the file has no manifest.

    A sharded array's dataset stays unopened: HDF5 would parse its mappings, which have no checksum.
    """

    def read(snapshot: Snapshot) -> Any:
        with opened(snapshot) as hdf5:
            if (manifest := own_manifest(hdf5, file.path)) is None:
                return None
            specs, journal = {spec.name: spec for spec in manifest.arrays}, snapshot.journal
            commit, source = Commit(manifest.uuid, manifest.edition), file
            if journal is not None and journal.is_edit:
                source = Undone(file, journal)
            arrays: Arrays
            if len(specs) <= FEW_ARRAYS:
                arrays = dict(_open_arrays(source, hdf5, specs.values(), commit, verify))
            else:
                arrays = Catalog(specs.keys, partial(_open_later, source, specs, commit, verify))
            to_list = snapshot if _has_added_links(hdf5, manifest) else None
        return manifest, *amend(file, manifest, arrays, verify, to_list), snapshot

    if (found := read_consistently(file, read)) is None:
        return None
    manifest, arrays, added, snapshot = found
    journal = snapshot.journal
    snapshot.release()  # the added arrays go on reading through it
    if isinstance(file, LocalFile) and (journal or is_marked(file)):
        repair_if_possible(file, journal)
        if journal and journal.is_edit and find_journal(file) != journal:
            return open_own(file, verify, amend)  # so that the chunks need no patching
    facts = manifest.lone, partial(current_attrs, file, manifest), manifest.uuid, file.close
    kinds: Any = {"ragged": manifest.ragged, "sharded": manifest.sharded, "sparse": manifest.sparse}
    kinds["find_damage"] = partial(damaged_labels, file, manifest)
    kinds["xarray"] = manifest.xarray
    labels = cache(partial(current_labels, file, manifest))
    kinds["read_labels"] = lambda name: labels().get(name, no_labels())
    return StoredFile(file.path, "hdf5", arrays, *facts, added, **kinds, edition=manifest.edition)


def _open_later(
    file: ByteSource,
    specs: dict[str, ArraySpec],
    commit: Commit,
    verify: bool,
    names: Collection[str],
) -> list[tuple[str, StoredArray | Unreadable]]:
    """The arrays as they were when the file was opened. A Writer may have added rows since."""
    wanted = [specs[name] for name in names if name in specs]

    def read(snapshot: Snapshot) -> list[tuple[str, StoredArray | Unreadable]]:
        with opened(snapshot) as hdf5:
            arrays = list(_open_arrays(file, hdf5, wanted, commit, verify))
            if not any(isinstance(array, Unreadable) for _, array in arrays):
                return arrays
            latest = commit.manifest_in(hdf5, file.path)
            grown = {spec.name: spec.shape for spec in latest.arrays} if latest else {}
            # All of them, or each would parse the manifest again.
            rest = specs.values() if grown else wanted
            return list(_open_arrays(file, hdf5, rest, commit, verify, grown))

    return read_consistently(file, read) if wanted else []


def own_datasets(hdf5: h5py.File, manifest: Manifest) -> set[str]:
    """With the bare scales, unless another program has put a dataset of its own in their place."""
    names = manifest.names
    for path in manifest.bare_scales:
        with suppress(*COMPLAINTS):
            if not h5a.exists(hdf5.id, DTYPE_ATTRIBUTE.encode(), obj_name=path.encode()):
                continue
        names.add(path)
    return names


def _has_added_links(hdf5: h5py.File, manifest: Manifest) -> bool:
    """Whether any group has more links than gpuarr gave it. Opens no dataset."""
    expected: dict[str, set[str]] = {}
    for name in own_datasets(hdf5, manifest):
        while name:
            name, _, leaf = name.rpartition("/")
            expected.setdefault(name, set()).add(leaf)
    for group, leaves in (expected or {"": set()}).items():
        found: list[bytes] = []
        # Damage here is for the reading of the saved arrays to report.
        with suppress(OSError, KeyError, ValueError, RuntimeError):
            hdf5.id.links.iterate(found.append, obj_name=b"/" + group.encode())
        names = (leaf.decode(errors="replace") for leaf in found)
        if any(leaf not in leaves and not leaf.startswith(RESERVED_PREFIX) for leaf in names):
            return True
    return False


def open_dataset(
    path: str, hdf5: h5py.File, spec: ArraySpec, grown: Shape | None = None
) -> h5d.DatasetID:
    dataset = h5d.open(hdf5.id, spec.name.encode())
    shape = max(spec.shape, grown or ())
    if dataset.shape != shape or dataset.get_type().get_size() != spec.dtype.itemsize:
        raise damaged_metadata(
            path,
            f"{spec.name!r} was saved as {spec.dtype} of shape {spec.shape}, "
            f"but is now {dataset.dtype} of shape {dataset.shape}",
        )
    if spec.shape and dataset.get_create_plist().get_chunk() != spec.declared_chunks:
        raise damaged_metadata(path, f"the chunk shape of {spec.name!r} has changed")
    return dataset


def _open_arrays(
    file: ByteSource,
    hdf5: h5py.File,
    specs: Iterable[ArraySpec],
    commit: Commit,
    verify: bool,
    grown: Mapping[str, Shape] | None = None,
) -> Iterator[tuple[str, StoredArray | Unreadable]]:
    file_bytes = file.size()
    for spec in specs:
        interrupts.check()
        array: StoredArray | Unreadable
        try:
            with reporting_damage(file.path, repr(spec.name)):
                dataset = open_dataset(file.path, hdf5, spec, (grown or {}).get(spec.name))
                # No checksum would notice another type of the same size.
                if not verify and dataset.get_type() != hdf5_type(spec.dtype):
                    raise damaged_metadata(file.path, f"the type of {spec.name!r} has changed")
                if spec.encoding == "scalar":
                    array = open_scalar(file.path, spec, read_scalar(dataset, spec), verify)
                else:
                    index = _list_chunks(file.path, file_bytes, dataset, spec, commit)
                    array = open_chunked(file, spec, index, verify)
        except CorruptFileError as error:
            array = Unreadable.because(error)
        yield spec.name, array


def _list_chunks(
    path: str, file_bytes: int, dataset: h5d.DatasetID, spec: ArraySpec, commit: Commit
) -> ChunkIndex:
    grid = spec.grid
    if grid.count > file_bytes:
        raise damaged_metadata(path, f"{spec.name!r} claims more chunks than could fit")
    found: list[Any] = []
    if grid.count:
        dataset.chunk_iter(found.append)
    offsets, sizes = np.full(grid.count, -1, np.int64), np.zeros(grid.count, np.int64)
    found = [
        c for c in found if not editions.skips_filters(c.filter_mask) and c[0][0] < spec.shape[0]
    ]
    salts = np.zeros(grid.count, np.uint32) if commit.edition else None
    if found:
        origins = np.array([chunk.chunk_offset for chunk in found], np.int64)
        indices = np.ravel_multi_index(tuple((origins // grid.chunks).T), grid.counts)
        offsets[indices] = [chunk.byte_offset for chunk in found]
        sizes[indices] = [chunk.size for chunk in found]
        masks = np.array([chunk.filter_mask for chunk in found], np.int64)
        # Opened late, an array may list chunks of later editions. They are not this commit's.
        offsets[indices[editions.edition_in(masks) > commit.edition]] = -1
        if salts is not None:
            salts[indices] = editions.salt_for(spec.salt, commit.edition, masks)
    return ChunkIndex(offsets, sizes, hdf5_framing(spec), commit, salts)
