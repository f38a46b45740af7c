"""The benchmark, at a tiny size, with a stand-in for the model and the tests' own ranks."""

import pytest

from bench import state_dicts
from bench.suites import distributed
from tests.support.bench_runner import run_suite

torch = pytest.importorskip("torch")
pytest.importorskip("huggingface_hub")
pytest.importorskip("safetensors")


def test_it_judges_time_size_and_memory_for_both_states(ranks, tmp_path, monkeypatch):
    def spawn(_, arguments, count):
        ranks(count, distributed.take_trials, *arguments)

    monkeypatch.setattr(state_dicts, "model", lambda name: {"w": torch.randn(9, 7).bfloat16()})
    monkeypatch.setattr("torch.multiprocessing.spawn", spawn)
    record = run_suite(tmp_path, "distributed", "--mib 0.3")
    assert [target["goal"] for target in record["targets"]] == 2 * [1, 1, 1, 256]
