"""What NetCDF's writers have built on a file's dimension scales, which a change must not break."""

from collections.abc import Collection, Container, Iterable, Mapping

import h5py
import numpy as np
from h5py import h5a, h5ds

from gpuarr.formats.hdf5.attributes import COMPLAINTS
from gpuarr.formats.hdf5.scales import NUMBER, USERS, Marks
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE

Axis = tuple[str, int]  # a dataset's name, and one of its axes


class Guests:
    """A guest is a dataset that another program attached to one of gpuarr's scales.

    It refers to the scale by its address and by its number, so neither may go stale.
    """

    def __init__(self, hdf5: h5py.File, marks: Mapping[str, Marks], scales: Iterable[str]) -> None:
        """Make it before anything is deleted."""
        paths = [path for path in scales if path in hdf5]
        found = {path: _find(hdf5, path, marks, len(marks[path].get(USERS, ()))) for path in paths}
        self.axes = {path: axes for path, axes in found.items() if axes}
        self._seen = set(paths)
        self._numbers: dict[str, int] = {}
        self._unnumbered: list[str] = []  # scales, as h5py makes them
        self._has_their_scales = False
        links: list[bytes] = []
        hdf5.id.links.visit(links.append)
        for link in links:
            name = link.decode(errors="replace")
            is_only_a_user = name in marks and name not in self._seen
            if is_only_a_user or hdf5.id.links.get_info(link).type != h5py.h5l.TYPE_HARD:
                continue
            if h5a.exists(hdf5.id, NUMBER.encode(), obj_name=link):
                attrs = hdf5[link].attrs
                self._numbers[name] = int(attrs[NUMBER])
                self._has_their_scales |= name not in marks or DTYPE_ATTRIBUTE not in attrs
            elif h5a.exists(hdf5.id, b"CLASS", obj_name=link):
                self._unnumbered.append(name)
        self._next_number = 1 + max(self._numbers.values(), default=-1)

    def renumber(self, hdf5: h5py.File, scales: Collection[str]) -> Mapping[str, int]:
        """Without gaps, as some readers expect, unless another program relies on the numbers."""
        if not (self._has_their_scales or any(self.axes.values())):
            self._numbers, self._next_number = {}, 0
        numbers = self.numbers(scales)
        # NetCDF would count off a scale that has no number, and mix it up with one of ours.
        for path in self._unnumbered if scales else ():
            if path not in scales and getattr(hdf5.get(path), "is_scale", False):
                hdf5[path].attrs[NUMBER] = np.int32(self.numbers([path])[path])
                self._has_their_scales = True
        return numbers

    def numbers(self, scales: Iterable[str]) -> Mapping[str, int]:
        for path in scales:
            if path not in self._numbers:
                self._numbers[path] = self._next_number
                self._next_number += 1
        return self._numbers

    def follow(self, hdf5: h5py.File, scales: Iterable[str], marks: Mapping[str, Marks]) -> None:
        """Given the next commit's. Another program may have made an array a scale before."""
        self.drop(marks)
        for path in scales:
            if path not in self._seen:
                self._seen.add(path)
                self.axes[path] = _find(hdf5, path, marks, 0)

    def drop(self, names: Container[str]) -> None:
        """Those that are deleted, or that gpuarr attaches itself from now on."""
        remaining = ((p, [a for a in axes if a[0] not in names]) for p, axes in self.axes.items())
        self.axes = {path: axes for path, axes in remaining if axes}

    def detach(self, hdf5: h5py.File, path: str) -> None:
        """Before a scale is deleted."""
        for guest, axis in self.axes.get(path, ()):
            hdf5[guest].dims[axis].detach_scale(hdf5[path])

    def attach(self, hdf5: h5py.File, path: str, is_scale: bool) -> None:
        """To the scale that has taken its place, if there is one that fits."""
        axes = self.axes.get(path, []) if is_scale else []
        self.axes[path] = [(g, axis) for g, axis in axes if hdf5[g].shape[axis] == len(hdf5[path])]
        for guest, axis in self.axes[path]:
            hdf5[guest].dims[axis].attach_scale(hdf5[path])


def _find(hdf5: h5py.File, path: str, marks: Container[str], own_users: int) -> list[Axis]:
    scale, found = hdf5[path], list[Axis]()
    users = scale.attrs.get(USERS, ())
    if len(users) <= own_users:
        return found
    for reference, axis in users:
        try:
            name = hdf5[reference].name.removeprefix("/")
            if name not in marks and h5ds.is_attached(hdf5[name].id, scale.id, axis):
                found.append((name, int(axis)))
        except (*COMPLAINTS, AttributeError):  # tools that delete datasets leave stale references
            continue
    return found
