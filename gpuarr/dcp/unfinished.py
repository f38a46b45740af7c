"""The saves that this process has started, and not seen to their end.

torch tells a Writer nothing when a save fails, and tells only the coordinator's when it succeeds.
But one thread runs a save from start to end, so it is over once that thread starts another or ends.
"""

import atexit
import itertools
import os
import threading

from gpuarr.dcp.planning import Layout
from gpuarr.kinds.sharded.writing import AnyShardedSave

_ASYNC_THREAD = "AsyncCheckpointExecutor"  # async_save starts one for each call

_saves: dict[tuple[int, threading.Thread], tuple[AnyShardedSave, Layout]] = {}


def add(save: AnyShardedSave, layout: Layout) -> None:
    _saves[os.getpid(), threading.current_thread()] = save, layout


def take() -> tuple[AnyShardedSave, Layout]:
    return _saves.pop((os.getpid(), threading.current_thread()))


def wait_for_earlier_ones() -> None:
    """Two at once would mix their collectives, or could leave the older state in place."""
    current = threading.current_thread()
    threads = [each for each in threading.enumerate() if each.name.startswith(_ASYNC_THREAD)]
    for thread in itertools.takewhile(lambda each: each is not current, threads):
        thread.join()


@atexit.register
def abandon_those_that_failed() -> None:
    for (process, thread), (save, _) in list(_saves.items()):
        is_over = thread is threading.current_thread() or not thread.is_alive()
        if is_over and process == os.getpid():
            _saves.pop((process, thread), None)
            save.abandon()
