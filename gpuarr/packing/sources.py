"""The kinds of input, each as a sequence of samples that may be entered part of the way in."""

import hashlib
import itertools
import mmap
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Set
from contextlib import closing
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gpuarr import _native
from gpuarr.devices.intake import is_a
from gpuarr.formats.manifest import LONE_NAME
from gpuarr.globs import natural_key
from gpuarr.layout.dtypes import as_bytes
from gpuarr.packing.classes import Classes, stored_classes
from gpuarr.packing.fields import NAMES, Fields, Value, size_of
from gpuarr.packing.labels import by_folder, keep_classes, label_file, plan_labels
from gpuarr.packing.listing import list_location, list_paths
from gpuarr.packing.pairing import Samples, miscount
from gpuarr.packing.prefetch import prefetch
from gpuarr.packing.readers import Key, read_value, select
from gpuarr.scheduler import AHEAD_BYTES
from gpuarr.storage.local import LocalFile

_SPOT_CHECKS = 64
_SMALL_BYTES = 128 << 10  # of a file that a thread reads before there is room for its size


class _File(NamedTuple):
    position: int
    status: os.stat_result | None
    data: bytes | mmap.mmap | OSError | None  # None while a large one waits for room
    size: int = 0


class Stamp(NamedTuple):
    """What shows whether a sample's source has changed."""

    facts: bytes = b""  # if these differ, it has
    identity: bytes = b""  # if only this differs, it may have


@dataclass(slots=True)
class Sample:
    name: str
    content: Fields | Exception  # an exception says why it cannot be packed
    stamp: Stamp = Stamp()  # noqa: RUF009
    ends_source: bool = False  # nothing can follow this failure, so it cannot be skipped


@dataclass(frozen=True)
class Choices:
    key: Key
    labels: Any
    columns: list[str] | None
    classes: Classes | None
    seed: int | None  # None keeps the order
    workers: int | None


class SampleSource(ABC):
    unit = "sample"
    resumable = False
    shows_changes = False  # whether its stamps show every change
    shuffles_itself = True

    def __init__(self, choices: Choices, samples: Samples) -> None:
        self._choices, self.length = choices, samples.length
        self.labels = plan_labels(choices.labels, choices.columns, choices.classes, samples)

    @abstractmethod
    def samples(self, start: int) -> Generator[Sample, None, None]: ...

    def stamps(self, count: int) -> Iterable[Stamp]:
        """What the first samples' stamps would be now, found with far less work than reading."""
        return ()

    def locate(self, name: str) -> str:
        """How an error names a sample."""
        return name

    def _label_stamp(self, position: int) -> bytes:
        try:
            return _digest(self.labels.of(position)) if self.labels.given else b""
        except (KeyError, TypeError, ValueError):
            return b"no label"

    def _fields(self, sample: Any, position: int) -> Fields:
        fields = self.labels.fields_of(select(sample, self._choices.key))
        return self.labels.add_to(fields, position)


def _digest(value: Value) -> bytes:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{_native.crc32c(as_bytes(value))}".encode()
    return b"%d" % _native.crc32c(value.encode() if isinstance(value, str) else value)


class FileSource(SampleSource):
    """Threads only wait for the drive. Parsing needs the GIL, so one thread does it fastest."""

    unit = "file"
    resumable = shows_changes = True

    def __init__(self, samples: Samples, choices: Choices) -> None:
        super().__init__(choices, samples)
        assert samples.listing is not None
        self._listing, self._names = samples.listing, samples.listing.names
        # Another folder's files can have the same names, sizes and times.
        self._real_root = os.path.realpath(self._listing.root)
        self._workers, self._consumer = choices.workers, threading.get_ident()
        self.length = len(self._names)
        self._order: Iterable[int] = range(self.length)
        if choices.seed is not None:
            # By a hash of each name, so that removing a bad file leaves the rest in their order.
            salt = b"%d/" % choices.seed
            hashes = [
                hashlib.blake2b(salt + os.fsencode(name), digest_size=8).digest()
                for name in self._names
            ]
            self._order = sorted(self._order, key=hashes.__getitem__)

    def samples(self, start: int) -> Generator[Sample, None, None]:
        positions = itertools.islice(self._order, start, None)
        small = prefetch(self._read, positions, self._workers, lambda _: _SMALL_BYTES)
        files = prefetch(self._read_large, small, self._workers, attrgetter("size"), _is_unread)
        with closing(small), closing(files):
            for position, status, data, _ in files:
                assert data is not None
                if isinstance(data, mmap.mmap):
                    with data as mapping:
                        data = mapping[:]
                name = _as_text(self._names[position])
                yield Sample(name, self._parse(position, name, data), self._stamp(position, status))

    def stamps(self, count: int) -> Iterator[Stamp]:
        def stamp(position: int) -> Stamp:
            return self._stamp(position, self._status(position))

        return prefetch(stamp, itertools.islice(self._order, count), self._workers, lambda _: 0)

    def locate(self, name: str) -> str:
        return self._listing.path(name)

    def _read(self, position: int, has_room: bool = False) -> _File:
        try:
            with closing(LocalFile.for_reading(self.locate(self._names[position]))) as file:
                status = os.fstat(file.descriptor)
                size = status.st_size
                if size <= _SMALL_BYTES or threading.get_ident() == self._consumer:
                    return _File(position, status, file.read_at(0, size), size)
                data = _read_to_mapping(file, size) if has_room else None
                return _File(position, status, data, size)
        except OSError as error:
            return _File(position, self._status(position), error)

    def _read_large(self, file: _File) -> _File:
        return self._read(file.position, has_room=True) if _is_unread(file) else file

    def _status(self, position: int) -> os.stat_result | None:
        try:
            return os.stat(self.locate(self._names[position]))
        except OSError:
            return None

    def _stamp(self, position: int, status: os.stat_result | None) -> Stamp:
        facts = status and (status.st_size, status.st_mtime_ns, status.st_mode)
        file = ascii((self._real_root, self._names[position], facts))
        # Archives and `cp -p` set a file's modification time, but nothing can set these.
        identity = b"%d %d" % (status.st_ino, status.st_ctime_ns) if status else b""
        return Stamp(file.encode() + self._label_stamp(position), identity)

    def _parse(self, position: int, name: str, data: bytes | OSError) -> Fields | Exception:
        if isinstance(data, OSError):
            return data
        try:
            fields = self.labels.fields_of(read_value(name, data, self._choices.key))
            if len(fields) == 1:
                fields = {LONE_NAME: fields.popitem()[1]}
            if NAMES in fields:
                raise ValueError(f"its {NAMES!r} would hide the files' names: pick a part by key")
            return {**self.labels.add_to(fields, position), NAMES: name}
        except Exception as error:
            return error


def _is_unread(file: _File) -> bool:
    return file.data is None


def _read_to_mapping(file: LocalFile, size: int) -> mmap.mmap | bytes:
    """Into memory of its own: malloc would keep what is freed, in a heap for each thread."""
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    (done,) = file.read_ranges([(0, mapping)])
    return mapping if done == size else mapping[:done]


def _as_text(name: str) -> str:
    """A name that is not UTF-8 shows its odd bytes as escapes."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


class DatasetSource(SampleSource):
    """Anything with a length that is indexed by position."""

    def __init__(self, dataset: Any, index: Any, choices: Choices) -> None:
        super().__init__(choices, Samples(len(dataset), None, index))
        if choices.labels is None and not choices.key and (earlier := stored_classes(dataset)):
            self.labels = keep_classes(earlier, choices.classes)
        elif choices.labels is None and choices.classes:
            choices.classes.check_beside(dataset)
        self._dataset, self._largest = dataset, 0
        # What is already in memory is quicker to pack again than to check.
        self.resumable = not isinstance(dataset, list | tuple | np.ndarray)
        self._check_every = max(1, len(dataset) // _SPOT_CHECKS)
        self._order: Any = range(len(dataset))
        if choices.seed is not None:
            self._order = np.random.default_rng(choices.seed).permutation(len(dataset))

    def samples(self, start: int) -> Generator[Sample, None, None]:
        # A dataset may share a file's cursor or a model between calls, so threads are opt-in.
        workers = self._choices.workers or 1

        def nbytes(step: int) -> int:
            """A size shows only afterwards. Each worker gets a sample, whatever that takes."""
            most = AHEAD_BYTES // (workers + 1)
            return max(most // 4, min(most, self._largest or most))

        return prefetch(self._sample, range(start, len(self._order)), workers, nbytes)

    def stamps(self, count: int) -> Iterator[Stamp]:
        for step in range(min(count, len(self._order))):
            yield self._stamp(step, None) if step % self._check_every else self._sample(step).stamp

    def _sample(self, step: int) -> Sample:
        position = int(self._order[step])
        try:
            fields = self._fields(self._dataset[position], position)
        except Exception as error:
            return Sample(f"sample {position}", error, self._stamp(step, None))
        self._largest = max(self._largest, size_of(fields))
        return Sample(f"sample {position}", fields, self._stamp(step, fields))

    def _stamp(self, step: int, fields: Fields | None) -> Stamp:
        position = int(self._order[step])
        facts = b"%d " % position + self._label_stamp(position)
        if fields is not None and step % self._check_every == 0:
            facts += b"".join(ascii(name).encode() + _digest(v) for name, v in fields.items())
        return Stamp(facts)


class StreamSource(SampleSource):
    """An iterable. Reaching a later sample means making the earlier ones, so it never resumes."""

    shuffles_itself = False

    def __init__(self, items: Iterator[Any], samples: Samples, choices: Choices) -> None:
        super().__init__(choices, samples)
        self._items = items

    def samples(self, start: int) -> Generator[Sample, None, None]:
        position = 0
        try:
            for item in self._items:
                yield Sample(f"sample {position}", self._convert(item, position))
                position += 1
            if self.labels.given and (count := self.labels.given.count) not in (None, position):
                raise miscount(count or 0, position)
        except Exception as error:
            yield Sample(f"sample {position}", error, ends_source=True)

    def _convert(self, item: Any, position: int) -> Fields | Exception:
        try:
            return self._fields(item, position)
        except Exception as error:
            return error


def open_source(sources: Any, choices: Choices, own_files: Collection[str]) -> SampleSource:
    if (labels := label_file(choices.labels)) is not None:
        own_files = (*own_files, labels)
    # A dict's keys are a set that has an order.
    is_set = isinstance(sources, Set) and not hasattr(sources, "mapping")

    def from_paths(paths: Collection[Any], index: Any = None) -> FileSource:
        listing = list_paths(paths, own_files, skip_hidden_folders=by_folder(choices.labels))
        if is_set:
            listing.names.sort(key=natural_key)
        return FileSource(Samples(len(paths), listing, index, ordered=not is_set), choices)

    if isinstance(sources, str | bytes | os.PathLike):
        listing = list_location(sources, own_files)
        return FileSource(Samples(len(listing.names), listing, ordered=False), choices)
    if isinstance(sources, Mapping) or is_a(sources, "pandas.DataFrame"):
        raise TypeError(
            f"a {type(sources).__name__} holds columns, not samples: store whole arrays with "
            "gpuarr.save, or pass an iterable that yields one sample at a time"
        )
    index = None
    if is_a(sources, "pandas.Series"):
        sources, index = list(sources), sources.index
    elif is_a(sources, "pandas.Index") or is_a(sources, "pandas.api.extensions.ExtensionArray"):
        sources = list(sources)
    if _is_indexed(sources):
        in_memory = isinstance(sources, list | tuple | np.ndarray)
        if in_memory and len(sources) and isinstance(sources[0], str | os.PathLike):
            return from_paths(sources, index)
        return DatasetSource(sources, index, choices)
    if not isinstance(sources, Iterable):
        raise TypeError(
            f"cannot pack this {type(sources).__name__}: expected a folder, a glob, a list of "
            "paths, or an iterable or a dataset of samples"
        )
    items = iter(sources)
    first = list(itertools.islice(items, 1))
    items = itertools.chain(first, items)
    if first and isinstance(first[0], str | os.PathLike):
        return from_paths(list(items))
    return StreamSource(items, Samples(_length(sources), ordered=not is_set), choices)


def _is_indexed(sources: Any) -> bool:
    if is_a(sources, "torch.utils.data.IterableDataset"):
        return False  # it inherits a __getitem__ that only raises
    return hasattr(sources, "__getitem__") and hasattr(sources, "__len__")


def _length(sources: Any) -> int | None:
    try:
        return len(sources)
    except TypeError:
        return None
