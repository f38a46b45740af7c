"""The arrays of a file that a Writer holds, growing and committing together."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import numpy as np

from gpuarr import interrupts
from gpuarr.changing import append
from gpuarr.changing.append import GrowingArray, Steps
from gpuarr.changing.edges import Edge, EdgeSink
from gpuarr.changing.rows import Batch, RowType
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import Memory, as_one_row
from gpuarr.engines.spec import ArraySpec
from gpuarr.formats.labels import Labels
from gpuarr.formats.manifest import Manifest, ragged_parts
from gpuarr.formats.writing import Appender
from gpuarr.pipeline.call import Call, Settings
from gpuarr.pipeline.parts import Write
from gpuarr.pipeline.stream import read_all
from gpuarr.pipeline.write import write_all


class Table:
    """After an error from `start`, `append` or `commit`, it is of no further use."""

    manifest: Manifest  # its shapes are those from before any rows were appended

    def __init__(self, appender: Appender, settings: Settings) -> None:
        self._appender, self._settings = appender, settings
        self._growing: dict[str, GrowingArray] = {}  # by the name of the dense array
        self.has_uncommitted_rows = False  # since the last commit
        self._last_chunks_in_file = True
        self._adopt(appender.manifest or Manifest((), False, {}))

    def stored_spec(self, name: str) -> ArraySpec:
        """Of a dense array, or of a ragged one's values."""
        return self._specs[ragged_parts(name)[0] if name in self.manifest.ragged else name]

    def add(
        self,
        specs: tuple[ArraySpec, ...],
        ragged: dict[str, str],
        lone: bool,
        labels: Mapping[str, Labels],
    ) -> None:
        """Give a file with no rows its arrays, all empty."""
        arrays, labels = self.manifest.arrays + specs, {**self.manifest.labels, **labels}
        self._adopt(replace(self.manifest, arrays=arrays, lone=lone, ragged=ragged, labels=labels))
        self.start(list(self.row_types))
        with Call(self._settings) as call:
            zero, offsets = HostArray.of(np.zeros(1, "<i8")), (ragged_parts(n)[1] for n in ragged)
            self._take((self._growing[part].append(zero, call) for part in offsets), call)
        self.has_uncommitted_rows = True

    def add_constants(self, more: Manifest, sources: Iterable[Memory]) -> None:
        """Arrays that are written whole, and do not grow with the others."""
        old, appender = self.manifest, self._appender
        labels, xarray = {**old.labels, **more.labels}, {**more.xarray, **old.xarray}
        self.manifest = replace(old, labels=labels, xarray=xarray)
        if more.arrays:
            with Call(self._settings) as call, interrupts.deferred(), appender.editing():
                cast(Any, appender).add(replace(more, edition=old.edition))  # only HDF5 has several
                rows = (each if each.shape else as_one_row(each) for each in sources)
                write_all(map(Write, rows, more.arrays), appender, call)

    def start(self, names: list[str]) -> None:
        """Get arrays ready to grow."""
        ragged = self.manifest.ragged
        parts = [part for n in names for part in (ragged_parts(n) if n in ragged else [n])]
        share = append.BUFFER_BYTES // len(parts)
        new = {p: GrowingArray(self._specs[p], share) for p in parts if p not in self._growing}
        if unfilled := [array for array in new.values() if array.needs_last_rows]:
            stored = self._appender.last_rows([array.spec for array in unfilled])
            with Call(self._settings) as call:
                read_all(list(map(GrowingArray.read_last_rows, unfilled, stored)), call)
        self._growing |= new

    def append(self, batches: Mapping[str, Batch]) -> None:
        with Call(self._settings) as call:
            steps = []
            for name, batch in batches.items():
                self.has_uncommitted_rows |= batch.count > 0
                self.lengths[name] += batch.count
                if batch.lengths is not None:
                    name, offsets = ragged_parts(name)
                    ends = HostArray.of(self._growing[name].rows + np.cumsum(batch.lengths))
                    steps.append(self._growing[offsets].append(ends, call))
                steps.append(self._growing[name].append(batch.values(), call))
            self._take(steps, call)

    def commit(self, attrs: dict[str, Any]) -> None:
        """Call it with interrupts deferred."""
        appender = self._appender
        arrays = self._growing.values() if self.has_uncommitted_rows else ()
        self.manifest = replace(self.manifest, attrs=attrs)
        with Call(self._settings) as call, appender.editing():
            if arrays:
                self._drop_last_chunks()
            self._take((array.write_full_chunks() for array in arrays), call)
            appender.describe(replace(self.manifest, arrays=tuple(a.spec for a in arrays)))
            # These come last, so that the next commit frees the end of the file, not a gap.
            self._take((array.write_last_chunks() for array in arrays), call)
        interrupts.check()
        appender.commit()
        self.has_uncommitted_rows, self._last_chunks_in_file = False, True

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

    def _take(self, each_array: Iterable[Steps], call: Call) -> None:
        """Take the arrays' steps side by side, so that their writes make one stream."""
        while taken := [(steps, step) for steps in each_array for step in islice(steps, 1)]:
            with interrupts.deferred(), self._appender.editing():
                self._drop_last_chunks()
                writes, edges = [], list[Edge]()
                for _, step in taken:
                    self._appender.resize(step.spec)
                    writes += [*step.writes, *(edge.write for edge in step.edges)]
                    edges += step.edges
                write_all(writes, EdgeSink(edges, self._appender), call)
            each_array = [steps for steps, _ in taken]

    def _drop_last_chunks(self) -> None:
        """Take the chunks that are not full out of the file. Their rows are in the buffers."""
        if self._last_chunks_in_file:
            for array in self._growing.values():
                self._appender.resize(array.full_chunks)
            self._last_chunks_in_file = False
