"""A file that is open for reading."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from gpuarr.api.arrays import Array, array_in, shown
from gpuarr.devices.placement import Placement
from gpuarr.errors import GpuarrError
from gpuarr.formats.contents import Unreadable
from gpuarr.formats.hdf5.editions import changed
from gpuarr.kinds.foreign_sparse import with_sparse_groups
from gpuarr.kinds.opening import AnyArray, OpenFile, open_source, open_stored, warn_of
from gpuarr.layout.grid import Shape
from gpuarr.pipeline.call import Settings
from gpuarr.storage.location import Location, lacks_credentials, lasting
from gpuarr.storage.source import ByteSource
from gpuarr.storage.watch import wait_for_next_stamp


class File(Mapping[str, "Array"]):
    """An open file. It shows the data as it was when opened, and is safe in threads and forks."""

    _unpack = True  # as for a file that is open for editing
    _opens_later = False  # it was unpickled without its credentials
    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping's would compare the arrays

    def __init__(
        self,
        path: Location,
        placement: Placement,
        verify: bool,
        settings: Settings,
        source: ByteSource | None = None,
        *,
        unpack: bool = True,
    ) -> None:
        """`source` is that of `path`, if it is open already."""
        self.path = str(path)
        self._placement, self._verify, self._settings = placement, verify, settings
        self._absolute_path = lasting(path)
        self._unpack = unpack
        if source is None:
            stored = open_stored(path, verify, unpack=unpack)
        else:
            stored = open_source(source, verify, unpack=unpack)
        stored = with_sparse_groups(stored)
        warn_of(stored.omissions)
        if stored.source is not None and (stored.uuid is None or stored.added):
            wait_for_next_stamp(stored.source)
        self._stored: OpenFile | None = stored
        self._identity = stored.uuid or _stamp(stored)
        self._edition = stored.edition
        self._shapes: dict[str, Shape] = {}  # as first opened, if this is an unpickled copy

    @property
    def attrs(self) -> dict[str, Any]:
        return shown(self._open().attrs)

    def close(self) -> None:
        # Dropping it, rather than closing it, lets reads in other threads finish first.
        self._stored, self._opens_later = None, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> "Array":
        return array_in(self, name)

    def __contains__(self, name: object) -> bool:
        return self._open().holds(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._open().names())

    def __len__(self) -> int:
        return len(self._open().arrays) + len(self._open().added)

    def __repr__(self) -> str:
        if self._stored is None:
            state = "not opened yet" if self._opens_later else "closed"
            return f"<gpuarr.File {self.path!r}, {state}>"
        shown = [f"{name!r}: {self._summary(name)}" for name in list(self)[:8]]
        more = [f"{len(self) - 8} more"] if len(self) > 8 else []
        return f"<gpuarr.File {self.path!r} ({self._stored.format}) {{{', '.join(shown + more)}}}>"

    def __getstate__(self) -> dict[str, Any]:
        if self._opens_later:
            return dict(vars(self))
        return {**vars(self), "_stored": None, "_shapes": _shapes(self._open()) | self._shapes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A refusal here would cost the rest of the pickle, which may be a checkpoint.
        self._opens_later = lacks_credentials(self._absolute_path)
        if not self._opens_later:
            self._reopen()

    def _reopen(self) -> None:
        stored = open_stored(self._absolute_path, self._verify, unpack=self._unpack)
        stored = with_sparse_groups(stored)
        # An earlier copy of a file that grew has its UUID, but not all its rows.
        shrank = any(shape < self._shapes.get(name, ()) for name, shape in _shapes(stored).items())
        if shrank or (stored.uuid or _stamp(stored)) != self._identity:
            raise GpuarrError(f"{self.path} was replaced after it was opened: open it again")
        if stored.edition != self._edition:
            raise changed(self.path)
        self._stored, self._opens_later = stored, False

    def _find(self, array: Array) -> AnyArray:
        return self._open().get(array.name)

    def _assign(self, array: Array, key: Any, value: Any) -> None:
        raise self._read_only()

    def _attrs_of(self, array: Array) -> dict[str, Any]:
        stored = self._open()
        if stored.read_labels is None or array.name in stored.added:
            return shown(stored.get(array.name).values.attrs())
        return shown(array._labels().attrs)

    def _relabel(self, array: Array, **labels: Any) -> None:
        raise self._read_only()

    def _read_only(self) -> TypeError:
        stored, way_out = self._open(), "open it"
        if stored.uuid is None or stored.format != "hdf5" or stored.sharded:
            way_out = "copy it to an .h5 file with `gpuarr convert`, and open that"
        return TypeError(f'{self.path} is open for reading: {way_out} with mode="r+" to change it')

    def _summary(self, name: str) -> str:
        try:
            return self[name]._summary()
        except GpuarrError:
            return "unreadable"

    def _open(self) -> OpenFile:
        if self._opens_later:
            self._reopen()
        stored = self._stored
        if stored is None:
            raise ValueError(
                f"{self.path} is closed: read inside the `with` block, or open it again"
            )
        return stored


def _shapes(file: OpenFile) -> dict[str, Shape]:
    arrays = [*file.arrays.items(), *file.added.items()]
    return {name: array.shape for name, array in arrays if not isinstance(array, Unreadable)}


def _stamp(file: OpenFile) -> tuple[Any, ...]:
    assert file.source is not None
    return file.source.stamp(), *file.shard_stamps
