"""A file that is open to be changed in place."""

import contextlib
import dataclasses
import errno
import math
import os
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuarr import interrupts
from gpuarr.api import planning
from gpuarr.api.arrays import Array
from gpuarr.api.committing import CheckedAttrs, Committer
from gpuarr.api.compression_options import CompressionOptions
from gpuarr.api.edited_labels import EditedLabels
from gpuarr.api.file import File
from gpuarr.api.kept_attrs import attrs_to_save, bring_labels
from gpuarr.changing import broadcasting, casting, records
from gpuarr.changing.edits import Draft, Edits
from gpuarr.devices import intake, sparse_matrices, torch_tensors
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import LazyArray, Memory, rows_of
from gpuarr.devices.placement import Placement
from gpuarr.engines.spec import Compression, whole_number
from gpuarr.errors import UnsupportedError
from gpuarr.formats.contents import DenseFile, StoredFile
from gpuarr.formats.labels import Labels
from gpuarr.formats.manifest import Manifest, check_array_names, check_attrs, same_attrs
from gpuarr.formats.registry import format_for, format_of
from gpuarr.kinds.opening import AnyArray, OpenFile, assemble
from gpuarr.kinds.tied import tied_names
from gpuarr.layout.dtypes import check_storable
from gpuarr.layout.grid import Shape, is_volume
from gpuarr.layout.indexing import Fields, Index, parse_index, split_fields
from gpuarr.layout.selection import everything
from gpuarr.pipeline.call import Call, Settings
from gpuarr.pipeline.fetching import to_host
from gpuarr.storage.locked_file import LockedFile


class EditedFile(Committer, File):
    """It reads its own changes. Whatever goes wrong, the file holds exactly the last commit."""

    _role, _changes = "editor", "changes"

    def __init__(self, path: str, mode: str, placement: Placement, settings: Settings) -> None:
        Committer.__init__(self)
        self.path, self._placement, self._settings, self._shapes = path, placement, settings, {}
        self._stored = None
        if mode == "r+" and not os.path.getsize(path):
            raise FileNotFoundError(errno.ENOENT, 'the file is empty: pass mode="a"', path)
        with contextlib.ExitStack() as cleanup, interrupts.deferred():
            self._locked = locked = LockedFile(path, None, replace=mode == "w")
            cleanup.callback(locked.release)
            self._format = format_for(path) if locked.is_new else format_of(locked.file)
            if not self._format.holds_mappings:
                raise UnsupportedError(
                    f"{path}: a .b2nd file cannot be changed in place. Use .h5, to which "
                    "`gpuarr convert` copies one, or append with gpuarr.Writer."
                )
            from gpuarr.formats.hdf5.editing import Hdf5Editor  # imports h5py

            self._appender = editor = Hdf5Editor(locked)
            manifest = editor.manifest or Manifest((), False, {})
            self._edits, self._attrs = Edits(path, editor), CheckedAttrs(manifest.attrs)
            self._arrays: dict[str, Any] = {}
            self._drafts: dict[str, Draft] = {}
            self._handles: weakref.WeakKeyDictionary[Array, AnyArray] = weakref.WeakKeyDictionary()
            self._stored = StoredFile(path, "hdf5", self._arrays, False)
            self._labels = EditedLabels(self._edits)
            self._stored.read_labels = partial(_read_labels, weakref.ref(self))
            self._stored.xarray = editor.next_xarray
            self._stored.read_tied = partial(tied_names, self._arrays, path)
            self._adopt(manifest)
            self._is_open = True
            cleanup.pop_all()

    @property
    def attrs(self) -> dict[str, Any]:
        """Each commit stores them."""
        self._check_usable()
        return self._attrs

    @attrs.setter
    def attrs(self, attrs: dict[str, Any]) -> None:
        if attrs is not self.attrs:  # it is after `file.attrs |= more`
            self._attrs = CheckedAttrs(attrs)

    def create(
        self,
        name: str,
        shape: Any,
        dtype: Any,
        chunks: Any = None,
        codec: str = "auto",
        level: int | None = None,
        keep_bits: int | None = None,
        abs_error: float | None = None,
        dims: Any = None,
    ) -> Array:
        """Add an array of zeros. The options are as for `save`."""
        shape = tuple(whole_number(n, "shape") for n in (shape if np.ndim(shape) else [shape]))
        if min(shape, default=0) < 0:
            raise ValueError(f"a shape cannot have a negative length, as {shape} does")
        is_torch = intake.is_a(dtype, "torch.dtype")
        dtype = torch_tensors.numpy_dtype(dtype) if is_torch else np.dtype(dtype)
        while dtype.subdtype:  # its axes are the array's, as in NumPy
            shape, dtype = shape + dtype.shape, dtype.base
        check_storable(dtype)
        contents = planning.Contents()  # only for its plan, so the values are never read
        contents.add_memory(name, LazyArray(shape, dtype, lambda box, out: None, None, False))
        contents.name_axes(dims)
        # By name, so that a coordinate is rounded too.
        how = CompressionOptions.parse(codec, level, {name: keep_bits}, {name: abs_error})
        self._call(self._create, contents, how, chunks)
        return self[name]

    def __getitem__(self, name: str) -> Array:
        with self._lock:
            array = super().__getitem__(name)
            self._handles[array] = self._open().get(name)
        return array

    def __setitem__(self, name: str, value: Any) -> None:
        """Add an array of any kind that `save` takes, or replace one."""
        self._call(self._put, name, value)

    def __delitem__(self, name: str) -> None:
        self._call(self._delete, name)

    def _call(self, step: Callable[..., None], *arguments: Any) -> None:
        self._check_process()
        with self._lock:
            self._edits.check_idle()  # a read is no call, but must not be broken into either
            super()._call(step, *arguments)

    def _open(self) -> OpenFile:
        self._check_process()
        self._check_usable()
        return super()._open()

    def _find(self, array: Array) -> AnyArray:
        self._open()
        stored = self._handles[array]
        draft: Any = getattr(stored, "data", stored.values)  # of a sparse matrix, or another kind
        draft.check_is_there()
        return stored

    def _assign(self, array: Array, key: Any, value: Any) -> None:
        self._call(self._write, array, key, value)

    def _attrs_of(self, array: Array) -> dict[str, Any]:
        with _while_open(weakref.ref(self)):
            return self._labels.attrs(self._find(array).name)

    def _relabel(self, array: Array, **labels: Any) -> None:
        def step() -> None:
            name = self._find(array).name  # which may be tied to the one that it was asked by
            if "attrs" in labels:
                self._labels.set_attrs(name, labels["attrs"])
            else:
                self._labels.set_dims(name, labels["dims"], self._shape_of)

        self._call(step)

    def _shape_of(self, name: str) -> Shape:
        return self._open().get(name).shape

    def _create(self, contents: planning.Contents, how: CompressionOptions, chunks: Any) -> None:
        (name,) = contents.names
        self._check_name(name)
        if name in self:
            raise ValueError(
                f"{self.path} has {name!r} already: delete that first, or assign to it"
            )
        if name in contents.labels:
            self._labels.check_dims(
                name, contents.labels[name], contents.shape_of(name), self._shape_of
            )
        more = contents.plan(self._format, how, chunks, False, {})
        (spec,) = more.arrays
        if chunks is None and is_volume(spec.shape, spec.dtype.itemsize):
            # Boxes one block deep, so that several volumes can be filled a plane at a time.
            thin = (*spec.blocks[:-2], *spec.chunks[-2:])
            more = contents.plan(self._format, how, thin, False, {})
        self._change(self._add, more, None)

    def _put(self, name: str, value: Any) -> None:
        self._check_name(name)
        if intake.is_mapping(value):
            raise TypeError(f'{name!r} is a mapping: assign its arrays to names like "{name}/part"')
        if name in self and isinstance(value, Array) and value._stored() is self._open().get(name):
            return
        self._refuse_tied(name)
        contents, coordinates, attrs = planning.Contents(text_as_characters=False), None, {}
        how = CompressionOptions(Compression())
        if intake.is_xarray(value):
            from gpuarr.api.xarray_changes import for_editor  # imports xarray

            contents, coordinates = for_editor(self, name, value)
            beside = coordinates.plan(self._format, how, None, False, {})
        else:
            contents.add(name, value)
            attrs = self._attrs_brought(name, value, contents)
        more = contents.plan(self._format, how, None, False, {})
        with self._edits.looking() as editor:
            theirs = editor.lost_by_replacing(name, more) if name in self else None
        if theirs:
            raise ValueError(
                f"replacing {name!r} in {self.path} would lose {theirs}, which another program "
                "added. Store the new array under another name, or remove that with h5py first."
            )

        if name in self and name not in more.labels:
            shapes = self._shape_of(name), contents.shape_of(name)
            kept = self._labels.for_new_values(name, more.arrays[0].dtype, *shapes)
            more = dataclasses.replace(more, labels={name: kept})

        def replace() -> None:
            if name in self:
                self._remove(name, keep_group=bool(more.ragged or more.sparse))
            self._add(more, list(contents.parts.values()))
            if coordinates and coordinates.names:
                self._add(beside, list(coordinates.parts.values()))
            self._attrs.update(attrs)

        self._change(replace)

    def _attrs_brought(self, name: str, value: Any, contents: planning.Contents) -> dict[str, Any]:
        """Those of the file of an array on disk, as `save` keeps them. Its own go to `contents`."""
        try:
            bring_labels(contents, {name: value}, None, False)
            attrs = {} if intake.is_in_memory(value) else attrs_to_save({name: value}, None)
            if attrs:
                check_attrs(self._attrs | attrs)
        except (UnsupportedError, TypeError, ValueError) as error:
            raise UnsupportedError(
                f"{self.path} cannot take the attributes of the array for {name!r}. To go without "
                "them, assign its values: array[...]"
            ) from error
        return attrs

    def _delete(self, name: str) -> None:
        if name not in self._open().arrays:
            self._open().get(name)  # which names those that there are
        self._refuse_tied(name)
        self._change(self._remove, name)

    def _refuse_tied(self, name: str) -> None:
        if name not in self._arrays and name in self:
            raise ValueError(
                f"{name!r} in {self.path} is tied to {self._open().tied[name]!r}. To change both, "
                f"assign to file[{name!r}][...]. To untie them, load the checkpoint and save it "
                "with a copy in that place."
            )

    def _write(self, array: Array, key: Any, value: Any) -> None:
        draft = self._find(array)
        if not isinstance(draft, Draft):
            raise TypeError(
                f"{array.name!r} is sparse or ragged, so it is replaced whole: assign to "
                f"file[{array.name!r}]"
            )
        fields, key = split_fields(key, draft.dtype)
        index = parse_index(key, draft.shape)
        if fields is not None:
            self._write_fields(draft, index, fields, value)
            return
        with Call(self._settings) as call:
            source = casting.as_dtype(_as_memory(value, draft, call), draft.dtype, call)
            broadcasting.check_broadcasts(source.shape, index.shape)
            if math.prod(index.shape):
                selection = index.selection or everything((1,))
                source = broadcasting.for_selection(source, index, selection, draft, call)
                self._change(self._edits.assign, draft.name, selection, source, call)

    def _write_fields(self, draft: Draft, index: Index, fields: Fields, value: Any) -> None:
        with Call(self._settings) as call:
            if not casting.is_python(value):
                given = to_host(_as_memory(value, draft, call), call)
            elif isinstance(fields, str):
                given = casting.from_python(value, draft.dtype[fields].base, call)
            else:
                each = value if isinstance(value, list | tuple) else (value,) * len(fields)
                given = casting.from_python(each, draft.dtype[fields], call)
            values = records.field_values(given, index, fields, draft.dtype)
            if math.prod(index.shape):
                self._change(records.assign_fields, self._edits, draft, index, values, call)

    def _checked_attrs(self) -> dict[str, Any]:
        self._labels.check()
        return super()._checked_attrs()

    def _commit_with(self, attrs: dict[str, Any]) -> None:
        self._labels.settle()
        if self._edits.changed or self._locked.is_new or not self._are_saved(attrs):
            with Call(self._settings) as call:
                self._publish(partial(self._edits.commit, attrs, call))

    def _has_changes(self) -> bool:
        return (
            self._edits.changed or self._labels.have_changed() or not self._are_saved(self._attrs)
        )

    def _are_saved(self, attrs: dict[str, Any]) -> bool:
        saved = self._appender.manifest.attrs if self._appender.manifest else {}
        return same_attrs(attrs, saved)

    def _drop_changes(self) -> None:
        self._stored = None
        self._edits.drop()

    def _check_name(self, name: str) -> None:
        self._open()
        check_array_names([name])
        with self._edits.looking() as editor:
            obstacle = editor.obstacle(name)
        if obstacle is not None:
            raise ValueError(
                f"{self.path} cannot hold {name!r} beside its group or array {obstacle!r}: choose "
                "another name"
            )

    def _add(self, more: Manifest, sources: list[Memory] | None) -> None:
        with Call(self._settings) as call:
            self._edits.add(more, sources, call)
        self._adopt(more)
        self._labels.add(more.labels)

    def _adopt(self, more: Manifest) -> None:
        # Weak, so that a file that is dropped lets go of its lock at once.
        guard = partial(_while_open, weakref.ref(self))
        drafts = {s.name: Draft(self.path, s.name, self._edits, guard) for s in more.arrays}
        parts = DenseFile(self.path, "hdf5", drafts, False, ragged=more.ragged, sparse=more.sparse)
        self._drafts |= drafts
        self._arrays.update(assemble(parts, {}).arrays)

    def _remove(self, name: str, keep_group: bool = False) -> None:
        parts = self._edits.editor.parts(name)
        self._edits.remove(name, keep_group)
        self._labels.remove(name)
        del self._arrays[name]
        for part in parts:
            self._drafts.pop(part).is_gone = True


@contextlib.contextmanager
def _while_open(reference: "weakref.ref[EditedFile]") -> Iterator[None]:
    if (file := reference()) is None:
        raise ValueError("the file was closed: keep it open while its arrays are read")
    file._check_process()
    with file._lock:
        file._check_usable()
        yield


def _read_labels(reference: "weakref.ref[EditedFile]", name: str) -> Labels:
    with _while_open(reference):
        file = reference()
        assert file is not None
        return file._labels.get(name)


def _as_memory(value: Any, target: Draft, call: Call) -> Memory:
    if casting.is_python(value):
        return HostArray.of(casting.from_python(value, target.dtype, call))
    if sparse_matrices.is_sparse(value):
        raise TypeError("the array is dense: assign the sparse value's toarray() or to_dense()")
    if not isinstance(value, Array):
        return intake.streamed(value) or intake.readable(value)
    stored = value._stored()
    if stored.row_kind != "dense":
        raise TypeError(f"{value.name!r} is ragged: assign its rows one at a time")
    if stored is target:  # it would be read while it is overwritten
        return HostArray.of(np.asarray(value))
    memory = planning.lazy(stored)
    return rows_of(memory, 0, len(value)) if value.shape else memory
