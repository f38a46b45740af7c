"""The benchmark's GPU suite at a tiny size: its structure and its checks, never its times."""

import json
import sys
import types

import pytest

from bench.cli import main
from gpuarr.codecs.cuda import selftest
from gpuarr.codecs.cuda.decode_batches import DecodeBatch

lazy = pytest.mark.schedule("lazy")


def run_suite(folder, arguments):
    common = ["gpu", "--out", str(folder), "--repeats", "1", "--in-process", "--mib", "0.1"]
    status = main(common + arguments.split())
    return status, json.loads((folder / "gpu.json").read_text())


@lazy
def test_every_part_of_the_verdict_is_there(cupy, tmp_path):
    status, record = run_suite(tmp_path, "--arrays projector counts")
    assert (status, record["failures"]) == (0, [])
    tables = record["tables"]
    assert len(tables["Ceilings"]) == 4
    assert [list(row.values())[3:] for row in tables["Correctness"]] == [["exact"] * 3] * 8
    codecs = [row["codec"] for row in tables["Kernels alone"] if "gpuarr" in row["codec"]]
    assert codecs == ["gpuarr, mostly runs", "gpuarr, mostly planes"]
    assert {"gpuarr", "gpuarr-gpu", "savez"} <= {each["contender"] for each in record["results"]}
    goals = [target["goal"] for target in record["targets"] if target["unit"] == "GB/s"]
    assert goals == [500, 500, 100, 100]


@lazy
def test_nvcomp_gets_rows_beside_the_kernels(cupy, sim, monkeypatch, tmp_path):
    def pack(array):
        return types.SimpleNamespace(array=array, buffer_size=array.nbytes // 2)

    codec = types.SimpleNamespace(encode=pack, decode=lambda packed: packed.array)
    stand_in = types.SimpleNamespace(Codec=lambda algorithm: codec, as_array=lambda array: array)
    monkeypatch.setitem(sys.modules, "nvidia", types.SimpleNamespace(nvcomp=stand_in))
    _, record = run_suite(tmp_path, "--arrays counts --contenders gpuarr")
    rows = [(row["codec"], row["ratio"]) for row in record["tables"]["Kernels alone"]]
    assert rows[1:] == [("nvCOMP LZ4", 2), ("nvCOMP Zstd", 2)]


@lazy
def test_a_wrong_load_is_a_failure_with_no_figures(cupy, monkeypatch, tmp_path):
    selftest.require_working(0)
    submit = DecodeBatch.submit

    def submit_and_spoil(self, kernels, target):
        submit(self, kernels, target)
        cupy.cuda.runtime.memsetAsync(self._orders[0].place.pointer, 255, 4, self._lane.stream.ptr)

    monkeypatch.setattr(DecodeBatch, "submit", submit_and_spoil)
    status, record = run_suite(tmp_path, "--arrays counts")
    assert (status, len(record["failures"]), record["results"]) == (1, 4, [])
    assert "Kernels alone" not in record["tables"]


def test_without_a_gpu_it_says_so_and_stops(tmp_path):
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        main(["gpu", "--out", str(tmp_path), "--device", "cpu"])
    assert not list(tmp_path.iterdir())
