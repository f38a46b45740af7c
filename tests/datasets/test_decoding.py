"""A Loader reads on one thread, in the file's order, and decodes on several."""

import errno
import os
import threading
from itertools import chain

import h5py
import numpy as np
import pytest

import gpuarr
from gpuarr import _native
from gpuarr.datasets import columns, decoding


@pytest.fixture(autouse=True)
def a_piece_for_each_chunk(monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 1)


@pytest.mark.parametrize("name", ["x.h5", "x.b2nd"])
@pytest.mark.parametrize("chunks", [10, (20, 50)], ids=["rows", "boxes"])
def test_chunks_are_read_in_order_by_one_thread_and_decoded_at_once(
    tmp_path, monkeypatch, name, chunks
):
    x = np.arange(8000).reshape(80, 100)
    gpuarr.save(x, tmp_path / name, chunks=chunks)
    cache_chunk, decode_batch = decoding.cache_chunk, _native.decode_batch
    cached, together = [], threading.Barrier(2, timeout=20)

    def noted(array, chunk):
        cached.append((threading.current_thread(), chunk))
        cache_chunk(array, chunk)

    def in_pairs(*arguments):
        together.wait()
        decode_batch(*arguments)

    monkeypatch.setattr(decoding, "cache_chunk", noted)
    monkeypatch.setattr(_native, "decode_batch", in_pairs)
    (batch,) = gpuarr.Loader(tmp_path / name, shuffle=False, threads=2)
    assert np.array_equal(batch["data"], x)
    assert cached == [(cached[0][0], chunk) for chunk in range(8)]


@pytest.mark.parametrize("codec", ["auto", "gzip"])
@pytest.mark.parametrize("step", [1, 2, 17])
def test_ragged_rows_are_whole_across_chunks(tmp_path, monkeypatch, codec, step):
    monkeypatch.setattr(columns, "ROWS_AT_ONCE", 32)
    rng = np.random.default_rng(step)
    rows = [rng.integers(1, 99, n) for n in rng.choice([0, 0, 1, 7, 8, 16, 45], 150)]
    with gpuarr.Writer(tmp_path / "r.h5", codec=codec, chunks={"x": 8}) as writer:
        writer.append({"x": rows})
    view = gpuarr.Dataset(tmp_path / "r.h5").subset(slice(None, None, step))
    (batch,) = gpuarr.Loader(view, shuffle=False)
    found = [row[:n].tolist() for row, n in zip(batch["x"], batch["x_lengths"], strict=True)]
    assert found == [row.tolist() for row in rows[::step]] == [s["x"].tolist() for s in view]


@pytest.mark.parametrize("most_sent", [None, 1000, OSError])
def test_caching_covers_each_chunk_whatever_sendfile_does(tmp_path, monkeypatch, most_sent):
    x = np.random.default_rng(0).integers(0, 256, (2, 600_000), np.uint8)
    gpuarr.save(x, tmp_path / "x.h5", chunks=1)
    loader, covered = gpuarr.Loader(tmp_path / "x.h5", shuffle=False), []
    with h5py.File(tmp_path / "x.h5") as file:
        chunks = [file["data"].id.get_chunk_info(number) for number in range(2)]
    preadv = os.preadv

    def send(sink, source, offset, size):
        if most_sent is OSError:
            raise OSError(errno.EINVAL, "not on this file system")
        covered.append(range(offset, offset + min(size, most_sent or size)))
        return len(covered[-1])

    def read(source, buffers, offset):
        covered.append(range(offset, offset + preadv(source, buffers, offset)))
        return len(covered[-1])

    monkeypatch.setattr(os, "sendfile", send)
    monkeypatch.setattr(os, "preadv", read)
    assert np.array_equal(next(iter(loader))["data"], x)
    stored = [range(chunk.byte_offset, chunk.byte_offset + chunk.size) for chunk in chunks]
    assert list(chain(*covered)) == list(chain(*stored))


@pytest.mark.parametrize(("start", "length"), [(-1, 1), (0, -1), (0, 4), (4, 2), (2**62, 1)])
def test_padding_refuses_a_row_outside_its_source_or_batch(start, length):
    spans = np.array([start]), np.array([length])
    with pytest.raises(IndexError, match="outside"):
        _native.pad_rows(np.zeros(5, "i4"), *spans, 4, 0, np.zeros(3, "i4"))
