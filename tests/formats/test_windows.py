"""A box of a stored array reads as that part of it, on the host and on a GPU."""

import contextlib

import numpy as np
import pytest

import gpuarr
from gpuarr.devices import intake
from gpuarr.formats.windows import box_of
from gpuarr.kinds.opening import open_stored
from gpuarr.pipeline.call import Call, Settings
from gpuarr.pipeline.read import CpuReader
from gpuarr.reading.outputs import fill_all
from gpuarr.reading.results import Results
from tests.support.samples import assert_same

X = np.random.default_rng(0).standard_normal((60, 40), np.float32)
BOX = np.s_[13:47, 5:33]


@pytest.fixture(params=["one file", "shards"])
def window(request, tmp_path):
    path = str(tmp_path / "x.h5")
    if request.param == "shards":
        gpuarr.dask.save(pytest.importorskip("dask.array").from_array(X, (30, 20)), path, chunks=8)
    else:
        gpuarr.save(X, path, chunks=8)
    with contextlib.closing(open_stored(path, True)) as file:
        yield box_of(file.get("data"), BOX)


def test_on_the_host(window):
    rows = np.array([0, 3, 33])
    assert_same(window.read_new((rows, range(1, 28, 3))), X[BOX][rows, 1::3])


def test_the_gpu_engine_decodes_it(window, cupy, monkeypatch):
    def no_jobs(self, reads):
        assert not reads
        return iter(())

    monkeypatch.setattr(CpuReader, "jobs", no_jobs)
    out = cupy.zeros(window.shape, X.dtype)
    with Call(Settings("gpu")) as call:
        fill_all([(window, intake.writable(out))], Results(call))
    assert_same(out, X[BOX])
