"""Copying arrays to a new Zarr store, a chunk at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuarr import interrupts
from gpuarr.api.convert_source import ConvertSource
from gpuarr.engines.spec import Compression
from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import ArrayView, Attrs, fetching_ahead
from gpuarr.formats.group_attrs import groups_of, split_attrs
from gpuarr.formats.labels import Labels, no_labels
from gpuarr.formats.manifest import LONE_NAME
from gpuarr.formats.sparse_spec import sparse_parts
from gpuarr.formats.zarr import writing
from gpuarr.kinds.opening import AnyArray
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.kinds.variable_length import FixedWidth
from gpuarr.layout.grid import BOX_PARTS, CHUNK_BYTES, Box, Grid, Shape, box_shape, is_volume
from gpuarr.layout.selection import everything, from_box
from gpuarr.pipeline.call import Call
from gpuarr.scheduler import Work

_MOST_STRINGS_IN_CHUNK = 1 << 16
_COPIES_OF_A_CHUNK = 5  # as read, cast, padded, compressed, and with its checksum


class ZarrPlan:
    """Making one refuses whatever Zarr cannot hold."""

    def __init__(self, source: ConvertSource, compression: Compression) -> None:
        self._compression = compression
        self._arrays: list[tuple[writing.NewArray, AnyArray]] = []
        self._groups: dict[str, Attrs] = {}
        if _is_one_array(source):
            labels = source.labels[LONE_NAME]
            attrs = Attrs(source.attrs | labels.attrs)
            self._add("", source.arrays[LONE_NAME], labels._replace(attrs=attrs))
        else:
            self._add_all(source)
        self.raw_bytes = sum(array.raw_bytes for _, array in self._arrays)

    def write(self, folder: str, call: Call) -> None:
        for name, attrs in sorted(self._groups.items()):
            interrupts.check()
            writing.create_group(folder, name, attrs)
        arrays = [(new, _for_one_pass(array)) for new, array in self._arrays]
        with fetching_ahead((a.values, everything(a.values.grid.shape)) for _, a in arrays):
            call.run(job for new, array in arrays for job in self._jobs(folder, new, array, call))

    def _add_all(self, source: ConvertSource) -> None:
        if not source.drop_attrs:
            _check_xarray_notes(source)
        groups = {*source.groups, *source.xarray.get("groups", ())} - {""}
        groups.update(groups_of([*source.arrays, *groups]))
        self._groups = split_attrs(source.attrs, groups)
        writing.check_names(source.arrays.keys(), groups)
        for name, array in source.arrays.items():
            labels = source.labels[name]
            if not isinstance(array, StoredSparse):
                self._add(name, array, labels)
                continue
            marks = writing.sparse_marks(array.spec)
            if (labels.dims and not source.drop_attrs) or marks.keys() & labels.attrs.keys():
                raise UnsupportedError(
                    f"in Zarr, the sparse {name!r} cannot have dims, or attributes named "
                    f"{', '.join(marks)}: pass --drop-attrs, or write .h5"
                )
            self._groups[name] = Attrs(labels.attrs | marks)
            for part_name, part in zip(sparse_parts(name), array.parts, strict=True):
                self._add(part_name, part, no_labels())
        for name, attrs in self._groups.items():
            writing.check_attributes(name, attrs)

    def _add(self, name: str, array: AnyArray, labels: Labels) -> None:
        writing.check_attributes(name, labels.attrs)
        if isinstance(array, StoredRagged):
            data_type = writing.text_type(array.row_kind)
            rows = min(CHUNK_BYTES * array.shape[0] // max(1, array.raw_bytes), array.shape[0])
            chunks: Any = (max(1, min(rows, _MOST_STRINGS_IN_CHUNK)),)
        else:
            # The attributes of xarray's times describe their integers, for xarray to decode.
            if array.dtype.kind in "mM" and "units" in labels.xarray.get("added", ()):
                array = ArrayView(array, dtype=np.dtype(array.dtype.byteorder + "i8"))
            had_no_width = isinstance(array, FixedWidth) or labels.xarray.get("dtype") in ("O", "T")
            if had_no_width and array.dtype.kind == "U":
                data_type = writing.text_type("str")
            else:
                data_type = writing.data_type_of(array.name, array.dtype)
            chunks = _joined_chunks(array.grid) if array.shape else ()
        self._arrays.append((writing.NewArray(name, array.shape, data_type, chunks, labels), array))

    def _jobs(
        self, folder: str, new: writing.NewArray, array: AnyArray, call: Call
    ) -> Iterator[Work]:
        target = writing.create_array(folder, new, self._compression)
        if array.raw_bytes:
            array.values.prepare(everything(array.values.grid.shape))
        grid = Grid(new.shape or (1,), new.chunks or (1,), array.dtype.itemsize)
        chunk_bytes = CHUNK_BYTES if isinstance(array, StoredRagged) else grid.chunk_bytes
        for index in range(grid.count):
            box = grid.box(index)
            found = _read(array, box) if array.values.sequential else None
            copy = partial(_copy, array, box, found, target)
            yield Work(copy, call.advance, _COPIES_OF_A_CHUNK * chunk_bytes)


def _is_one_array(source: ConvertSource) -> bool:
    """Whether the store can be an array, and lose no name or attribute by that."""
    if not source.lone or list(source.arrays) != [LONE_NAME] or source.xarray or source.groups:
        return False  # xarray opens only groups
    clashes = source.attrs.keys() & source.labels[LONE_NAME].attrs.keys()
    return not (clashes or isinstance(source.arrays[LONE_NAME], StoredSparse))


def _check_xarray_notes(source: ConvertSource) -> None:
    """For what only gpuarr's own file can say of an xarray object."""
    problems = []
    for notes in source.xarray.get("groups", {}).values():
        for index in notes.get("indexes", ()):
            problems.append(f"xarray's index of {index.get('levels') or index['coordinate']!r}")
    for name, labels in source.labels.items():
        if "displaced" in labels.xarray:
            problems.append(f"both CF's attributes of {name!r} and its own of the same names")
        if "name" in labels.xarray:
            problems.append(f"the slash in the name {name!r} except as a group")
    if problems:
        raise UnsupportedError(
            f"Zarr cannot hold {problems[0]}: pass --drop-attrs to copy the values, or write .h5"
        )


def _joined_chunks(grid: Grid) -> Shape:
    """Whole chunks of the source, so that each is decoded once. A volume's boxes stay boxes."""
    if is_volume(grid.shape, grid.item_bytes):
        sides = zip(grid.shape, grid.chunks, strict=True)
        longest = (min(size, n * max(1, size // BOX_PARTS // n)) for size, n in sides)
        grid = Grid(tuple(longest), grid.chunks, grid.item_bytes)
    return grid.whole_chunks(CHUNK_BYTES)


def _for_one_pass(array: AnyArray) -> AnyArray:
    return array if isinstance(array, StoredRagged) else array.for_a_pass_by_rows()


def _read(array: AnyArray, box: Box) -> tuple[np.ndarray, int]:
    """The values, and their share of the array's raw bytes."""
    if not isinstance(array, StoredRagged):
        values = array.read_new(from_box(box))
        return values, values.nbytes
    starts, stops = array.spans(np.arange(box[0].start, box[0].stop))
    rows = np.empty(box_shape(box), object)
    rows[:] = array.split(array.read_spans(starts, stops), stops - starts)
    return rows, int(stops[-1] - starts[0])


def _copy(array: AnyArray, box: Box, found: tuple[np.ndarray, int] | None, target: Any) -> int:
    values, raw_bytes = found or _read(array, box)
    values = values.astype(target.dtype, copy=False)
    if target.shape:
        target[box] = values
    else:
        target[...] = values.reshape(())
    return raw_bytes
