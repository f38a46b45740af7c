"""A known-answer test that the kernels must pass on a device before they touch a user's data."""

import functools
import warnings
from typing import Any

import numpy as np

from gpuarr import _native
from gpuarr.codecs.cuda import decoder, encoder, staging
from gpuarr.errors import DeviceError
from gpuarr.layout.grid import Grid

# The kernels have run only on the simulator. Until `make test-gpu` has passed on real GPUs,
# engine="auto" stays on the CPU.
PASSED_ON_REAL_HARDWARE = False

_BLOCK_BYTES = 128 << 10
_LAYOUT = _native.ChunkLayout(4, 4, _BLOCK_BYTES, _BLOCK_BYTES, 1)
_SALT = 0x5E1F7E57
_ROUNDING = (4, 23, 9)


def require_working(device: int) -> None:
    """Raise DeviceError unless the kernels give the right answers on this device."""
    fault = _find_fault(device)
    if fault:
        raise DeviceError(
            f"gpuarr's kernels failed their self-test on GPU {device}: {fault}. "
            'Use engine="cpu", and please report the GPU model and the driver version.'
        )


def auto_uses_gpu(device: int) -> bool:
    """Return whether engine="auto" runs the kernels on this device. Warns if they do not work."""
    if not PASSED_ON_REAL_HARDWARE:
        return False
    try:
        require_working(device)
    except DeviceError as error:
        warnings.warn(f"gpuarr is using the CPU engine. {error}", RuntimeWarning, stacklevel=2)
        return False
    return True


@functools.cache
def _find_fault(device: int) -> str | None:
    """An exception is not cached, so a passing shortage of memory does not condemn a device."""
    import cupy

    cuda = cupy.cuda
    try:
        with cuda.Device(device), cuda.Stream(non_blocking=True) as stream:
            try:
                return _run_kernels(cupy, stream)
            finally:
                stream.synchronize()
                cupy.get_default_memory_pool().free_all_blocks(stream)
    except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, MemoryError) as error:
        raise DeviceError(
            f'the kernels could not run on GPU {device} ({error}). Use engine="cpu".'
        ) from error


def _known_chunks() -> list[np.ndarray]:
    """Both recipes, with and without bytedelta, every form of stream, and a ragged end."""
    rng = np.random.default_rng(0)
    count = _BLOCK_BYTES // 4
    noise = rng.standard_normal(count, np.float32)
    sparse = noise * (np.arange(count) % 701 < 9) + np.float32(0)
    rising = np.cumsum(rng.integers(0, 40, count), dtype=np.uint32) | np.uint32(7 << 24)
    return [values.view(np.uint8) for values in (sparse, rising, noise, noise[:1001])]


def _run_kernels(cupy: Any, stream: Any) -> str | None:
    chunks = _known_chunks()
    known = np.concatenate(chunks)
    source, target = cupy.asarray(known), cupy.empty(len(chunks) * _BLOCK_BYTES, np.uint8)

    def table(array: Any) -> Any:
        rows = [(array.data.ptr + i * _BLOCK_BYTES, len(chunk)) for i, chunk in enumerate(chunks)]
        return cupy.asarray(np.array(rows, encoder.CHUNK_SOURCE).view(np.uint8))

    sources, targets = table(source), table(target)
    tables = sources.data.ptr, targets.data.ptr
    staging.round_floats(*tables, len(chunks), _BLOCK_BYTES, _ROUNDING, stream)
    rounded = np.empty_like(known)
    _native.round_floats(known, *_ROUNDING, rounded)
    if not np.array_equal(target[: len(known)].get(), rounded):
        return "floats were rounded wrongly"

    # The first chunk, as the transpose of a matrix.
    matrix = chunks[0].view(np.uint32).reshape(128, -1).T
    gather = staging.Gather(Grid(matrix.shape, matrix.shape, 4), source.data.ptr, matrix.strides)
    gather.run(*tables, 1, stream)
    if target[:_BLOCK_BYTES].get().tobytes() != matrix.tobytes():
        return "a strided array was gathered wrongly"

    kernels = encoder.Encoder(_LAYOUT, _SALT)
    scratch = cupy.empty(kernels.scratch_bytes(len(chunks)), np.uint8)
    encoded = kernels.encode(sources.data.ptr, len(chunks), 0, scratch.data.ptr, stream)
    sizes = scratch[encoded.sizes - scratch.data.ptr :][: 4 * len(chunks)].get().view(np.uint32)
    if sizes.min() <= _LAYOUT.head_bytes or sizes.max() > kernels.max_stored_bytes():
        return "an encoded chunk has an impossible size"
    output = scratch[encoded.chunks - scratch.data.ptr :][: int(sizes.sum())].get()
    stored = np.split(output, np.cumsum(sizes)[:-1])
    for index, chunk in enumerate(chunks):
        if not _checksums_hold(stored[index], index):
            return "an encoded chunk has a wrong checksum"
        if _stock_decode(stored[index]) != chunk.tobytes().ljust(_BLOCK_BYTES, b"\0"):
            return "stock Blosc2 does not get the input back from an encoded chunk"
    return _check_decoder(cupy, stream, stored, chunks)


def _checksums_hold(stored: np.ndarray, index: int) -> bool:
    """For a chunk of one block, whose head ends with that block's checksum and its own."""
    end = _LAYOUT.head_bytes
    expected = [
        _native.crc32c(covered) ^ _native.position_key(_SALT, index, block)
        for covered, block in ((stored[end:], 0), (stored[: end - 4], 2**32 - 1))
    ]
    return stored[end - 8 : end].tobytes() == np.array(expected, "<u4").tobytes()


def _stock_decode(stored: np.ndarray) -> bytes | None:
    import blosc2

    try:
        return blosc2.decompress2(stored)
    except (RuntimeError, ValueError):
        return None


def _check_decoder(
    cupy: Any, stream: Any, stored: list[np.ndarray], chunks: list[np.ndarray]
) -> str | None:
    """Decode the chunks, and the first once more under a wrong index, which must be refused."""
    room = decoder.aligned(max(map(len, stored)))
    packed = np.concatenate([np.pad(chunk, (0, room - len(chunk))) for chunk in stored])
    rows = [
        (index, i * room, index * _BLOCK_BYTES, len(stored[i]), len(chunks[i]))
        for index, i in enumerate([*range(len(chunks)), 0])
    ]
    jobs, packed = cupy.asarray(np.array(rows, decoder.JOB).view(np.uint8)), cupy.asarray(packed)
    out = cupy.empty(len(rows) * _BLOCK_BYTES, np.uint8)
    statuses = cupy.empty(len(rows), decoder.STATUS)
    scratch = cupy.empty(decoder.scratch_bytes(_LAYOUT, len(rows)), np.uint8)
    decoder.Decoder(_LAYOUT, _SALT).decode(jobs, packed, out, statuses, scratch, stream)
    *intact, misplaced = statuses.get()
    known = np.concatenate(chunks)
    if any(intact) or not np.array_equal(out[: len(known)].get(), known):
        return "the decoder does not get the input back from a good chunk"
    return None if misplaced else "the decoder accepted a wrong checksum"
