"""Finding every dataset in an HDF5 file, by every name that it has."""

import os
from collections import deque
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import replace
from functools import partial

from h5py import h5a, h5l, h5o

from gpuarr.errors import CorruptFileError, GpuarrError
from gpuarr.formats import limits
from gpuarr.formats.arrays import Attrs, StoredArray
from gpuarr.formats.contents import Catalog, DenseFile, StoredFile, Unreadable, attempt
from gpuarr.formats.foreign.hdf5 import matlab, netcdf
from gpuarr.formats.foreign.hdf5.datasets import open_dataset
from gpuarr.formats.foreign.hdf5.links import Hdf5File, Path, as_link, as_name
from gpuarr.formats.hdf5.provenance import may_be_gpuarrs
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE, MANIFEST_NAME, damaged_metadata
from gpuarr.storage.source import ByteSource

Found = Callable[[str], StoredArray] | Unreadable  # opens a dataset under a name

_BEING_WRITTEN = 0b101  # plainly, or under SWMR


def open_hdf5(file: ByteSource, verify: bool) -> DenseFile:
    source = Hdf5File.watched(file, verify)

    def close() -> None:
        source.close()
        file.close()

    try:
        with source.guard("its structure"):
            if verify:
                _check_closed(file, source.hdf5.userblock_size)
            listing = Listing(source)
            lacks_manifest = not h5a.exists(source.hdf5.id, MANIFEST_NAME.encode())
            if verify and listing.only_gpuarrs and lacks_manifest and may_be_gpuarrs(source.hdf5):
                raise damaged_metadata(file.path, "gpuarr saved it, but its manifest is missing")
    except BaseException:
        source.close()
        raise
    # What is not listed still counts, so that a file that has given a dict always will.
    lone = len(listing.found) == listing.count == 1
    arrays, attrs = Catalog(listing.found.keys, listing.open_some), partial(listing.group_attrs, "")
    opened = StoredFile(file.path, "hdf5", arrays, lone, attrs, None, close)
    return replace(opened, omissions=listing.omissions, group_attrs=listing.group_attrs)


def _open(
    dimensions: dict[Hdf5File, netcdf.Dimensions], source: Hdf5File, path: Path, name: str
) -> StoredArray:
    with source.guard(repr(name)):
        empty = matlab.open_empty(source, path, name)
    return empty or open_dataset(source, path, name, dimensions=dimensions.get(source))


def _check_closed(file: ByteSource, superblock: int) -> None:
    """HDF5 skips this check on a file that it did not open by name."""
    version, _, _, flags = file.read_at(superblock + 8, 4)
    if version >= 3 and flags & _BEING_WRITTEN:
        raise CorruptFileError(
            f"{file.path} is marked as open for write, so it may be incomplete. Close the program "
            "that writes it. If that crashed, run `h5clear -s` on it, or read it with verify=False."
        )


class Listing:
    """Walks the hard links first, so that each group is entered once, by its own name."""

    def __init__(self, source: Hdf5File, skip: Container[str] = ()) -> None:
        self.found: dict[str, Found] = {}
        self.groups: dict[str, tuple[Hdf5File, Path]] = {}
        self.omissions: list[str] = []
        self.only_gpuarrs: bool | None = None  # whether gpuarr created every dataset, in this file
        self._unlisted: dict[str, Found] = {}  # reached by name alone
        self._root, self._skip, self._name_bytes = source, skip, 0
        self._root_bytes = source.file.size()
        self._entered: dict[tuple[str, int], Path] = {}
        self._links: deque[tuple[Path, Hdf5File, Path]] = deque()
        self._aliases: dict[Path, Path] = {}
        self._scales: dict[str, tuple[Hdf5File, bytes, int]] = {}
        self._dimensions: dict[Hdf5File, netcdf.Dimensions] = {}
        self._enter((), source, ())
        while self._links:
            self._follow(*self._links.popleft())
        self.count = len(self.found) + len(self._unlisted)
        self._apply_netcdf()
        self._name_through_aliases()

    def open_some(self, names: Collection[str]) -> Iterator[tuple[str, StoredArray | Unreadable]]:
        for name in names:
            if found := self.found.get(name) or self._unlisted.get(name):
                yield name, found if isinstance(found, Unreadable) else attempt(found, name)

    def group_attrs(self, name: str) -> Attrs:
        """The root has the empty name. In NetCDF, they are as its own library shows them."""
        if name not in self.groups:
            return self._attrs_through_alias(name)
        holder, path = self.groups[name]
        attrs, dimensions = holder.attrs_of(as_link(path)), self._dimensions.get(holder)
        return netcdf.tidy(attrs) if dimensions and dimensions.is_netcdf else attrs

    def _attrs_through_alias(self, name: str) -> Attrs:
        with self._root.guard(repr(name)):
            found = self._root.follow((), name.encode(errors="surrogateescape"), [])
        return found[0].attrs_of(as_link(found[1])) if found else Attrs()

    def _count_name(self, name: str) -> str:
        """A name repeats those of its groups, and links multiply them."""
        self._name_bytes += 2 * limits.OBJECT_BYTES + len(name)
        limits.check_room(self._root.path, "names", self._name_bytes, self._root_bytes)
        return name

    def _enter(self, name: Path, source: Hdf5File, path: Path) -> None:
        pending = [(name, path)]
        while pending:
            name, path = pending.pop()
            if len(name) > limits.MAX_GROUP_DEPTH:
                claim = f"groups nested over {limits.MAX_GROUP_DEPTH} deep"
                raise limits.over_limit(source.path, claim, str(limits.MAX_GROUP_DEPTH))
            if self._count_name(as_name(name)) in self._skip:
                continue
            try:
                with source.guard(repr(as_name(name) or "/")):
                    for leaf, kind in reversed(self._visit(name, source, path)):
                        if kind == h5l.TYPE_HARD:
                            pending.append(((*name, leaf), (*path, leaf)))
                        else:
                            self._links.append(((*name, leaf), source, (*path, leaf)))
            except GpuarrError as error:
                if not name:
                    raise
                self.found[as_name(name)] = Unreadable.because(error)

    def _visit(self, name: Path, source: Hdf5File, path: Path) -> list[tuple[bytes, int]]:
        """Note an object, and return the links in it that are still to be walked."""
        link, text = as_link(path), as_name(name)
        source.check_mappings(path)
        info = h5o.get_info(source.hdf5.id, link)

        def has(attribute: bytes) -> bool:
            return bool(info.num_attrs and h5a.exists(source.hdf5.id, attribute, obj_name=link))

        if info.type == h5o.TYPE_DATASET:
            # A copy of a dataset has its header packed tight.
            is_copy = not info.hdr.space.free and info.hdr.nchunks <= 1
            is_original = not is_copy and has(DTYPE_ATTRIBUTE.encode())
            self.only_gpuarrs = is_original and self.only_gpuarrs is not False
            if has(matlab.OBJECT) or path[:1] == (matlab.SUBSYSTEM,):
                self._unlisted[text] = refused = Unreadable(matlab.refusal(source.path, text))
                if not text.startswith("#"):
                    self.omissions.append(str(refused.error))
                return []
            self.found[text] = partial(_open, self._dimensions, source, path)
            if has(b"CLASS") and has(b"NAME"):
                self._scales[text] = source, link, info.addr
        elif info.type == h5o.TYPE_GROUP:
            identity = (os.path.realpath(source.absolute_path), info.addr)
            if self._entered.setdefault(identity, name) == name:
                self.groups[text] = source, path
                if has(matlab.SPARSE):  # with no values, it has only its column starts
                    for part, dtype in (("data", ""), ("ir", "u8")):
                        empty = partial(matlab.Empty, source, path, shape=[0], dtype=dtype)
                        self.found[f"{text}/{part}"] = empty
                return source.links(path)
            self._aliases[name] = self._entered[identity]
        return []

    def _apply_netcdf(self) -> None:
        for source in {self._root, *(source for source, _, _ in self._scales.values())}:
            links = {at: link for owner, link, at in self._scales.values() if owner is source}
            with source.guard("its dimensions"):
                self._dimensions[source] = netcdf.Dimensions(source, links.values())
        for name, (source, _, address) in self._scales.items():
            if address in self._dimensions[source].bare:
                del self.found[name]
        for name in [name for name in self.found if netcdf.variable_name(name) not in self.found]:
            self._unlisted[name] = self.found[netcdf.variable_name(name)] = self.found.pop(name)

    def _follow(self, name: Path, source: Hdf5File, path: Path) -> None:
        if as_name(name) in self._skip:
            return
        try:
            with source.guard(f"the link {as_name(name)!r}"):
                reached = source.follow((), as_link(path), [])
        except GpuarrError as error:
            self.found[as_name(name)] = Unreadable.because(error)
        else:
            if reached:
                self._enter(name, *reached)

    def _name_through_aliases(self) -> None:
        """Through one alias at a time: a few nested ones could make billions of names."""
        within: dict[str, list[str]] = {as_name(group): [] for group in self._aliases.values()}
        for name in self.found if within else ():
            parts = name.split("/")
            for depth in range(1, len(parts)):
                within.get("/".join(parts[:depth]), []).append("/".join(parts[depth:]))
        for alias, group in self._aliases.items():
            if alias[: len(group)] != group:  # else it is a loop
                for rest in within[as_name(group)]:
                    name = self._count_name(f"{as_name(alias)}/{rest}")
                    self.found[name] = self.found[f"{as_name(group)}/{rest}"]
