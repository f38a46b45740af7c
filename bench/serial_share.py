"""How much of a round trip cannot run in parallel, found by timing the calls that can."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from bench.sources import same_bits
from bench.worker import WrongResult

_NATIVE_CALLS = ("encode_batch", "encode_sparse", "decode_batch", "copy", "encode")


@dataclass
class Split:
    """Seconds of a save or a load on one thread, by where they would go with many."""

    parallel: float = 0.0  # In native calls and stock codecs, without the GIL.
    worker: float = 0.0  # Python on a worker, counted as holding the GIL throughout.
    caller: float = 0.0  # Python, locks and h5py on the calling thread, likewise.
    writing: float = 0.0  # In pwrite: without the GIL, but on the calling thread.
    jobs: int = 0

    @property
    def python(self) -> float:
        return self.worker + self.caller

    @property
    def total(self) -> float:
        return self.parallel + self.python + self.writing

    def least(self, cores: int) -> float:
        """No run is shorter than its share of the cores, the GIL's time or the caller's."""
        return max(self.total / cores, self.python, self.caller + self.writing)

    def amdahl(self, cores: int) -> float:
        return self.python + self.writing + self.parallel / cores


class _Clock:
    """Charges each moment to the innermost wrapped call. For one thread."""

    def __init__(self) -> None:
        self.split, self._account, self._since = Split(), "caller", time.perf_counter()

    def switch(self, account: str) -> str:
        now, before = time.perf_counter(), self._account
        vars(self.split)[before] += now - self._since
        self._account, self._since = account, now
        return before

    def charging(self, account: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def charged(*arguments: Any) -> Any:
            before = self.switch(account)
            try:
                return function(*arguments)
            finally:
                self.switch(before)

        return charged


@contextmanager
def _splitting(cores: int) -> Iterator[Split]:
    """For a call with `threads=1`, which is given the jobs that it would cut for `cores`."""
    from gpuarr import _native
    from gpuarr.engines.cpu import encoder, stock
    from gpuarr.pipeline.call import Call, Settings
    from gpuarr.threads import Task

    accounts = {
        "parallel": [
            *((_native, name) for name in _NATIVE_CALLS),
            *((stock, name) for name in ("compress", "zstd_size")),
        ],
        "worker": [(Task, "attempt"), (encoder, "_encode_outside")],  # A native call's callback.
        "writing": [(os, "pwrite")],
    }
    clock, run = _Clock(), Call.run

    def count(job: Any) -> Any:
        clock.split.jobs += 1
        return job

    with ExitStack() as patches:
        for account, functions in accounts.items():
            for owner, name in functions:
                charged = clock.charging(account, getattr(owner, name))
                patches.enter_context(mock.patch.object(owner, name, charged))
        job_bytes = Call(Settings(threads=cores)).job_bytes
        changes = {"job_bytes": job_bytes, "run": lambda call, jobs: run(call, map(count, jobs))}
        patches.enter_context(mock.patch.multiple(Call, **changes))
        clock.switch("caller")
        clock.split.caller = 0.0  # Patching is no part of the call.
        yield clock.split
        clock.switch("caller")


def measure(x: np.ndarray, path: Path, cores: int) -> tuple[Split, Split]:
    """Of a save and of a load."""
    import gpuarr

    try:
        with _splitting(cores) as save:
            gpuarr.save(x, path, threads=1, progress=False)
        with _splitting(cores) as load:
            loaded = gpuarr.load(path, device="cpu", threads=1, progress=False)
    finally:
        path.unlink(missing_ok=True)
    if not same_bits(x, loaded):
        raise WrongResult("the loaded array differs from the saved one")
    return save, load
