"""What a format gives to a Writer."""

from contextlib import AbstractContextManager
from typing import Protocol

from gpuarr.codecs.spec import ArraySpec
from gpuarr.errors import UnsupportedError
from gpuarr.formats import frames
from gpuarr.formats.creating import format_for
from gpuarr.formats.holding import HeldFile
from gpuarr.formats.manifest import Manifest
from gpuarr.formats.stored import ChunkSink, StoredArray


class Appender(Protocol):
    """Changes a file so that nothing shows before `commit`. Hold interrupts around every call."""

    format: str
    manifest: Manifest | None  # as last committed

    def last_rows(self, spec: ArraySpec) -> StoredArray:
        """A committed array, of which only the chunks that are not full need be readable."""

    def editing(self) -> AbstractContextManager[None]:
        """The block in which `resize` and `describe` may be called."""

    def resize(self, spec: ArraySpec) -> ChunkSink:
        """Create an array, lengthen it, or cut it back to full chunks.

        The sink takes the chunks gained, in any order.
        """

    def describe(self, manifest: Manifest) -> None:
        """Say what the next commit holds."""

    def commit(self) -> None: ...

    def roll_back(self) -> None:
        """Remove from the file all that is not committed. The appender is then spent."""


def appender_for(held: HeldFile) -> Appender:
    """A new file's format goes by its name, an existing one's by its content."""
    if held.is_new:
        is_b2nd = format_for(held.path) == "b2nd"
    else:
        is_b2nd = held.read_at(0, len(frames.MAGIC)) == frames.MAGIC
    if is_b2nd:
        from gpuarr.formats.b2nd.appending import B2ndAppender

        return B2ndAppender(held)
    from gpuarr.formats.hdf5.appending import Hdf5Appender

    return Hdf5Appender(held)


def cannot_continue(path: str, why: str = "was not written by gpuarr") -> UnsupportedError:
    return UnsupportedError(
        f"cannot append to {path}, which {why}. Copy its rows to a new file with gpuarr.save or "
        "gpuarr.Writer, and append to that."
    )
