"""Dividing a Loader's buffer: which arrays stay in memory, and how long reads and windows are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuarr.datasets.columns import ROWS_AT_ONCE, in_groups, step_bytes
from gpuarr.datasets.joined import Column, Rows, model_of, segments
from gpuarr.datasets.order import Layout, RowBytes
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.own_arrays import CheckedArray
from gpuarr.kinds.opening import AnyArray
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.layout.grid import CHUNK_BYTES, divide_up
from gpuarr.layout.selection import as_array

# Changing any of these changes the order of rows.
_INDEX_BYTES = 48  # of bookkeeping for each row in a window
_SPAN_BYTES = 16  # and for each row of a ragged array
_MOST_MARKS = 1 << 19
_STORED_BYTES_PER_SEEK = 6 << 20  # 4 MiB, and a margin for the runs that windows cut in two
_SHORT_SKIP_BYTES = 1 << 20  # a disk passes over this much without seeking
_LONG_RUN_BYTES = 32 << 20

_CHUNK_BITS = 36  # of a chunk's number, below those of its file's


@dataclass(frozen=True)
class Plan:
    resident: tuple[str, ...]  # arrays that are read once and kept; the others come in windows
    layout: Layout
    total_bytes: int  # of all the rows


@dataclass(frozen=True)
class _Survey:
    """What one array's rows take in memory, and the positions at which its chunks begin."""

    column: AnyArray  # of several files, the one that stands for all
    each: int  # as in `RowBytes`
    ragged: np.ndarray | int
    total: int
    chunk_starts: np.ndarray
    files: int


def plan_reads(columns: Sequence[Column], rows: Rows, buffer: int) -> Plan:
    """Runs and windows are planned as if `rows` ascended, which they do when shuffled."""
    count, surveys = len(rows), _surveys(columns, rows)
    total = sum(survey.total for survey in surveys)
    if not count or total + _INDEX_BYTES * count <= buffer:
        layout = Layout(count, _row_bytes([], rows), None, 1, np.zeros(1, np.int64))
        return Plan(tuple(column.name for column in columns), layout, total)

    # Labels and the like are kept: they would cost as many seeks as the bulk of the data does.
    resident, spare = [], buffer
    while len(surveys) > 1 and spare - surveys[0].total >= buffer * 3 // 4:
        spare -= surveys[0].total
        resident.append(surveys.pop(0).column.name)
    window_bytes = max(1, spare // 2)  # one window is read while the other is served
    return Plan(tuple(resident), _in_windows(surveys, rows, window_bytes), total)


def plan_draws(columns: Sequence[Column], drawn: Rows, plan: Plan) -> Layout:
    """For an epoch of rows drawn from those of `plan`, ascending and with repeats."""
    if plan.layout.window_bytes is None:
        return plan.layout
    streamed = [column for column in columns if column.name not in plan.resident]
    layout = _in_windows(_surveys(streamed, drawn), drawn, plan.layout.window_bytes)
    # A chunk that is drawn very often is spread over many runs, or it would fill whole windows.
    sizes = np.diff(layout.row_bytes.before(np.append(layout.run_starts, len(drawn))))
    marks = np.arange(0, len(drawn), _step(drawn))
    crowded = sizes[layout.run_starts.searchsorted(marks, "right") - 1] > 2 * layout.run_bytes
    return replace(layout, run_starts=np.union1d(layout.run_starts, marks[crowded]))


def _step(rows: Rows) -> int:
    return max(1, divide_up(len(rows), _MOST_MARKS))


def _surveys(columns: Sequence[Column], rows: Rows) -> list[_Survey]:
    return sorted((_survey(column, rows) for column in columns), key=lambda s: s.total)


def _in_windows(surveys: Sequence[_Survey], rows: Rows, window_bytes: int) -> Layout:
    count, row_bytes = len(rows), _row_bytes(surveys, rows)
    run_bytes = _run_bytes(surveys, int(row_bytes.before(count)), window_bytes)
    run_starts = surveys[-1].chunk_starts
    if len(run_starts) * run_bytes < row_bytes.before(count):
        run_starts = np.arange(0, count, row_bytes.step)  # chunks are longer than runs
    return Layout(count, row_bytes, window_bytes, run_bytes, run_starts)


def _row_bytes(surveys: Sequence[_Survey], rows: Rows) -> RowBytes:
    ragged = np.zeros(len(rows) // _step(rows) + 1, np.int64) + sum(s.ragged for s in surveys)
    return RowBytes(_INDEX_BYTES + sum(s.each for s in surveys), ragged, _step(rows))


def _run_bytes(surveys: Sequence[_Survey], memory_bytes: int, window_bytes: int) -> int:
    """The last survey is of the largest array, whose runs start where its chunks do."""
    arrays = [s.column.offsets for s in surveys if isinstance(s.column, StoredRagged)]
    arrays += [survey.column.values for survey in surveys[:-1]]
    # A run that starts inside a chunk needs the chunk's head first.
    seeks = 1 + sum(1 + (_stored_chunk_bytes(array) > _SHORT_SKIP_BYTES) for array in arrays)
    stored = sum(
        s.total * _stored_chunk_bytes(s.column.values) // s.column.values.grid.chunk_bytes
        for s in surveys
    )
    # Going on into the next file costs as many seeks as starting a run does.
    stored -= (surveys[-1].files - 1) * seeks * _STORED_BYTES_PER_SEEK
    wanted = seeks * _STORED_BYTES_PER_SEEK * memory_bytes // max(stored, 1)
    # A window mixes at least eight runs, or four where that makes them long enough to matter.
    longest = window_bytes // 8
    if window_bytes // 4 >= CHUNK_BYTES:
        longest = max(longest, min(window_bytes // 4, _LONG_RUN_BYTES))
    return max(1, min(wanted, longest))


def _stored_chunk_bytes(array: StoredArray) -> int:
    """A typical full chunk's size in the file, as far as is known without reading any."""
    if isinstance(array, CheckedArray) and array.grid.count > 1:
        sizes, offsets = array.index.sizes, array.index.offsets
        known = np.abs(np.diff(offsets)) if sizes is None else sizes[:-1]
        return min(int(known.sum()) // len(known), array.grid.chunk_bytes)
    return array.grid.chunk_bytes


def _survey(column: Column, rows: Rows) -> _Survey:
    model, step = model_of(column), _step(rows)
    size, is_ragged = step_bytes(model.values), isinstance(model, StoredRagged)
    marks, chunk_starts = [np.zeros(1, np.int64)], [np.zeros(0, np.int64)]
    total, last_chunk, files = 0, -1, set()
    for first, group in in_groups(rows):
        chunks, lengths = np.empty((2, len(group)), np.int64)
        for number, part, within, places in segments(column, group):
            starts, lengths[places] = _spans(part, as_array(within))
            # Small chunks are taken several at a time, which keeps the list of starts short.
            chunk_steps = part.values.grid.chunks[0]
            chunk_steps *= max(1, CHUNK_BYTES // max(1, chunk_steps * size))
            chunks[places] = (number << _CHUNK_BITS) + starts // chunk_steps
            files.add(number)
        chunk_starts.append(first + np.flatnonzero(np.diff(chunks, prepend=last_chunk) > 0))
        last_chunk = chunks[-1]
        if is_ragged:
            ends = total + np.cumsum(lengths) * size
            marks.append(ends[(-first - 1) % step :: step].copy())
            total = int(ends[-1])
    each, ragged = (_SPAN_BYTES, np.concatenate(marks)) if is_ragged else (size, 0)
    total += len(rows) * each
    return _Survey(model, each, ragged, total, np.concatenate(chunk_starts), len(files))


def _spans(array: AnyArray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | int]:
    """Where rows start along axis 0 of the values, and their lengths."""
    if not isinstance(array, StoredRagged):
        return rows, 1
    low, high = int(rows.min()), int(rows.max())
    if high - low > 16 * ROWS_AT_ONCE:
        starts, stops = array.spans(rows)
    else:  # one range of offsets is far quicker to read than a selection of them
        offsets = array.offsets.read_new((range(low, high + 2),))
        starts, stops = offsets[rows - low], offsets[rows + 1 - low]
    return starts, stops - starts
