"""`gpuarr.checkpoint.save`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarr.api.compression_options import CompressionOptions
from gpuarr.api.planning import Contents
from gpuarr.api.saving import Save
from gpuarr.checkpoint import leaves, tree
from gpuarr.devices.memory import Addressable, place_of
from gpuarr.errors import UnsupportedError, naming
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.formats.tree_names import Names
from gpuarr.layout.grid import MAX_RANK
from gpuarr.pipeline.call import Progress, Settings
from gpuarr.storage.location import Where


def save(
    state: Any,
    path: Where,
    *,
    wait: bool = True,
    codec: str = "auto",
    level: int | None = None,
    chunks: Any = None,
    attrs: Mapping[str, Any] | None = None,
    keep_bits: int | Mapping[str, int | None] | None = None,
    abs_error: float | Mapping[str, float | None] | None = None,
    engine: str = "auto",
    threads: int | None = None,
    sync: bool | None = None,
    progress: Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Write a tree of arrays and plain values to one HDF5 file. The options are `gpuarr.save`'s.

    Unless `sync` is False, the file is flushed to stable storage, so older ones may be deleted.

    Args:
        state: Dicts, lists, tuples, dataclasses, Namespaces and JAX's pytrees, of None, booleans,
            numbers, strings, bytes, paths, enums, PyTorch's dtypes, sizes and devices, and arrays
            of NumPy, CuPy, PyTorch or JAX. Anything else is refused before a byte is written.

    Example:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        gpuarr.checkpoint.save(state, "last.h5", wait=False)
    """
    sync = True if sync is None else sync
    compression = CompressionOptions.parse(codec, level, keep_bits, abs_error)
    settings = Settings.parse(engine, threads)
    job = Save.parse(state, path, compression, settings, sync, progress, wait, storage_options)
    if not job.format.holds_mappings:
        raise ValueError(f"{job.path}: a .b2nd file holds one array. Save a checkpoint as .h5.")
    contents, names = Contents(), Names()
    stored: dict[object, str] = {}
    alive = []  # a pytree may make its children afresh, and their ids could then recur

    def take(value: Any, where: tree.Path) -> tree.Leaf | None:
        with naming(lambda: tree.show(where)):
            if (parts := leaves.take_apart(value)) is None:
                return None
            leaf, memory = parts
            if len(memory.shape) > MAX_RANK:
                raise UnsupportedError(f"an array may have up to {MAX_RANK} axes: reshape it")
        place = place_of(memory) if isinstance(memory, Addressable) else id(value)
        identity = leaf.framework, place
        if identity not in stored:
            stored[identity] = names.new(where)
            contents.add_memory(stored[identity], memory)
            alive.append(value)
        return replace(leaf, array=stored[identity])

    contents.add(TREE_NAME, np.frombuffer(tree.describe(state, take), np.uint8))
    return job.run(contents, chunks, False, attrs)
