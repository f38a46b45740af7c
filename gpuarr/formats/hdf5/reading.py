"""Opening gpuarr's HDF5 files. h5py lists the chunks once; reads then bypass it and its lock."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5s, h5t

from gpuarr import interrupts
from gpuarr.codecs.spec import ArraySpec
from gpuarr.errors import CorruptFileError
from gpuarr.formats.checked import ChunkIndex
from gpuarr.formats.files import OpenFile
from gpuarr.formats.foreign import stock_edits
from gpuarr.formats.frames import Hdf5Framing
from gpuarr.formats.hdf5.bridge import Bridge
from gpuarr.formats.hdf5.datatypes import hdf5_type
from gpuarr.formats.hdf5.journal import repair_if_possible
from gpuarr.formats.hdf5.last_chunks import open_chunked, unfilled_chunks
from gpuarr.formats.hdf5.snapshot import Snapshot, read_consistently
from gpuarr.formats.hdf5.writing import scalar_checksum
from gpuarr.formats.manifest import MANIFEST_NAME, Manifest, damaged_metadata, ragged_parts
from gpuarr.formats.ragged import StoredRagged
from gpuarr.formats.sharded.reading import ShardedArray
from gpuarr.formats.stored import InMemoryArray, StoredArray, StoredFile, Unreadable


@contextmanager
def reporting_damage(path: str, part: str) -> Iterator[None]:
    """h5py reports bad metadata through many exception types."""
    try:
        yield
    except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:  # from the system, not from HDF5
            raise
        raise damaged_metadata(path, f"HDF5 cannot read {part} ({error})") from error


@contextmanager
def opened(snapshot: Snapshot) -> Iterator[tuple[h5py.File, Manifest | None]]:
    with (
        interrupts.held(),
        reporting_damage(snapshot.path, "its structure"),
        Bridge(snapshot).open("r") as hdf5,
    ):
        yield hdf5, read_manifest(hdf5, snapshot.path)


def open_own(file: OpenFile, verify: bool) -> StoredFile | None:
    """None if the file has no manifest."""
    stored, journal = read_consistently(file, lambda at: (_open_own(file, at, verify), at.journal))
    if stored is not None and journal is not None:
        repair_if_possible(file, journal)
    return stored


def _open_own(file: OpenFile, snapshot: Snapshot, verify: bool) -> StoredFile | None:
    with opened(snapshot) as (hdf5, manifest):
        if manifest is None:
            return None
        dense = {s.name: _open_array(file, hdf5, s, manifest.uuid, verify) for s in manifest.arrays}
        has_added = stock_edits.has_added_links(hdf5, manifest)
    if not verify:
        stock_edits.tolerate_in_hdf5(file, manifest, dense)
    added = stock_edits.open_added(file, manifest, verify) if has_added else {}
    arrays = _join_ragged(file.path, dense, manifest.ragged)
    # Their datasets stay unopened: HDF5 would parse the mappings, which have no checksum.
    arrays |= {spec.name: ShardedArray(file, spec, verify) for spec in manifest.sharded}
    return StoredFile(
        file.path, "hdf5", arrays, manifest.lone, manifest.attrs, manifest.uuid, file.close, added
    )


def _join_ragged(
    path: str, dense: dict[str, StoredArray | Unreadable], ragged: dict[str, str]
) -> dict[str, StoredArray | StoredRagged | Unreadable]:
    arrays: dict[str, StoredArray | StoredRagged | Unreadable] = {}
    for name, array in dense.items():
        if (whole := name.rpartition("/")[0]) not in ragged:
            arrays[name] = array
            continue
        values, offsets = (dense[part] for part in ragged_parts(whole))
        if isinstance(values, Unreadable) or isinstance(offsets, Unreadable):
            arrays[whole] = values if isinstance(values, Unreadable) else offsets
        else:
            arrays[whole] = StoredRagged(path, whole, ragged[whole], values, offsets)
    return arrays


def read_manifest(hdf5: h5py.File, path: str) -> Manifest | None:
    text = manifest_text(hdf5, path)
    return None if text is None else Manifest.decode(text, path)


def manifest_text(hdf5: h5py.File, path: str) -> bytes | None:
    if not h5a.exists(hdf5.id, MANIFEST_NAME.encode()):
        return None
    attribute = h5a.open(hdf5.id, MANIFEST_NAME.encode())
    kind = attribute.get_type()
    if kind.get_class() != h5t.STRING or kind.is_variable_str() or attribute.shape != ():
        raise damaged_metadata(path, "its manifest is not a fixed-length string")
    text = np.empty((), f"S{kind.get_size()}")
    attribute.read(text, mtype=kind)
    return text.tobytes().rstrip(b" ")


def open_dataset(path: str, hdf5: h5py.File, spec: ArraySpec) -> h5d.DatasetID:
    dataset = h5d.open(hdf5.id, spec.name.encode())
    if dataset.shape != spec.shape or dataset.get_type().get_size() != spec.dtype.itemsize:
        raise damaged_metadata(
            path,
            f"{spec.name!r} was saved as {spec.dtype} of shape {spec.shape}, "
            f"but is now {dataset.dtype} of shape {dataset.shape}",
        )
    if spec.encoding != "scalar" and dataset.get_create_plist().get_chunk() != spec.chunks:
        raise damaged_metadata(path, f"the chunk shape of {spec.name!r} has changed")
    return dataset


def fetch_unfilled(file: OpenFile, uuid: str, spec: ArraySpec) -> dict[int, bytes]:
    """The chunks that `spec` does not fill, as the last commit has them. Any may be missing."""

    def fetch(snapshot: Snapshot) -> dict[int, bytes]:
        chunks = {}
        with opened(snapshot) as (hdf5, manifest):
            if manifest is not None and manifest.uuid == uuid:
                dataset = h5d.open(hdf5.id, spec.name.encode())
                for index in unfilled_chunks(spec):
                    with suppress(RuntimeError, OSError, ValueError):
                        skipped_filters, stored = dataset.read_direct_chunk(spec.grid.origin(index))
                        if not skipped_filters:
                            chunks[index] = stored
        return chunks

    return read_consistently(file, fetch)


def _open_array(
    file: OpenFile, hdf5: h5py.File, spec: ArraySpec, uuid: str, verify: bool
) -> StoredArray | Unreadable:
    interrupts.check(KeyboardInterrupt)  # other kinds would be reported as damage here
    try:
        with reporting_damage(file.path, repr(spec.name)):
            dataset = open_dataset(file.path, hdf5, spec)
            # No checksum would notice another type of the same size.
            if not verify and dataset.get_type() != hdf5_type(spec.dtype):
                raise damaged_metadata(file.path, f"the type of {spec.name!r} has changed")
            if spec.encoding == "scalar":
                return _read_scalar(file.path, dataset, spec, verify)
            fetch = partial(fetch_unfilled, file, uuid, spec)
            return open_chunked(file, spec, list_chunks(file, dataset, spec), verify, fetch)
    except CorruptFileError as error:
        return Unreadable(CorruptFileError(*error.args))  # its frames would keep the file open


def _read_scalar(path: str, dataset: h5d.DatasetID, spec: ArraySpec, verify: bool) -> StoredArray:
    value = np.zeros(spec.dtype.itemsize, np.uint8)
    if not spec.shape and not dataset.dtype.hasobject:
        dataset.read(h5s.ALL, h5s.ALL, value, dataset.get_type())
    if verify and scalar_checksum(spec, value) != spec.checksum:
        raise damaged_metadata(path, f"the value of {spec.name!r} does not match its checksum")
    return InMemoryArray(path, spec.name, value.view(spec.dtype).reshape(()))


def list_chunks(file: OpenFile, dataset: h5d.DatasetID, spec: ArraySpec) -> ChunkIndex:
    grid = spec.grid
    if grid.count > file.size():
        raise damaged_metadata(file.path, f"{spec.name!r} claims more chunks than could fit")
    found: list[Any] = []
    if grid.count:
        dataset.chunk_iter(found.append)
    offsets, sizes = np.full(grid.count, -1, np.int64), np.zeros(grid.count, np.int64)
    # A chunk that skipped a filter was written by another program.
    if found := [chunk for chunk in found if not chunk.filter_mask]:
        origins = np.array([chunk.chunk_offset for chunk in found], np.int64)
        indices = np.ravel_multi_index(tuple((origins // grid.chunks).T), grid.counts)
        offsets[indices] = [chunk.byte_offset for chunk in found]
        sizes[indices] = [chunk.size for chunk in found]
    return ChunkIndex(offsets, sizes, Hdf5Framing(spec))
