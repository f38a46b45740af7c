"""Which of the given labels belongs to which sample.

A pandas Series is both a sequence and a mapping, so it can be read in several ways. Every reading
that a caller could mean is tried, and they must agree.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuarr.devices.intake import is_a
from gpuarr.packing.file_keys import FileLookup, same_label, without_conflicts
from gpuarr.packing.listing import Listing
from gpuarr.process import warn_user

_BY_KEY, _IN_ORDER, _BY_INDEX = "by key", "in order", "by the index of the sources"
_HOW_TO_CHOOSE = {
    _BY_KEY: "pass list(sources) and dict(labels) to look up each file's name or sample's position",
    _IN_ORDER: "pass list(labels) to take them in order",
    _BY_INDEX: "pass [labels[key] for key in sources.index] to match the indexes",
}
_NONE = object()


@dataclass(frozen=True)
class Samples:
    """What is known of the samples before any is read."""

    length: int | None  # as given, so with the files that are never packed
    listing: Listing | None = None
    index: Any = None  # of a pandas Series
    ordered: bool = True  # whether the caller chose their order, rather than a folder or a set

    def place(self, position: int) -> int:
        """Where a sample stood among those that were given."""
        return self.listing.places[position] if self.listing and self.listing.places else position

    def name(self, position: int) -> str:
        return repr(self.listing.names[position]) if self.listing else f"sample {position}"


@dataclass(frozen=True)
class Pairing:
    find: Callable[[int], Any]  # by a sample's position; raises where it has no label
    count: int | None = None  # how many samples there must be


def pair_in_order(values: list[Any], samples: Samples) -> Pairing:
    if not samples.ordered:
        raise TypeError(
            "labels in a list have no files' names, and a folder, a glob or a set has no order of "
            "yours: pass the paths as a list too, or a mapping from their names to labels"
        )
    if samples.length not in (None, len(values)):
        raise miscount(len(values), samples.length)

    def find(position: int) -> Any:
        if position >= len(values):
            raise miscount(len(values), "more")
        return values[samples.place(position)]

    return Pairing(find, len(values))


def miscount(labels: int, samples: object) -> ValueError:
    return ValueError(f"there are {labels} labels, but {samples} samples: give one for each")


def pair_by_key(labels: Any, samples: Samples, beside: str | None = None) -> Pairing:
    """`labels` is a mapping or a Series."""
    is_series = is_a(labels, "pandas.Series")
    if is_series and samples.index is not None and _is_same(samples.index, labels.index):
        return pair_in_order(list(labels), samples)  # two columns of one frame
    readings = {_IN_ORDER: _in_order(labels, samples)} if is_series else {}
    try:
        table = without_conflicts(labels.items())
    except ValueError:
        if in_order := readings.get(_IN_ORDER):  # as after pandas.concat: the index is no key
            return in_order
        raise
    readings[_BY_INDEX] = _by_index(table, samples)
    # Positions mean nothing to a Series whose index holds that of the sources.
    if samples.listing or not (is_series and readings[_BY_INDEX]):
        readings = {_BY_KEY: _by_key(table, samples, beside), **readings}
    possible = {how: reading for how, reading in readings.items() if reading}
    if len(possible) == 1:
        if is_series and samples.listing:
            _refuse_row_numbers(labels)
        return possible.popitem()[1]
    names_files = is_series and samples.listing is not None and labels.index.name is not None
    return _agreed(possible, samples, len(table), names_files)


def _is_same(index: Any, other: Any) -> bool:
    return index.names == other.names and bool(index.equals(other))


def _in_order(series: Any, samples: Samples) -> Pairing | None:
    if not samples.ordered or samples.length not in (None, len(series)):
        return None
    if samples.listing and series.index.inferred_type != "integer":
        return None  # it holds files' names, and a misspelt one must not pass
    return pair_in_order(list(series), samples)


def _by_index(table: dict[Any, Any], samples: Samples) -> Pairing | None:
    if samples.index is None or not all(key in table for key in samples.index):
        return None
    return pair_in_order([table[key] for key in samples.index], samples)


def _by_key(table: dict[Any, Any], samples: Samples, beside: str | None) -> Pairing:
    if samples.listing is not None:
        return Pairing(FileLookup(table, samples.listing, beside))

    def find(position: int) -> Any:
        if position not in table:
            raise KeyError(f"labels has no entry for position {position}")
        return table[position]

    return Pairing(find)


def _answers(reading: Pairing, count: int) -> list[Any]:
    answers = [_NONE] * count
    for position in range(count):
        with contextlib.suppress(KeyError, ValueError):
            answers[position] = reading.find(position)
    return answers


def _agreed(
    readings: dict[str, Pairing], samples: Samples, labels: int, names_files: bool
) -> Pairing:
    """The reading that labels most samples, unless another gives one of them another label."""
    count = len(samples.listing.names) if samples.listing else samples.length or labels
    answers = {how: _answers(reading, count) for how, reading in readings.items()}
    best = max(answers, key=lambda how: sum(label is not _NONE for label in answers[how]))
    if names_files and best != _BY_KEY and samples.index is None:
        return readings[_BY_KEY]  # which reports the files that the index does not name
    conflicts = (
        f"{samples.name(position)} has the label {ours!r:.40} {best}, but {theirs!r:.40} {how}: "
        f"{_HOW_TO_CHOOSE[best]}, or {_HOW_TO_CHOOSE[how]}"
        for how in answers
        if how != best
        for position, (ours, theirs) in enumerate(zip(answers[best], answers[how], strict=True))
        if ours is not _NONE and theirs is not _NONE and not same_label(ours, theirs)
    )
    if conflict := next(conflicts, None):
        if not (names_files and best == _BY_KEY):
            raise ValueError(f"labels can be read in two ways. {conflict}")
        warn_user(f"labels are taken by key, since their index has a name. {conflict}")
    return readings[best]


def _refuse_row_numbers(series: Any) -> None:
    """They would fit files that are named by numbers, whatever the order of the frame's rows."""
    if series.index.name is None and list(series.index) == list(range(len(series))):
        raise KeyError(
            "the index of labels has row numbers, not the files' names: pass "
            "frame.set_index(files)[labels], or the frame's column of paths as the sources. If a "
            "file named 3 does have the label in row 3, pass dict(labels)"
        )
