"""How much of a round trip cannot run in parallel, found by timing the calls that can."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np


@dataclass
class Split:
    """Seconds of a one-thread save plus load."""

    chunks: int = 0
    total: float = 0.0
    parallel: float = 0.0  # In native calls, without the GIL.
    writing: float = 0.0  # In pwrite, without the GIL but one chunk at a time.

    @property
    def python(self) -> float:
        """All the rest: Python, locks and h5py, counted as holding the GIL throughout."""
        return self.total - self.parallel - self.writing


@contextlib.contextmanager
def _timing(split: Split, field: str, owner: Any, name: str) -> Iterator[None]:
    original: Callable[..., Any] = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = original(*arguments)
        setattr(split, field, getattr(split, field) + time.perf_counter() - start)
        return result

    with mock.patch.object(owner, name, timed):
        yield


def measure(x: np.ndarray, path: Path) -> Split:
    import gpuarr
    from gpuarr import _native

    split = Split()
    with contextlib.ExitStack() as patches:
        for owner, name in ((_native, "choose"), (_native, "encode"), (_native.Reader, "read")):
            patches.enter_context(_timing(split, "parallel", owner, name))
        patches.enter_context(_timing(split, "parallel", _native, "fletcher32"))
        patches.enter_context(_timing(split, "writing", os, "pwrite"))
        start = time.perf_counter()
        gpuarr.save(x, path, threads=1, progress=False)
        loaded = gpuarr.load(path, device="cpu", threads=1, progress=False)
        split.total = time.perf_counter() - start
    with gpuarr.open(path) as file:
        split.chunks = int(np.prod(-(-np.array(loaded.shape) // file["data"].chunks)))
    path.unlink()
    return split
