"""`gpuarr.Dataset`: the rows of one file or of several, as samples."""

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gpuarr.datasets import arguments, order, ranks
from gpuarr.datasets.columns import check_row_reads, load_rows, step_bytes
from gpuarr.datasets.contents import Contents
from gpuarr.datasets.dicts import sample_type
from gpuarr.datasets.files import find_files
from gpuarr.datasets.joined import Column, Rows, model_of
from gpuarr.engines.spec import whole_number
from gpuarr.layout.grid import CHUNK_BYTES
from gpuarr.storage.location import Where

_MOST_ROWS_AHEAD = 4096


class Dataset:
    """The rows of a file's arrays: `dataset[i]` is `{name: row}`, on the host.

    It works as it is in `torch.utils.data.DataLoader`, and faster in `gpuarr.Loader`. `path`
    can be a list or a glob, whose files' rows follow each other. `arrays` names the arrays to
    read; by default these are all that have rows. `unpack` is as for `gpuarr.load`.

    Example:
        train, val = gpuarr.Dataset("digits.h5").split([0.7, 0.3], seed=42)
    """

    def __init__(
        self,
        path: Where | Iterable[Where],
        *,
        arrays: str | Sequence[str] | None = None,
        unpack: bool = True,
        verify: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if arrays is not None:
            arrays = (arrays,) if isinstance(arrays, str) else tuple(dict.fromkeys(arrays))
        paths = find_files(path, storage_options)
        self._contents = Contents(paths, arrays, verify, arguments.flag(unpack, "unpack"))
        self.path = str(paths[0]) if len(paths) == 1 else tuple(map(str, paths))
        self.arrays = self._contents.arrays
        self._rows: Rows = range(self._contents.rows)
        self._shards: ranks.Shards = frozenset()  # those that it is, or is a view of
        self._size_bounds = len(self), len(self)  # had `shard` been given other indices

    @property
    def attrs(self) -> dict[str, Any]:
        """Of several files, those that are the same in all."""
        return self._contents.attrs

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            number = operator.index(index)
        except TypeError:
            raise TypeError(
                f"a Dataset is indexed by one row's number, not by {type(index).__name__}: use "
                "subset() for several rows, or gpuarr.open(path)[name] for a whole array"
            ) from None
        return self._samples([number])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Several samples in one pass over the file. PyTorch's DataLoader calls this."""
        if type(self).__getitem__ is not Dataset.__getitem__:  # a subclass has its own samples
            return [self[index] for index in indices]
        return self._samples(indices)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        columns = list(map(model_of, self._columns()))
        file_bytes = sum(column.values.shape[0] * step_bytes(column.values) for column in columns)
        step = CHUNK_BYTES * columns[0].shape[0] // max(1, file_bytes)
        step = max(1, min(step, _MOST_ROWS_AHEAD))
        for start in range(0, len(self), step):
            yield from self.__getitems__(range(len(self))[start : start + step])

    def index(self, name: Where) -> int:
        """The row here of a packed file, by its path below the packed folder, as in `names`."""
        rows = self._contents.rows_named(name)
        if isinstance(self._rows, range):
            found = [self._rows.index(row) for row in rows.tolist() if row in self._rows]
        else:
            found = [int(at) for row in rows for at in np.flatnonzero(self._rows == row)[:1]]
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(f"{name!r} names several rows, {found[:5]}: take a subset first")
        if len(rows):
            raise ValueError(f"{name!r} is in the file, but not in this part of it")
        examples = list(self._contents.values("names", self._rows[:3]))
        raise ValueError(f"no row is named {name!r}; the first names are {examples}")

    def subset(self, indices: Any) -> Self:
        """A view of the rows that indices, a slice or a boolean mask pick, in that order."""
        if isinstance(indices, slice):
            return self._view(self._rows[indices])
        return self._view(order.pick(self._rows, arguments.parse_indices(indices, len(self))))

    def shard(self, num_shards: int, index: int, drop_last: bool = False) -> Self:
        """A view of one of `num_shards` contiguous parts, which differ by at most one row.

        With `drop_last` they are equal, and the rows left over at the end are in none. A Loader
        does not divide `shard(world_size, rank)` among the ranks again.
        """
        num_shards = arguments.at_least(1, num_shards, "num_shards")
        if not 0 <= (index := whole_number(index, "index")) < num_shards:
            raise ValueError(
                f"index counts from 0, so it cannot be {index} with num_shards={num_shards}"
            )
        equal = arguments.flag(drop_last, "drop_last")
        view = self._view(order.pick(self._rows, order.part(len(self), num_shards, index, equal)))
        view._shards = ranks.with_shard(self._shards, num_shards, index)
        view._size_bounds = order.part_sizes(self._size_bounds, num_shards, equal)
        return view

    def split(self, parts: Sequence[float], seed: int = 0, stratify: Any = None) -> list[Self]:
        """Views of random, disjoint parts, given as fractions or as numbers of rows.

        Within each part, rows keep the order that they have here. Each part gets its share of
        every class in `stratify`, which is a stored array's name or a label for each row.
        """
        sizes, seed = arguments.parse_split(parts, len(self)), whole_number(seed, "seed")
        if stratify is None:
            mixed = order.permutation(len(self), "split", seed)
            chosen = [np.sort(indices) for indices in np.split(mixed, np.cumsum(sizes)[:-1])]
        else:
            classes = arguments.parse_strata(self._for_each_row(stratify, "stratify"))
            part_of = order.stratified(classes, sizes, seed)
            chosen = [np.flatnonzero(part_of == number) for number in range(len(sizes))]
        views = [self._view(order.pick(self._rows, indices)) for indices in chosen]
        if np.asarray(parts).dtype.kind == "f":  # which would suit the other ranks' shards too
            others = [arguments.parse_split(parts, count) for count in self._size_bounds]
            for view, *counts in zip(views, *others, strict=True):
                view._size_bounds = min(counts), max(counts)
        return views

    def __repr__(self) -> str:
        names = ", ".join(map(repr, self.arrays))
        place = repr(self.path) if isinstance(self.path, str) else f"{len(self.path)} files"
        return f"<gpuarr.Dataset of {len(self)} rows of {names} in {place}>"

    def _for_each_row(self, values: Any, argument: str) -> np.ndarray:
        if not isinstance(values, str):
            return arguments.for_each_row(values, len(self), argument)
        self._contents.check_column(values)
        column = self._contents.column(values)
        if column.row_kind == "array":
            raise ValueError(f"{argument} needs a value for each row, but {values!r} is ragged")
        return np.asarray(load_rows(column, self._rows).rows(np.arange(len(self))))

    def _samples(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        rows = order.pick(self._rows, arguments.parse_indices(indices, len(self)))
        if not len(rows):
            return []
        each = np.arange(len(rows))
        columns = self._columns()
        for column in columns:
            check_row_reads(column)
        found = [load_rows(column, rows).rows(each) for column in columns]
        sample = sample_type(column.dtype for column in columns)
        return [sample(zip(self.arrays, row, strict=True)) for row in zip(*found, strict=True)]

    def _view(self, rows: Rows) -> Self:
        view = copy.copy(self)
        view._rows, view._size_bounds = rows, (len(rows), len(rows))
        return view

    def _columns(self) -> list[Column]:
        return [self._contents.column(name) for name in self.arrays]

    def _classes(self) -> list[Any] | None:
        """For a pack of these samples. A subclass with its own samples may number them anew."""
        classes = self.attrs.get("classes")
        is_plain = type(self).__getitem__ is Dataset.__getitem__
        return classes if is_plain and isinstance(classes, list) else None
