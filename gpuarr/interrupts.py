"""Holding Ctrl-C back until a safe point.

A KeyboardInterrupt raised inside one of HDF5's callbacks, or between taking a lock and entering
its `with` block, would leave state that cannot be cleaned up.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class _Held(threading.local):
    active = False
    error: BaseException | None = None


_held = _Held()


@contextmanager
def held() -> Iterator[None]:
    """Run SIGINT's handler as usual, but keep what it raises for `check` or the block's end."""
    if _held.active or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield
        return
    process = os.getpid()

    def hold(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if os.getpid() != process:  # a forked child never reaches the block's end
                raise
            _held.error = error

    signal.signal(signal.SIGINT, hold)
    _held.active = True
    try:
        yield
    finally:
        _held.active = False
        signal.signal(signal.SIGINT, handler)
        check()


def check() -> None:
    """Raise the interrupt that is being held for this thread, if any."""
    error = _held.error
    if error is not None:
        _held.error = None
        raise error
