"""Reading an object at a URL. Every read is of the version that was opened."""

import copy
import errno
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

from gpuarr import pending_saves, process
from gpuarr.errors import UnsupportedError
from gpuarr.storage import clients, read_ahead
from gpuarr.storage.local import LocalFile, spool
from gpuarr.storage.source import ByteSource, Range, UnreachableError, noting_faults
from gpuarr.storage.urls import Url

_OPENED_AHEAD = 16
_STEP_BYTES = 1 << 20
_FRESH_SECONDS = 10


class _Version(NamedTuple):
    size: int
    tag: str | None
    modified: float | None  # only without a tag, since a server's replicas can disagree on it

    @classmethod
    def of(cls, response: Any) -> Self:
        meta = response.meta
        tag = meta["e_tag"]
        return cls(meta["size"], tag, None if tag else meta["last_modified"].timestamp())

    def ties_ranges(self) -> bool:
        """Not with no date, which obstore gives as 0, or with one that may be the answer's own."""
        if self.modified is None:
            return True
        return self.modified != 0 and abs(time.time() - self.modified) >= _FRESH_SECONDS


class _Target:
    """Where a URL leads. That is looked up once, and again when it refuses a request."""

    def __init__(self, url: Url) -> None:
        self.url, self._found, self._lock = url, url.redirected(), threading.RLock()
        self._failure: OSError | None = None  # of a lookup

    def request(self, action: Callable[[Any, str], Any]) -> Any:
        found, shown = self._found, str(self.url)
        try:
            result = (found or self.url).request(action, shown=shown)
        except OSError as error:
            may_have_expired = re.search("HTTP 4(0[0134]|10)", error.strerror or "")
            if found is None or found is self.url or not may_have_expired:
                raise
        else:
            if found is None:  # the server answers again
                self._renew(None, otherwise=self.url)
            return result
        self._renew(found, otherwise=None)
        return (self._found or self.url).request(action, shown=shown)

    def _renew(self, stale: Url | None, otherwise: Url | None) -> None:
        earlier = self._failure
        with process.locked(self._lock):
            if self._failure and self._failure is not earlier:  # or each would retry in turn
                raise copy.copy(self._failure)
            try:
                if self._found is stale:  # or another request has seen to it
                    self._found = self.url.redirected() or otherwise
            except OSError as error:
                self._failure = copy.copy(error)
                raise


class RemoteFile(ByteSource):
    is_remote = True

    def __init__(self, url: Url) -> None:
        """It blocks: see `open_url`."""
        self.url, self.path, target = url, str(url), _Target(url)
        try:
            self._version, start = target.request(partial(_get, 0, read_ahead.BLOCK_BYTES, None))
            needs_copy = not self._version.ties_ranges() and len(start) < self._version.size
        except clients.RangesRefused:
            needs_copy = True
        if needs_copy:
            self._version, whole = target.request(partial(_get_whole, self.path))
            self.cache = read_ahead.Cache(whole.size(), lambda a, b: whole.read_at(a, b - a))
            return
        size = self._version.size
        self.cache = read_ahead.Cache(size, partial(_download, target, self._version))
        if len(start) != min(size, read_ahead.BLOCK_BYTES):
            raise _cut_short(url)
        self.cache.add(0, start)
        if size > len(start):  # where most formats keep their index
            self.cache.want(max(len(start), size - read_ahead.BLOCK_BYTES), size)

    def size(self) -> int:
        return self.cache.size

    def identity(self) -> Hashable:
        return self.path, self._version

    def stamp(self) -> Hashable:
        return tuple(self._version)

    def beside(self, name: str) -> "RemoteFile":
        return open_url(self.url.beside(name))

    def is_current(self) -> bool:
        try:
            return open_url(self.url).stamp() == self.stamp()
        except FileNotFoundError:
            return False

    def read_ranges(self, ranges: Iterable[Range]) -> list[int]:
        with noting_faults():
            clients.check_process()
            return self.cache.read(ranges)

    def close(self) -> None:
        if "cache" in vars(self):
            self.cache.close()

    __del__ = close


def open_url(url: Url) -> RemoteFile:
    return next(opening([url]))()


def opening(urls: Iterable[Url]) -> Iterator[Any]:
    """For each, a function that gives its RemoteFile. The next few are opened meanwhile."""
    started: deque[Any] = deque()
    for url in urls:
        clients.check_process()
        pending_saves.wait_for(str(url))
        started.append(read_ahead.soon(partial(RemoteFile, url)))
        if len(started) > _OPENED_AHEAD:
            yield started.popleft()
    yield from started


def _get(start: int, stop: int, tag: str | None, store: Any, key: str) -> tuple[_Version, Any]:
    # A weak tag never matches, so it is only compared afterwards.
    condition = {"if_match": tag} if tag and not tag.startswith("W/") else {}
    response = store.get(key, options={"range": (start, stop), **condition})
    return _Version.of(response), response.bytes()


def _get_whole(path: str, store: Any, key: str) -> tuple[_Version, LocalFile]:
    response, whole = store.get(key), spool(path)
    version = _Version.of(response)
    for part in response.stream(_STEP_BYTES):
        whole.write_at(whole.size(), part)
    return version, whole


def _download(target: _Target, version: _Version, start: int, stop: int) -> Any:
    url, first_byte = target.url, partial(_get, 0, 1, None)
    try:
        found, data = target.request(partial(_get, start, stop, version.tag))
    except (clients.VersionGone, FileNotFoundError):
        found = None
    except clients.RangesRefused:  # as when it has shrunk
        if target.request(lambda store, key: store.get(key).meta["size"]) == version.size:
            raise
        found = None
    if found and found != version and not found.tag and target.request(first_byte)[0] != found:
        raise UnsupportedError(
            f"the server of {url} sends no ETag and a new date each time, so a change of the "
            "file would go unnoticed: download the file, and open the copy"
        )
    if found != version:
        raise UnreachableError(f"{url} was replaced or deleted after it was opened: open it again")
    if len(data) != stop - start:
        raise _cut_short(url)
    return data


def _cut_short(url: Url) -> OSError:
    return ConnectionError(errno.ECONNABORTED, "the server's answer was incomplete", str(url))
