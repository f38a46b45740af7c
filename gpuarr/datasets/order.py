"""The order in which rows are delivered, as pure functions of whole numbers.

A *position* counts rows in the order in which they lie in the file. A *run* is a range of
positions that is read in one go. An epoch lines the runs up in random order and gives each rank
an unbroken share of that line. A *window* is the next few batches of a share: its rows are in
memory together, and are mixed.

Nothing here uses NumPy's random generators, whose streams may change between versions.
"""

import bisect
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarr.layout.grid import divide_up
from gpuarr.layout.selection import Positions

_CACHED_ROWS = 1 << 15


def random_word(*key: int | str) -> int:
    """64 random bits that depend only on `key`."""
    text = " ".join(map(str, key))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def _scrambled(numbers: np.ndarray, seed: np.uint64) -> np.ndarray:
    """SplitMix64's outputs."""
    word = numbers * np.uint64(0x9E3779B97F4A7C15) + seed
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


def permutation(count: int, *key: int | str) -> np.ndarray:
    """0 to `count - 1`, sorted by the high bits of their scrambled values, and then by value."""
    seed, low_bits = np.uint64(random_word(*key)), np.uint64((1 << count.bit_length()) - 1)
    tagged = np.arange(count, dtype=np.uint64)
    for start in range(0, count, _CACHED_ROWS):
        numbers = tagged[start : start + _CACHED_ROWS]
        numbers |= _scrambled(numbers, seed) & ~low_bits
    tagged.sort()  # no two are equal, so every sorting algorithm agrees
    tagged &= low_bits
    return tagged.view(np.int64)


def draws(totals: np.ndarray, *key: int | str) -> np.ndarray:
    """Positions drawn by weight, ascending. `totals` are the running sums, which end in 1."""
    seed, drawn = np.uint64(random_word(*key)), np.arange(len(totals), dtype=np.uint64)
    groups = [drawn[start : start + _CACHED_ROWS] for start in range(0, len(drawn), _CACHED_ROWS)]
    for numbers in groups:
        numbers[:] = _scrambled(numbers, seed) >> np.uint64(11)
    drawn.sort()
    for numbers in groups:
        numbers[:] = totals.searchsorted(numbers * 2.0**-53, "right")
    return drawn.view(np.int64)


def stratified(classes: np.ndarray, sizes: list[int], *key: int | str) -> np.ndarray:
    """For each row its part. The parts have `sizes`, and each class's share to within a row."""
    counts, total = np.bincount(classes), max(1, len(classes))
    shares = np.outer(counts, sizes) // total
    spare, wanted = counts - shares.sum(axis=1), sizes - shares.sum(axis=0)
    # Giving each class's spare rows to the parts that lack most always comes out even.
    turns = permutation(len(counts), "classes", *key)
    for number in turns[spare[turns] > 0].tolist():
        parts = np.argsort(-wanted, kind="stable")[: spare[number]]
        shares[number, parts] += 1
        wanted[parts] -= 1
    mixed = permutation(len(classes), "split", *key)
    part_of = np.empty(len(classes), np.int64)
    numbers = np.tile(np.arange(len(sizes)), len(counts))
    part_of[mixed[np.argsort(classes[mixed], kind="stable")]] = np.repeat(numbers, shares.ravel())
    return part_of


def pick(positions: Positions, indices: Positions) -> Any:
    """`positions[indices]`, not always as a copy. Either may be a range, `indices` with no gaps."""
    if isinstance(indices, range):
        return positions[indices.start : indices.stop]
    if not isinstance(positions, range):
        return positions[indices]
    is_identity = positions.start == 0 and positions.step == 1
    return indices if is_identity else positions.start + positions.step * indices


def part(count: int, parts: int, index: int, equal: bool = False) -> range:
    """One of `parts` unbroken parts. The first few are a row longer, unless they are `equal`."""
    size, spare = divmod(count, parts)
    if equal:
        spare = 0
    start = index * size + min(index, spare)
    return range(start, start + size + (index < spare))


def part_sizes(bounds: tuple[int, int], parts: int, equal: bool = False) -> tuple[int, int]:
    """The fewest and the most rows in any `part` of a count within `bounds`."""
    fewest, most = bounds
    return fewest // parts, most // parts if equal else divide_up(most, parts)


@dataclass(frozen=True)
class Batches:
    """How one rank's share of the rows is cut. Every rank has the same `count`."""

    share: range
    size: int
    count: int

    @classmethod
    def of(cls, rows: int, size: int, rank: int, world_size: int, drop_last: bool) -> "Batches":
        share, bounds = part(rows, world_size, rank), part_sizes((rows, rows), world_size)
        return cls.among(share, bounds, size, drop_last)

    @classmethod
    def among(cls, share: range, bounds: tuple[int, int], size: int, drop_last: bool) -> "Batches":
        """`bounds` are the fewest and the most rows that any rank has, at most one apart."""
        fewest, most = bounds
        if drop_last:
            count = fewest // size
            return cls(share[: count * size], size, count)
        count = divide_up(most, size)
        if fewest < count:
            raise ValueError(
                f"ranks with {fewest} and {most} rows cannot have the same number of non-empty "
                f"batches with batch_size={size}: "
                + ("pass drop_last=True, or raise batch_size" if fewest else "use fewer ranks")
            )
        return cls(share, size, count)

    def start(self, batch: int) -> int:
        """Where a batch starts in the line of all ranks' rows, or for `count` where all end."""
        if batch == self.count:
            return self.share.stop
        start = self.share.start + batch * self.size
        # A rank whose last batch would be empty halves the one before.
        return start - self.size // 2 if start == self.share.stop else start


@dataclass(frozen=True)
class RowBytes:
    """The memory that rows take: `each` for every row, and more for ragged ones."""

    each: int
    ragged: np.ndarray  # the total before every `step`-th position
    step: int

    def before(self, positions: Any) -> Any:
        return positions * self.each + self.ragged[positions // self.step]


@dataclass(frozen=True)
class Layout:
    """What the order has to know of the data and the buffer."""

    rows: int
    row_bytes: RowBytes
    window_bytes: int | None  # None if all rows stay in memory, so that any order is as quick
    run_bytes: int
    run_starts: np.ndarray  # the positions where a run may start, ascending


class _Line:
    """Runs laid end to end. A *place* counts rows along them, from `first`."""

    def __init__(
        self, starts: np.ndarray, stops: np.ndarray, row_bytes: RowBytes, first: int = 0
    ) -> None:
        self._starts, self._stops, self._row_bytes = starts, stops, row_bytes
        sizes = row_bytes.before(stops) - row_bytes.before(starts)
        self._places = first + np.cumsum(stops - starts) - (stops - starts)
        self._bytes = np.cumsum(sizes) - sizes

    def bytes_before(self, place: int) -> int:
        run, position = self._locate(place)
        before = self._row_bytes.before
        return int(self._bytes[run] + before(position) - before(self._starts[run]))

    def positions(self, start: int, stop: int) -> Positions:
        """Of the rows at these places, ascending, so that the disk's head sweeps one way."""
        starts, stops = self._runs(start, stop)
        if len(starts) == 1:
            return range(starts[0], stops[0])
        starts.sort()
        stops.sort()
        lengths = stops - starts
        positions = np.repeat(stops - np.cumsum(lengths), lengths)
        positions += np.arange(stop - start)
        return positions

    def mixed(self, share: range, *key: int | str) -> "_Line":
        """The rows at these places, with their runs in another order."""
        starts, stops = self._runs(share.start, share.stop)
        runs = permutation(len(starts), *key)
        return _Line(starts[runs], stops[runs], self._row_bytes, share.start)

    def _runs(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        (first, begin), (last, end) = self._locate(start), self._locate(stop - 1)
        starts, stops = self._starts[first : last + 1].copy(), self._stops[first : last + 1].copy()
        starts[0], stops[-1] = begin, end + 1
        return starts, stops

    def _locate(self, place: int) -> tuple[int, int]:
        run = int(self._places.searchsorted(place, "right")) - 1
        return run, int(self._starts[run] + place - self._places[run])


class Epoch:
    """One rank's order for one epoch. With `key=None` rows are not shuffled.

    With `drawn`, the layout is of those positions, which may repeat, and not of all.
    A `restart` above 0 gives the same share of the rows in another order.
    """

    def __init__(
        self,
        layout: Layout,
        batches: Batches,
        key: tuple[int, int] | None,
        drawn: np.ndarray | None = None,
        restart: int = 0,
    ) -> None:
        self.batches, self._layout, self._key, self._drawn = batches, layout, key, drawn
        starts, stops = np.array([0]), np.array([layout.rows])
        if key is not None and layout.window_bytes is not None:
            borders = _run_borders(layout, random_word("phase", *key) % layout.run_bytes)
            runs = permutation(len(borders) - 1, "runs", *key)
            starts, stops = borders[runs], borders[runs + 1]
        self._line = _Line(starts, stops, layout.row_bytes)
        self._restart = (restart, *key) if key and restart and batches.count else ()
        if self._restart:
            self._line = self._line.mixed(batches.share, "restart", *self._restart)

    def windows(self) -> Iterator[range]:
        """The batches of each window. All are about as large, so the last is mixed as well."""
        most, count, first = self._layout.window_bytes, self.batches.count, 0
        while first < count:
            stop = count if most is None else self._window_stop(first, most)
            yield range(first, stop)
            first = stop

    def rows(self, window: range) -> tuple[Positions, np.ndarray]:
        """A window's positions, ascending, and indices into them in the order of delivery."""
        positions, picks = self._rows(window)
        return (positions if self._drawn is None else pick(self._drawn, positions)), picks

    def _rows(self, window: range) -> tuple[Positions, np.ndarray]:
        start, stop = self.batches.start(window.start), self.batches.start(window.stop)
        if self._key is None:
            return range(start, stop), np.arange(stop - start)
        if self._layout.window_bytes is None:
            rows = self._layout.rows
            picks = permutation(rows, "rows", *self._key)
            if self._restart:
                share = pick(picks, self.batches.share)
                share[:] = share[permutation(len(share), "restart", *self._restart)]
            return range(rows), picks[start:stop]
        picks = permutation(stop - start, "window", *(self._restart or self._key), start)
        return self._line.positions(start, stop), picks

    def _window_stop(self, first: int, most_bytes: int) -> int:
        spent = self._line.bytes_before(self.batches.start(first))

        def size(stop: int) -> int:
            return self._line.bytes_before(self.batches.start(stop)) - spent

        stops = range(first + 1, self.batches.count + 1)
        left = size(stops[-1])
        even = bisect.bisect_left(stops, left // divide_up(left, most_bytes), key=size)
        return stops[even - 1 if even and size(stops[even]) > most_bytes else even]


def _run_borders(layout: Layout, phase: int) -> np.ndarray:
    """Where runs start, and where the last ends. `phase` moves them from epoch to epoch."""
    numbers = (layout.row_bytes.before(layout.run_starts) + phase) // layout.run_bytes
    inner = layout.run_starts[np.flatnonzero(np.diff(numbers)) + 1]
    return np.concatenate([[0], inner, [layout.rows]])
