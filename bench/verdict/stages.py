"""What the verdict runs, for how long, and in what environment."""

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from bench.verdict import pytest_shards
from bench.verdict.runner import ROOT, Stage

WORK = ROOT / "build" / "verdict"
SITE = WORK / "site"

# Seconds, in running order. The pace of the last is the least known, so it gets what is left over.
LIMITS = {
    "build": 45,
    "compile": 30,
    "tests": 100,
    "ceilings": 10,
    "projector": 30,
    "dense": 30,
    "first-call": 30,
    "peers": 35,
    "model": 40,
    "kernels": 15,
    "threads": 20,
    "sizes": 15,
    "orders": 15,
    "sanitizer": 35,
    "ranks": 25,
}
MOST_SHARDS = 8
KERNEL_TESTS = [
    f"tests/engines/cuda/test_{name}.py"
    for name in ("reorder", "encoder", "encoder_common", "decoder", "tables")
]
RANK_TESTS = "tests/dcp"  # Each starts CUDA in several new processes, some of them many times.
# Each tool, and the tests that it gets. Looking for races is much slower than checking accesses.
SANITIZERS = {"memcheck": "", "racecheck": "edge_case or scans or tables"}
REHEARSED_TESTS = ["tests/engines/cuda/test_encoder_common.py", "-k", "scans or 4097"]


def plan(name: str, rehearsal: bool) -> Stage:
    seconds = LIMITS[name] * (10 if rehearsal else 1)  # The simulator compiles twice, on few cores.
    shards = 2 if rehearsal else max(1, min(MOST_SHARDS, len(os.sched_getaffinity(0)) // 2))
    measure = [sys.executable, "-m", "bench.verdict.measure", *["--rehearse"] * rehearsal, name]
    if name == "build":
        command = [sys.executable, "-m", "bench.verdict.build", str(WORK / "cmake"), str(SITE)]
        return Stage(name, seconds, [command], vital=True)
    if name == "compile":
        sources = sorted((ROOT / "csrc" / "cuda").glob("*.cu"))
        return Stage(name, seconds, [[*measure, source.name] for source in sources])
    if name == "tests":
        tests = REHEARSED_TESTS if rehearsal else ["--real-gpu", f"--ignore={RANK_TESTS}"]
        return Stage(name, seconds, pytest_commands(tests, shards), pytest_shards.summarise)
    if name == "ranks" and (rehearsal or not find_spec("torch")):
        return Stage(name, seconds, [], skipped="since it needs PyTorch and a GPU")
    if name == "ranks":
        commands = pytest_commands(["--real-gpu", RANK_TESTS], shards)
        return Stage(name, seconds, commands, pytest_shards.summarise)
    if name == "sanitizer" and rehearsal:
        return Stage(name, seconds, [], skipped="since compute-sanitizer needs a GPU")
    if name == "sanitizer":
        return _sanitizer(seconds, max(1, shards // len(SANITIZERS)))
    return Stage(name, seconds, [measure])


def pytest_commands(arguments: Sequence[str], shards: int) -> list[list[str]]:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-qq", "--tb=short", "--no-summary"]
    command += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    command += ["-p", pytest_shards.__name__, *arguments]
    return [[*command, f"--shard={number}/{shards}"] for number in range(shards)]


def _sanitizer(seconds: float, shards: int) -> Stage:
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"))
    path = os.pathsep.join([*os.get_exec_path(), str(toolkit / "bin")])
    if not (program := shutil.which("compute-sanitizer", path=path)):
        return Stage("sanitizer", seconds, [], skipped="for want of compute-sanitizer")
    options = ["--error-exitcode=1", "--report-api-errors=no"]  # CuPy expects some calls to fail.
    options += ["--print-limit=3", "--show-backtrace=device"]
    commands = []
    for tool, selected in SANITIZERS.items():
        tests = ["--real-gpu", "--no-memory-pool", *KERNEL_TESTS, "-k", selected]
        for command in pytest_commands(tests, shards):
            commands.append([program, f"--tool={tool}", *options, *command])
    return Stage("sanitizer", seconds, commands, pytest_shards.summarise)


def environment(built: bool) -> dict[str, str]:
    """For every stage. With `built`, gpuarr is imported from the build stage's output alone."""
    variables = {
        "HF_HUB_OFFLINE": "1",  # A model that is not cached then skips its tests at once.
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05",  # For each shard. JAX's default is 0.75.
        "CUPY_CACHE_DIR": str(WORK / "cupy"),
        "PYTHONPYCACHEPREFIX": str(WORK / "bytecode"),  # Not into the environment's own folders.
        "PYTHONDONTWRITEBYTECODE": "",  # Or, with that prefix, every process would compile it all.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONHASHSEED": "0",  # Every shard must collect the tests in the same order.
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if built:
        folders = [Path(__file__).parent / "startup", SITE, os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
        variables["GPUARR_VERDICT_SITE"] = str(SITE)
    return {**os.environ, **variables}
