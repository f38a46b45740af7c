"""Filling many `out=` arrays in one call. They may share memory, as tied weights do."""

import math
from typing import Any

import numpy as np

from gpuarr.devices import intake, torch_tensors
from gpuarr.devices.memory import Addressable, address_of, as_one_row, place_of
from gpuarr.devices.placement import Placement
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.windows import box_of
from gpuarr.layout.dtypes import as_bytes
from gpuarr.layout.grid import slabs
from gpuarr.layout.indexing import whole
from gpuarr.pipeline.call import Call, Settings
from gpuarr.pipeline.fetching import to_host
from gpuarr.reading.results import STREAMED_BYTES, Results, check_out, stream_bytes

_Pair = tuple[StoredArray, Addressable]


class Targets:
    """Checks each `out=` array, and pairs it with what it takes. A DTensor takes its local part."""

    def __init__(self, named: Placement | None = None) -> None:
        self.pairs: list[_Pair] = []
        self._named = named
        self._parts: dict[object, StoredArray] = {}  # so that tied parts are read once

    def add(self, array: StoredArray, out: Any) -> None:
        if torch_tensors.is_dtensor(out):
            if tuple(out.shape) != array.shape:
                raise ValueError(
                    f"out= must have shape {array.shape}, but has shape {tuple(out.shape)} over "
                    "all its ranks"
                )
            out, box = torch_tensors.local_part(out)
            key = array, tuple((side.start, side.stop) for side in box)
            array = self._parts.setdefault(key, box_of(array, box))
        memory = intake.writable(out)
        check_out(memory, array, array.shape, self._named)
        self.pairs.append((array, memory))

    @property
    def raw_bytes(self) -> int:
        return sum(array.raw_bytes for array, _ in self.pairs)


def place_of_target(out: Any) -> object:
    """Equal for `out=` arrays that are tied."""
    if not torch_tensors.is_dtensor(out):
        return place_of(intake.writable(out))
    local = out.detach().to_local()  # which has no address on a rank whose part is empty
    return local.untyped_storage(), local.storage_offset(), out.shape, out.stride(), out.placements


def fill_all(pairs: list[_Pair], results: Results) -> None:
    """Run `results`, and read each array into its checked target."""
    call = results.call
    distinct: dict[object, _Pair] = {}
    for array, target in pairs:
        if (place := place_of(target)) not in distinct:
            distinct[place] = array, target
            continue
        first = distinct[place][0]
        if first is not array and not _are_equal(first, array):
            raise ValueError(
                f"out= has one array for both {first.name!r} and {array.name!r}, but {array.path} "
                "holds different values for them: untie them, or leave one out"
            )
        call.advance(array.raw_bytes)

    shared = _overlapping(distinct)
    for place, (array, target) in distinct.items():
        if place not in shared:
            results.fill(array, whole(array.shape), target)
    results.run()
    for array, target in shared.values():  # in turn, or two threads would write the same bytes
        alone = Results(call, results.host_allowed)
        alone.fill(array, whole(array.shape), target)
        alone.run()
        call.wait_for_lanes()
    for array, target in shared.values():
        if not _holds(target, array):
            raise ValueError(
                f"out= has arrays that share memory with the one for {array.name!r}, but "
                f"{array.path} holds different values for them: untie them, and load again"
            )


def _overlapping(pairs: dict[object, _Pair]) -> dict[object, _Pair]:
    """Those that may share memory with another."""
    spans = sorted((*_span(pairs[place][1]), at, place) for at, place in enumerate(pairs))
    found, reach = {}, 0
    for at, (start, end, _, place) in enumerate(spans):
        if start < reach or (at + 1 < len(spans) and spans[at + 1][0] < end):
            found[place] = pairs[place]
        reach = max(reach, end)
    return found


def _holds(target: Addressable, array: StoredArray) -> bool:
    rows = target if target.shape else as_one_row(target)
    boxes = slabs(rows.shape, rows.dtype.itemsize, STREAMED_BYTES)
    with Call(Settings("cpu")) as call:
        held = (as_bytes(np.ascontiguousarray(to_host(rows[box], call))) for box in boxes)
        return all(map(np.array_equal, held, stream_bytes(array, call)))


def _span(memory: Addressable) -> tuple[int, int]:
    if not math.prod(memory.shape):
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(memory.shape, memory.strides, strict=True)]
    start = address_of(memory) + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + memory.dtype.itemsize


def _are_equal(first: StoredArray, second: StoredArray) -> bool:
    with Call(Settings("cpu")) as call:
        parts = zip(stream_bytes(first, call), stream_bytes(second, call), strict=True)
        return all(np.array_equal(*pair) for pair in parts)
