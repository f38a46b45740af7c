"""What stock readers see of the arrays' labels, in a file that the library has open."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

import h5py
import numpy as np
from h5py import h5a, h5o, h5r

from gpuarr.formats.arrays import Attrs
from gpuarr.formats.hdf5.attributes import COMPLAINTS, change_attrs, name_in, with_edits, write_text
from gpuarr.formats.hdf5.declaration import create_dataset
from gpuarr.formats.hdf5.guests import Guests
from gpuarr.formats.hdf5.scales import (
    RESERVED_ATTRS,
    SCALES,
    USERS,
    Bare,
    Marks,
    bare_spec,
    dense_shapes,
    describe_bare,
    marks_for,
    plan_scales,
)
from gpuarr.formats.hdf5.stock_copies import SPARSE_MARKS, Copy, array_copies
from gpuarr.formats.hdf5.structures.attributes import encode
from gpuarr.formats.labels import Labels, Scales, no_labels
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE, Manifest
from gpuarr.layout.grid import Shape

_USER = np.dtype([("dataset", h5py.ref_dtype), ("dimension", "<u4")], align=True)


class StockLabels:
    """It knows what the file has, so a commit writes only what differs."""

    def __init__(self, manifest: Manifest) -> None:
        self.copied = dict(manifest.labels)  # with any changes by other programs that were read
        self._scales, self._bare = manifest.scales, manifest.bare_scales
        self._marks = marks_for(self._scales, self._bare)
        self._made: dict[str, Bare] = {}  # the bare scales that are known to be in the file
        self._shapes: dict[str, Shape] = {}
        self._dtypes: dict[str, np.dtype] = {}
        self._sparse: set[str] = set()
        self._gone: set[str] = set()  # since the last commit, so references to them are stale
        self._found_guests: Guests | None = None
        self._planned_for: object = None  # the dims and shapes that the scales were last made for
        self.take_in(manifest)

    def take_in(self, more: Manifest) -> None:
        """Arrays that are new, or have grown."""
        self._shapes |= dense_shapes(more)
        self._dtypes |= {spec.name: spec.dtype for spec in more.arrays}
        self._sparse.update(more.sparse)

    def own_attrs(self, name: str) -> set[str]:
        """The names of the attributes that gpuarr gave a dataset or an array's group."""
        return {*self._copies(name, self.copied), *self._hidden(name), DTYPE_ATTRIBUTE}

    def read(self, hdf5: h5py.File, name: str, path: str, file_bytes: int) -> Attrs:
        """An array's attributes, with other programs' changes. Ours never need the global heap."""
        saved = self.copied.get(name, no_labels()).attrs
        owner = h5py.HLObject(h5o.open(hdf5.id, name.encode()))
        copies = self._copies(name, self.copied)
        return with_edits(
            owner, path, file_bytes, saved, copies, self._hidden(name), partial(name_in, hdf5)
        )

    def is_bare(self, hdf5: h5py.File, path: str) -> bool:
        """Another program may have deleted one, or put a coordinate in its place."""
        return path in self._bare and path in hdf5 and DTYPE_ATTRIBUTE in hdf5[path].attrs

    def make_room(self, hdf5: h5py.File, name: str) -> None:
        """For a new array, where a bare scale has its name or that of a group around it."""
        while name:
            if self.is_bare(hdf5, name):
                self._delete_bare(hdf5, name)
            name = name.rpartition("/")[0]

    def forget(self, hdf5: h5py.File, name: str) -> None:
        """Before an array is deleted. Its group may stay, so that loses the copies."""
        self._unlink(hdf5, name)
        if self._found_guests is not None:
            self._found_guests.drop({name})
        if name not in self._shapes:
            change_attrs(hdf5[name], self._copies(name, self.copied), {})
        for known in (self.copied, self._shapes, self._dtypes):
            known.pop(name, None)
        self._sparse.discard(name)

    def clear_group(self, hdf5: h5py.File, group: str) -> None:
        """Empty it, if it has nothing but bare scales."""
        paths = (f"{group}/{leaf}" for leaf in hdf5[group])
        if len(hdf5[group]) <= len(self._bare) and all(self.is_bare(hdf5, p) for p in paths):
            for leaf in list(hdf5[group]):
                self._delete_bare(hdf5, f"{group}/{leaf}")

    def update(self, hdf5: h5py.File, labels: Mapping[str, Labels]) -> Scales:
        """Make the file show these. Returns the scales that it then has."""
        dims = {name: each.dims for name, each in labels.items() if each.dims}
        stale = [n for n in {**self.copied, **labels} if self.copied.get(n) is not labels.get(n)]
        marks = self._marks
        if (dims or self._scales) and (self._gone or self._planned_for != (dims, self._shapes)):
            marks = self._update_scales(hdf5, labels)
            self._planned_for = dims, dict(self._shapes)
            stale += (name for name in self._marks | marks if not self._are_current(name, marks))
        for name in dict.fromkeys(stale):
            self._update_one(hdf5, name, labels, self._marks.get(name, {}), marks.get(name, {}))
        for path in self._gone:
            self._guests(hdf5).attach(hdf5, path, path in self._scales)
        self.copied, self._marks, self._gone = dict(labels), marks, set()
        return self._scales

    def _update_scales(self, hdf5: h5py.File, labels: Mapping[str, Labels]) -> dict[str, Marks]:
        """Create and delete the bare ones. Returns the marks that all datasets must then get."""
        guests = self._guests(hdf5)
        scales = plan_scales(
            self._shapes,
            labels,
            partial(self._is_free, hdf5),
            partial(self._has_their_scales, hdf5),
        )
        bare = describe_bare(scales, self._shapes)
        for path, axes in guests.axes.items():  # a dimension stays while a guest has it
            if axes and path not in scales and (path not in hdf5 or self.is_bare(hdf5, path)):
                scales[path], bare[path] = [], Bare(hdf5[axes[0][0]].shape[axes[0][1]], False)
        self._update_bare(hdf5, bare)
        marks = marks_for(scales, bare, guests.renumber(hdf5, scales))
        guests.follow(hdf5, scales, marks)
        self._scales, self._bare = scales, set(bare)
        return marks

    def _copies(self, name: str, labels: Mapping[str, Labels]) -> dict[str, Copy]:
        if name not in labels:
            return {}
        copies = array_copies(labels[name].attrs, self._dtypes.get(name))
        marks = SPARSE_MARKS if name in self._sparse else ()
        return {key: copy for key, copy in copies.items() if key not in marks}

    def _hidden(self, name: str) -> Collection[str]:
        if name in self._marks:
            return {*self._marks[name], *RESERVED_ATTRS}  # NetCDF's writers add some
        return SPARSE_MARKS if name in self._sparse else ()

    def _is_free(self, hdf5: h5py.File, path: str, length: int) -> bool:
        if path not in hdf5 or self.is_bare(hdf5, path):
            return True
        return path in self._bare and getattr(hdf5[path], "shape", None) == (length,)

    def _has_their_scales(self, hdf5: h5py.File, name: str) -> bool:
        """Whether another program has attached any to an array, or made it one."""
        return name not in self._marks and (SCALES in hdf5[name].attrs or hdf5[name].is_scale)

    def _update_bare(self, hdf5: h5py.File, wanted: Mapping[str, Bare]) -> None:
        for path in self._bare - wanted.keys():
            if self.is_bare(hdf5, path):
                self._delete_bare(hdf5, path)
            elif path not in hdf5 or path in self._shapes:  # another program deleted it
                self._marks.pop(path, None)
                self._gone.add(path)
        for path, bare in wanted.items():
            if self._made.get(path) != bare:
                self._fit_bare(hdf5, path, bare)
        self._made = dict(wanted)

    def _fit_bare(self, hdf5: h5py.File, path: str, bare: Bare) -> None:
        if self.is_bare(hdf5, path):
            scale = hdf5[path]
            if scale.maxshape == (None,):
                scale.id.set_extent((bare.length,))
            elif bare.is_unlimited or len(scale) != bare.length:
                self._delete_bare(hdf5, path)
        if path in hdf5:
            return
        if bare.is_unlimited:
            create_dataset(hdf5.id, bare_spec(path, bare.length))
        else:
            scale = hdf5.create_dataset(path, (bare.length,), "<f4", track_times=False)
            write_text(scale.id, DTYPE_ATTRIBUTE, b"float32")
        self._marks.pop(path, None)
        self._gone.add(path)

    def _delete_bare(self, hdf5: h5py.File, path: str) -> None:
        self._unlink(hdf5, path)
        self._bare.remove(path)
        self._made.pop(path, None)
        del hdf5[path]

    def _unlink(self, hdf5: h5py.File, name: str) -> None:
        if name in self._marks:
            self._guests(hdf5).detach(hdf5, name)
            if SCALES in self._marks.pop(name):
                _free_scale_list(hdf5[name])
            self._gone.add(name)

    def _guests(self, hdf5: h5py.File) -> Guests:
        if self._found_guests is None:
            self._found_guests = found = Guests(hdf5, self._marks, self._scales)
            self._marks = marks_for(self._scales, self._bare, found.numbers(self._scales))
        return self._found_guests

    def _are_current(self, name: str, marks: Mapping[str, Marks]) -> bool:
        old, new = self._marks.get(name, {}), marks.get(name, {})
        return old.keys() == new.keys() and all(self._is_current(key, old, new) for key in new)

    def _is_current(self, key: str, old: Marks, new: Marks) -> bool:
        if key not in (SCALES, USERS):
            return encode(old[key]) == encode(new[key])
        names = new[key] if key == SCALES else (name for name, _ in new[key])
        return old.get(key) == new[key] and self._gone.isdisjoint(names)

    def _update_one(
        self, hdf5: h5py.File, name: str, labels: Mapping[str, Labels], old: Marks, new: Marks
    ) -> None:
        owner = hdf5[name]
        before, after = self._copies(name, self.copied) | old, self._copies(name, labels) | new
        for key in (SCALES, USERS):
            before.pop(key, None)
            after.pop(key, None)
            if key in old or key in new:
                self._update_references(hdf5, name, key, old, new)
        # Another program's coordinate, in the place of a bare scale.
        is_theirs = (old or new) and DTYPE_ATTRIBUTE not in owner.attrs
        if not is_theirs:
            change_attrs(owner, before, after)

    def _update_references(
        self, hdf5: h5py.File, name: str, key: str, old: Marks, new: Marks
    ) -> None:
        if key in new and self._is_current(key, old, new):
            return
        guests = [] if name in self._gone else self._guests(hdf5).axes.get(name, [])
        owner = hdf5[name]
        if key in owner.attrs:
            if key == SCALES:
                _free_scale_list(owner)
            h5a.delete(owner.id, key.encode())
        if key == USERS and (key in new or guests):
            users = [(_reference(hdf5, user), axis) for user, axis in (*new.get(key, ()), *guests)]
            owner.attrs.create(key, np.array(users, _USER))
        elif key in new:
            owner.attrs.create(key, _scale_list([[_reference(hdf5, path)] for path in new[key]]))


def _scale_list(axes: Sequence[Sequence[h5py.Reference]]) -> np.ndarray:
    scales = np.empty(len(axes), h5py.vlen_dtype(h5py.ref_dtype))
    for axis, references in enumerate(axes):
        scales[axis] = np.array(references, h5py.ref_dtype)
    return scales


def _free_scale_list(owner: h5py.HLObject) -> None:
    """HDF5 frees the list's room in the global heap when it is overwritten, but not deleted."""
    with suppress(*COMPLAINTS):  # a damaged heap is left as it is
        owner.attrs.modify(SCALES, _scale_list([()] * len(owner.attrs[SCALES])))


def _reference(hdf5: h5py.File, name: str) -> h5py.Reference:
    """Much quicker than through h5py's `Dataset`."""
    return h5r.create(hdf5.id, name.encode(), h5r.OBJECT)


def follow_scales(hdf5: h5py.File, name: str) -> None:
    """Go through an object's attributes and scales, so that HDF5 complains of any damage."""
    owner = hdf5[name]
    if SCALES in list(owner.attrs):
        for references in owner.attrs[SCALES]:
            if not all(getattr(hdf5[each], "is_scale", False) for each in references):
                raise ValueError("a reference leads to no scale")
