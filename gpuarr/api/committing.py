"""What a Writer and a file that is open for editing share: one held file, and its last commit."""

import contextlib
import json
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

from gpuarr import interrupts
from gpuarr.errors import GpuarrError
from gpuarr.formats.arrays import Attrs, as_attrs
from gpuarr.formats.manifest import MAX_ATTRS_BYTES, check_attrs
from gpuarr.formats.writing import Appender
from gpuarr.kinds.sharded.removal import shards_to_remove
from gpuarr.storage.locked_file import LockedFile


class CheckedAttrs(Attrs):
    """Attributes that refuse a bad value where it is set, long before the commit."""

    copy: Any = dict.copy  # a plain one, which any serializer takes

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        checked = check_attrs(attrs)
        super().__init__(checked)
        self.dtypes = self._dtypes = dict(checked.dtypes)
        self._most_bytes = len(json.dumps(self))  # so that few changes need to measure them all

    def update(self, *others: Any, **named: Any) -> None:
        more = dict(*others, **named)
        checked = check_attrs(more)
        self._check(checked)
        most_bytes = self._most_bytes + len(json.dumps(checked))
        if most_bytes > MAX_ATTRS_BYTES:
            most_bytes = len(json.dumps(check_attrs({**self, **more})))
        super().update(more)
        for name in more:
            self._dtypes.pop(name, None)
        if others and isinstance(others[0], Attrs):
            self._dtypes.update(others[0].dtypes)
        self._most_bytes = most_bytes

    def _check(self, more: Attrs) -> None:
        """For a subclass that refuses more."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __ior__(self, more: Any) -> Self:  # type: ignore[override,misc]
        self.update(more)
        return self

    def setdefault(self, name: str, value: Any = None) -> Any:
        if name not in self:
            self[name] = value
        return self[name]

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def storable(attrs: Any, saved: dict[str, Any]) -> Attrs:
    """Without the changes that are refused. Those attributes stay as they were saved."""
    if not isinstance(attrs, Mapping):
        return as_attrs(saved)
    kept = CheckedAttrs(as_attrs(saved).without(saved.keys() - attrs.keys()))
    for name, value in (attrs.typed() if isinstance(attrs, Attrs) else attrs).items():
        with contextlib.suppress(TypeError, ValueError):
            kept[name] = value
    return check_attrs(kept)


class Committer(ABC):
    """Whatever goes wrong in a change, the file goes back to its last commit and is let go."""

    # For messages: what it is, and what it holds back.
    _role: str
    _changes: str

    path: str
    attrs: dict[str, Any]
    _locked: LockedFile
    _appender: Appender
    _is_open = False

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._in_call = False
        self._failure: str | None = None  # what made it go back to its last commit

    def commit(self) -> None:
        """Make all changes so far, and `attrs`, part of the file in one atomic step."""
        self._call(self._commit)

    def close(self) -> None:
        """Commit, and let go of the file."""
        if not self._locked.forked:
            self._call(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *details: object) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            if not self._locked.forked:
                with self._lock:
                    if not self._in_call:
                        self._release()

    def __del__(self) -> None:
        if self._is_open and not self._locked.forked:
            lost = self._has_changes()
            self._release()
            if lost:
                message = f"{self._name} was not closed: its last {self._changes} are not stored"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {self._role} stays in its process: send it the {self._changes}, or write a file "
            "in each"
        )

    @abstractmethod
    def _commit_with(self, attrs: dict[str, Any]) -> None: ...

    @abstractmethod
    def _has_changes(self) -> bool: ...

    @abstractmethod
    def _drop_changes(self) -> None: ...

    @property
    def _name(self) -> str:
        return f"the {self._role} of {self.path}"

    def _check_process(self) -> None:
        """Before taking the lock, which the parent may have held."""
        if self._locked.forked:
            raise GpuarrError(
                f"{self._name} belongs to the parent process: send it the {self._changes}, or "
                "write a file in each process"
            )

    def _call(self, step: Callable[..., None], *arguments: Any) -> None:
        self._check_process()
        with self._lock:
            if self._in_call:  # some arrays may have a change that others still lack
                raise GpuarrError(
                    f"{self._name} was called in the middle of another of its calls, as by a "
                    "signal handler: set a flag there, and commit from the main loop"
                )
            try:
                self._in_call = True
                step(*arguments)
            finally:
                self._in_call = False

    def _change(self, step: Callable[..., None], *arguments: Any) -> None:
        """Take a step that cannot be left half done."""
        try:
            step(*arguments)
        except BaseException as error:
            self._failure = "an error"  # at once, since a second Ctrl-C may follow
            self._failure = f"{error!r:.200}"
            self._release()
            raise

    def _publish(self, commit: Callable[[], None]) -> None:
        def step() -> None:
            with interrupts.deferred():
                commit()
                self._locked.publish(shards_to_remove)

        self._change(step)

    def _checked_attrs(self) -> dict[str, Any]:
        return check_attrs(self.attrs)

    def _commit(self) -> None:
        self._check_usable()
        self._commit_with(self._checked_attrs())

    def _close(self) -> None:
        if self._failure is not None:
            self._release()
            # A loop that skips bad batches may have swallowed the error, and all since.
            if sys.exception() is None:
                self._check_usable()
        elif self._is_open:
            try:
                attrs = self._checked_attrs()
            except (TypeError, ValueError) as error:  # as when a list in them was changed in place
                last = self._appender.manifest
                self._close_with(storable(self.attrs, last.attrs if last else {}))
                error.add_note(f"All other changes to {self.path} were committed.")
                raise
            self._close_with(attrs)

    def _close_with(self, attrs: dict[str, Any]) -> None:
        self._commit_with(attrs)
        try:
            self._locked.check_written()
        finally:
            self._release()

    def _check_usable(self) -> None:
        if not self._is_open or self._failure is not None:
            why = self._failure and f"it went back to its last commit after {self._failure}"
            raise ValueError(
                f"{self._name} cannot be used: {why or 'it is closed'}. Open another with "
                'mode="a" to continue from the last commit.'
            )

    def _release(self) -> None:
        with interrupts.deferred():
            if self._is_open:
                self._is_open = False
                self._drop_changes()
                try:
                    with contextlib.suppress(OSError, GpuarrError):  # the next open will
                        self._appender.roll_back()
                finally:
                    self._locked.release()
