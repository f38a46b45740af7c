"""The arrays of a file that a Writer holds, growing and committing together."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarr import interrupts
from gpuarr.codecs.spec import ArraySpec
from gpuarr.devices.host import HostArray
from gpuarr.devices.intake import Memory
from gpuarr.formats.appending import Appender
from gpuarr.formats.manifest import Manifest, ragged_parts
from gpuarr.pipeline import append
from gpuarr.pipeline.append import GrowingArray
from gpuarr.pipeline.batches import Batch, RowType
from gpuarr.pipeline.settings import Settings


class Table:
    """After an error from `start`, `append` or `commit`, it is of no further use."""

    manifest: Manifest  # its shapes are those of the last commit

    def __init__(self, appender: Appender, settings: Settings) -> None:
        self._appender, self._settings = appender, settings
        self._growing: dict[str, GrowingArray] = {}  # by the name of the dense array
        self._rows_changed = False  # since the last commit
        self._last_chunks_in_file = True
        self._adopt(appender.manifest or Manifest((), False, {}))

    @property
    def has_uncommitted_rows(self) -> bool:
        return self._rows_changed

    def stored_spec(self, name: str) -> ArraySpec:
        """Of a dense array, or of a ragged one's values."""
        return self._specs[ragged_parts(name)[0] if name in self.manifest.ragged else name]

    def add(self, specs: tuple[ArraySpec, ...], ragged: dict[str, str], lone: bool) -> None:
        """Give a file with no rows its arrays, all empty."""
        arrays = self.manifest.arrays + specs
        self._adopt(replace(self.manifest, arrays=arrays, lone=lone, ragged=ragged))
        self.start(list(self.row_types))
        for name in ragged:
            self._put(ragged_parts(name)[1], HostArray.of(np.zeros(1, "<i8")))
        self._rows_changed = True

    def start(self, names: list[str]) -> None:
        """Get arrays ready to grow."""
        ragged = self.manifest.ragged
        parts = [part for n in names for part in (ragged_parts(n) if n in ragged else [n])]
        for part in parts:
            if part not in self._growing:
                spec = self._specs[part]
                array = GrowingArray(spec, self._settings, append.BUFFER_BYTES // len(parts))
                if array.needs_last_rows:
                    array.load_last_rows(self._appender.last_rows(spec))
                self._growing[part] = array

    def append(self, batches: Mapping[str, Batch]) -> None:
        for name, batch in batches.items():
            self._rows_changed |= batch.count > 0
            values = name
            if batch.lengths is not None:
                values, offsets = ragged_parts(name)
                ends = self._growing[values].rows + np.cumsum(batch.lengths)
                self._put(offsets, HostArray.of(ends))
            for piece in batch.pieces():
                self._put(values, piece)
            self.lengths[name] += batch.count

    def commit(self, attrs: dict[str, Any]) -> None:
        """Call it with interrupts held."""
        appender, arrays = self._appender, self._growing.values()
        specs = self._specs | {name: array.spec for name, array in self._growing.items()}
        self.manifest = replace(self.manifest, arrays=tuple(specs.values()), attrs=attrs)
        if self._rows_changed:
            with self._writing_rows():
                for array in arrays:
                    array.write_full_chunks(appender.resize)
                appender.describe(self.manifest)
                # These come last, so that the next commit frees the end of the file, not a gap.
                for array in arrays:
                    array.write_last_chunks(appender.resize)
        else:
            with appender.editing():
                appender.describe(self.manifest)
        interrupts.check()
        appender.commit()
        self._rows_changed, self._last_chunks_in_file = False, True

    def _adopt(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._specs: dict[str, ArraySpec] = {spec.name: spec for spec in manifest.arrays}
        self.row_types: dict[str, RowType] = {}  # of every array that has rows, unlike a 0-d one
        self.lengths: dict[str, int] = {}
        for spec in manifest.arrays:
            name, kind = spec.name.rpartition("/")[0], "dense"
            if name not in manifest.ragged:
                name = spec.name
            elif spec.name == ragged_parts(name)[0]:
                kind = manifest.ragged[name]
            else:
                self.lengths[name] = max(0, spec.shape[0] - 1)
                continue
            if spec.shape:
                self.row_types[name] = RowType(kind, spec.dtype, spec.shape[1:])
                self.lengths.setdefault(name, spec.shape[0])

    def _put(self, part: str, rows: Memory) -> None:
        array = self._growing[part]
        if not array.buffer(rows):
            with self._writing_rows():
                array.append(rows, self._appender.resize)

    @contextlib.contextmanager
    def _writing_rows(self) -> Iterator[None]:
        with interrupts.held(), self._appender.editing():
            if self._last_chunks_in_file:
                for array in self._growing.values():
                    array.drop_last_chunks(self._appender.resize)
                self._last_chunks_in_file = False
            yield
