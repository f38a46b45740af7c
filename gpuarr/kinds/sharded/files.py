"""The shard files that one open file lists. Each is opened once for all the arrays in it."""

import contextlib
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial

from gpuarr.engines.spec import ArraySpec
from gpuarr.errors import GpuarrError
from gpuarr.formats import registry
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.contents import Catalog, DenseFile, Unreadable
from gpuarr.formats.hdf5.footer import open_indexed
from gpuarr.formats.hdf5.last_chunks import open_chunked
from gpuarr.formats.own_arrays import CheckedArray, ChunkIndex
from gpuarr.storage.kept_open import KeptOpen
from gpuarr.storage.local import LocalFile
from gpuarr.storage.remote import RemoteFile, opening
from gpuarr.storage.source import ByteSource, UnreachableError, faults_first

# An array without its file, so that opening that again parses nothing.
_Parsed = Callable[[ByteSource], StoredArray]


class NotTheShardError(Exception):
    """Its argument ends the sentence "The shard ..."."""


class _OpenShard:
    def __init__(self, file: ByteSource, parsed: Mapping[str, _Parsed | None]) -> None:
        self._file, self._parsed = file, parsed
        self._arrays: dict[str, StoredArray] = {}

    def get(self, name: str) -> StoredArray:
        if name not in self._arrays:
            with_file = self._parsed.get(name)
            if with_file is None:
                raise NotTheShardError("is unreadable")
            self._arrays[name] = with_file(self._file)
        return self._arrays[name]


class ShardFiles:
    """A shard's name is relative to the folder of the file that lists it."""

    def __init__(self, listing: ByteSource, verify: bool, shortcuts: bool) -> None:
        self.listing, self._verify, self._shortcuts = listing, verify, shortcuts
        self._real_path = os.path.realpath(listing.path)
        self._remote: dict[str, _OpenShard] = {}  # which hold no descriptor
        self._local: KeptOpen[_OpenShard] = KeptOpen()
        # So that a file never has a second descriptor while a job still reads through its first.
        self._in_use: weakref.WeakValueDictionary[str, ByteSource] = weakref.WeakValueDictionary()
        self._parsed: dict[str, tuple[Hashable, Mapping[str, _Parsed | None] | None]] = {}

    def array(self, shard: str, uuid: str, name: str) -> StoredArray:
        if not isinstance(self.listing, RemoteFile):
            opener = partial(self._open_local, shard)
            return self._local.get(shard, partial(self._open, shard, uuid, opener)).get(name)
        if shard not in self._remote:
            self._remote[shard] = self._open(shard, uuid, partial(self.listing.beside, shard))
        return self._remote[shard].get(name)

    def open_together(self, shards: Iterable[tuple[str, str]]) -> None:
        """Takes names and uuids. What is wrong with a shard is left for `array` to report."""
        if isinstance(self.listing, RemoteFile):
            wanted = {shard: uuid for shard, uuid in shards if shard not in self._remote}
            openers = opening(map(self.listing.url.beside, wanted))
            for (shard, uuid), opener in zip(wanted.items(), openers, strict=True):
                with contextlib.suppress(NotTheShardError):
                    self._remote[shard] = self._open(shard, uuid, opener)

    def _open_local(self, shard: str) -> ByteSource:
        if self.listing.descriptor is None:
            self.listing.beside(os.path.dirname(shard))  # which says why not
        path = os.path.join(os.path.dirname(self._real_path), shard)
        return self._in_use.get(shard) or LocalFile.for_reading(path)

    def _open(self, shard: str, uuid: str, opener: Callable[[], ByteSource]) -> _OpenShard:
        try:
            file = opener()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            if not self._still_in_place():
                raise GpuarrError(
                    f"{self.listing.path} was replaced or moved after it was opened, and its "
                    "shards with it: open it again"
                ) from None
            raise NotTheShardError("is missing") from None
        identity, parsed = self._parsed.get(shard, (None, None))
        if parsed is None or identity != file.identity():
            stored = self._check(file, uuid)
            parsed = Catalog.over(stored.arrays, partial(_without_file, self._verify))
            # A rank needs few arrays of another's file, and only a pass over many files comes back.
            if stored.lone or shard in self._parsed or not self._shortcuts:
                parsed = dict(parsed.items())
                self._parsed[shard] = file.identity(), parsed
            else:
                self._parsed[shard] = None, None  # since the catalog keeps the file open
        self._in_use[shard] = file
        return _OpenShard(file, parsed)

    def _check(self, file: ByteSource, uuid: str) -> DenseFile:
        try:
            with faults_first():
                stored = open_indexed(file, self._verify) if self._shortcuts else None
                stored = stored or registry.format_of(file).open_own(file, self._verify)
        except UnreachableError:
            raise
        except (GpuarrError, KeyError) as error:
            file.close()
            raise NotTheShardError("is unreadable") from error
        if stored is None or stored.uuid != uuid:
            file.close()
            raise NotTheShardError("is not the file that was saved under that name")
        return stored

    def _still_in_place(self) -> bool:
        if isinstance(self.listing, RemoteFile):
            return self.listing.is_current()
        try:
            status = os.fstat(self.listing.descriptor or -1)
            return os.path.samestat(status, os.stat(self._real_path))
        except OSError:
            return False


def _without_file(verify: bool, name: str, array: StoredArray | Unreadable) -> _Parsed | None:
    if isinstance(array, Unreadable):
        return None
    if isinstance(array, CheckedArray):
        return partial(_reopen, array.spec, array.index, verify)
    return lambda file: array  # a scalar, which is in memory


def _reopen(spec: ArraySpec, index: ChunkIndex, verify: bool, file: ByteSource) -> CheckedArray:
    array = open_chunked(file, spec, index, verify)
    if not verify:
        array.fall_back_on(lambda: registry.open_dense(file, False).get(spec.name))
    return array
