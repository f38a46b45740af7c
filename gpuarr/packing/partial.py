"""The unfinished pack, `<path>.partial`, which takes the place of `path` only once complete.

How far it has got is in its attrs, which commit atomically with the rows. The skipped samples
could outgrow attrs, so they go to a log beside it, and attrs say how much of the log counts.
"""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gpuarr import interrupts
from gpuarr.api.writer import Writer
from gpuarr.errors import GpuarrError
from gpuarr.kinds.opening import open_stored
from gpuarr.kinds.sharded.removal import shards_to_remove
from gpuarr.layout.grid import CHUNK_BYTES
from gpuarr.packing.fields import Column, Layout, size_of
from gpuarr.packing.sources import Sample, SampleSource, Stamp
from gpuarr.storage.transaction import check_replaceable, move_into_place

STATE_ATTRIBUTE = "pack"

_COMMIT_SECONDS = 5.0
_MOST_PENDING_SAMPLES = 4096
_HOW_TO_TRUST = "resume=True, or --resume, goes on where you know that they are the same"


def own_files(path: str) -> tuple[str, ...]:
    """The output and what stands beside it meanwhile, none of which is ever a source."""
    target = os.path.realpath(path)
    return path, target, f"{target}.partial", f"{target}.partial-skipped"


class _Digests:
    """Of the stamps of all samples so far."""

    def __init__(self, stamps: Iterable[Stamp] = ()) -> None:
        self._facts, self._identities = hashlib.sha256(), hashlib.sha256()
        for stamp in stamps:
            self.add(stamp)

    def add(self, stamp: Stamp) -> None:
        self._facts.update(stamp.facts + b"\n")
        self._identities.update(stamp.identity + b"\n")

    def summary(self) -> tuple[str, str]:
        return self._facts.hexdigest()[:32], self._identities.hexdigest()[:32]


class PartialPack:
    def __init__(self, path: str, recipe: Any, attrs: dict[str, Any], options: Mapping[str, Any]):
        """`recipe` is every choice that shapes the rows; `options` are the Writer's."""
        self._final_path, _, self.path, self._log_path = own_files(path)
        self._recipe = hashlib.sha256(ascii((recipe, attrs, options)).encode()).hexdigest()[:32]
        self._attrs, self._options = attrs, options
        self.layout: Layout | None = None
        self.done = 0  # samples that are stored or skipped
        self.skipped: list[tuple[str, str]] = []
        self.kept = 0  # rows that are committed
        self._digests = _Digests()
        self._logged = 0
        self._pending: list[Sample] = []
        self._pending_bytes = 0
        self._writer: Writer | None = None
        self._continues = self._broken = False
        self._committed_at = time.monotonic()
        check_replaceable(path)
        self._earlier = _read_state(self.path)

    @property
    def rows(self) -> int:
        return self.done - len(self.skipped)

    def resume(self, source: SampleSource, may_skip: bool, trusting: bool) -> str | None:
        """Go on from the earlier run, if there was one, or else say why not.

        If `trusting`, sources count as unchanged unless they are known to have changed.
        """
        state = self._earlier
        if not (state and state["samples"]):
            return None
        if state["recipe"] != self._recipe:
            return "its options or its classes were different"
        skipped = self._read_log(state["skipped"])
        if skipped is None or (skipped and not may_skip):
            return "it skipped samples, which must be tried again"
        if not (source.shows_changes or trusting):
            return f"a dataset's samples may have changed since. {_HOW_TO_TRUST}"
        digests = _Digests(source.stamps(state["samples"]))
        facts, identities = digests.summary()
        if facts != state["sources"]:
            return "sources that it holds have changed since"
        if identities != state.get("identities") and not trusting:
            return f"files that it holds were copied or rewritten since. {_HOW_TO_TRUST}"
        self.layout = {name: Column.from_json(column) for name, column in state["layout"]}
        self.done, self.skipped, self._digests = state["samples"], skipped, digests
        self.kept, self._logged, self._continues = self.rows, len(skipped), True
        return None

    def add(self, sample: Sample) -> None:
        """Take fields that conform to the layout, or a failure to list as skipped."""
        self._pending.append(sample)
        if not isinstance(sample.content, Exception):
            self._pending_bytes += size_of(sample.content)
        else:  # its traceback would keep the file's bytes alive
            sample.content = Exception(describe(sample.content))
        if time.monotonic() - self._committed_at >= _COMMIT_SECONDS:
            self.commit()
        elif self._pending_bytes >= CHUNK_BYTES or len(self._pending) >= _MOST_PENDING_SAMPLES:
            self._flush()

    def commit(self, finished: bool = False) -> None:
        if self._broken:  # a write failed part of the way, so the last commit must stand
            return
        self._flush()
        if self.rows and self.layout is not None:
            self._write_log()
            facts, identities = self._digests.summary()
            self._open_writer().attrs[STATE_ATTRIBUTE] = {
                "finished": finished,
                "samples": self.done,
                "skipped": len(self.skipped),
                "recipe": self._recipe,
                "sources": facts,
                "identities": identities,
                "layout": [[name, column.to_json()] for name, column in self.layout.items()],
            }
            self._broken = True
            self._open_writer().commit()
            self.kept, self._broken = self.rows, False
        self._committed_at = time.monotonic()

    def close(self) -> None:
        """Drop whatever is not committed."""
        if self._writer is not None:
            writer, self._writer = self._writer, None
            writer.__exit__(BaseException)  # unlike close(), this does not commit

    def publish(self) -> None:
        move_into_place(self.path, self._final_path, shards_to_remove)
        Path(self._log_path).unlink(missing_ok=True)

    def discard(self) -> None:
        os.unlink(self.path)
        Path(self._log_path).unlink(missing_ok=True)

    def _flush(self) -> None:
        with interrupts.deferred():
            samples, self._pending, self._pending_bytes = self._pending, [], 0
            self._broken = True
            if rows := [s.content for s in samples if not isinstance(s.content, Exception)]:
                assert self.layout is not None
                columns = {
                    name: column.join([row[name] for row in rows])
                    for name, column in self.layout.items()
                }
                self._open_writer().append(columns)
            for sample in samples:
                self._digests.add(sample.stamp)
                if isinstance(sample.content, Exception):
                    self.skipped.append((sample.name, str(sample.content)))
            self.done += len(samples)
            self._broken = False

    def _open_writer(self) -> Writer:
        if self._writer is None and self._continues:
            self._writer = Writer(self.path, "a", sync=True)
        elif self._writer is None:
            self._writer = Writer(self.path, "w", attrs=self._attrs, sync=True, **self._options)
        return self._writer

    def _read_log(self, count: int) -> list[tuple[str, str]] | None:
        """Cuts off what was logged after the last commit."""
        if not count:
            return []
        try:
            with open(self._log_path, "r+b") as log:
                lines = list(itertools.islice(log, count))
                entries = [(name, reason) for name, reason in map(json.loads, lines)]
                log.truncate(sum(map(len, lines)))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return entries if len(entries) == count else None

    def _write_log(self) -> None:
        if self._logged < len(self.skipped):
            with open(self._log_path, "a" if self._logged else "w", encoding="ascii") as log:
                log.writelines(json.dumps(entry) + "\n" for entry in self.skipped[self._logged :])
            self._logged = len(self.skipped)


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, KeyError) and error.args and " " in str(error.args[0]):
        return str(error.args[0])  # str() would put the sentence in quotes
    if isinstance(error, GpuarrError | TypeError | ValueError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def pack_state(attrs: Mapping[str, Any]) -> dict[str, Any] | None:
    """What `pack` recorded in a file's attrs, if it wrote the file."""
    state = attrs.get(STATE_ATTRIBUTE)
    keys = {"finished", "samples", "skipped", "recipe", "sources", "layout"}
    return state if isinstance(state, dict) and keys <= state.keys() else None


def _read_state(path: str) -> dict[str, Any] | None:
    try:
        with contextlib.closing(open_stored(path, True)) as file:
            state = pack_state(file.attrs)
    except FileNotFoundError:
        return None
    except GpuarrError:
        state = None
    if state is None:
        raise FileExistsError(
            errno.EEXIST,
            "pack needs this name, but the file there is damaged or is no interrupted pack: "
            "move or delete it",
            path,
        )
    return state
