"""Removing what a failed save wrote.

When another rank fails, torch tells the coordinator's Writer nothing. But one thread runs a save
from start to end, so it is over once that thread starts another or ends, or the process does.
"""

import atexit
import os
import threading

from gpuarr.kinds.sharded.writing import AnyShardedSave

_saves: dict[AnyShardedSave, tuple[int, threading.Thread]] = {}


def add(save: AnyShardedSave) -> None:
    _abandon_those_that_are_over()
    _saves[save] = os.getpid(), threading.current_thread()


def discard(save: AnyShardedSave) -> None:
    _saves.pop(save, None)


@atexit.register
def _abandon_those_that_are_over() -> None:
    for save, (process, thread) in list(_saves.items()):
        is_over = thread is threading.current_thread() or not thread.is_alive()
        if is_over and process == os.getpid():
            discard(save)
            save.abandon()
