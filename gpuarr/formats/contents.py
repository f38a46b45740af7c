"""An open file's contents. Its arrays may be opened only as they are asked for."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from gpuarr import interrupts
from gpuarr.caching import cached_property
from gpuarr.errors import GpuarrError
from gpuarr.formats.arrays import Attrs, StoredArray
from gpuarr.formats.labels import Labels
from gpuarr.formats.sharded_spec import ShardedSpec
from gpuarr.formats.sparse_spec import SparseSpec
from gpuarr.storage.source import ByteSource, faults_first

Array = TypeVar("Array")

FEW_ARRAYS = 16  # up to this many cost too little to open for it to be put off


@dataclass(frozen=True)
class Unreadable:
    """Stands for an array that cannot be read, so that the file's other arrays still can."""

    error: GpuarrError

    @classmethod
    def because(cls, error: GpuarrError) -> "Unreadable":
        return cls(type(error)(*error.args))  # whose traceback does not keep the file open


def attempt(open_array: Callable[..., Array], *arguments: Any) -> Array | Unreadable:
    try:
        return open_array(*arguments)
    except GpuarrError as error:
        return Unreadable.because(error)


class Catalog(Mapping[str, Array]):
    """Opens each entry once, when it is first wanted. `items` opens all the rest together."""

    def __init__(
        self,
        list_names: Callable[[], Iterable[str]],
        open_some: Callable[[Collection[str]], Iterable[tuple[str, Array]]],
    ) -> None:
        """`open_some` leaves out the names that it does not know."""
        self._list_names, self._open_some = list_names, open_some
        self._opened: dict[str, Array] = {}

    @classmethod
    def over(
        cls, entries: Mapping[str, Any], open_one: Callable[[str, Any], Array]
    ) -> "Catalog[Array]":
        def open_some(names: Collection[str]) -> Iterator[tuple[str, Array]]:
            found = dict(entries.items()) if len(names) > 1 else entries  # it may be a catalog
            return ((name, open_one(name, found[name])) for name in names if name in found)

        return cls(entries.keys, open_some)

    @cached_property
    def _names(self) -> list[str]:
        return list(self._list_names())

    def __getitem__(self, name: str) -> Array:
        if name not in self._opened and isinstance(name, str):
            self._open([name])
        return self._opened[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def items(self) -> Any:
        if rest := [name for name in self._names if name not in self._opened]:
            self._open(rest)
        return [(name, self._opened[name]) for name in self._names]

    def _open(self, names: list[str]) -> None:
        with interrupts.deferred():
            found = []
            with faults_first():
                for entry in self._open_some(names):
                    found.append(entry)
                    interrupts.check()
            for name, array in found:
                self._opened.setdefault(name, array)


@dataclass
class StoredFile(Generic[Array]):
    """A format gives dense arrays, and `kinds.opening` assembles those that belong together."""

    path: str
    format: str
    arrays: Mapping[str, Array | Unreadable]
    lone: bool  # `load` returns the only array, not a dict
    read_attrs: Callable[[], Attrs] = Attrs  # only when wanted, since they can be costly
    uuid: str | None = None  # None for another program's file
    close: Callable[[], object] = lambda: None  # not while another thread reads
    # Datasets that another program added to a gpuarr file. They are read only by name.
    added: Mapping[str, Array | Unreadable] = field(default_factory=dict)
    ragged: Mapping[str, str] = field(default_factory=dict)  # as in the manifest
    sharded: tuple[ShardedSpec, ...] = ()
    omissions: Sequence[str] = ()  # sentences on what the file holds beyond its arrays
    edition: int = 0  # as in the manifest
    sparse: Mapping[str, SparseSpec] = field(default_factory=dict)
    group_attrs: Callable[[str], Attrs] = lambda group: Attrs()  # in another program's HDF5
    source: ByteSource | None = None  # once `kinds.opening` has it
    shard_stamps: tuple[Hashable, ...] = ()  # of the files that an index lists
    read_labels: Callable[[str], Labels] | None = None  # for `kinds.opening.labels_of`
    find_damage: Callable[[], list[str]] = list  # in what only other programs read
    xarray: Mapping[str, Any] = field(default_factory=dict)  # as in the manifest
    read_tied: Callable[[], Mapping[str, str]] = dict

    @cached_property
    def attrs(self) -> Attrs:
        return self.read_attrs()

    @cached_property
    def tied(self) -> Mapping[str, str]:
        """A checkpoint's further names for its tied arrays, and the names that those are under."""
        return self.read_tied()

    def holds(self, name: Any) -> bool:
        if name in self.arrays or name in self.added:
            return True
        return name in self.tied and self.tied[name] in self.arrays

    @property
    def main(self) -> str | None:
        """The array that `load` returns by itself, if the others are a DataArray's coordinates."""
        name = self.xarray.get("main")
        return name if isinstance(name, str) and name in self.arrays else None

    def names(self) -> list[str]:
        return [*self.arrays, *self.added]

    def get(self, name: str) -> Array:
        array = self.arrays.get(name) or self.added.get(name)
        if array is None and name in self.tied:
            array = self.arrays.get(self.tied[name])
        if array is None:
            known = self.names()
            names = ", ".join(map(repr, known[:20])) or "no arrays"
            more = f" and {len(known) - 20} more" if len(known) > 20 else ""
            raise KeyError(f"{self.path} has no array named {name!r}. It holds {names}{more}.")
        if isinstance(array, Unreadable):
            raise type(array.error)(*array.error.args) from array.error.__cause__
        return array

    def get_all(self) -> dict[str, Array]:
        """Without those that were added."""
        return {name: self.get(name) for name, _ in self.arrays.items()}


DenseFile = StoredFile[StoredArray]
