"""Encoding chunks on the CPU: one native call for a batch, which calls back for stock codecs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gpuarr import _native
from gpuarr.engines.cpu import deflate, stock
from gpuarr.engines.spec import ArraySpec, shared
from gpuarr.layout.dtypes import as_bytes
from gpuarr.layout.grid import CHUNK_BYTES, Stack, divide_up

_GENERAL_LEVEL = 1
# Stock zstd is slower both ways and has no GPU decoder, so it must save this much.
_GENERAL_SIZE_LIMIT = 0.93

# With the stack's box of the array, in any strides, as `bits_dtype`.
Order = tuple[ArraySpec, _native.Framing, Stack, np.ndarray]


@shared
def capacity(spec: ArraySpec) -> int:
    """The room that one chunk needs, without its framing."""
    return deflate.capacity(spec) if spec.encoding == "deflate" else spec.layout.capacity


def working_bytes(spec: ArraySpec) -> int:
    """A stock codec returns a copy of its output."""
    return 0 if spec.compression.level is None else 4 * spec.grid.chunk_bytes


def encode(orders: Sequence[Order], scratch: np.ndarray, out: np.ndarray) -> list[int]:
    """Write framed chunks to `out`, and return where each ends.

    `scratch` holds any one chunk that must be gathered, padded or rounded.
    """
    stacks = list(map(_native_stack, orders))
    return _native.encode_batch(stacks, scratch, out, partial(_encode_outside, orders))


def encode_sparse(order: Order, workspace: np.ndarray, out: np.ndarray) -> list[int]:
    """The same for a stack that is mostly zeros. It stops where either buffer is too small."""
    outside = partial(_encode_outside, [order])
    return _native.encode_sparse(_native_stack(order), workspace, out, outside)


def as_stored(spec: ArraySpec, bits: np.ndarray) -> np.ndarray:
    """Some of an array's values, as its file will give them back. The given ones do not change."""
    if not spec.rounding:
        return bits
    rounded = bits.copy()
    _native.round_floats(as_bytes(rounded), spec.rounding, as_bytes(rounded))
    return rounded


def sizes_by_engine(spec: ArraySpec, block: np.ndarray) -> tuple[int, int]:
    """What a block takes without the `general` recipe, and with it."""
    data, whole = as_stored(spec, block).ravel().view(np.uint8), spec.layout
    layout = _native.ChunkLayout(whole.item_bytes, whole.pixel_bytes, len(data), len(data), 1)
    choice, spare = _native.choose(layout, data), np.empty(layout.capacity, np.uint8)
    plain = best = _native.encode(layout, choice.coding, 0, 0, data, spare)
    if choice.coding.recipe == _native.Recipe.general:
        planes = _native.Coding(
            _native.Recipe.planes, choice.coding.element_bytes, choice.coding.delta
        )
        plain = _native.encode(layout, planes, 0, 0, data, spare)
    if choice.try_general:
        by_stock = min(_stock_sizes(layout, data).values())
        if by_stock < _GENERAL_SIZE_LIMIT * best:
            best = by_stock + layout.head_bytes
    return plain, best


def _native_stack(order: Order) -> tuple[_native.Encoding, int, int, int, int, np.ndarray]:
    spec, framing, (axis, indices, _), values = order
    return _encoding(spec, framing), spec.salt, indices.start, indices.step, axis, values


@shared
def _encoding(spec: ArraySpec, framing: _native.Framing) -> _native.Encoding:
    methods = {"auto": _native.Method.recipes, "none": _native.Method.raw}
    method = methods.get(spec.compression.codec) if spec.encoding == "blosc2" else None
    method = _native.Method.outside if method is None else method
    rounding = spec.rounding or ()
    return _native.Encoding(
        spec.layout, spec.chunks, method, rounding, framing, capacity(spec), _thinning(spec)
    )


def _thinning(spec: ArraySpec) -> int:
    """A volume has many small chunks. Sampled as much as large ones, they would slow its save."""
    if len(spec.shape) < 3 or spec.grid.linear:
        return 1
    return divide_up(CHUNK_BYTES, spec.grid.chunk_bytes)


def _encode_outside(
    orders: Sequence[Order],
    number: int,
    index: int,
    choice: _native.Choice | None,
    source: memoryview,
    target: memoryview,
) -> int:
    """Returns the stored size, or 0 to let `choice` stand."""
    spec, data, out = orders[number][0], *(np.frombuffer(m, np.uint8) for m in (source, target))
    if spec.encoding == "scalar":
        out[: len(data)] = data
        return len(data)
    if spec.encoding == "deflate":
        return deflate.encode(spec, index, data, out)
    settings = (spec.compression.codec, spec.compression.level or 0, True)
    if choice is not None:
        if (shuffle := _try_general(spec.layout, choice, data, out)) is None:
            return 0
        settings = ("zstd", _GENERAL_LEVEL, shuffle)
    chunk = stock.compress(stock.padded_blocks(data, spec.layout), spec.layout, *settings)
    return stock.adopt(chunk, spec.layout, spec.salt, index, len(data), out)


def _try_general(
    whole: _native.ChunkLayout, choice: _native.Choice, data: np.ndarray, spare: np.ndarray
) -> bool | None:
    """Compress one block every way: None if ours wins, else whether stock should shuffle."""
    size = whole.block_bytes
    layout = _native.ChunkLayout(whole.item_bytes, whole.pixel_bytes, size, size, 1)
    block = stock.padded_blocks(data[whole.block_start(choice.sample_block) :][:size], layout)
    sizes: dict[bool | None, float] = {}
    if size <= _native.MAX_STREAM_BYTES:
        sizes[None] = _GENERAL_SIZE_LIMIT * _native.encode(
            layout, choice.coding, 0, 0, block, spare
        )
    sizes.update(_stock_sizes(layout, block).items())
    return min(sizes, key=sizes.__getitem__)


def _stock_sizes(layout: _native.ChunkLayout, block: np.ndarray) -> dict[bool, int]:
    """By whether it shuffles."""
    counts = {1, layout.type_bytes}
    return {planes > 1: stock.zstd_size(block, planes, _GENERAL_LEVEL) for planes in counts}
