"""A known-answer test that the kernels must pass on a device before they touch a user's data."""

import contextlib
import functools
import itertools

import numpy as np

from gpuarr import _native, interrupts
from gpuarr._native import ChunkLayout
from gpuarr.devices import cuda, gather, kernels
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.lane import Download, Lane
from gpuarr.devices.transfer import reorders_rightly
from gpuarr.engines.cuda import batches, decoder, encoder, nonzeros
from gpuarr.engines.rounding import Rounding
from gpuarr.errors import DeviceError
from gpuarr.layout.grid import round_up

SOURCES = ("encode.cu", "decode.cu", "reorder.cu", "nonzeros.cu", "gather.cu")

_BLOCK_BYTES = 128 << 10
_SALT = 0x5E1F7E57
_ROUNDINGS = (
    Rounding(2, 10, 3, 0, False),
    Rounding(4, 23, 9, 0, True),
    Rounding(8, 52, 40, 0, False),
    Rounding(2, 10, 12, 15, True),
    Rounding(4, 23, 25, 140, False),
    Rounding(8, 52, 54, 1060, False),
)
# Its memory holds the input, then the output, and then scratch.
_OUTPUT, _SCRATCH, _MEMORY_BYTES = 1 << 20, 2 << 20, 4 << 20

_Known = list[tuple[ChunkLayout, np.ndarray]]


def is_working(device: int) -> bool:
    """False until the kernels are compiled, which it starts. Then as `require_working`."""
    with cuda.on_device(device):
        ready = [kernels.is_ready(name) for name in SOURCES]
    if all(ready):
        require_working(device)
    return all(ready)


def require_working(device: int, notice_after: float | None = None) -> None:
    """Raise DeviceError unless the kernels give the right answers on this device."""
    with cuda.on_device(device):
        with contextlib.suppress(DeviceError):  # so that all compile side by side
            for name in SOURCES:
                kernels.is_ready(name)
        for name in SOURCES:
            kernels.load_module(name, notice_after)
            notice_after = None
    fault = _find_fault(device)
    if fault:
        raise DeviceError(
            f"gpuarr's kernels failed their self-test on GPU {device}: {fault}. "
            'Use engine="cpu", and please report the GPU model and the driver version.'
        )


@functools.cache
def _find_fault(device: int) -> str | None:
    """An exception is not cached, so a passing shortage of memory does not condemn a device."""
    try:
        with (
            interrupts.deferred(),
            cuda.on_device(device),
            contextlib.closing(Lane(device)) as lane,
        ):
            if (start := lane.reserve("test", _MEMORY_BYTES)) is None:
                raise MemoryError("out of memory")
            if not reorders_rightly(lane, start):
                return "a strided array was reordered wrongly"
            fault = _check_rounding(lane, start) or _check_nonzeros(lane, start)
            fault = fault or _check_gathering(lane, start)
            return fault or _check_coding(lane, start, _known_chunks())
    except (DeviceError, MemoryError) as error:
        kind = cuda.DeviceMemoryError if isinstance(error, MemoryError) else DeviceError
        raise kind(
            f'the kernels could not run on GPU {device} ({error}). Use engine="cpu".'
        ) from error


def _known_chunks() -> _Known:
    """Both recipes, with and without bytedelta, every form of stream, and ragged ends."""
    rng = np.random.default_rng(0)
    count = _BLOCK_BYTES // 4
    noise = rng.standard_normal(count, np.float32)
    sparse = noise * (np.arange(count) % 701 < 9) + np.float32(0)
    rising = np.cumsum(rng.integers(0, 40, count), dtype=np.uint32) | np.uint32(7 << 24)
    floats = ChunkLayout(4, 4, _BLOCK_BYTES, _BLOCK_BYTES, 1)
    known = [(floats, values.view(np.uint8)) for values in (sparse, rising, noise, noise[:1001])]
    # Each of these element sizes has code of its own. Odd blocks make their accesses unaligned.
    for size in (1, 2, 3, 8, 16):
        planes = np.cumsum(rng.integers(0, 3, (1500, size)), axis=0).astype(np.uint8)
        known.append((ChunkLayout(size, size, 1001 * size, 2002 * size, 1), planes.ravel()))
    return known


def _upload(lane: Lane, start: int, *arrays: np.ndarray) -> list[int]:
    """Return the arrays' addresses. The first is `start`."""
    sizes = (round_up(array.nbytes, batches.ALIGNMENT) for array in arrays[:-1])
    addresses = list(itertools.accumulate(sizes, initial=start))
    for address, array in zip(addresses, arrays, strict=True):
        lane.upload_copy(address, array)
    return addresses


def _download(lane: Lane, address: int, nbytes: int) -> np.ndarray:
    return Download(lane, address, nbytes).result()


def _check_rounding(lane: Lane, start: int) -> str | None:
    known = np.random.default_rng(0).integers(0, 256, 16 * 501, np.uint8)
    rounded = np.empty_like(known)
    for rounding in _ROUNDINGS:
        lane.upload_copy(start, known)
        encoder.round_floats(start, known.nbytes, rounding, lane.stream)
        _native.round_floats(known, rounding, rounded)
        if not np.array_equal(_download(lane, start, known.nbytes), rounded):
            return "floats were rounded wrongly"
    return None


def _check_nonzeros(lane: Lane, start: int) -> str | None:
    known = (np.arange(16 * 601) % 53 == 9) * np.uint8(7)
    lane.upload_copy(start, known)
    for size in nonzeros.ITEM_BYTES:
        items, work = known.reshape(-1, size), range(start + _OUTPUT, start + _SCRATCH)
        values, positions = nonzeros.find(lane, start, len(items), size, work)
        expected = np.flatnonzero(items.any(axis=1))
        if not np.array_equal(positions, expected) or values.tobytes() != items[expected].tobytes():
            return "non-zeros were found wrongly"
    return None


def _check_gathering(lane: Lane, start: int) -> str | None:
    known, places = np.arange(4 * 41 * 37, dtype="u4").view("u1"), lane.pin(8 * 37).view(np.int64)
    places[:] = np.arange(37) * 11 % 37
    lane.upload_copy(start, known)
    for word in (1, 2, 4, 8, 16):
        rows = known[: 37 * 41 * word].reshape(37, -1)
        source = DeviceArray(start, rows.shape, rows.strides, rows.dtype, lane.device, None, ())
        gather.gather(lane, source, places, start + _OUTPUT)
        if _download(lane, start + _OUTPUT, rows.nbytes).tobytes() != rows[places].tobytes():
            return "rows were gathered wrongly"
    return None


def _jobs(kinds: list[batches.Kind], known: _Known, address: int) -> np.ndarray:
    """For chunks that follow one another from `address`. Each has a salt of its own."""
    jobs = batches.new_jobs(kinds, [1] * len(known))
    jobs["size"], jobs["index"] = [len(chunk) for _, chunk in known], np.arange(len(known))
    jobs["data"] = address + np.cumsum(jobs["size"], dtype=np.int64) - jobs["size"]
    jobs["salt"] = _SALT + jobs["index"]
    return jobs


def _check_coding(lane: Lane, start: int, known: _Known) -> str | None:
    jobs = _jobs([encoder.kind_of(layout, len(chunk)) for layout, chunk in known], known, start)
    values, results = np.concatenate([c for _, c in known]), np.zeros(len(jobs), batches.RESULT)
    _, table, spans = _upload(lane, start, values, jobs, results)
    scratch = range(start + _SCRATCH, start + _MEMORY_BYTES)
    encoder.encode(jobs, table, spans, scratch, start + _OUTPUT, lane.stream)
    sizes = _download(lane, spans, results.nbytes).view(batches.RESULT)
    heads = [layout.head_bytes for layout, _ in known]
    if (sizes <= heads).any() or (sizes > jobs["kind"]["max_stored_bytes"]).any():
        return "an encoded chunk has an impossible size"
    stored = np.split(_download(lane, start + _OUTPUT, int(sizes.sum())), np.cumsum(sizes)[:-1])
    for index, (layout, chunk) in enumerate(known):
        try:
            decoded = _decode_on_cpu(layout, stored[index], index, len(chunk))
        except (_native.Damage, _native.NewerSubset) as error:
            return f"the CPU refuses an encoded chunk ({error.args[-1]})"
        if not np.array_equal(decoded, chunk):
            return "the CPU does not get the input back from an encoded chunk"
    return _check_decoder(lane, start, [*known, known[0]], [*stored, stored[0]], values)


def _decode_on_cpu(layout: ChunkLayout, stored: np.ndarray, index: int, size: int) -> np.ndarray:
    """With no help from stock Blosc2, which takes half a second to import."""
    reader = _native.Reader(layout, _SALT + index, stored, np.zeros(index + 1, np.int64), True)
    out = np.empty(size, np.uint8)
    _native.decode_batch([(reader, index * layout.strip_bytes, out, False)], lambda *_: False)
    return out


def _check_decoder(
    lane: Lane, start: int, known: _Known, stored: list[np.ndarray], values: np.ndarray
) -> str | None:
    """The last chunk is the first once more, which must be refused in that place."""
    kinds = [decoder.kind_of(layout, len(chunk)) for layout, chunk in known]
    jobs, results = _jobs(kinds, known, start + _OUTPUT), np.zeros(len(known), batches.RESULT)
    jobs["stored_bytes"] = sizes = np.array([len(chunk) for chunk in stored])
    jobs["stored"] = start + np.cumsum(sizes) - sizes
    _, table, statuses = _upload(lane, start, np.concatenate(stored), jobs, results)
    scratch = range(start + _SCRATCH, start + _MEMORY_BYTES)
    decoder.decode(jobs, table, statuses, scratch, lane.stream)
    *intact, misplaced = _download(lane, statuses, results.nbytes).view(batches.RESULT)
    if any(intact) or not np.array_equal(_download(lane, start + _OUTPUT, len(values)), values):
        return "the decoder does not get the input back from a good chunk"
    return None if misplaced else "the decoder accepted a wrong checksum"
