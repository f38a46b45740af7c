"""How one array is stored: the user's options, checked, and the plan that follows from them."""

import functools
import math
import operator
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from gpuarr import _native
from gpuarr.caching import cached_property
from gpuarr.engines.rounding import Rounding, plan_rounding
from gpuarr.errors import UnsupportedError
from gpuarr.layout import grid as grids
from gpuarr.layout.dtypes import float_format
from gpuarr.layout.grid import Grid, Shape

Derived = TypeVar("Derived")

# A codec's levels, and its default one.
_LEVELS = {"zstd": (range(1, 10), 3), "lz4": (range(1, 10), 5), "gzip": (range(10), 4)}
CODECS = ("auto", *_LEVELS, "none")
# Small enough to notice Ctrl-C soon, and, with one block to a chunk, to slice.
_SLOW_CHUNK_BYTES = 512 << 10
_DEFLATE_CHUNK_BYTES = 256 << 10


def whole_number(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)


def _error_bound(value: Any) -> float:
    is_other = isinstance(value, bool | np.bool_ | str | complex | np.complexfloating)
    if is_other or getattr(value, "shape", ()) != () or not hasattr(value, "__float__"):
        raise TypeError(f"abs_error must be a number, such as 1e-3, not {value!r}")
    bound = float(value)
    if not 0 < bound < math.inf:
        raise ValueError(
            f"abs_error must be finite and above zero, not {bound}: leave it out for exact values"
        )
    return bound


@dataclass(frozen=True)
class Compression:
    codec: str = "auto"
    level: int | None = None
    keep_bits: int | None = None
    abs_error: float | None = None

    @classmethod
    def parse(cls, codec: Any, level: Any, keep_bits: Any = None, abs_error: Any = None) -> Self:
        if codec not in CODECS:
            raise ValueError(f"codec must be one of {', '.join(map(repr, CODECS))}, not {codec!r}")
        if codec in _LEVELS:
            levels, default = _LEVELS[codec]
            level = default if level is None else whole_number(level, "level")
            if level not in levels:
                raise ValueError(f"{codec} takes levels {levels[0]} to {levels[-1]}, not {level}")
        elif level is not None:
            raise ValueError(f'codec="{codec}" has no levels: drop level=, or pass codec="zstd"')
        if keep_bits is not None and (keep_bits := whole_number(keep_bits, "keep_bits")) < 0:
            raise ValueError(f"keep_bits counts mantissa bits, so cannot be {keep_bits}")
        return cls(codec, level, keep_bits, None if abs_error is None else _error_bound(abs_error))

    @property
    def is_lossy(self) -> bool:
        return self.keep_bits is not None or self.abs_error is not None

    def lossless(self) -> "Compression":
        return Compression(self.codec, self.level)


@dataclass(frozen=True)
class ArraySpec:
    """One dense array in a file. A 0-d array is chunked as if its shape were (1,)."""

    name: str
    dtype: np.dtype
    shape: Shape
    encoding: str  # "blosc2", "deflate" or "scalar"
    chunks: Shape
    blocks: Shape
    compression: Compression
    salt: int  # ties checksums to this array
    checksum: int | None = None  # of what lies outside the chunks: a scalar, or a chunk index
    is_widened: bool = False  # see `declared_chunks`

    @property
    def declared_chunks(self) -> Shape:
        """The chunks as the file states them.

        Where a row's last block is padded, they reach past the array's edge to take the padding
        in. The stored bytes are the same, but stock readers then see only whole blocks.
        """
        if not self.is_widened:
            return self.chunks
        return tuple(map(grids.round_up, self.chunks, self.blocks))

    @property
    def declared_chunk_bytes(self) -> int:
        return math.prod(self.declared_chunks) * self.dtype.itemsize

    @cached_property
    def grid(self) -> Grid:
        return Grid(self.shape or (1,), self.chunks, self.dtype.itemsize)

    @property
    def layout(self) -> _native.ChunkLayout:
        return _layout(self)

    @property
    def raw_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def rounding(self) -> Rounding | None:
        how = self.compression
        return plan_rounding(self.dtype, how.keep_bits, how.abs_error) if how.is_lossy else None

    def copy(self, name: str, salt: int, checksum: int | None = None) -> "ArraySpec":
        """For another array of the same kind and shape. What follows from those is shared."""
        other = object.__new__(ArraySpec)
        vars(other).update(vars(self), name=name, salt=salt, checksum=checksum)
        vars(other).update(grid=self.grid, cache=self.cache)
        return other

    @cached_property
    def cache(self) -> dict[Any, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cache"}


def shared(derive: Callable[..., Derived]) -> Callable[..., Derived]:
    """Cache a function of a spec, for all its copies. It must ignore their names and salts."""

    @functools.wraps(derive)
    def cached(spec: ArraySpec, *more: Hashable) -> Derived:
        if (derive, more) not in spec.cache:
            spec.cache[derive, more] = derive(spec, *more)
        return spec.cache[derive, more]

    return cached


@shared
def _layout(spec: ArraySpec) -> _native.ChunkLayout:
    item, axis = spec.dtype.itemsize, grids.lead_axis(spec.blocks)
    # A short last axis of bytes is usually colour channels, which compress best apart.
    pixels = item == 1 and len(spec.shape) > 1 and spec.blocks[-1] == spec.shape[-1] <= 4
    return _native.ChunkLayout(
        item,
        spec.blocks[-1] if pixels else item,
        math.prod(spec.blocks) * item,
        math.prod(spec.chunks[axis:]) * item,
        math.prod(spec.chunks[:axis]),
    )


def new_salt() -> int:
    return int.from_bytes(os.urandom(4))


def plan_array(
    name: str,
    shape: Shape,
    dtype: np.dtype,
    encoding: str,
    compression: Compression,
    chunks: Any,
    least_bytes: int | None = None,
    box_step: int | None = None,
) -> ArraySpec:
    """A small array gets a chunk to suit it, but of `least_bytes` or more, if that is given.

    With a `box_step`, a volume gets boxes whose depth is a multiple of that, and not whole rows.
    """
    if len(shape) > grids.MAX_RANK:
        raise UnsupportedError(
            f"{name!r} has {len(shape)} axes, but Blosc2 holds at most {grids.MAX_RANK}: reshape it"
        )
    if math.prod(extent or 1 for extent in shape) * dtype.itemsize > grids.MAX_ARRAY_BYTES:
        raise UnsupportedError(f"{name!r} has shape {shape}, which spans over 1 PiB: reshape it")
    if compression.is_lossy and float_format(dtype) is None:
        compression = compression.lossless()
    blocks: Shape
    if not shape:
        chunks = blocks = (1,)
    elif chunks is not None:
        chunks = grids.check_chunks(chunks, shape, dtype.itemsize)
        blocks = grids.plan_blocks(shape, chunks, dtype.itemsize)
    elif box_step is not None and grids.is_volume(shape, dtype.itemsize):
        limit = _chunk_limit(encoding, compression)
        chunks = grids.plan_boxes(shape, dtype.itemsize, limit, box_step)
        blocks = grids.plan_blocks(shape, chunks, dtype.itemsize)
    else:
        limit = _chunk_limit(encoding, compression)
        chunks, blocks = grids.plan_chunks(shape, dtype.itemsize, limit)
        if least_bytes is not None and all(shape):  # an empty array is there to be appended to
            least_rows = least_bytes // (math.prod(shape[1:]) * dtype.itemsize)
            chunks, blocks = grids.shorten(chunks, blocks, max(shape[0], least_rows))
    if encoding != "blosc2":
        blocks = chunks
    axis = grids.lead_axis(blocks)
    widen = grids.pads_inside(chunks, blocks) and chunks[axis] == shape[axis]
    return ArraySpec(
        name, dtype, shape, encoding, chunks, blocks, compression, new_salt(), is_widened=widen
    )


def _chunk_limit(encoding: str, compression: Compression) -> int:
    if encoding == "deflate":
        return _DEFLATE_CHUNK_BYTES
    slow = compression.codec != "lz4" and (compression.level or 0) > 5
    return _SLOW_CHUNK_BYTES if slow else grids.CHUNK_BYTES
