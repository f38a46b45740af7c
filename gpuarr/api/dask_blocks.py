"""Writing Dask arrays into one file, each block as soon as it is computed.

All the arrays are computed together, so whatever they share is computed once.
"""

import bisect
import contextlib
import itertools
import math
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuarr import interrupts
from gpuarr.devices import cuda, intake
from gpuarr.devices.memory import LazyArray, as_one_row, nbytes_of
from gpuarr.engines.spec import ArraySpec
from gpuarr.formats.writing import ChunkSink
from gpuarr.layout.dtypes import check_storable
from gpuarr.layout.grid import CHUNK_BYTES, Box, Grid, Shape, is_volume, trim_to_blocks
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.parts import Write
from gpuarr.pipeline.write import write_all

Take = Callable[[int, Shape, Any], None]  # an array's number, a block's index in it, the block

_BATCH_BYTES = 8 * CHUNK_BYTES  # small blocks wait for others, so that threads can share them


def as_memory(array: Any) -> LazyArray:
    """For planning. Reading it a box at a time would compute some blocks many times."""
    check_storable(array.dtype)

    def read(box: Box, out: np.ndarray) -> None:
        block = _checked(array[box].compute(), out.shape, array.dtype)
        out[...] = (block.get() if cuda.is_cupy_array(block) else block).view(out.dtype)

    return LazyArray(array.shape, array.dtype, read, None, on_workers=False)


def chunks_for(array: Any, default_chunks: Callable[[Shape], Shape]) -> Shape:
    """Chunks that follow the blocks, since others could each need a part of every block."""
    shape, item_bytes = array.shape, array.dtype.itemsize
    block = tuple(max(1, extent) for extent in array.chunksize)
    if is_volume(shape, item_bytes):
        box = default_chunks(shape)
        part = tuple(map(min, box, block))
        # Thin blocks are joined to fill a box, as long as what Dask then holds stays small.
        limit = _BATCH_BYTES * math.prod(part) // math.prod(block)
        joined = Grid(box, part, item_bytes).whole_chunks(limit)
        wanted = tuple(extent - extent % step for extent, step in zip(joined, part, strict=True))
    elif math.prod(block) * item_bytes <= CHUNK_BYTES:
        wanted = Grid(shape, block, item_bytes).whole_chunks(CHUNK_BYTES)
        return trim_to_blocks(shape, wanted, item_bytes)
    else:
        wanted = tuple(map(min, default_chunks(block), block))

    def is_usable(chunks: Shape) -> bool:
        has_fair_size = CHUNK_BYTES // 64 <= math.prod(chunks) * item_bytes <= 8 * CHUNK_BYTES
        sides = zip(chunks[-3:], shape[-3:], strict=True)
        if is_volume(shape, item_bytes) and any(4 * extent >= size for extent, size in sides):
            return False
        return has_fair_size and trim_to_blocks(shape, chunks, item_bytes) == chunks

    # A chunk that spans two blocks makes Dask keep both.
    within_blocks = itertools.product(*map(_dividing, array.chunks, wanted))
    return min(
        filter(is_usable, within_blocks),
        key=lambda chunks: abs(math.log(math.prod(chunks) / math.prod(wanted))),
        default=trim_to_blocks(shape, wanted, item_bytes),
    )


def _dividing(lengths: Shape, wanted: int) -> set[int]:
    """The nearest extents, below and above, that go evenly into the blocks, or join equal ones."""
    common = math.gcd(*lengths[:-1])
    if common % wanted == 0 or (common == max(lengths) and wanted % common == 0):
        return {wanted}
    small = [n for n in range(1, math.isqrt(common) + 1) if common % n == 0]
    divisors = sorted({*small, *(common // n for n in small)})
    at = bisect.bisect(divisors, wanted)
    return set(divisors[at - 1 : at + 1])


def write_blocks(arrays: list[Any], specs: list[ArraySpec], sink: ChunkSink, call: Call) -> None:
    import dask.base

    arrays = list(map(_in_whole_chunks, arrays, specs))
    starts = [[[0, *itertools.accumulate(lengths)] for lengths in a.chunks] for a in arrays]
    batch: list[Write] = []
    batch_bytes = 0

    def take(number: int, index: Shape, block: Any) -> None:
        nonlocal batch_bytes
        spec = specs[number]
        origin = tuple(edges[at] for edges, at in zip(starts[number], index, strict=True))
        shape = tuple(sizes[at] for sizes, at in zip(arrays[number].chunks, index, strict=True))
        memory = intake.readable(_checked(block, shape, spec.dtype))
        if shape:
            batch.append(Write(memory, spec, spec.grid.index_of(origin)))
        else:
            batch.append(Write(as_one_row(memory), spec))
        batch_bytes += nbytes_of(memory)
        if batch_bytes >= _BATCH_BYTES:
            write_all(batch, sink, call)
            batch.clear()
            batch_bytes = 0

    client = getattr(dask.base.get_scheduler(collections=arrays), "__self__", None)
    if intake.is_a(client, "distributed.Client"):
        _compute_on_cluster(arrays, take, client)
    else:
        _compute_here(arrays, take)
    write_all(batch, sink, call)


def _in_whole_chunks(array: Any, spec: ArraySpec) -> Any:
    moved = {}
    for axis, (lengths, extent) in enumerate(zip(array.chunks, spec.chunks, strict=False)):
        if 0 in lengths or any(length % extent for length in lengths[:-1]):
            moved[axis] = max(1, max(lengths) // extent) * extent
    return array.rechunk(moved) if moved else array


def _checked(block: Any, shape: Shape, dtype: np.dtype) -> Any:
    """Dask does not check that a block is what its array claims."""
    intake.check_plain(block)
    if not cuda.is_cupy_array(block):
        block = np.asarray(block)
    if block.shape != shape or not np.can_cast(block.dtype, dtype):
        raise ValueError(
            f"a Dask block is {block.dtype} {block.shape}, but its array claims {dtype} {shape}: "
            "correct dtype= or chunks= in the step that makes it"
        )
    return block.astype(dtype, copy=False)


class _Box(list[tuple[int, Shape, Any]]):
    """Dask keeps each result until the end, so a block comes in something that can be emptied."""


def _box(number: int, tickets: str | None, block: Any, block_id: Shape = ()) -> np.ndarray:
    if tickets is not None:
        from distributed import Queue

        # The limit frees the worker if the client has died.
        with contextlib.closing(Queue(tickets)) as queue, contextlib.suppress(TimeoutError):
            queue.put(0, timeout=60)
    boxes = np.empty((1,) * len(block_id), object)
    boxes[(0,) * len(block_id)] = _Box([(number, block_id, block)])
    return boxes


def _boxed(arrays: list[Any], tickets: str | None = None) -> list[Any]:
    return [
        array.map_blocks(
            partial(_box, number, tickets),
            name=f"gpuarr-save-{uuid.uuid4().hex}",  # or a cache could give back an emptied box
            chunks=tuple((1,) * count for count in array.numblocks),
            meta=np.empty((0,) * array.ndim, object),
        )
        for number, array in enumerate(arrays)
    ]


def _empty(result: Any, take: Take) -> None:
    interrupts.check()
    if isinstance(result, np.ndarray) and result.dtype == object:
        for box in result.flat:
            if isinstance(box, _Box) and box:
                take(*box.pop())


def _compute_here(arrays: list[Any], take: Take) -> None:
    """Dask calls back on this thread, and starts no more tasks until that returns.

    `dask.array.store` would write on Dask's threads, which run on after an error.
    """
    import dask
    from dask.callbacks import Callback

    after_each_task = (None, None, None, lambda key, result, *_: _empty(result, take), None)
    for boxes in dask.compute(*_boxed(arrays), callbacks=[*Callback.active, after_each_task]):
        _empty(boxes, take)  # for a scheduler that makes no such calls


def _compute_on_cluster(arrays: list[Any], take: Take, client: Any) -> None:
    """Each finished block takes a place in a short queue, so the workers cannot run far ahead."""
    import distributed

    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(ValueError):  # unless this is a task, whose thread they may need
            cleanup.enter_context(distributed.worker_client())
        tickets = distributed.Queue(client=client, maxsize=sum(client.nthreads().values()) + 1)
        cleanup.callback(tickets.close)
        cleanup.callback(tickets.get, batch=True)
        futures = distributed.futures_of(client.persist(_boxed(arrays, tickets.name)))
        cleanup.callback(client.cancel, futures)
        finished = distributed.as_completed(futures, loop=client.loop)
        while not finished.is_empty():
            interrupts.check()
            tickets.get(batch=True)
            if not finished.has_ready():
                time.sleep(0.01)
            for future in finished.next_batch(block=False):
                _empty(future.result(), take)
                future.release()
