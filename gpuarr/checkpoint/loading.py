"""`gpuarr.checkpoint.load`."""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpuarr.checkpoint import leaves, matching, tree
from gpuarr.checkpoint.subtrees import find
from gpuarr.devices import host
from gpuarr.devices.placement import Placement, is_auto
from gpuarr.errors import CorruptFileError, DeviceError, UnsupportedError, naming
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.formats.tree_spec import Leaf, Path
from gpuarr.kinds import tied
from gpuarr.kinds.opening import OpenFile, omissions_of, open_stored, warn_of
from gpuarr.layout.indexing import whole
from gpuarr.pipeline.call import Call, Progress, Settings
from gpuarr.reading.outputs import Targets, fill_all
from gpuarr.reading.results import Pending, Results
from gpuarr.storage.location import Where, locate

_HOST = Placement(None, True)


def load(
    path: Where,
    device: Any = None,
    *,
    name: Any = None,
    out: Any = None,
    engine: str = "auto",
    verify: bool = True,
    threads: int | None = None,
    progress: Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read a tree that `checkpoint.save` wrote. Each array comes in the framework that it was in.

    Args:
        device: Where the arrays that were on a GPU go, as for `gpuarr.load`. By default, to the
            current GPU. Those that were on the host stay there.
        name: Read only the part under this key, or under a path of keys: a tuple or list of them,
            or their text between slashes.
        out: A live tree of the same structure, to fill in place once all of it has been checked.
            Tuples and JAX's arrays cannot change, so use the tree that is returned. A None in it
            takes whatever was saved there. A DTensor takes this rank's part.

    Example:
        state = gpuarr.checkpoint.load("last.h5")
        model.load_state_dict(state["model"])
    """
    settings = Settings.parse(engine, threads)
    if not (device is None or is_auto(device)):
        Placement.parse(device)  # even if no array needs it
    with contextlib.closing(open_stored(locate(path, storage_options), verify)) as file:
        root = read_tree(file)
        node = root if name is None else find(root, name, file.path)
        warn_of(omissions_of(file, (), whole=name is None))
        return restore(file, node, device, settings, out, progress)


def read_tree(file: OpenFile) -> Any:
    if TREE_NAME not in file.arrays:
        raise UnsupportedError(f"{file.path} is not a checkpoint: read it with gpuarr.load")
    dict(file.arrays.items())  # which opens them together
    return tied.read_tree(file.arrays, file.path)


def tied_names(file: OpenFile) -> dict[str, str]:
    return tied.tied_names(file.arrays, file.path)


def restore(
    file: OpenFile,
    node: Any,
    device: Any = None,
    settings: Settings | None = None,
    out: Any = None,
    progress: Progress = False,
) -> Any:
    """The value of any node of the file's tree."""
    arrays = _Arrays(file, device)
    build = matching.plan(node, out, arrays.plan)
    arrays.read(settings or Settings("cpu"), progress)
    return build()


def dense_array(file: OpenFile, name: str) -> StoredArray:
    array = file.get(name) if name in file.arrays else None
    if not isinstance(array, StoredArray) or array.dtype.hasobject:
        raise CorruptFileError(
            f"{file.path} was changed since it was saved, and lacks the dense array {name!r}. "
            "gpuarr.load can still read the others."
        )
    return array


class _Arrays:
    """Plans each leaf, and then reads them all as one stream."""

    def __init__(self, file: OpenFile, device: Any) -> None:
        self._file, self._device = file, device
        self._targets = Targets()
        self._new: dict[tuple[StoredArray, Placement], tuple[int, ...]] = {}  # with their orders
        self._read: dict[tuple[StoredArray, Placement], Any] = {}
        self._dressed: dict[Leaf, Any] = {}
        self._as_numpy: set[tuple[StoredArray, Placement]] = set()
        self._gpus: dict[str | None, Placement] = {}

    def plan(self, leaf: Leaf, live: Any, path: Path) -> Pending:
        array = dense_array(self._file, leaf.array)
        if isinstance(live, matching.NUMBERS):
            if array.shape:
                raise matching.array_was_saved(path, live)
            live = None  # a counter or a score, which had not become an array yet
        with naming(lambda: tree.show(path, "state" if live is None else "out")):
            if live is None:
                key = array, (placement := self._place(leaf, array.dtype))
                # An edit may have replaced the array since.
                fits = sorted(leaf.order) == list(range(len(array.shape)))
                self._new.setdefault(key, leaf.order if fits and leaf.framework != "jax" else ())
                if leaf.framework != "jax":
                    self._as_numpy.add(key)
                return partial(self._dress, replace(leaf, gpu=placement.gpu is not None), key)
            if leaves.is_jax_template(live):
                leaves.check_jax_template(leaf, array, live)
                self._new.setdefault(key := (array, _HOST), ())
                return lambda: leaves.like_jax_template(leaf, self._values(key, True), live)
            self._targets.add(array, live)
        return lambda: live

    def read(self, settings: Settings, progress: Progress) -> None:
        if not (self._new or self._targets.pairs):
            return
        host.check_fits(sum(array.raw_bytes for array, place in self._new if place.gpu is None))
        total = sum(array.raw_bytes for array, _ in self._new) + self._targets.raw_bytes
        with Call(settings, progress, total, "loading") as call:
            results = Results(call, host_allowed=True)
            pending = {
                (array, place): results.new(array, whole(array.shape), place, order=order)
                for (array, place), order in self._new.items()
            }
            fill_all(self._targets.pairs, results)
        self._read = {key: result() for key, result in pending.items()}

    def _dress(self, leaf: Leaf, key: tuple[StoredArray, Placement]) -> Any:
        if leaf not in self._dressed:
            self._dressed[leaf] = leaves.dress(leaf, self._values(key, leaf.framework == "jax"))
        return self._dressed[leaf]

    def _values(self, key: tuple[StoredArray, Placement], for_jax: bool) -> Any:
        """JAX may adopt the memory that it is given, which must then never change."""
        return self._read[key].copy() if for_jax and key in self._as_numpy else self._read[key]

    def _place(self, leaf: Leaf, dtype: np.dtype) -> Placement:
        framework = leaf.framework if leaf.framework in ("torch", "jax") else None
        if framework and framework not in sys.modules and not find_spec(framework):
            raise UnsupportedError(
                f"it needs {framework}: install that, or read the arrays with gpuarr.load"
            )
        placement = Placement(None, True, framework)
        if leaf.gpu:
            if framework not in self._gpus:
                self._gpus[framework] = self._find_gpu(framework)
            placement = self._gpus[framework]
        placement = placement.for_dtype(dtype)
        return _HOST if framework == "jax" and placement.gpu is None else placement

    def _find_gpu(self, framework: str | None) -> Placement:
        if not (self._device is None or is_auto(self._device)):
            return Placement.parse(self._device, framework)
        try:
            # For JAX, a place that is named commits the array to it.
            return replace(Placement.parse("cuda", framework), named=framework != "jax")
        except DeviceError as error:
            raise DeviceError(
                f'it was on a GPU, and loads on the host only with device="cpu" ({error})'
            ) from error
