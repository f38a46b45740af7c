"""What all the views of a Dataset share: its files, their columns and the rows' names."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuarr import _native
from gpuarr.datasets.columns import in_groups, load_rows
from gpuarr.datasets.files import Member, open_members, shared_attrs
from gpuarr.datasets.joined import Column, Joined, Rows
from gpuarr.kinds.opening import labels_of
from gpuarr.storage.location import Location

_LABELS, _NAMES = "labels", "names"  # as `pack` calls them


class Contents:
    def __init__(
        self, paths: list[Location], arrays: tuple[str, ...] | None, verify: bool, unpack: bool
    ) -> None:
        members = open_members(paths, verify, unpack)
        first = next(members)
        self.members, self.arrays = [first], _with_rows(first) if arrays is None else arrays
        self._counts = [_count_rows(first, self.arrays)]
        self._attrs = dict(first.file.attrs) if len(paths) > 1 else None
        self._joined: dict[str, Joined] = {}
        self._conflict = ""  # between the files' classes, if their labels are left out
        self._hashed: tuple[np.ndarray, np.ndarray] | None = None  # sorted, and whose they are
        for member in members:
            self._add(member, all_arrays=arrays is None)
        self.rows = sum(self._counts)

    @property
    def attrs(self) -> dict[str, Any]:
        return self.members[0].file.attrs if self._attrs is None else dict(self._attrs)

    def column(self, name: str) -> Column:
        if len(self.members) == 1:
            return self.members[0].column(name)
        if name not in self._joined:
            joined = Joined(self.members[0], name, self._counts[0])
            for member, count in zip(self.members[1:], self._counts[1:], strict=True):
                joined.add(member, count)
            self._joined[name] = joined
        return self._joined[name]

    def checksum(self) -> int:
        """Of the order of several files. Names and sizes stay the same where they are copied."""
        paths = [member.absolute_path for member in self.members]
        shared = len(os.path.commonpath(paths))
        names = [path[shared:] for path in paths]
        return _native.crc32c(ascii((names, self._counts)).encode()) if len(names) > 1 else 0

    def rows_named(self, name: Any) -> np.ndarray:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"index takes the name of a packed file, not {name!r:.60}")
        name = _canonical(os.fspath(name))
        hashes, rows = self._hashed = self._hashed or self._hash_names()
        rows = rows[hashes.searchsorted(hash(name)) : hashes.searchsorted(hash(name), "right")]
        return rows[[_canonical(each) == name for each in self.values(_NAMES, rows)]]

    def values(self, name: str, rows: Rows) -> Iterator[Any]:
        """One for each row."""
        for _, group in in_groups(rows):
            yield from load_rows(self.column(name), group).rows(np.arange(len(group)))

    def check_column(self, name: str) -> None:
        """That an array, which may be beyond `arrays`, has a value for each row."""
        if self._conflict and name == _LABELS:
            raise ValueError(self._conflict)
        for member in self.members:
            _count_rows(member, (self.arrays[0], name))

    def __getstate__(self) -> dict[str, Any]:
        # Another process has its own descriptors, and hashes strings differently.
        return {**vars(self), "_joined": {}, "_hashed": None}

    def _hash_names(self) -> tuple[np.ndarray, np.ndarray]:
        """A dict of the names themselves would take ten times the memory."""
        for member in self.members:
            if _NAMES not in member.file or member.file[_NAMES].dtype.kind not in "OU":
                raise ValueError(
                    f"{member.path} has no array {_NAMES!r} of text, which pack writes for files"
                )
        self.check_column(_NAMES)
        names = map(_canonical, self.values(_NAMES, range(self.rows)))
        hashes = np.fromiter(map(hash, names), np.int64, self.rows)
        rows = np.argsort(hashes, kind="stable")
        return hashes[rows], rows

    def _add(self, member: Member, all_arrays: bool) -> None:
        first = self.members[0]
        if all_arrays and (odd := set(_with_rows(member)) ^ set(self.arrays)):
            has, lacks = (first, member) if min(odd) in self.arrays else (member, first)
            raise ValueError(
                f"a Dataset's files must hold the same arrays, but {has.path} has {min(odd)!r} and "
                f"{lacks.path} does not: choose those that all have with arrays=[...]"
            )
        count = _count_rows(member, self.arrays)
        for name in self.arrays:
            if name not in self._joined:
                self._joined[name] = Joined(first, name, self._counts[0])
            self._joined[name].add(member, count)
        assert self._attrs is not None
        before, attrs = self._attrs, member.file.attrs
        self._attrs = shared_attrs(before, attrs)
        differ = "classes" not in self._attrs and ("classes" in before or "classes" in attrs)
        if differ and not self._conflict:
            self._conflict = (
                f"a label would mean two things, since {first.path} has the classes "
                f"{before.get('classes')!s:.200} and {member.path} has "
                f"{attrs.get('classes')!s:.200}: give both the same with "
                "gpuarr.pack(gpuarr.Dataset(path), new_path, classes=[...])"
            )
        if self._conflict and (_LABELS in self.arrays or _LABELS not in member.file):
            raise ValueError(self._conflict)
        self.members.append(member)
        self._counts.append(count)
        member.settle()


def _with_rows(member: Member) -> tuple[str, ...]:
    file = member.file._open()
    names = [name for name in file.arrays if member.file[name].shape]
    if file.xarray:  # coordinates run along any axis
        names = [name for name in names if "coordinate" not in labels_of(file, name).xarray]
    return tuple(names)


def _count_rows(member: Member, arrays: Sequence[str]) -> int:
    shapes = {name: member.file[name].shape for name in arrays}
    if not shapes:
        raise ValueError(f"a Dataset needs an array with rows, and has none in {member.path}")
    if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
        listed = ", ".join(f"{name!r} {shape}" for name, shape in list(shapes.items())[:20])
        raise ValueError(
            f"a Dataset's arrays need the same number of rows, but {member.path} has {listed}: "
            "choose those that belong together with arrays=[...]"
        )
    return shapes[arrays[0]][0]


def _canonical(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name))
