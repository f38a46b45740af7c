"""A known-answer test that the kernels must pass on a device before they touch a user's data."""

import contextlib
import functools
import itertools
import warnings

import numpy as np

from gpuarr import _native, interrupts
from gpuarr._native import ChunkLayout
from gpuarr.codecs.cuda import decoder, encoder, source, staging
from gpuarr.devices import cuda
from gpuarr.devices.cuda_lane import Lane
from gpuarr.errors import DeviceError
from gpuarr.layout.grid import Grid

# The kernels have run only on the simulator. Until `make test-gpu` has passed on real GPUs,
# engine="auto" stays on the CPU.
PASSED_ON_REAL_HARDWARE = False

_BLOCK_BYTES = 128 << 10
_SALT = 0x5E1F7E57
_ROUNDINGS = ((2, 10, 3), (4, 23, 9), (8, 52, 40))
# A lane's memory holds the input, then the output, and then scratch.
_OUTPUT, _SCRATCH, _LANE_BYTES = 1 << 20, 2 << 20, 4 << 20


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
    with cuda.on_device(device):
        for name in ("encode.cu", "decode.cu"):
            source.load_module(name)  # takes seconds, so not while Ctrl-C is held back
    try:
        with (
            interrupts.held(),
            cuda.on_device(device),
            contextlib.closing(Lane(device, _LANE_BYTES)) as lane,
        ):
            faults = (_check_coding(lane, *known) for known in _known_chunks())
            return _check_rounding(lane) or _check_gather(lane) or next(filter(None, faults), None)
    except (DeviceError, MemoryError) as error:
        raise DeviceError(
            f'the kernels could not run on GPU {device} ({error}). Use engine="cpu".'
        ) from error


def _known_chunks() -> list[tuple[ChunkLayout, list[np.ndarray]]]:
    """Both recipes, with and without bytedelta, every form of stream, and ragged ends."""
    rng = np.random.default_rng(0)
    count = _BLOCK_BYTES // 4
    noise = rng.standard_normal(count, np.float32)
    sparse = noise * (np.arange(count) % 701 < 9) + np.float32(0)
    rising = np.cumsum(rng.integers(0, 40, count), dtype=np.uint32) | np.uint32(7 << 24)
    floats = [values.view(np.uint8) for values in (sparse, rising, noise, noise[:1001])]
    known = [(ChunkLayout(4, 4, _BLOCK_BYTES, _BLOCK_BYTES, 1), floats)]
    # Each of these element sizes has code of its own. Odd blocks make their accesses unaligned.
    for size in (1, 2, 3, 8, 16):
        planes = np.cumsum(rng.integers(0, 3, (1500, size)), axis=0).astype(np.uint8)
        known.append((ChunkLayout(size, size, 1001 * size, 2002 * size, 1), [planes.ravel()]))
    return known


def _upload(lane: Lane, *arrays: np.ndarray) -> list[int]:
    """Return the arrays' addresses. The first is the lane's own."""
    *starts, end = itertools.accumulate((decoder.aligned(a.nbytes) for a in arrays), initial=0)
    buffer = lane.upload_buffer(end)
    for start, array in zip(starts, arrays, strict=True):
        buffer[start : start + array.nbytes] = array.view(np.uint8)
    lane.upload(buffer)
    return [lane.address + start for start in starts]


def _download(lane: Lane, address: int, nbytes: int) -> np.ndarray:
    return lane.download(nbytes, [(address, 0, nbytes)]).copy()


def _upload_for_staging(lane: Lane, data: np.ndarray) -> list[int]:
    """Return the tables for one chunk, which goes from the lane's input to its output."""
    rows = [[(lane.address + offset, data.nbytes)] for offset in (0, _OUTPUT)]
    return _upload(lane, data, *np.array(rows, encoder.CHUNK_SOURCE))[1:]


def _check_rounding(lane: Lane) -> str | None:
    known = np.random.default_rng(0).integers(0, 256, 8 * 1001, np.uint8)
    sources, targets = _upload_for_staging(lane, known)
    rounded = np.empty_like(known)
    for rounding in _ROUNDINGS:
        staging.round_floats(sources, targets, 1, known.nbytes, rounding, lane.stream)
        _native.round_floats(known, *rounding, rounded)
        if not np.array_equal(_download(lane, lane.address + _OUTPUT, known.nbytes), rounded):
            return "floats were rounded wrongly"
    return None


def _check_gather(lane: Lane) -> str | None:
    known = np.random.default_rng(0).integers(0, 256, 16 * 7 * 73, np.uint8)
    sources, targets = _upload_for_staging(lane, known)
    for size in (1, 2, 4, 8, 16):
        matrix = known.view(f"V{size}").reshape(7, -1).T
        gather = staging.Gather(
            Grid(matrix.shape, matrix.shape, size), lane.address, matrix.strides
        )
        gather.run(sources, targets, 1, lane.stream)
        if _download(lane, lane.address + _OUTPUT, known.nbytes).tobytes() != matrix.tobytes():
            return "a strided array was gathered wrongly"
    return None


def _check_coding(lane: Lane, layout: ChunkLayout, chunks: list[np.ndarray]) -> str | None:
    """All chunks but the last are full."""
    room, kernels = layout.strip_bytes, encoder.Encoder(layout, _SALT)
    rows = [(lane.address + i * room, len(chunk)) for i, chunk in enumerate(chunks)]
    _, sources = _upload(lane, np.concatenate(chunks), np.array(rows, encoder.CHUNK_SOURCE))
    assert _SCRATCH + kernels.scratch_bytes(len(chunks)) <= _LANE_BYTES
    encoded = kernels.encode(sources, len(chunks), 0, lane.address + _SCRATCH, lane.stream)
    sizes = _download(lane, encoded.sizes, 4 * len(chunks)).view(np.uint32)
    if sizes.min() <= layout.head_bytes or sizes.max() > kernels.max_stored_bytes():
        return "an encoded chunk has an impossible size"
    stored = np.split(_download(lane, encoded.chunks, int(sizes.sum())), np.cumsum(sizes)[:-1])
    for index, chunk in enumerate(chunks):
        if not _checksums_hold(layout, stored[index], index):
            return "an encoded chunk has a wrong checksum"
        if _stock_decode(stored[index]) != chunk.tobytes().ljust(room, b"\0"):
            return "stock Blosc2 does not get the input back from an encoded chunk"
    return _check_decoder(lane, layout, stored, chunks)


def _checksums_hold(layout: ChunkLayout, stored: np.ndarray, index: int) -> bool:
    """The head ends with the blocks' starts, two words of ours, and the checksums."""
    words = stored[: layout.head_bytes].view("<u4").tolist()
    starts, checksums = words[8 : 8 + layout.blocks], words[-layout.blocks - 1 :]
    covered = [*enumerate(np.split(stored, starts)[1:]), (2**32 - 1, stored[: 4 * len(words) - 4])]
    return checksums == [
        _native.crc32c(part) ^ _native.position_key(_SALT, index, block) for block, part in covered
    ]


def _stock_decode(stored: np.ndarray) -> bytes | None:
    import blosc2

    try:
        return blosc2.decompress2(stored)
    except (RuntimeError, ValueError):
        return None


def _check_decoder(
    lane: Lane, layout: ChunkLayout, stored: list[np.ndarray], chunks: list[np.ndarray]
) -> str | None:
    """Decode the chunks, and the first once more under a wrong index, which must be refused."""
    starts = list(itertools.accumulate(map(len, stored), initial=0))
    rows = [
        (index, starts[i], index * layout.strip_bytes, len(stored[i]), len(chunks[i]))
        for index, i in enumerate([*range(len(chunks)), 0])
    ]
    table, verdicts = np.array(rows, decoder.JOB), np.zeros(len(rows), decoder.STATUS)
    packed, jobs, statuses = _upload(lane, np.concatenate(stored), table, verdicts)
    decoder.Decoder(layout, _SALT).decode(
        lane.view(jobs, table.nbytes),
        lane.view(packed, jobs - packed),
        lane.view(lane.address + _OUTPUT, _SCRATCH - _OUTPUT),
        lane.view(statuses, verdicts.nbytes),
        lane.view(lane.address + _SCRATCH, _LANE_BYTES - _SCRATCH),
        lane.stream,
    )
    *intact, misplaced = _download(lane, statuses, verdicts.nbytes).view(decoder.STATUS)
    known = np.concatenate(chunks)
    decoded = _download(lane, lane.address + _OUTPUT, len(known))
    if any(intact) or not np.array_equal(decoded, known):
        return "the decoder does not get the input back from a good chunk"
    return None if misplaced else "the decoder accepted a wrong checksum"
