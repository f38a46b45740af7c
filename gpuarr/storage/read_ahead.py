"""Reading where each request is slow: few and large ones, many at once, and ahead of their use.

A prefetch lists the requests for what a call will read. Reading one of them starts the next ones.
What has been read stays for a while, within one limit for the process.
"""

import bisect
import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from gpuarr import process
from gpuarr.layout.grid import round_up
from gpuarr.scheduler import AHEAD_BYTES
from gpuarr.storage.source import Range
from gpuarr.threads import Pool, Task

REQUEST_BYTES = 4 << 20
BLOCK_BYTES = 64 << 10  # costs little more than a byte does, so is worth reading unasked
MOST_IN_FLIGHT = 32

_AHEAD_BYTES = AHEAD_BYTES
_MOST_HELD_BYTES = 2 * _AHEAD_BYTES  # by one prefetch
_MOST_IDLE_BYTES = AHEAD_BYTES // 2
_STREAK_BYTES = 1 << 20  # once this much was read in order, more probably will be
_MOST_GUESSES = 2

Download = Callable[[int, int], Any]  # gives the bytes from a start to a stop
FileRange = tuple[Any, int, int]  # a source with a `cache`, a start and a stop


@dataclass(eq=False)
class _Request:
    cache: "Cache"
    start: int
    stop: int
    number: int  # in its prefetch
    unread: int = 0
    was_started: bool = False
    is_called_off: bool = False

    def download(self) -> Any:
        return None if self.is_called_off else self.cache.download(self.start, self.stop)


class _Arrival(NamedTuple):
    start: int
    stop: int
    task: Task[Any]  # which gives None if it was called off
    was_expected: bool


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.pool, self.is_started = Pool(MOST_IN_FLIGHT, "gpuarr-requests"), False
        self.idle: deque[tuple[weakref.ref[Cache], int]] = deque()  # each arrival's owner and cost
        self.idle_bytes = 0
        self.guesses: deque[_Prefetch] = deque()


_shared = _Shared()
os.register_at_fork(after_in_child=_shared.__init__)  # type: ignore[misc]


def soon(work: Callable[[], Any]) -> Callable[[], Any]:
    """Start a request. The result waits for it, and lets Ctrl-C through meanwhile."""
    if not _shared.is_started:  # all now: under h5py's lock, even starting one could jam
        _shared.is_started = True
        for _ in range(MOST_IN_FLIGHT):
            _shared.pool.submit(bool)
    return partial(_shared.pool.take, _shared.pool.submit(work), work)


@contextlib.contextmanager
def expecting(ranges: Iterable[FileRange]) -> Iterator[None]:
    """Within the block these will be read, in about this order. It is only ever a hint."""
    with contextlib.closing(_Prefetch(((s.cache, a, b) for s, a, b in ranges), True)):
        yield


class _Prefetch:
    def __init__(self, ranges: Iterable[tuple["Cache", int, int]], expected: bool) -> None:
        self._requests, self._is_expected = _coalesced(ranges), expected
        self.held: dict[_Request, _Arrival] = {}  # the oldest first
        self._by_cache: dict[Cache, list[_Request]] = {}
        for request in sorted(self._requests, key=attrgetter("start")):
            self._by_cache.setdefault(request.cache, []).append(request)
        with process.locked(_shared.lock):
            for cache in self._by_cache:
                cache.prefetches = (self, *cache.prefetches)

    def find(self, cache: "Cache", position: int) -> _Request | None:
        requests = self._by_cache.get(cache, [])
        place = bisect.bisect_right(requests, position, key=attrgetter("start"))
        return requests[place - 1] if place and position < requests[place - 1].stop else None

    def use(self, request: _Request, count: int) -> _Arrival:
        """Note that `count` of its bytes are being read."""
        arrival = self.held.get(request)
        # A guess outlives its call, and the fault.
        if arrival is None or (arrival.task.error and not self._is_expected):
            arrival = self._start(request)
        request.unread -= count
        if request.unread <= 0:
            self._retire(request)
        ahead = 0
        for later in self._requests[request.number + 1 :][: 2 * MOST_IN_FLIGHT]:
            ahead += later.stop - later.start
            if ahead > _AHEAD_BYTES:
                break
            if not later.was_started and not later.cache.has(later):
                self._start(later)
        while sum(each.stop - each.start for each in self.held) > _MOST_HELD_BYTES:
            self._retire(next(iter(self.held)))  # the hint was not exact
        return arrival

    def close(self) -> None:
        with process.locked(_shared.lock):
            for cache in self._by_cache:
                cache.prefetches = tuple(each for each in cache.prefetches if each is not self)
            held, self.held, self._requests, self._by_cache = self.held, {}, [], {}
            for request, arrival in held.items():
                if arrival.task.done:
                    request.cache.keep(arrival)
                request.is_called_off = True

    def _start(self, request: _Request) -> _Arrival:
        request.was_started, task = True, _shared.pool.submit(request.download)
        self.held[request] = _Arrival(request.start, request.stop, task, self._is_expected)
        return self.held[request]

    def _retire(self, request: _Request) -> None:
        if arrival := self.held.pop(request, None):
            request.cache.keep(arrival)


def _coalesced(ranges: Iterable[tuple["Cache", int, int]]) -> list[_Request]:
    requests: list[_Request] = []
    for cache, start, stop in ranges:
        stop = min(stop, cache.size)
        if not 0 <= start < stop:
            continue
        last = requests[-1] if requests else None
        if not (last and last.cache is cache and last.start <= start <= last.stop + BLOCK_BYTES):
            requests.append(last := _Request(cache, start, start, len(requests)))
        while (start := max(start, last.stop)) < stop:
            if start >= last.start + REQUEST_BYTES:
                requests.append(last := _Request(cache, last.stop, start, len(requests)))
            last.stop = max(start, min(stop, last.start + REQUEST_BYTES))
            last.unread += last.stop - start
    return requests


class Cache:
    """One version of one object. Any number of threads may read it at once."""

    def __init__(self, size: int, download: Download) -> None:
        self.size, self.download = size, download
        self.prefetches: tuple[_Prefetch, ...] = ()
        self._idle: tuple[_Arrival, ...] = ()  # the newest first
        self._guess: _Prefetch | None = None
        self._origin = self._reach = self._taken = 0  # of the reads in order that nobody expected

    def add(self, start: int, data: Any) -> None:
        (task := Task(lambda: data)).attempt()
        self.keep(_Arrival(start, start + len(data), task, False))

    def want(self, start: int, stop: int) -> _Arrival:
        task = _shared.pool.submit(partial(self.download, start, stop))
        self.keep(arrival := _Arrival(start, stop, task, False))
        return arrival

    def keep(self, arrival: _Arrival) -> None:
        with process.locked(_shared.lock):
            self._idle = (arrival, *self._idle)
            cost = max(BLOCK_BYTES, arrival.stop - arrival.start)
            _shared.idle.append((weakref.ref(self), cost))
            _shared.idle_bytes += cost
            while _shared.idle_bytes > _MOST_IDLE_BYTES:
                owner, cost = _shared.idle.popleft()
                _shared.idle_bytes -= cost
                if (cache := owner()) is not None:
                    cache._idle = cache._idle[:-1]

    def has(self, request: _Request) -> bool:
        arrival = self._find_idle(request.start)
        return arrival is not None and request.stop <= arrival.stop

    def read(self, ranges: Iterable[Range]) -> list[int]:
        views = [(offset, memoryview(buffer).cast("B")) for offset, buffer in ranges]
        views = [(offset, view[: max(0, self.size - offset)]) for offset, view in views]
        gaps = [gap for offset, view in views if (gap := self._gap(offset, offset + len(view)))]
        with contextlib.closing(_Prefetch(gaps, False)) if gaps else contextlib.nullcontext():
            for offset, view in views:
                self._fill(offset, view)
        return [len(view) for _, view in views]

    def close(self) -> None:
        if self._guess is not None:
            self._guess.close()
        self._idle = ()

    def _fill(self, position: int, view: memoryview) -> None:
        while view:
            with process.locked(_shared.lock):
                arrival = self._arrival(position, position + len(view))
            here = partial(self.download, arrival.start, arrival.stop)
            if (data := _shared.pool.take(arrival.task, here)) is not None:
                part = memoryview(data)[position - arrival.start :][: len(view)]
                view[: len(part)] = part
                if not arrival.was_expected:
                    self._note_unexpected(position, len(part))
                position, view = position + len(part), view[len(part) :]

    def _arrival(self, position: int, stop: int) -> _Arrival:
        prefetch, request = self._find_planned(position)
        idle = self._find_idle(position)
        if prefetch and request:
            end = min(stop, request.stop)
            if request in prefetch.held or not idle or idle.stop < end:
                return prefetch.use(request, end - position)
        end = min(max(stop, position + BLOCK_BYTES), position + REQUEST_BYTES, self.size)
        return idle or self.want(position, end)  # others' reads may have pushed it out

    def _find_planned(self, position: int) -> tuple[_Prefetch | None, _Request | None]:
        found = ((prefetch, prefetch.find(self, position)) for prefetch in self.prefetches)
        return next((pair for pair in found if pair[1]), (None, None))

    def _find_idle(self, position: int) -> _Arrival | None:
        for arrival in self._idle:
            if arrival.start <= position < arrival.stop and arrival.task.error is None:
                return arrival
        return None

    def _gap(self, position: int, stop: int) -> tuple["Cache", int, int] | None:
        """What a read needs beyond the prefetches and what is at hand."""
        with process.locked(_shared.lock):
            while position < stop and (
                found := self._find_planned(position)[1] or self._find_idle(position)
            ):
                position = found.stop
            if position >= stop:
                return None
            streak = self._taken >= max(_STREAK_BYTES, (self._reach - self._origin) // 2)
            if streak and self._continues(position, stop - position):
                self._guess_ahead(position, max(stop, position + 4 * self._taken))
                return None
        if stop - position >= BLOCK_BYTES:
            return self, position, stop + BLOCK_BYTES // 16  # for the next chunk's header
        return self, position - position % BLOCK_BYTES, round_up(stop, BLOCK_BYTES)

    def _guess_ahead(self, start: int, stop: int) -> None:
        if self._guess is not None:
            self._guess.close()
        self._guess = _Prefetch([(self, start, stop)], False)
        _shared.guesses.append(self._guess)
        if len(_shared.guesses) > _MOST_GUESSES:
            _shared.guesses.popleft().close()

    def _continues(self, position: int, count: int) -> bool:
        slack = 8 * count + BLOCK_BYTES  # threads overtake each other
        return self._origin - slack <= position <= self._reach + slack

    def _note_unexpected(self, position: int, count: int) -> None:
        if not self._continues(position, count):
            self._origin, self._reach, self._taken = position, position, 0
        self._reach = max(self._reach, position + count)
        self._taken = min(self._taken + count, self._reach - self._origin)
