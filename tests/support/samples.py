"""Seeded arrays of every kind, and the checks that the tests share."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np

from gpuarr.formats.hdf5.superblock import declared_size
from gpuarr.kinds.opening import open_stored

SUFFIXES = (".h5", ".b2nd")
CODECS = ("auto", "zstd", "lz4", "gzip", "none")
CONTENTS = ("noise", "zeros", "sparse", "constant", "few values", "ramp", "repeats")

GPU_DTYPES = [np.dtype(code) for code in "?bBhHiIlLefdFD"]
EXTENSION_DTYPES = [
    np.dtype(getattr(ml_dtypes, name))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4")
]
RECORD_DTYPES = [
    np.dtype([("a", "u1"), ("b", "<f8"), ("c", "S3")]),
    np.dtype([("a", "u1"), ("b", ">i4")], align=True),
    np.dtype([("at", "f4", (3,)), ("inner", [("when", "M8[s]"), ("who", "U2")])]),
    np.dtype([(("a title", "ñ"), "i2"), ("half", ml_dtypes.bfloat16)]),
    np.dtype({"names": ["x", "y"], "formats": ["u4", "u2"], "offsets": [4, 0], "itemsize": 11}),
    np.dtype({"names": ["word", "low"], "formats": ["u4", "u1"], "offsets": [0, 0]}),
    np.dtype([(name, "f4") for name in np.array(["x", "y"])]),  # names that are NumPy strings
]
DTYPES = [
    *GPU_DTYPES,
    *EXTENSION_DTYPES,
    *RECORD_DTYPES,
    *map(np.dtype, (">i2", ">f8", ">c8", "g", "M8[ns]", ">M8[D]", "m8[3ms]")),
    *map(np.dtype, ("S1", "S5", "U3", ">U2", "V3", "V17", "S300")),
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def filled(shape, dtype="f4", content="noise", seed=0):
    """Made from bytes, so every bit pattern turns up, in a record's padding too."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    count, item = int(np.prod(shape)), dtype.itemsize
    data = rng.integers(0, 256, (count, item), np.uint8)
    if content == "zeros":
        data[:] = 0
    elif content == "sparse":
        data[np.repeat(rng.random(count // 8 + 1) > 0.05, 8)[:count]] = 0
    elif content == "constant":
        data[:] = data[:1]
    elif content == "few values":
        data = data % 11 + (np.arange(item) * 37 + 1).astype(np.uint8)
    elif content == "ramp":
        ramp = np.cumsum(rng.integers(0, 3, count)).astype("<u8").view(np.uint8).reshape(-1, 8)
        data[:, :8] = ramp[:, :item]
    elif content == "repeats":
        data = data[np.arange(count) % 101]
    else:
        assert content == "noise"
    return data.reshape(-1).view(dtype).reshape(shape)


def random_shape(rng, most_items, ranks=(0, 1, 1, 2, 2, 2, 3, 3, 4, 5, 8, 16)):
    shape = [1] * pick(rng, ranks)
    for axis in rng.permutation(len(shape)):
        room = most_items / math.prod(shape)
        shape[axis] = int(room ** rng.uniform(0.7 if len(shape) < 2 else 0.1, 1.0))
    if shape and rng.random() < 0.04:
        shape[rng.integers(len(shape))] = 0
    return tuple(shape)


def random_chunks(rng, shape):
    """None, rows, or a shape; never so small that an array has thousands of chunks."""
    kind = rng.integers(4)
    if not shape or kind < 2:
        return None
    if kind == 2:
        return int(rng.integers(shape[0] // 8 + 1, shape[0] + 3))
    cut = rng.permutation(len(shape))[:3]
    return tuple(
        int(rng.integers(size // 4 + 1, size + 2)) if axis in cut else None
        for axis, size in enumerate(shape)
    )


def random_layout(rng, shape):
    """The shape of a base array, and a function that views one, of any library, as `shape`."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    varied = rng.permutation(len(shape))[: rng.integers(4)]
    base, key = [], []
    for axis in order:
        step = pick(rng, (1, -1, 2, -3)) if axis in varied else 1
        margin = int(rng.integers(2)) if axis in varied else 0
        base.append(shape[axis] * abs(step) + margin)
        key.append(slice(margin, None, step) if step > 0 else slice(-1 - margin, None, step))
    axes = np.argsort(order).tolist()
    return tuple(base), lambda array: array[(*key, ...)].transpose(axes)


def random_array(rng, dtypes=DTYPES, most_bytes=20_000, **shape_options):
    dtype = pick(rng, dtypes)
    shape = random_shape(rng, max(4, most_bytes // dtype.itemsize), **shape_options)
    base, view = random_layout(rng, shape)
    array = view(filled(base, dtype, pick(rng, CONTENTS), rng))
    if array.size and shape and rng.random() < 0.1:
        array = np.broadcast_to(array[:1], shape)
    return array


def random_key(rng, shape):
    """Any kind of NumPy index. Now and then NumPy refuses it."""
    count, items, axis = int(rng.integers(0, 6)), [], 0
    while axis < len(shape) and rng.random() < 0.85:
        size, kind = shape[axis], rng.random()
        axis += 1
        if kind < 0.5 or not size:
            ends = [pick(rng, (None, int(rng.integers(-size - 2, size + 3)))) for _ in "ab"]
            items.append(slice(*ends, pick(rng, (None, None, 1, -1, 2, -3, 7, 50, -(2**63)))))
        elif kind < 0.65:
            items.append(pick(rng, (int, np.int32))(rng.integers(-size, size + (kind < 0.51))))
        elif kind < 0.72:
            items.append(rng.integers(-size, size, count).tolist())
        elif kind < 0.75:
            items.append(rng.integers(0, size, (2, 1)).astype(np.uint64))
        elif kind < 0.8:
            items.append(np.unique(rng.integers(0, size, size)))
        elif kind < 0.88:
            items.append(rng.random(size) < rng.random())
        elif kind < 0.9:
            items.append(rng.random(shape[axis - 1 : axis + 1]) < 0.3)
            axis += 1
        else:
            items.append(pick(rng, (None, None, True, np.False_)))
            axis -= 1
    if rng.random() < 0.25:
        items.insert(rng.integers(len(items) + 1), ...)
    return items[0] if len(items) == 1 else tuple(items)


def bits(array):
    return array.view(f"V{array.dtype.itemsize}")


def assert_same(actual, expected, note=""):
    """The same shape, dtype and bytes."""
    __tracebackhide__ = True
    if isinstance(expected, dict):
        assert list(actual) == list(expected), note
        for name in expected:
            assert_same(actual[name], expected[name], f"{note} {name}")
        return
    actual = actual.get() if hasattr(actual, "__cuda_array_interface__") else actual
    assert isinstance(actual, np.ndarray), note
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    same_bytes = bits(actual).tobytes() == bits(expected).tobytes()
    assert same_bytes, note


def stored(path, name="data"):
    """The inside view of an array: its `spec`, its `details()`, and where its chunks lie."""
    return open_stored(str(path), True).get(name)


def manifest_of(path):
    content = Path(path).read_bytes()
    text = content[content.rindex(b'{"crc32c"') :].decode("latin-1")
    return json.JSONDecoder().raw_decode(text)[0]["manifest"]


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)


def block_spans(path, chunk, name="data"):
    """The range of file offsets of each block of a Blosc2 chunk."""
    array = stored(path, name)
    address, blocks = int(array.addresses[chunk]), array.spec.layout.blocks
    starts = np.fromfile(path, "<i4", blocks, offset=address + 32).tolist()
    ends = [*starts[1:], array.head(chunk).stored_bytes]
    return [range(address + a, address + b) for a, b in zip(starts, ends, strict=True)]


def _threads_and_descriptors():
    """A descriptor comes with its file, since its number is used again once it is closed."""
    descriptors = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # closed since, as the listing's own is
            status = os.fstat(number)
            descriptors.add((number, status.st_dev, status.st_ino))
    return set(threading.enumerate()), descriptors


_earlier_threads, _earlier_descriptors = set(), set()


def ignore_existing_resources():
    """Called before each test. What earlier tests have left may end or close at any moment."""
    global _earlier_threads, _earlier_descriptors
    _earlier_threads, _earlier_descriptors = _threads_and_descriptors()


def resources():
    """The threads that this test has started, and how many descriptors it has opened."""
    threads, descriptors = _threads_and_descriptors()
    if opened := descriptors - _earlier_descriptors:
        time.sleep(0.02)  # a thread that an earlier test left may open one for a moment
        opened &= _threads_and_descriptors()[1]
    return threads - _earlier_threads, len(opened)


def own_threads():
    """This test's, without those for remote requests, which last as long as the process."""
    ours = (thread for thread in resources()[0] if thread.name.startswith("gpuarr"))
    return [thread for thread in ours if thread.name != "gpuarr-requests"]


def copies_in_flight(sim):
    phases = [entry.phase for entry in sim.log if entry.kind in ("h2d", "d2h")]
    return phases.count("enqueued") - phases.count("executed")


def drop_index(path):
    """Leave an HDF5 file as a Writer or another program would. Returns its size."""
    if str(path).endswith(".h5"):
        os.truncate(path, declared_size(Path(path).read_bytes()))
    return os.path.getsize(path)


def run_python(source, *arguments, returncode=0):
    """Run a script in a fresh interpreter, and return what it prints."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == returncode, done.stdout + done.stderr
    return done.stdout


def start_child(action):
    """Fork. The child's exit code is 0 if `action` returns, and it cannot hang for long."""
    with warnings.catch_warnings(action="ignore"):  # about other libraries' threads
        child = os.fork()
    if child:
        return child
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
