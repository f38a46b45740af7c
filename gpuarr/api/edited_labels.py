"""The arrays' dims and attributes, in a file that is open to be changed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuarr.api.committing import CheckedAttrs, storable
from gpuarr.api.dims import check_lengths
from gpuarr.changing.edits import Edits
from gpuarr.engines.spec import ArraySpec, Compression
from gpuarr.formats.arrays import Attrs
from gpuarr.formats.labels import FORBIDS_ROUNDING, Labels, beside, forbids_rounding, no_labels
from gpuarr.formats.manifest import check_attrs, check_dims, same_attrs
from gpuarr.formats.xarray_notes import with_dtype
from gpuarr.layout.grid import Shape

ShapeOf = Callable[[str], Shape]

_PACKING = ("scale_factor", "add_offset", "_Unsigned")  # NetCDF's readers apply these to the values


class _ArrayAttrs(CheckedAttrs):
    def __init__(self, attrs: Attrs, compression: Compression) -> None:
        super().__init__(attrs)
        self._compression = compression

    def _check(self, more: Attrs) -> None:
        how = self._compression
        if how.is_lossy and forbids_rounding(more, how.abs_error is not None):
            raise ValueError(
                f"the array is rounded, so it cannot have a {FORBIDS_ROUNDING}: use NaN for "
                "missing values, or create the array without keep_bits and abs_error"
            )


class EditedLabels:
    """The user changes attributes in dicts of their own, which are looked at before a commit."""

    def __init__(self, edits: Edits) -> None:
        self._edits, self._next = edits, edits.editor.next_labels
        self._known: dict[str, Labels] = {}  # with what other programs changed
        self._in_use: dict[str, CheckedAttrs] = {}
        self._users: dict[str, dict[str, None]] = defaultdict(dict)  # of each dimension
        for name, labels in list(self._next.items()):
            self._set_next(name, labels)

    def get(self, name: str) -> Labels:
        labels = self._settled(name)
        if name in self._in_use:
            return labels._replace(attrs=check_attrs(self._in_use[name]))
        return labels

    def attrs(self, name: str) -> CheckedAttrs:
        if name not in self._in_use:
            compression = self._spec(name).compression
            self._in_use[name] = _ArrayAttrs(self._settled(name).attrs, compression)
        return self._in_use[name]

    def set_attrs(self, name: str, attrs: Any) -> None:
        old = self.attrs(name)
        if attrs is not old:  # it is after `array.attrs |= more`
            new = _ArrayAttrs(Attrs(), self._spec(name).compression)
            new.update(check_attrs(attrs))
            self._in_use[name] = new

    def for_new_values(self, name: str, dtype: np.dtype, old: Shape, new: Shape) -> Labels:
        """Those that an array keeps when it is replaced by values that have none."""
        labels = self.get(name)
        if dtype != self._spec(name).dtype:
            for key in _PACKING:
                if key in labels.attrs:
                    raise ValueError(
                        f"{name!r} has the attribute {key!r}, which may not suit values of another "
                        "dtype: delete that attribute, or the array, before you assign them"
                    )
            labels = with_dtype(labels, dtype)
        is_transposed = new != old and sorted(new) == sorted(old)
        if is_transposed or len(labels.dims or ()) != len(new):
            return labels._replace(dims=None)
        return labels

    def set_dims(self, name: str, dims: Any, shape_of: ShapeOf) -> None:
        old = self._settled(name)
        new = old._replace(dims=check_dims(dims, len(shape_of(name)), name))
        if new.dims != old.dims:
            self.check_dims(name, new, shape_of(name), shape_of)
            self.add({name: new})

    def check_dims(self, name: str, labels: Labels, shape: Shape, shape_of: ShapeOf) -> None:
        """Against one other array for each dimension, so that labelling many stays quick."""
        others: dict[str, Labels] = {}
        for path in _dimensions(name, labels):
            users = (other for other in reversed(self._users[path]) if other != name)
            others |= {other: self._next[other] for other in itertools.islice(users, 1)}
        shapes = {other: shape_of(other) for other in others} | {name: shape}
        check_lengths(others | {name: labels}, shapes, [name])

    def add(self, labels: Mapping[str, Labels]) -> None:
        for name, each in labels.items():
            self._keep(name, each)
            self._edits.changed = True

    def remove(self, name: str) -> None:
        self._set_next(name, no_labels())
        self._known.pop(name, None)
        self._in_use.pop(name, None)

    def have_changed(self) -> bool:
        return not all(same_attrs(a, self._known[n].attrs) for n, a in self._in_use.items())

    def check(self) -> None:
        """A list in them may have been changed in place."""
        for name, attrs in self._in_use.items():
            try:
                check_attrs(attrs)
            except (TypeError, ValueError) as error:
                error.add_note(f"It is an attribute of {name!r}.")
                raise

    def settle(self) -> None:
        """Give the editor the changes, but for those that `check` refuses."""
        for name, attrs in self._in_use.items():
            old = self._known[name]
            if not same_attrs(attrs, old.attrs):
                new = storable(attrs, old.attrs)
                if not same_attrs(new, old.attrs):
                    self.add({name: old._replace(attrs=new)})

    def _spec(self, name: str) -> ArraySpec:
        """Of the array's values."""
        return self._edits.editor.spec(self._edits.editor.parts(name)[0])

    def _settled(self, name: str) -> Labels:
        if name not in self._known:
            with self._edits.looking() as editor:
                self._keep(name, editor.labels(name))
        return self._known[name]

    def _keep(self, name: str, labels: Labels) -> None:
        self._known[name] = labels
        self._set_next(name, labels)

    def _set_next(self, name: str, labels: Labels) -> None:
        for path in _dimensions(name, self._next.pop(name, no_labels())):
            self._users[path].pop(name, None)
        for path in _dimensions(name, labels):
            self._users[path][name] = None
        if labels:
            self._next[name] = labels


def _dimensions(name: str, labels: Labels) -> list[str]:
    """Each group has its own, so they are known by their paths."""
    return [beside(name, dim) for dim in labels.dims or () if dim]
