"""The verdict's runner and stages, and a rehearsal of the whole on the simulator."""

import os
import re
import subprocess
import sys
import textwrap
from importlib.util import find_spec

from bench.verdict import pytest_shards, runner, stages
from bench.verdict.measurements import MEASUREMENTS
from bench.verdict.runner import ROOT, Stage
from tests.support.optional import skip_without

PATIENCE = 300  # seconds, for a busy machine


def python(code):
    preamble = f"import os\nfindings = open(os.environ['{runner.FINDINGS}'], 'w', buffering=1)\n"
    return [sys.executable, "-c", preamble + textwrap.dedent(code)]


def run(folder, *planned, **variables):
    report, environment = folder / "report.md", stages.environment(built=False) | variables
    passed = runner.run(planned, environment, report, folder)
    assert not list(folder.glob("scratch-*"))
    return passed, report.read_text()


def outcomes(report):
    return dict(
        re.findall(r"^- ([\w-]+): ([A-Za-z ]+?)(?: \(|,|$)", report.split("## Summary")[1], re.M)
    )


def test_the_limits_add_up_to_less_than_eight_minutes():
    assert sum(stages.plan(name, rehearsal=False).seconds for name in stages.LIMITS) < 8 * 60
    assert MEASUREMENTS.keys() < stages.LIMITS.keys()


def test_a_failure_or_a_crash_loses_no_other_stage(tmp_path):
    read_report = f"print('found so far' in open('{tmp_path}/report.md').read(), file=findings)"
    passed, report = run(
        tmp_path,
        Stage("fails", PATIENCE, [python("print('found so far', file=findings); 1 / 0")]),
        Stage("crashes", PATIENCE, [python("pass"), python("os.kill(os.getpid(), 9)")]),
        Stage("last", PATIENCE, [python(read_report)]),
    )
    assert not passed
    assert outcomes(report) == {"fails": "FAILED", "crashes": "FAILED", "last": "passed"}
    for text in ("ZeroDivisionError", "killed by signal 9", "\nTrue\n"):
        assert text in report


def test_a_stage_out_of_time_keeps_its_findings_and_leaves_no_process(tmp_path, monkeypatch):
    def wait_once_it_hangs(process, seconds):
        monkeypatch.undo()
        hanging.read_text()
        return runner._wait(process, seconds)

    lock, hanging = tmp_path / "lock", tmp_path / "hanging"
    os.mkfifo(hanging)
    monkeypatch.setattr(runner, "_wait", wait_once_it_hangs)
    hang = f"exec 9>{lock}; flock 9; echo half done >${runner.FINDINGS}; "
    hang += f"sleep {PATIENCE} & echo >{hanging}; wait"
    passed, report = run(
        tmp_path, Stage("hangs", 0, [["sh", "-c", hang]]), Stage("last", PATIENCE, [["true"]])
    )
    assert not passed
    assert outcomes(report) == {"hangs": "TIMED OUT", "last": "passed"}
    assert "half done" in report
    # The stage's child shared the lock, and would still hold it.
    assert subprocess.run(["flock", "--wait", "30", lock, "true"]).returncode == 0


def test_a_skip_is_no_failure_and_nothing_follows_a_failed_build(tmp_path):
    assert run(tmp_path, Stage("absent", 1, [], skipped="for want of a tool"))[0]
    build = Stage("build", PATIENCE, [["false"]], vital=True)
    passed, report = run(tmp_path, build, Stage("tests", PATIENCE, [["true"]]))
    assert (passed, outcomes(report)) == (False, {"build": "FAILED", "tests": "skipped"})


def test_shards_run_each_test_once_and_name_the_one_that_crashed(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    (tmp_path / "test_some.py").write_text(
        textwrap.dedent("""
        import os, pytest
        pytestmark = pytest.mark.gpu
        def test_passes(): pass
        def test_fails(): assert 6 * 9 == 42
        def test_crashes(): os._exit(3)
        def test_skips(): pytest.skip("needs a moon")
        def test_after_the_crash(): pass
        """)
    )
    commands = stages.pytest_commands([str(tmp_path)], shards=2)
    passed, report = run(tmp_path, Stage("tests", PATIENCE, commands, pytest_shards.summarise))
    assert not passed
    for text in (
        *("1 passed", "2 failed", "1 unfinished", "1 not reached", "Skipped 1: needs a moon"),
        *("Unfinished: test_some.py::test_crashes", "6 * 9", "no_such_module"),
    ):
        assert text in report


def test_the_sanitizer_runs_the_kernels_tests_where_it_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    assert "compute-sanitizer" in stages.plan("sanitizer", rehearsal=False).skipped
    (tmp_path / "compute-sanitizer").touch(0o755)
    commands = stages.plan("sanitizer", rehearsal=False).commands
    assert {command[1] for command in commands} == {"--tool=memcheck", "--tool=racecheck"}
    assert all({"--real-gpu", *stages.KERNEL_TESTS} < set(command) for command in commands)
    assert all((ROOT / name).exists() for name in stages.KERNEL_TESTS)


def test_the_build_wins_over_the_checkout_in_every_process(tmp_path, monkeypatch):
    (tmp_path / "gpuarr").mkdir()
    (tmp_path / "gpuarr" / "__init__.py").write_text("print('the build')")
    (tmp_path / "sitecustomize.py").write_text("print('its own start-up')")
    monkeypatch.setattr(stages, "SITE", tmp_path)
    command = [sys.executable, "-c", "import gpuarr"]
    printed = subprocess.check_output(command, cwd=ROOT, env=stages.environment(True), text=True)
    assert printed == "its own start-up\nthe build\n"


def test_the_tests_on_several_ranks_have_a_stage_to_themselves():
    skip_without("torch")
    tests, ranks = (stages.plan(name, rehearsal=False).commands[0] for name in ("tests", "ranks"))
    assert "--ignore=tests/dcp" in tests and {"--real-gpu", "tests/dcp"} <= set(ranks)
    assert (ROOT / "tests/dcp/test_ranks.py").exists()


def test_a_model_is_not_waited_for(tmp_path):
    skip_without("huggingface_hub", "safetensors")
    code = """
        from bench import workloads
        from huggingface_hub import constants
        assert constants.HF_HUB_OFFLINE
        try:
            workloads.weights(1)
        except OSError:
            print("refused", file=findings)
    """
    passed, report = run(tmp_path, Stage("model", PATIENCE, [python(code)]), HF_HOME=str(tmp_path))
    assert passed and "refused" in report


def test_a_rehearsal_has_every_part_and_no_times(tmp_path):
    """With the build only where GPUARR_TEST_INSTALL names the wheel, since that takes a while."""
    skip_without("cupy", "pandas")
    builds = "wheel" in os.environ.get("GPUARR_TEST_INSTALL", "").split()
    builds = builds and find_spec("scikit_build_core")
    arguments = f"ARGS=--rehearse --out {tmp_path} {'' if builds else '--no-build'}"
    command = ["make", "-s", "verdict", f"PYTHON={sys.executable}", arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    report = (tmp_path / "rehearsal.md").read_text()
    assert done.returncode == 0, report + done.stderr
    expected = {name: "passed" for name in stages.LIMITS if builds or name != "build"}
    assert outcomes(report) == expected | {"sanitizer": "skipped", "ranks": "skipped"}
    for text in (
        *("not on a GPU", "2 passed", "PCIe", "disk, cold read", 'engine="cpu"', 'engine="gpu"'),
        *("plain calls", "GPU engine ready", "| empty ", "| full ", "nvCOMP", "kvikio", "model"),
        *("baseline ran on the first 1 of 2 rows", "Flushed and cold", "Kernels alone"),
        *("Thread scaling", "by size", "Fortran order", "Loading into out="),
    ):
        assert text in report
    assert not re.search(r"\d ?(s|ms|µs|seconds|[GM]B/s)\b", report + done.stdout + done.stderr)
    for table in re.findall(r"(?:^\|.*\n)+", report, re.M):
        header, _, *rows = (line.split("|")[1:-1] for line in table.splitlines())
        for title, *cells in zip(header, *rows, strict=True):
            if re.search(r" (ms|x)\b|GB/s|measured", title):
                assert {cell.strip() for cell in cells} == {"-"}, title
