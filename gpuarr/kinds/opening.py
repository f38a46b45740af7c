"""Opening a file, and assembling its arrays from their dense parts."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from gpuarr import interrupts, process
from gpuarr.formats import registry
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.contents import Catalog, DenseFile, StoredFile, Unreadable, attempt
from gpuarr.formats.foreign import refusals
from gpuarr.formats.foreign.hdf5.dimension_scales import labels_from
from gpuarr.formats.labels import Labels
from gpuarr.formats.manifest import ROW_KINDS, damaged_metadata, ragged_parts
from gpuarr.formats.sparse_spec import sparse_parts
from gpuarr.kinds.characters import Text, as_text
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.kinds.sharded.reading import ShardedArray, open_sharded
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.kinds.tied import tied_names
from gpuarr.storage.location import Location, open_location
from gpuarr.storage.source import ByteSource, faults_first

# All have `shape`, `dtype`, `row_kind`, `raw_bytes`, `details` and the dense part `values`.
AnyArray = StoredArray | StoredRagged
OpenFile = StoredFile[AnyArray]


def open_stored(path: Location, verify: bool, **options: Any) -> OpenFile:
    try:
        file = open_location(path)
    except IsADirectoryError as error:
        raise refusals.for_folder(str(path)) or error from None
    return open_source(file, verify, **options)


def open_source(
    source: ByteSource, verify: bool, *, unpack: bool = True, shortcuts: bool = True, **options: Any
) -> OpenFile:
    """The result owns the source. `unpack` is as for `load`, and the rest are `open_dense`'s."""
    try:
        # Or a parser could take what a handler raises for damage.
        with interrupts.deferred(), faults_first():
            dense = registry.open_dense(source, verify, shortcuts=shortcuts, **options)
    except BaseException:
        source.close()
        raise
    dense.source = source
    if unpack and dense.format == "hdf5" and dense.uuid is None:
        dense.arrays = Catalog.over(dense.arrays, _unpacked)
    elif unpack and dense.added:
        dense.added = Catalog.over(dense.added, _unpacked)
    # Opening only one array skips the file's notes.
    if dense.xarray.get("has_text") or (dense.uuid is not None and options.get("only")):
        dense.arrays = Catalog.over(dense.arrays, partial(as_text, dense.read_labels))
    file = assemble(dense, open_sharded(source, dense.sharded, verify, shortcuts))
    if file.uuid is not None:
        file.read_tied = partial(tied_names, file.arrays, file.path)
    return file


def labels_of(file: OpenFile, name: str) -> Labels:
    """May read from the file. What could not be taken in is in the `omissions` of its attrs."""
    array = file.get(name)
    if file.read_labels is not None and array.name not in file.added:
        labels = file.read_labels(array.name)
        if labels.dims is None and file.format == "hdf5":  # another program may have named them
            found = labels_from(array.name, len(array.shape), labels.attrs)
            labels = found._replace(xarray=labels.xarray)
        return array.labels(labels) if isinstance(array, Text) else labels
    dims, attrs = array.values.dims() or None, array.values.attrs()
    if file.format == "hdf5":
        return labels_from(array.name, len(array.shape), attrs, dims)
    return Labels(dims, attrs)


def omissions_of(file: OpenFile, arrays: Iterable[AnyArray], *, whole: bool) -> list[str]:
    """What is left unread beside these arrays, or in all the file if they stand for the whole."""
    omissions = [each for array in arrays for each in array.values.omissions]
    return [*file.omissions, *omissions] if whole else omissions


def warn_of(omissions: Sequence[str]) -> None:
    if omissions:
        process.warn_user(summarise(omissions))


def summarise(omissions: Sequence[str]) -> str:
    more = f" (and {len(omissions) - 1} more such)" if len(omissions) > 1 else ""
    return f"{omissions[0].rstrip('.')}{more}."


def _unpacked(name: str, array: StoredArray | Unreadable) -> StoredArray | Unreadable:
    return array if isinstance(array, Unreadable) else attempt(array.unpacked)


def _can_be_ragged(rows: str, values: StoredArray, offsets: StoredArray) -> bool:
    if offsets.dtype != "<i8" or len(offsets.shape) != 1 or not offsets.shape[0]:
        return False
    is_flat_bytes = values.dtype == "u1" and len(values.shape) == 1
    return bool(values.shape) if rows == "array" else rows in ROW_KINDS and is_flat_bytes


def assemble(file: DenseFile, sharded: dict[str, ShardedArray]) -> OpenFile:
    if not (file.ragged or file.sparse or sharded):
        return cast(OpenFile, file)

    def owner(part: str) -> str:
        whole = part.rpartition("/")[0]
        return whole if whole in file.ragged or whole in file.sparse else part

    def join(name: str, parts: list[Any]) -> AnyArray | Unreadable:
        if unreadable := [part for part in parts if isinstance(part, Unreadable)]:
            return unreadable[0]
        if name in file.sparse:
            return attempt(StoredSparse, file.path, name, file.sparse[name], parts)
        if not _can_be_ragged(file.ragged[name], *parts):  # an index has not checked that
            return Unreadable(damaged_metadata(file.path, f"the layout of {name!r} is impossible"))
        return StoredRagged(file.path, name, file.ragged[name], *parts)

    def open_some(names: Collection[str]) -> Iterator[tuple[str, AnyArray | Unreadable]]:
        parts = dict(file.arrays.items()) if len(names) > 1 else file.arrays
        for name in names:
            if name in file.ragged or name in file.sparse:
                own = (ragged_parts if name in file.ragged else sparse_parts)(name)
                yield name, join(name, [parts[part] for part in own])
            elif owner(name) == name and (array := sharded.get(name) or parts.get(name)):
                yield name, array

    arrays = Catalog(lambda: [*dict.fromkeys(map(owner, file.arrays)), *sharded], open_some)
    return replace(cast(OpenFile, file), arrays=arrays)
