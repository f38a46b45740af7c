"""Builds the simulator's C++ on demand, into a cache keyed by content."""

import fcntl
import functools
import hashlib
import os
import platform
import shlex
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[1] / "build" / "cudasim"
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden")


class BuildError(RuntimeError):
    """The host compiler is missing or refused a source."""


def run_tool(*command):
    """Return a build tool's output. It runs without the sanitizers that this process preloads."""
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise BuildError(
            f"The CUDA simulator needs {command[0]}. Install a C++ compiler, or set CXX."
        ) from None
    if done.returncode:
        raise BuildError(f"{shlex.join(map(str, command))} failed:\n{done.stderr[:6000]}")
    return done.stdout


@functools.cache
def _toolchain_and_sources():
    files = sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")])
    contents = [platform.machine(), run_tool(*COMPILER, "--version"), *map(Path.read_text, files)]
    return hashlib.sha256(repr(contents).encode()).hexdigest()


def shared_library(stem, source, flags):
    """Return the path of `source` built with `flags`. Many processes may ask at once."""
    key = hashlib.sha256(repr((_toolchain_and_sources(), source, flags)).encode()).hexdigest()
    library = CACHE / f"{stem}-{key[:20]}.so"
    if library.exists():
        return library
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # The source stays, because compiler and sanitizer reports quote its line numbers.
            source_file, partial = library.with_suffix(".cpp"), library.with_suffix(".partial")
            source_file.write_text(source)
            run_tool(*COMPILER, *COMMON_FLAGS, source_file, *flags, "-o", partial)
            partial.replace(library)
    return library


@functools.cache
def cuda_library():
    """Return the path of the stand-in CUDA library."""
    # One translation unit, so that the standard headers are parsed once.
    parts = sorted((SOURCES / "library").glob("*.cpp"))
    source = "".join(f'#include "{part}"\n' for part in parts)
    flags = ["-O2", "-g1", "-Wall", "-Wextra", "-fcf-protection=none", "-pthread"]
    if os.environ.get("CUDASIM_UCONTEXT") == "1":
        flags.append("-DCUDASIM_UCONTEXT")
    return shared_library("cudasim", source, [*flags, "-Wl,-Bsymbolic-functions", "-ldl"])


def sanitizer_environment():
    """Return the environment for a sub-process whose kernels run under ASan and UBSan."""
    from cuda import pathfinder

    # Python does not link the C++ runtime, and ASan must find it at start-up.
    runtimes = [
        run_tool(*COMPILER, f"-print-file-name={name}").strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, runtimes)):
        raise BuildError(f"{COMPILER[0]} has no libasan.so. Set CXX to a GCC that has it.")
    # Under ASan, dlopen ignores its caller's run path, where NVRTC would find its builtins.
    nvrtc_folder = os.path.dirname(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    search_path = filter(None, (nvrtc_folder, os.environ.get("LD_LIBRARY_PATH")))
    return {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(search_path),
        "CUDASIM_SANITIZE": "1",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def sanitizing():
    """Tell whether this process was started with `sanitizer_environment()`."""
    return os.environ.get("CUDASIM_SANITIZE") == "1"
