"""Appending to a `.b2nd` file: all that is new goes after the old trailer, and then one write
of the header makes it count. No committed chunk is ever touched, so readers need no care."""

import array
import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace

from gpuarr._native import Framing
from gpuarr.engines.spec import ArraySpec
from gpuarr.formats import limits
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.b2nd import reading
from gpuarr.formats.b2nd.writing import (
    CHANGING_HEADER_BYTES,
    build_footer,
    build_header,
    mirror_layers,
)
from gpuarr.formats.frames import NO_FRAMING
from gpuarr.formats.manifest import MANIFEST_NAME, Manifest
from gpuarr.formats.writing import cannot_continue
from gpuarr.storage.locked_file import LockedFile


class B2ndAppender:
    """An `Appender`."""

    editing = staticmethod(contextlib.nullcontext)

    def __init__(self, locked: LockedFile) -> None:
        self._locked = locked
        self.manifest: Manifest | None = None
        self._next: Manifest | None = None
        self._header = b""
        self._header_bytes = self._end = self._committed_end = 0
        self._offsets = array.array("q")
        self._other_layers: dict[str, bytes] = {}  # attributes that a stock tool added or changed
        if not locked.is_new:
            self._continue()

    def _continue(self) -> None:
        file = self._locked.file
        frame = reading.read_frame(file)
        self.manifest = reading.read_manifest(frame, file.path)
        offsets = reading.read_offsets(file, frame, self.manifest) if self.manifest else None
        if self.manifest is None or offsets is None:
            raise cannot_continue(file.path)
        self._offsets.extend(offsets.tolist())
        self._header, self._header_bytes = frame.header, len(frame.header)
        self._end = self._committed_end = frame.frame_bytes
        copies = mirror_layers(self.manifest)
        for key, chunk in frame.trailer_layers.items():
            name = key.decode(errors="replace")
            content = reading.unpack_chunk(chunk, limits.room(frame.frame_bytes))
            if name != MANIFEST_NAME and content is not None and content != copies.get(name):
                self._other_layers[name] = content
        self.roll_back()

    def last_rows(self, specs: Sequence[ArraySpec]) -> list[StoredArray]:
        file, offsets = self._locked.file, self._offsets
        return [reading.open_array(file, spec, offsets, self._header_bytes, True) for spec in specs]

    def resize(self, spec: ArraySpec) -> None:
        if not self._header_bytes:
            self._header_bytes = self._end = len(build_header(spec))
        del self._offsets[spec.grid.count :]
        self._offsets.extend([-1] * (spec.grid.count - len(self._offsets)))

    def framing(self, spec: ArraySpec) -> Framing:
        return NO_FRAMING

    def write(
        self, spec: ArraySpec, indices: range, data: memoryview, edges: Sequence[int]
    ) -> None:
        self._locked.write_at(self._end, data[edges[0] : edges[-1]])
        for index, start in zip(indices, edges, strict=False):
            self._offsets[index] = self._end - self._header_bytes + start - edges[0]
        self._end += edges[-1] - edges[0]

    def describe(self, manifest: Manifest) -> None:
        last = self.manifest or manifest
        self._next = replace(manifest, arrays=manifest.arrays or last.arrays)
        old, new = last.attrs, manifest.attrs
        for name in list(self._other_layers):
            if (name in old, json.dumps(old.get(name))) != (name in new, json.dumps(new.get(name))):
                del self._other_layers[name]

    def commit(self) -> None:
        locked, manifest = self._locked, self._next
        assert manifest is not None
        footer = build_footer(manifest, self._offsets, self._other_layers)
        end = self._end + len(footer)
        header = bytes(build_header(manifest.arrays[0], self._end - self._header_bytes, end))
        locked.write_at(self._end, footer)
        locked.flush()
        locked.write_at(0, header if locked.is_new else header[:CHANGING_HEADER_BYTES])
        self.manifest, self._header = manifest, header
        self._end = self._committed_end = end
        locked.flush()

    def roll_back(self) -> None:
        locked, start = self._locked, self._header[:CHANGING_HEADER_BYTES]
        if locked.is_new:
            return
        if locked.read_at(0, len(start)) != start:  # a write of the header failed part-way
            locked.write_at(0, start)
            locked.flush()
        if locked.size() > self._committed_end:
            locked.truncate(self._committed_end)
