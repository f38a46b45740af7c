"""`gpuarr.Writer`."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuarr import interrupts
from gpuarr.api.committing import CheckedAttrs, Committer
from gpuarr.api.compression_options import CompressionOptions
from gpuarr.api.writer_options import WriterOptions
from gpuarr.changing.casting import cast_exactly
from gpuarr.changing.rows import Batch, take_batch
from gpuarr.changing.table import Table
from gpuarr.devices import intake
from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import as_attrs
from gpuarr.formats.manifest import LONE_NAME, check_array_names, check_attrs, same_attrs
from gpuarr.formats.registry import format_for, format_of
from gpuarr.pipeline.call import Settings
from gpuarr.pipeline.engine_choice import check_available, check_codec
from gpuarr.storage.location import path_to_edit
from gpuarr.storage.locked_file import LockedFile


class Writer(Committer):
    """Build a file batch by batch. Whatever goes wrong, the file holds exactly the last commit.

    Args:
        path: `.b2nd` holds one dense array; other names write HDF5.
        mode: "w" starts afresh, though an old file stays whole until the first commit. "a"
            continues a file that `save` or a Writer made, or else creates it.
        attrs: Added to the file's. `writer.attrs` is a dict that each commit stores.
        sync: Commits flush to stable storage unless this is False.

    The other arguments are as for `save`. Arrays already in the file keep their own.

    Example:
        with gpuarr.Writer("samples.h5") as writer:
            for images, names in batches:
                writer.append({"image": images, "name": names})
    """

    _role, _changes = "Writer", "rows"
    _table: Table | None = None
    _xarray_rows: Any = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: str = "w",
        *,
        codec: str = "auto",
        level: int | None = None,
        chunks: Any = None,
        attrs: Mapping[str, Any] | None = None,
        dims: Any = None,
        keep_bits: int | Mapping[str, int | None] | None = None,
        abs_error: float | Mapping[str, float | None] | None = None,
        engine: str = "auto",
        threads: int | None = None,
        sync: bool | None = None,
    ) -> None:
        if mode not in ("w", "a"):
            raise ValueError(
                f'mode must be "w" to start a file or "a" to continue one, not {mode!r}'
            )
        self.path, self.mode = path_to_edit(path), mode
        compression = CompressionOptions.parse(codec, level, keep_bits, abs_error)
        settings, new_attrs = Settings.parse(engine, threads), check_attrs(attrs)
        check_codec(codec, settings)
        check_available(settings)
        if mode == "w":
            format_for(self.path)
        super().__init__()
        self._names: set[str] | None = None  # of the arrays that the last batch went to
        with contextlib.ExitStack() as cleanup:
            with interrupts.deferred():
                self._locked = LockedFile(self.path, sync, replace=mode == "w")
                cleanup.callback(self._locked.release)
                is_new = self._locked.is_new
                self._format = format_for(self.path) if is_new else format_of(self._locked.file)
                self._appender = self._format.append(self._locked)
            table = Table(self._appender, settings)
            if table.manifest.sparse:
                raise UnsupportedError(
                    f"cannot append to {self.path}, which holds a sparse matrix. Replace its "
                    'arrays with gpuarr.open(path, mode="r+"), or keep the matrix in another file.'
                )
            self._options = WriterOptions(self.path, self._format, compression, chunks, dims)
            self._options.check_matches(table, settings)
            self.attrs: dict[str, Any] = CheckedAttrs(
                as_attrs(table.manifest.attrs).typed() | new_attrs.typed()
            )
            self._length = max(table.lengths.values(), default=0)
            self._table, self._is_open = table, True
            cleanup.pop_all()

    def append(self, rows: Any) -> None:
        """Add a batch of rows, or a mapping of names to batches of equal length.

        A batch is an array from any library, on a GPU or the host, or a list of numbers. A list
        of arrays, bytes or strings makes a ragged array. The first batch sets the names, dtypes
        and shapes; one that differs is refused, and the Writer carries on. The caller may reuse
        a batch's memory as soon as this returns. An xarray object's coordinates are kept too.
        """
        self._call(self._append, rows)

    def __len__(self) -> int:
        """Rows so far, committed or not, with those that the file had before."""
        return self._length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        state = ", closed" if self._table is None else ""
        return f"<gpuarr.Writer {self.path!r}, {len(self)} rows{state}>"

    def _append(self, rows: Any) -> None:
        table, labelled = self._open_table(), None
        is_lone = not isinstance(rows, Mapping) or not self._format.holds_mappings
        if intake.holds_xarray(rows):
            from gpuarr.api.xarray_changes import XarrayRows  # imports xarray

            labelled = self._xarray_rows = self._xarray_rows or XarrayRows(self._options)
            rows = labelled.take(rows, table)
        batches = self._take(table, rows)
        if batches is None:
            return
        specs, labels = None, {}
        if not table.row_types:
            values = rows if isinstance(rows, Mapping) else {LONE_NAME: rows}
            labels = self._options.labels(batches, values, labelled.labels if labelled else {})
            specs = self._options.plan(batches, labels, self.attrs)
            if labelled:
                is_lone = is_lone and len(batches) == 1 and not labelled.constants.arrays
                self.attrs.update({n: v for n, v in labelled.attrs.items() if n not in self.attrs})

        def take() -> None:
            if specs is not None:
                kinds = {name: batch.row_type.kind for name, batch in batches.items()}
                ragged = {name: kind for name, kind in kinds.items() if kind != "dense"}
                table.add(specs, ragged, is_lone and not table.manifest.arrays, labels)
                if labelled:
                    table.add_constants(labelled.constants, labelled.sources)
            elif self._names is None:
                table.start(list(batches))
            table.append(batches)
            self._names = set(batches)
            self._length = max(map(table.lengths.__getitem__, batches))

        self._change(take)

    def _commit_with(self, attrs: dict[str, Any]) -> None:
        table = self._open_table()
        if not self._format.holds_mappings and not table.manifest.arrays:
            raise ValueError(
                f"{self.path}: a .b2nd file needs an array. Append a batch first, if only "
                "one of no rows."
            )
        if same_attrs(attrs, table.manifest.attrs) and not (
            table.has_uncommitted_rows or self._locked.is_new
        ):
            return
        self._publish(lambda: table.commit(attrs))

    def _open_table(self) -> Table:
        self._check_usable()
        assert self._table is not None
        return self._table

    def _has_changes(self) -> bool:
        return self._table is not None and self._table.has_uncommitted_rows

    def _drop_changes(self) -> None:
        self._table = None

    def _take(self, table: Table, rows: Any) -> dict[str, Batch] | None:
        """None for a first batch that has no rows, and no types to learn from."""
        named = isinstance(rows, Mapping)
        if not named:
            rows = {next(iter(table.row_types), LONE_NAME): rows}
        if rows.keys() != self._names or not named:
            self._check_names(table, list(rows), named)
        batches, counts = {}, {}
        for name, value in rows.items():
            try:
                known = table.row_types.get(name)
                if known and table.manifest.xarray and _are_times(value, known.dtype):
                    value = cast_exactly(value, known.dtype)  # `save` may have coarsened the unit
                batch = take_batch(value, known)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"cannot append to {name!r}: {error}") from None
            counts[name] = batch.count if batch else 0
            if batch:
                batches[name] = batch
        if len(set(counts.values())) > 1:
            raise ValueError(f"a batch needs as many rows in each array, but has {counts}")
        return batches if len(batches) == len(rows) else None

    def _check_names(self, table: Table, names: list[str], named: bool) -> None:
        lengths = table.lengths
        if not names:
            raise ValueError("a batch needs at least one array")
        if not lengths and table.manifest.lone:
            raise ValueError(f"{self.path} holds a 0-d array, which has no rows to append to")
        if not lengths:
            constants = [spec.name for spec in table.manifest.arrays]
            check_array_names([*constants, *names])
            if clash := set(constants) & set(names):
                raise ValueError(f"{clash.pop()!r} is 0-d, so it has no rows: leave it out")
            return
        if not named and len(lengths) > 1:
            raise ValueError(f"{self.path} holds {list(lengths)}: append a mapping of those names")
        for name in names:
            if name not in lengths:
                raise ValueError(f"{self.path} has rows in {list(lengths)}, but not in {name!r}")
        if self._names is not None and self._names != set(names):
            raise ValueError(
                f"{sorted(self._names)} grow together in this Writer, as its first batch set, but "
                f'this batch has {names}. To append to other arrays, open another with mode="a".'
            )


def _are_times(value: Any, stored: np.dtype) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == stored.kind == "M"
