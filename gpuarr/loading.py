"""`gpuarr.load` and `gpuarr.verify`."""

import contextlib
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuarr.devices import host
from gpuarr.devices.placement import Placement
from gpuarr.errors import CorruptFileError, GpuarrError
from gpuarr.formats.files import as_path
from gpuarr.formats.opening import open_stored
from gpuarr.formats.ragged import StoredRagged
from gpuarr.formats.sharded.reading import BadShardError, ShardedArray
from gpuarr.formats.stored import StoredArray, StoredFile
from gpuarr.layout.indexing import parse_index
from gpuarr.pipeline.ragged import find_damaged_rows, place_rows, read_rows
from gpuarr.pipeline.read import find_damage
from gpuarr.pipeline.results import read_into, read_new
from gpuarr.pipeline.settings import Meter, Progress, Settings

_MOST_STRETCHES_NAMED = 20


def load(
    path: str | os.PathLike[str],
    device: Any = "auto",
    *,
    name: str | None = None,
    out: Any = None,
    framework: str | None = None,
    engine: str = "auto",
    verify: bool = True,
    threads: int | None = None,
    progress: Progress = None,
) -> Any:
    """Read what was saved, an array or a dict of arrays, to a GPU or the host.

    A ragged array is a list of its rows. Rows of bytes and strings stay on the host.

    Args:
        path: The file's content decides its format, not its name.
        device: A GPU's index, "cuda", "cuda:1", a CuPy or PyTorch device, "cpu", or "auto" for
            the current GPU if there is one.
        name: Read only this array.
        out: An array of the right shape and dtype to fill and return.
        framework: "torch" or "jax" for that library's arrays, rather than CuPy's or NumPy's.
        engine: Where to decompress: "cpu", "gpu" or "auto".
        verify: False skips the checksums, and accepts data that another program rewrote.
        threads: By default, the cores that this process may use.
        progress: As for `save`.

    Example:
        matrix = gpuarr.load("matrix.h5", device=0)
    """
    settings = Settings.parse(engine, threads)
    placement = Placement.parse(device, framework) if out is None else Placement.beside_out(device)
    with contextlib.closing(open_stored(as_path(path), verify)) as file:
        arrays = _get_all(file) if name is None else {name: file.get(name)}
        as_dict = name is None and not file.lone
        with Meter(progress, sum(map(_raw_bytes, arrays.values())), "loading") as meter:
            if out is not None:
                if as_dict:
                    raise ValueError(f"out= takes one array: pick one of {list(arrays)} with name=")
                (array,) = arrays.values()
                if isinstance(array, StoredRagged):
                    raise ValueError(f"{array.name!r} is ragged, so it loads as a list: drop out=")
                index = parse_index(..., array.shape)
                return read_into(array, index, out, placement, settings, meter.advance)
            assert placement is not None
            places = {key: _place(array, placement, as_dict) for key, array in arrays.items()}
            host.check_fits(
                sum(_raw_bytes(arrays[key]) for key in arrays if places[key].gpu is None)
            )
            results = {
                key: _read_whole(array, places[key], settings, meter.advance)
                for key, array in arrays.items()
            }
    return results if as_dict else results.popitem()[1]


def verify(
    path: str | os.PathLike[str], *, threads: int | None = None, progress: Progress = None
) -> None:
    """Read and check a whole file. Raise CorruptFileError, naming arrays and rows, if damaged.

    Another program's file gets whatever checks its format has.
    """
    settings = Settings.parse("cpu", threads)
    findings, arrays = [], []
    with contextlib.closing(open_stored(as_path(path), True)) as file:
        for name in file.arrays:
            try:
                arrays.append(file.get(name))
            except CorruptFileError as error:
                findings.append(f"{name!r}, all rows ({error})")
        with Meter(progress, sum(map(_raw_bytes, arrays)), "verifying") as meter:
            for array in arrays:
                if isinstance(array, ShardedArray):
                    findings += _check_shards(array, settings, meter.advance)
                    continue
                if isinstance(array, StoredRagged):
                    damaged = find_damaged_rows(array, settings, meter.advance)
                else:
                    damaged = find_damage(array, settings, meter.advance)
                if damaged:
                    findings.append(f"{array.name!r}, rows {_name_rows(damaged)}")
    if findings:
        raise CorruptFileError(
            f"{file.path} is damaged in {'; '.join(findings)}. gpuarr.open can still read the "
            "rest. If another program rewrote them on purpose, read the file with verify=False."
        )


def _get_all(file: StoredFile) -> dict[str, StoredArray | StoredRagged]:
    try:
        return {name: file.get(name) for name in file.arrays}
    except GpuarrError as error:
        if len(file.arrays) > 1:
            error.args = (f"{str(error).rstrip('.')}. Its other arrays can be read with name=.",)
        raise


def _check_shards(
    array: ShardedArray, settings: Settings, advance: Callable[[int], None]
) -> list[str]:
    findings = []
    for number in range(len(array.spec.shards)):
        rows, what = array.shard_rows(number), "is damaged"
        try:
            within = find_damage(array.shard(number), settings, advance)
            damaged = [rows[part.start : part.stop] for part in within]
        except BadShardError as error:
            damaged, what = [rows], error.what
        if damaged:
            shard = array.shard_name(number)
            findings.append(f"{array.name!r}, rows {_name_rows(damaged)} (shard {shard} {what})")
    if (unnamed := len(findings) - _MOST_STRETCHES_NAMED) > 0:
        findings[_MOST_STRETCHES_NAMED:] = [f"{unnamed} more shards"]
    return findings


def _place(array: StoredArray | StoredRagged, placement: Placement, in_dict: bool) -> Placement:
    if isinstance(array, StoredRagged):
        return place_rows(array, placement, in_dict)
    return placement.for_dtype(array.dtype, among_others=in_dict)


def _read_whole(
    array: StoredArray | StoredRagged,
    placement: Placement,
    settings: Settings,
    advance: Callable[[int], None],
) -> Any:
    if isinstance(array, StoredRagged):
        return read_rows(array, np.arange(array.shape[0]), placement, settings, advance)
    return read_new(array, parse_index(..., array.shape), placement, settings, advance)


def _raw_bytes(array: StoredArray | StoredRagged) -> int:
    if isinstance(array, StoredRagged):
        array = array.values
    return math.prod(array.shape) * array.dtype.itemsize


def _name_rows(stretches: list[range]) -> str:
    named = ", ".join(f"{rows[0]} to {rows[-1]}" for rows in stretches[:_MOST_STRETCHES_NAMED])
    unnamed = len(stretches) - _MOST_STRETCHES_NAMED
    return f"{named} and {unnamed} more stretches" if unnamed > 0 else named
