"""The C++ core. Buffers are contiguous unless it says so. Calls on bulk data release the GIL."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

_Buffer = Any

MAX_STREAM_BYTES: int

class Damage(Exception):
    """Its arguments are the chunk's index and what is wrong."""

class NewerSubset(Exception):
    """Its argument is the chunk's subset version."""

class Recipe(enum.Enum):
    raw = 0
    runs = 1
    planes = 2
    general = 3

class Coding:
    recipe: Recipe
    element_bytes: int
    delta: bool
    def __init__(self, recipe: Recipe, element_bytes: int, delta: bool, /) -> None: ...

class Choice:
    coding: Coding
    try_general: bool
    sample_block: int

class Head:
    coding: Coding
    filled: int
    stored_bytes: int

class ChunkLayout:
    item_bytes: int
    pixel_bytes: int
    block_bytes: int
    strip_bytes: int
    strips: int
    type_bytes: int
    blocks: int
    head_bytes: int
    capacity: int  # the room that encode and adopt need
    def __init__(self, item: int, pixel: int, block: int, strip: int, strips: int, /) -> None: ...
    def block_start(self, block: int, /) -> int: ...
    def block_of(self, position: int, /) -> int: ...

class Framing:
    headroom: int  # before each chunk
    room: int  # before and after it
    def __init__(self, header: bytes, footer: bytes, fletcher: bool, /) -> None: ...
    def wrap(self, buffer: _Buffer, edges: Sequence[int], /) -> None:
        """Complete the chunks that lie, with their room, between these edges."""

class Method(enum.Enum):
    recipes = 0
    raw = 1
    outside = 2

class Encoding:
    def __init__(
        self,
        layout: ChunkLayout,
        chunk_shape: Sequence[int],
        method: Method,
        rounding: Sequence[int],
        framing: Framing,
        capacity: int,
        /,
        thinning: int = 1,
    ) -> None: ...

def encode_batch(
    stacks: Sequence[tuple[Encoding, int, int, int, int, _Buffer]],
    scratch: _Buffer,
    out: _Buffer,
    outside: Callable[[int, int, Choice | None, memoryview, memoryview], int],
    /,
) -> list[int]:
    """Write framed chunks to `out`, and return where each ends: see csrc/cpu/batch_encoder.h.

    A stack is its encoding, salt, first chunk index, index step, axis, and values of any strides.
    """

def encode_sparse(
    stack: tuple[Encoding, int, int, int, int, _Buffer],
    workspace: _Buffer,
    out: _Buffer,
    outside: Callable[[int, int, Choice | None, memoryview, memoryview], int],
    /,
) -> list[int]:
    """The same for as many chunks of a mostly zero stack as the buffers have room for."""

class Reader:
    def __init__(
        self,
        layout: ChunkLayout,
        salt: int,
        stored: int | _Buffer,
        addresses: _Buffer,
        verify: bool,
        numbers: _Buffer = None,
        salts: _Buffer = None,
    ) -> None:
        """`stored` is memory or a descriptor. `numbers`, ascending, lists only some chunks.

        `salts` has a uint32 for each chunk listed, in place of `salt`.
        """
    def head(self, chunk: int, /) -> Head: ...

def decode_batch(
    tasks: Sequence[tuple[Reader, int | _Buffer | list[tuple[int, ...]], _Buffer, bool]],
    decode_stock: Callable[[memoryview, memoryview], bool],
    /,
) -> None:
    """A task is a reader, ranges, their output, and whether that is all zero.

    Ranges are int64 rows of (start in the chunks laid end to end, size, start in the output), or
    just the start of one that fills the output. In their place, a list gives a box of the output's
    shape and any strides: for each axis, its start, the chunks' and the blocks' extents, and the
    step between neighbouring chunks' indices.
    """

def find_nonzeros(
    source: tuple[Reader, int | _Buffer, _Buffer, bool] | _Buffer,
    item_bytes: int,
    values: _Buffer,
    columns: _Buffer,
    counts: _Buffer,
    decode_stock: Callable[[memoryview, memoryview], bool],
    /,
) -> int:
    """Count a matrix's items that have a bit set, and give them with their uint32 columns.

    The matrix is a buffer, which this clears, or a task, whose output only gives its size. `counts`
    has an int64 zero for each row, and the other outputs have room for every item.
    """

def choose(layout: ChunkLayout, data: _Buffer, /) -> Choice: ...
def encode(
    layout: ChunkLayout, coding: Coding, salt: int, index: int, data: _Buffer, out: _Buffer, /
) -> int: ...
def adopt(
    layout: ChunkLayout, salt: int, index: int, stock: _Buffer, filled: int, out: _Buffer, /
) -> int: ...
def round_floats(data: _Buffer, rounding: Sequence[int], out: _Buffer, /) -> None: ...
def pad_rows(
    source: _Buffer, starts: _Buffer, lengths: _Buffer, step_bytes: int, pad: int, out: _Buffer, /
) -> None:
    """Spans are int64, in steps. Each opens a row of `out`, and the byte `pad` fills the rest."""

def copy(source: _Buffer, target: _Buffer, /) -> None:
    """Arrays of one shape and item size, with any strides, that do not overlap."""

def crc32c(data: _Buffer, /) -> int: ...
def fletcher32(data: _Buffer, /) -> int: ...
def lookup3(data: _Buffer, /) -> int: ...
def unshuffle(planes: _Buffer, element_bytes: int, out: _Buffer, /) -> None: ...
def position_key(salt: int, chunk: int, block: int, /) -> int: ...
def available_kernels() -> list[str]: ...
def current_kernels() -> str: ...
def use_kernels(name: str, /) -> None: ...
def write_back(descriptor: int, offset: int, size: int, wait: bool, /) -> None:
    """Start writing a range of a file to disk. Does nothing where the system cannot."""

def write_mapped(descriptor: int, offset: int, parts: Sequence[_Buffer], /) -> bool:
    """Write whole pages through a mapping. False if that failed or had no huge pages to use."""
