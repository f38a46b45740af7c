"""Encoding chunks on the CPU."""

import threading

import numpy as np

from gpuarr import _native
from gpuarr.codecs import deflate, stock
from gpuarr.codecs.spec import ArraySpec
from gpuarr.layout.dtypes import as_bytes

_GENERAL_LEVEL = 1
# Stock zstd is slower both ways and has no GPU decoder, so it must save this much.
_GENERAL_SIZE_LIMIT = 0.93


class ChunkEncoder:
    """Encodes the chunks of one array. Any number of threads may share it."""

    def __init__(self, spec: ArraySpec) -> None:
        self._spec = spec
        self._rounding = spec.rounding
        self._scratch = threading.local()
        # Not bound methods: that cycle would keep the scratch until a garbage collection.
        if spec.encoding == "blosc2":
            self.capacity, self._encode = spec.layout.capacity, ChunkEncoder._encode_blosc2
        elif spec.encoding == "deflate":
            self.capacity, self._encode = deflate.capacity(spec), ChunkEncoder._encode_deflate
        else:
            self.capacity, self._encode = spec.dtype.itemsize, ChunkEncoder._encode_scalar

    def encode(self, index: int, values: np.ndarray, out: np.ndarray) -> int:
        """Write a chunk to `out`, which has `capacity` bytes, and return its size.

        `values` is the chunk's box of the array, with any strides, viewed as `bits_dtype`.
        """
        data = self._chunk_bytes(values)
        if self._rounding:
            rounded = self._thread_scratch()[: len(data)]
            _native.round_floats(data, *self._rounding, rounded)
            data = rounded
        return self._encode(self, index, data, out)

    def _thread_scratch(self) -> np.ndarray:
        if not hasattr(self._scratch, "bytes"):
            self._scratch.bytes = np.empty(self._spec.grid.chunk_bytes, np.uint8)
        return self._scratch.bytes

    def _chunk_bytes(self, values: np.ndarray) -> np.ndarray:
        """The chunk in C order, up to its trailing padding; in place wherever it lies so."""
        grid = self._spec.grid
        inner = grid.lead_axis + 1
        unpadded = values.shape[inner:] == grid.chunks[inner:]
        if unpadded and values.flags.c_contiguous:
            return as_bytes(values)
        data = self._thread_scratch()[: values.shape[inner - 1] * grid.byte_strides[inner - 1]]
        if not unpadded:
            data[:] = 0
        chunk = data.view(values.dtype).reshape(values.shape[:inner] + grid.chunks[inner:])
        chunk[tuple(map(slice, values.shape))] = values
        return data

    def _encode_scalar(self, index: int, data: np.ndarray, out: np.ndarray) -> int:
        out[: len(data)] = data
        return len(data)

    def _encode_deflate(self, index: int, data: np.ndarray, out: np.ndarray) -> int:
        return deflate.encode(self._spec, index, data, out)

    def _encode_blosc2(self, index: int, data: np.ndarray, out: np.ndarray) -> int:
        layout, salt, compression = self._spec.layout, self._spec.salt, self._spec.compression
        if compression.codec == "none":
            coding = _native.Coding(_native.Recipe.raw, layout.type_bytes, False)
            return _native.encode(layout, coding, salt, index, data, out)
        if compression.codec == "auto":
            choice = _native.choose(layout, data)
            shuffle = self._try_general(choice, data, out) if choice.try_general else None
            if shuffle is None:
                return _native.encode(layout, choice.coding, salt, index, data, out)
            settings = ("zstd", _GENERAL_LEVEL, shuffle)
        else:
            settings = (compression.codec, compression.level or 0, True)
        chunk = stock.compress(stock.padded_blocks(data, layout), layout, *settings)
        return stock.adopt(chunk, layout, salt, index, len(data), out)

    def _try_general(
        self, choice: _native.Choice, data: np.ndarray, spare: np.ndarray
    ) -> bool | None:
        """Compress one block every way: None if ours wins, else whether stock should shuffle."""
        whole = self._spec.layout
        size = whole.block_bytes
        layout = _native.ChunkLayout(whole.item_bytes, whole.pixel_bytes, size, size, 1)
        block = stock.padded_blocks(data[whole.block_start(choice.sample_block) :][:size], layout)
        sizes: dict[bool | None, float] = {}
        if choice.coding.recipe != _native.Recipe.general:
            sizes[None] = _GENERAL_SIZE_LIMIT * _native.encode(
                layout, choice.coding, 0, 0, block, spare
            )
        for planes in {1, layout.type_bytes}:
            sizes[planes > 1] = stock.zstd_size(block, planes, _GENERAL_LEVEL)
        return min(sizes, key=sizes.__getitem__)
