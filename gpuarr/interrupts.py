"""Holding Ctrl-C, and whatever other signal handlers raise, back until a safe point.

An exception raised inside one of HDF5's callbacks, or between taking a lock and entering
its `with` block, would leave state that cannot be cleaned up.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Those that terminals, job schedulers and timeouts send.
_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


class _Held(threading.local):
    active = False
    error: BaseException | None = None


_held = _Held()


@contextmanager
def held() -> Iterator[None]:
    """Run signal handlers as usual, but keep what they raise for `check` or the block's end."""
    if _held.active or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    process = os.getpid()

    def hold(number: int, frame: FrameType | None) -> None:
        try:
            handlers[signal.Signals(number)](number, frame)
        except BaseException as error:
            # A forked child never reaches the block's end.
            if not _held.active or os.getpid() != process:
                raise
            _held.error = error

    try:
        _held.active = True
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                if signal.getsignal(number) is hold:  # a handler may have replaced itself
                    signal.signal(number, handler)
        finally:
            _held.active = False
            check()


def check(kind: type[BaseException] = BaseException) -> None:
    """Raise the interrupt that is being held for this thread, if there is one of this kind."""
    error = _held.error
    if isinstance(error, kind):
        _held.error = None
        raise error
