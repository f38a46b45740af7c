"""The `volumes` suite compares the two layouts that it names."""

from bench.suites import volumes
from gpuarr.layout import grid
from tests.support.bench_runner import linux_only, run_suite


@linux_only
def test_only_whole_rows_read_the_whole_file_for_a_plane(tmp_path, monkeypatch):
    monkeypatch.setattr(volumes, "SIDE", 96)
    monkeypatch.setattr(volumes, "VOLUMES", {"field": volumes.field})
    monkeypatch.setattr(grid, "VOLUME_BYTES", 1)
    record = run_suite(tmp_path, "volumes", "--mib 3")
    boxes, rows = record["tables"]["The middle plane along each axis"]
    assert boxes["axis 2 % of file"] < 25 and rows["axis 2 % of file"] > 90
    assert len(record["results"]) == len(record["targets"]) == 4
