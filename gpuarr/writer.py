"""`gpuarr.Writer`."""

import contextlib
import json
import os
import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np

from gpuarr import interrupts
from gpuarr.codecs.spec import ArraySpec, Compression, plan_array
from gpuarr.devices import cuda
from gpuarr.errors import GpuarrError
from gpuarr.formats.appending import appender_for
from gpuarr.formats.creating import builder_of, format_for
from gpuarr.formats.files import as_path
from gpuarr.formats.holding import HeldFile
from gpuarr.formats.manifest import LONE_NAME, check_array_names, check_attrs, ragged_parts
from gpuarr.pipeline.batches import Batch, RowType, take_batch
from gpuarr.pipeline.gpu_write import check_codec
from gpuarr.pipeline.settings import Settings
from gpuarr.pipeline.table import Table
from gpuarr.saving import check_options_apply


class Writer:
    """Build a file batch by batch. Whatever goes wrong, the file holds exactly the last commit.

    Args:
        path: `.b2nd` holds one dense array; other names write HDF5.
        mode: "w" starts afresh, though an old file stays whole until the first commit. "a"
            continues a file that `save` or a Writer made, or else creates it.
        attrs: Added to the file's. `writer.attrs` is a dict that each commit stores.
        sync: Whether commits flush to stable storage. By default, all do but one that creates
            the file.

    The other arguments are as for `save`. Arrays already in the file keep their own.

    Example:
        with gpuarr.Writer("samples.h5") as writer:
            for images, names in batches:
                writer.append({"image": images, "name": names})
    """

    _table: Table | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: str = "w",
        *,
        codec: str = "auto",
        level: int | None = None,
        chunks: Any = None,
        attrs: Mapping[str, Any] | None = None,
        keep_bits: int | None = None,
        engine: str = "auto",
        threads: int | None = None,
        sync: bool | None = None,
    ) -> None:
        if mode not in ("w", "a"):
            raise ValueError(
                f'mode must be "w" to start a file or "a" to continue one, not {mode!r}'
            )
        self.path, self.mode = as_path(path), mode
        self._compression, self._chunks = Compression.parse(codec, level, keep_bits), chunks
        self._settings, new_attrs = Settings.parse(engine, threads), check_attrs(attrs)
        check_codec(codec, self._settings)
        if engine == "gpu":
            cuda.check_device(None)
        if mode == "w":
            format_for(self.path)
        self._lock = threading.RLock()
        self._names: set[str] | None = None  # of the arrays that the last batch went to
        self._why_closed = "it is closed"
        with contextlib.ExitStack() as cleanup:
            with interrupts.held():
                self._held = HeldFile(self.path, sync, replace=mode == "w")
                cleanup.callback(self._held.release)
                self._appender = appender_for(self._held)
            table = Table(self._appender, self._settings)
            self._check_options_match(table)
            self.attrs: dict[str, Any] = check_attrs(table.manifest.attrs) | new_attrs
            self._length = max(table.lengths.values(), default=0)
            self._table = table
            cleanup.pop_all()

    def append(self, rows: Any) -> None:
        """Add a batch of rows, or a mapping of names to batches of equal length.

        A batch is an array from any library, on a GPU or the host, or a list of numbers. A list
        of arrays, bytes or strings makes a ragged array. The first batch sets the names, dtypes
        and shapes; one that differs is refused, and the Writer carries on. The caller may reuse
        a batch's memory as soon as this returns.
        """
        with self._guard():
            table = self._open_table()
            batches = self._take(table, rows)
            if batches is None:
                return
            specs = None if table.row_types else self._plan(table, batches)
            try:
                if specs is not None:
                    kinds = {name: batch.row_type.kind for name, batch in batches.items()}
                    ragged = {name: kind for name, kind in kinds.items() if kind != "dense"}
                    lone = not isinstance(rows, Mapping) or self._appender.format == "b2nd"
                    table.add(specs, ragged, lone and not table.manifest.arrays)
                elif batches.keys() != self._names:
                    table.start(list(batches))
                table.append(batches)
            except BaseException as error:
                self._give_up(error)
                raise
            self._names = set(batches)
            self._length = max(map(table.lengths.__getitem__, batches))

    def commit(self) -> None:
        """Make all rows appended so far, and `attrs`, part of the file in one atomic step."""
        with self._guard():
            table, attrs = self._open_table(), check_attrs(self.attrs)
            if self._appender.format == "b2nd" and not table.manifest.arrays:
                raise ValueError(
                    f"{self.path}: a .b2nd file needs an array. Append a batch first, if only "
                    "one of no rows."
                )
            same_attrs = json.dumps(attrs) == json.dumps(table.manifest.attrs)
            if same_attrs and not (table.has_uncommitted_rows or self._held.is_new):
                return
            try:
                with interrupts.held():
                    table.commit(attrs)
                    self._held.publish()
            except BaseException as error:
                self._give_up(error)
                raise

    def close(self) -> None:
        """Commit, and let go of the file."""
        if not self._held.forked:
            with self._lock:
                if self._table is not None:
                    self.commit()
                    try:
                        self._held.check_written()
                    finally:
                        self._release()

    def __len__(self) -> int:
        """Rows so far, committed or not, with those that the file had before."""
        return self._length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            if not self._held.forked:
                with self._lock:
                    self._release()

    def __del__(self) -> None:
        if self._table is not None and not self._held.forked:
            lost = self._table.has_uncommitted_rows
            self._release()
            if lost:
                message = f"the Writer of {self.path} was not closed: its last rows are not stored"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Writer stays in its process: send it the rows, or write a file in each")

    def __repr__(self) -> str:
        return (
            f"<gpuarr.Writer {self.path!r}, {len(self)} rows{', closed' * (self._table is None)}>"
        )

    def _guard(self) -> Any:
        if self._held.forked:  # checked first: the parent may have held the lock
            raise GpuarrError(
                f"the Writer of {self.path} belongs to the parent process: send it the rows, or "
                "write a file in each process"
            )
        return self._lock

    def _open_table(self) -> Table:
        if self._table is None:
            raise ValueError(
                f"the Writer of {self.path} cannot be used: {self._why_closed}. Open another "
                'with mode="a" to continue from the last commit.'
            )
        return self._table

    def _give_up(self, error: BaseException) -> None:
        self._why_closed = f"it went back to its last commit after {error!r:.200}"
        self._release()

    def _release(self) -> None:
        with interrupts.held():
            if self._table is not None:
                self._table = None
                try:
                    with contextlib.suppress(OSError, GpuarrError):  # the next open will
                        self._appender.roll_back()
                finally:
                    self._held.release()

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
                batch = take_batch(value, table.row_types.get(name))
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
        # Arrays of equal length are taken to be columns of one table.
        if self._names is None:
            wanted = {lengths[name] for name in names}
            together = {name for name, length in lengths.items() if length in wanted}
        else:
            together = self._names
        if together != set(names):
            raise ValueError(
                f"{sorted(together)} grow together in {self.path}, but the batch has {names}"
            )

    def _plan(self, table: Table, batches: dict[str, Batch]) -> tuple[ArraySpec, ...]:
        """The empty dense arrays that will hold these."""
        kinds = [batch.row_type.kind for batch in batches.values()]
        if self._appender.format == "b2nd" and (list(batches), kinds) != ([LONE_NAME], ["dense"]):
            raise ValueError(
                f"{self.path}: a .b2nd file holds one dense array. Write several arrays or "
                "ragged rows to .h5."
            )
        specs = []
        for name, batch in batches.items():
            spec = self._plan_rows(name, batch.row_type, batch.count, self._compression)
            specs.append(replace(spec, shape=(0, *spec.shape[1:])))
            if batch.lengths is not None:
                lossless = replace(self._compression, keep_bits=None)
                offsets = ragged_parts(name)[1], (0,), np.dtype("<i8")
                specs.append(plan_array(*offsets, spec.encoding, lossless, None))
        check_options_apply(list(batches), specs, self._compression, self._chunks)
        return tuple(specs)

    def _plan_rows(self, name: str, rows: RowType, count: int, how: Compression) -> ArraySpec:
        """Of a dense array, or of a ragged one's values, whose chunks only a mapping can set."""
        chunks = self._chunks if rows.kind == "dense" else None
        if isinstance(self._chunks, Mapping):
            chunks = self._chunks.get(name)
        shape = (count, *rows.inner)
        encoding = builder_of(self._appender.format).encoding(shape, how)
        stored_name = name if rows.kind == "dense" else ragged_parts(name)[0]
        return plan_array(stored_name, shape, rows.dtype, encoding, how, chunks)

    def _check_options_match(self, table: Table) -> None:
        """An option left at its default follows the file; one that was set must not be ignored."""
        for name, rows in table.row_types.items():
            stored, given = table.stored_spec(name), self._compression
            has = stored.compression
            check_codec(has.codec, self._settings)
            wanted = replace(
                has if given.codec == "auto" else given,
                keep_bits=has.keep_bits if given.keep_bits is None else given.keep_bits,
            )
            planned = self._plan_rows(name, rows, stored.chunks[0], wanted)
            chunks = self._chunks.get(name) if isinstance(self._chunks, Mapping) else self._chunks
            sets_chunks = chunks is not None and (
                rows.kind == "dense" or chunks is not self._chunks
            )
            if planned.compression != has or (sets_chunks and planned.chunks != stored.chunks):
                raise ValueError(
                    f"{name!r} in {self.path} has codec={has.codec!r}, level={has.level}, "
                    f"keep_bits={has.keep_bits} and chunks={stored.chunks}, which appending cannot "
                    "change: leave those options out"
                )
