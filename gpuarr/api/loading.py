"""`gpuarr.load` and `gpuarr.verify`."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpuarr.devices import host, intake
from gpuarr.devices.placement import Placement
from gpuarr.errors import CorruptFileError, GpuarrError, naming
from gpuarr.formats.arrays import IF_REWRITTEN
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.kinds.foreign_sparse import with_sparse, with_sparse_groups
from gpuarr.kinds.opening import AnyArray, OpenFile, omissions_of, open_stored, warn_of
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.layout.indexing import whole
from gpuarr.pipeline.call import Call, Progress, Settings
from gpuarr.reading.outputs import Targets, fill_all, place_of_target
from gpuarr.reading.ragged import place_for, read_rows
from gpuarr.reading.results import Pending, Results
from gpuarr.reading.sparse import can_be_sparse, read_whole
from gpuarr.reading.verifying import find_damage
from gpuarr.storage.location import Where, locate

_MOST_FINDINGS = 40  # in one message


def load(
    path: Where,
    device: Any = "auto",
    *,
    name: Any = None,
    out: Any = None,
    framework: str | None = None,
    sparse: bool | None = None,
    unpack: bool = True,
    engine: str = "auto",
    verify: bool = True,
    threads: int | None = None,
    progress: Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read what was saved, an array or a dict of arrays, to a GPU or the host.

    A ragged array is a list of its rows. Rows of bytes and strings stay on the host.

    Args:
        path: A path, a URL or a binary file object. Its content decides its format.
        device: A GPU's index, "cuda", "cuda:1", a CuPy or PyTorch device, "cpu", or "auto" for
            the current GPU if there is one.
        name: Read only this array, or a list of them as a dict.
        out: An array of the right shape and dtype to fill and return, or a mapping of names to
            such arrays, such as a model's `state_dict()`. A DTensor takes this rank's part.
        framework: "torch" or "jax" for that library's arrays, rather than CuPy's or NumPy's.
        sparse: True gives matrices as SciPy's, CuPy's or PyTorch's sparse ones, and False as dense
            arrays. By default they come as they were saved.
        unpack: False gives NetCDF's variables as they are stored. By default they come as in
            xarray: scaled, and with NaN for missing values.
        engine: Where to decompress: "cpu", "gpu" or "auto".
        verify: False skips the checksums, and accepts data that another program rewrote.
        threads: By default, the cores that this process may use.
        progress, storage_options: As for `save`.

    Example:
        matrix = gpuarr.load("matrix.h5", device=0)
    """
    settings = Settings.parse(engine, threads)
    placement = Placement.parse(device, framework) if out is None else Placement.beside_out(device)
    if not (sparse is None or isinstance(sparse, bool)):
        raise TypeError(f"sparse must be None, True or False, not {sparse!r}")
    names = _listed(name, out)
    only = name if names is None else None
    location = locate(path, storage_options)
    with contextlib.closing(open_stored(location, verify, unpack=unpack, only=only)) as file:
        if sparse is not None:
            file = with_sparse(file)
        elif name is not None:
            file = with_sparse_groups(file)
        if name is None and names is None:
            only = file.main
        as_dict = names is not None or (only is None and not file.lone)
        targets: dict[Any, Any] = {}
        tied: Mapping[str, str] = {}
        if names is None:
            arrays = _get_all(file) if only is None else {only: file.get(only)}
            tied = file.tied if as_dict and TREE_NAME in file.names() else {}
        elif out is None:
            arrays = {key: file.get(key) for key in names}
        else:
            targets = _targets(file, {key: out[key] for key in names})
            arrays = {key: file.get(key) for key in targets}
        warn_of(omissions_of(file, arrays.values(), whole=name is None and names is None))
        if out is not None and names is None:
            if as_dict:
                raise ValueError(
                    f"out= is one array: pick one of {list(arrays)} with name=, or give a mapping"
                )
            targets = dict.fromkeys(arrays, out)
        as_sparse = {key for key, array in arrays.items() if _comes_sparse(array, sparse, as_dict)}
        if out is not None and as_sparse:
            raise ValueError("out= is dense, so a sparse matrix fills it only with sparse=False")
        paired = _paired(arrays, targets, placement, as_dict)
        total = paired.raw_bytes + sum(
            _bytes_read(array) if key in as_sparse else array.raw_bytes
            for key, array in arrays.items()
            if key not in targets
        )
        with Call(settings, progress, total, "loading") as call:
            results = Results(call)
            if out is not None:
                fill_all(paired.pairs, results)
                return out if names is None else {key: out[key] for key in names}
            assert placement is not None
            pending = _plan_all(arrays, as_sparse, placement, as_dict, results)
            results.run()
    loaded = {key: result() for key, result in pending.items()}
    loaded |= {alias: loaded[first] for alias, first in tied.items() if first in loaded}
    return loaded if as_dict else loaded.popitem()[1]


def verify(
    path: Where,
    *,
    threads: int | None = None,
    progress: Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Read and check a whole file. Raise CorruptFileError, naming arrays and rows, if damaged.

    Another program's file gets whatever checks its format has.
    """
    settings = Settings.parse("cpu", threads)
    findings, arrays = [], []
    with contextlib.closing(
        open_stored(locate(path, storage_options), True, unpack=False, shortcuts=False)
    ) as file:
        for name, _ in file.arrays.items():  # which opens them together
            try:
                arrays.append(file.get(name))
            except CorruptFileError as error:
                findings.append(f"{name!r}, all rows ({error})")
        warn_of(omissions_of(file, arrays, whole=True))
        total = sum(map(_bytes_read, arrays))
        with Call(settings, progress, total, "verifying") as call:
            findings += find_damage(arrays, total, call)
        findings += file.find_damage()
    if findings:
        advice = "" if file.uuid is None else IF_REWRITTEN
        if len(findings) > _MOST_FINDINGS:
            findings[_MOST_FINDINGS:] = [f"and {len(findings) - _MOST_FINDINGS} more"]
        raise CorruptFileError(
            f"{file.path} is damaged in {'; '.join(findings)}. gpuarr.open can still read the "
            f"rest.{advice}"
        )


def _listed(name: Any, out: Any) -> list[str] | None:
    """The names that were asked for, unless that is one array or all."""
    is_list = isinstance(name, Iterable) and not isinstance(name, str | bytes)
    names = list(name) if is_list else None
    if not intake.is_mapping(out):
        if is_list and out is not None:
            raise TypeError("with a list of names, out= must map each of them to an array")
    elif name is None:
        names = list(out)
    elif names is None:
        raise TypeError(f"out= is a mapping: drop name=, or give the list [{name!r}]")
    for key in names or ():
        if not isinstance(key, str):
            raise TypeError(f"an array's name must be a string, not {key!r:.80}")
        if out is not None and key not in out:
            raise ValueError(f"out= has no array for {key!r}: add one, or leave that name out")
    return names


def _targets(file: OpenFile, out: dict[str, Any]) -> dict[str, Any]:
    """Without the names that the file lacks, where they are tied to one that it has."""
    for key, value in out.items():
        if intake.is_mapping(value):
            raise TypeError(f"out[{key!r}] is a nested mapping: use gpuarr.checkpoint.load")
    held = {key for key in out if file.holds(key)}
    if len(held) == len(out):
        return out
    places = {}
    for key, value in out.items():
        with naming(key.__repr__):
            places[key] = place_of_target(value)
    filled = {places[key] for key in held}
    return {key: value for key, value in out.items() if key in held or places[key] not in filled}


def _paired(
    arrays: dict[str, AnyArray], out: dict[str, Any], named: Placement | None, among_others: bool
) -> Targets:
    targets = Targets(named)
    for key, value in out.items():
        array = arrays[key]
        if isinstance(array, StoredRagged):
            raise ValueError(f"{array.name!r} is ragged, so it loads as a list: drop out=")
        with naming(key.__repr__) if among_others else contextlib.nullcontext():
            targets.add(array, value)
    return targets


def _get_all(file: OpenFile) -> dict[str, AnyArray]:
    try:
        return {name: array for name, array in file.get_all().items() if name != TREE_NAME}
    except GpuarrError as error:
        if len(file.arrays) > 1:
            error.args = (f"{str(error).rstrip('.')}. Its other arrays can be read with name=.",)
        raise


def _comes_sparse(array: AnyArray, sparse: bool | None, in_dict: bool) -> bool:
    if sparse is None:
        return isinstance(array, StoredSparse)
    return sparse and (can_be_sparse(array) or not in_dict)


def _bytes_read(array: AnyArray) -> int:
    return array.part_bytes if isinstance(array, StoredSparse) else array.raw_bytes


def _plan_all(
    arrays: dict[str, AnyArray],
    as_sparse: set[str],
    placement: Placement,
    in_dict: bool,
    results: Results,
) -> dict[str, Pending]:
    places = {k: place_for(a, placement, in_dict) for k, a in arrays.items() if k not in as_sparse}
    if in_dict:  # each is also checked as it is made
        host.check_fits(sum(arrays[key].raw_bytes for key in places if places[key].gpu is None))

    def plan(key: str, array: AnyArray) -> Pending:
        if key in as_sparse:
            return read_whole(array, placement, results)
        if isinstance(array, StoredRagged):
            return read_rows(array, np.arange(array.shape[0]), places[key], results)
        return results.new(array, whole(array.shape), places[key])

    return {key: plan(key, array) for key, array in arrays.items()}
