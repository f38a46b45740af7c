"""Checking the other files that hold a dataset: HDF5 silently fills in what they lack."""

import contextlib
import math
import os
import resource
from collections.abc import Hashable

import h5py

from gpuarr.errors import CorruptFileError, UnsupportedError
from gpuarr.formats import limits
from gpuarr.formats.foreign.hdf5 import inflation, item_lengths
from gpuarr.formats.foreign.hdf5.links import Hdf5File, as_link, locate
from gpuarr.formats.foreign.unstored import are_many_and_tiny
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE
from gpuarr.layout.grid import Grid, slabs
from gpuarr.storage.local import LocalFile
from gpuarr.storage.watch import RewrittenError

Place = tuple[str, str]  # a file's real path, and a dataset in it
Stamps = dict[str, Hashable]  # the version of each file when it was checked

_SPARE_DESCRIPTORS = 16
_ITEMS_AT_ONCE = 4096


def check_unchanged(stamps: Stamps) -> None:
    """HDF5 would not notice a change to a file that it has open."""
    for path, version in stamps.items():
        if _version(path) != version:
            raise RewrittenError.of(path)


def _version(path: str) -> Hashable:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def check_all(dataset: h5py.Dataset) -> Stamps:
    """The dataset must have been opened by path."""
    stamps: Stamps = {}
    routes = _check(dataset, stamps, {}, ())
    if dataset.is_virtual:
        nested = routes - dataset.id.get_create_plist().get_virtual_count()
        if nested > limits.MAX_NESTED_MAPPINGS:
            claim = f"{nested:,} routes through the virtual datasets within {dataset.name!r}"
            raise limits.over_limit(dataset.file.filename, claim, f"{limits.MAX_NESTED_MAPPINGS:,}")
        _check_all_can_be_open(_describe(dataset), len(stamps) + 1)
    return stamps


def _describe(dataset: h5py.Dataset) -> str:
    kind = "the virtual dataset " if dataset.is_virtual else ""
    return f"{kind}{dataset.name.lstrip('/')!r} in {os.path.abspath(dataset.file.filename)}"


def _check(
    dataset: h5py.Dataset, stamps: Stamps, known: dict[Place, int], above: tuple[Place, ...]
) -> int:
    """Returns the number of routes from it to its sources, and to theirs."""
    holder = os.path.abspath(dataset.file.filename)
    here = os.path.realpath(holder), dataset.name
    if here in above:
        raise CorruptFileError(f"{_describe(dataset)} is its own source. Rebuild it.")
    if len(above) > limits.MAX_LINK_HOPS:
        limit = f"{limits.MAX_LINK_HOPS} levels"
        raise limits.over_limit(holder, "deeply nested virtual datasets", limit)
    if here not in known:
        if above and here[0] != above[0][0]:  # the first is watched through its descriptor
            stamps.setdefault(holder, _version(holder))
        if dataset.is_virtual:
            known[here] = _check_sources(dataset, stamps, known, (*above, here))
        else:
            known[here] = 0
            _check_external(dataset, stamps)
            with contextlib.closing(LocalFile.for_reading(holder)) as file:
                inflation.check_chunks(file, dataset.name, dataset.id)
            _check_unstored(dataset)
    return known[here]


def _check_unstored(dataset: h5py.Dataset) -> None:
    if dataset.chunks:
        grid = Grid(dataset.shape, dataset.chunks, dataset.dtype.itemsize)
        if are_many_and_tiny(grid):
            count = grid.count - 2 * dataset.id.get_num_chunks()
            what = dataset.file.filename, dataset.name.lstrip("/")
            way_out = "load that dataset itself, not the virtual one that it is a source of"
            limits.check_unstored(*what, count, limits.MAX_UNSTORED_IN_SOURCE, way_out)


def _check_heaps(path: str, name: str) -> None:
    """Have HDF5 read them through the bridge, which checks them. A file opened by path has none."""
    with (
        contextlib.closing(LocalFile.for_reading(path)) as file,
        contextlib.closing(Hdf5File(file, True)) as root,
        root.guard(repr(name)),
    ):
        found = root.follow((), os.fsencode(name), [])
        if found is None:
            return
        source, link = found
        source.check_mappings(link)
        dataset = source.hdf5[as_link(link)]
        if isinstance(dataset, h5py.Dataset) and not dataset.is_virtual and dataset.dtype.hasobject:
            inflation.check_chunks(source.file, name, dataset.id)
            item_lengths.check_dataset(source.file, name, dataset.id)
            _check_unstored(dataset)
            if dataset.size and dataset.id.get_storage_size():
                for box in slabs(dataset.shape, 1, _ITEMS_AT_ONCE) if dataset.shape else [()]:
                    dataset[box]


def _check_external(dataset: h5py.Dataset, stamps: Stamps) -> None:
    options = dataset.id.get_create_plist()
    folder = dataset.id.get_access_plist().get_efile_prefix()
    left = math.prod(dataset.shape or ()) * dataset.id.get_type().get_size()
    for name, offset, size in map(options.get_external, range(options.get_external_count())):
        size = min(size, left)
        if not size:
            continue
        # It stays relative, since HDF5 opens it anew for each read.
        path, left = os.fsdecode(os.path.join(folder, name)), left - size
        stamps[path] = _version(path)
        if stamps[path] is None:
            what = "is missing"
        elif not os.path.isfile(path):
            what = "is no regular file"
        elif os.path.getsize(path) < offset + size:
            what = f"has only {os.path.getsize(path):,}"
        else:
            continue
        raise CorruptFileError(
            f"{_describe(dataset)} needs {offset + size:,} bytes of {path}, which {what}: "
            "put the right file back, or name its folder in HDF5_EXTFILE_PREFIX."
        )


def _check_sources(
    dataset: h5py.Dataset, stamps: Stamps, known: dict[Place, int], above: tuple[Place, ...]
) -> int:
    holder, options = os.path.abspath(dataset.file.filename), dataset.id.get_create_plist()
    what = _describe(dataset)
    if len(above) == 1 and DTYPE_ATTRIBUTE in dataset.attrs:
        raise CorruptFileError(
            f"{what} joins gpuarr's shards, and only that file's manifest can tell whether they "
            "are the right ones. If the manifest is damaged, restore the file from a copy, or load "
            "the shards one by one: their names are in C order."
        )
    shapes: dict[tuple[str, str], tuple[int, ...]] = {}
    routes: dict[tuple[str, str], int] = {}
    total = 0
    for number in range(options.get_virtual_count()):
        names = options.get_virtual_filename(number), options.get_virtual_dsetname(number)
        if any("%b" in name.replace("%%", "") for name in names):
            raise UnsupportedError(
                f"{what} names its sources by a pattern, so a missing one cannot be noticed: "
                "read it with h5py, or read the sources themselves"
            )
        file_name, name = (name.replace("%%", "%") for name in names)
        if names not in shapes:
            path = holder if file_name == "." else locate(file_name, holder, "HDF5_VDS_PREFIX")
            try:
                if path is None:
                    raise OSError("the file is missing")
                _check_heaps(path, name)
                with h5py.File(path, "r") as file:
                    if not isinstance(source := file.get(name), h5py.Dataset):
                        raise OSError("the file has no such dataset")
                    shapes[names] = source.shape or ()
                    routes[names] = 1 + _check(source, stamps, known, above)
            except OSError as error:
                raise CorruptFileError(
                    f"{what} needs {name!r} in {file_name}, but cannot open it ({error}): "
                    "put that file back."
                ) from None
        if not _covers(shapes[names], options, number):
            raise CorruptFileError(
                f"{what} needs more of {name!r} in {file_name} than its shape {shapes[names]} "
                "holds: put the right file back."
            )
        total += routes[names]
    return total


def _check_all_can_be_open(what: str, count: int) -> None:
    """HDF5 keeps each source open, and takes those over the process's limit to be missing."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    in_use = len(os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else 0
    if limit != resource.RLIM_INFINITY and count + in_use + _SPARE_DESCRIPTORS > limit:
        raise UnsupportedError(
            f"{what} needs {count} more files open at once, and this process may have only "
            f"{limit} in all: raise that with `ulimit -n`"
        )


def _covers(shape: tuple[int, ...], options: h5py.h5p.PropDCID, number: int) -> bool:
    target = options.get_virtual_vspace(number)
    if target.get_select_type() == h5py.h5s.SEL_NONE or _is_unlimited(target):
        return True
    wanted = options.get_virtual_srcspace(number)
    if wanted.get_select_type() == h5py.h5s.SEL_ALL:
        whole = h5py.h5s.create_simple(shape)
        return bool(whole.get_select_npoints() == target.get_select_npoints())
    last = wanted.get_select_bounds()[1]
    return len(last) == len(shape) and all(at < size for at, size in zip(last, shape, strict=True))


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    regular = space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return regular and any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())
