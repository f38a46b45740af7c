"""Seeded bytes that reach every form of stream, and layouts to put them in."""

import numpy as np

from gpuarr import _native


def _deep_tree(rng, size):
    """Fibonacci counts make the deepest Huffman tree that there is."""
    counts = [1, 1]
    while sum(counts) < size:
        counts.append(counts[-1] + counts[-2])
    symbols = np.repeat(rng.permutation(256)[: len(counts)], counts)
    return rng.permutation(symbols[:size])


def _runs(rng, size):
    longest = int(rng.choice([9, 12, 70, 600, 200_000]))
    lengths = rng.integers(1, longest, size * 3 // longest + 2)
    return np.resize(np.repeat(rng.integers(0, rng.choice([2, 256]), len(lengths)), lengths), size)


def _sparse(rng, size):
    cluster = int(rng.choice([1, 4, 33, 700]))
    keep = np.repeat(rng.random(size // cluster + 1) < rng.choice([1e-4, 0.02, 0.5]), cluster)
    return rng.integers(0, 256, size) * keep[:size]


def _rare_outliers(rng, size):
    """Symbols that a sample misses."""
    data = rng.integers(100, 104, size)
    data[rng.integers(0, size, 3)] = rng.integers(0, 256, 3)
    return data


def _repeated_rows(rng, size):
    """48 bytes are whole elements of every size. Rows may be near the shortest copy, or overlap."""
    width = 48 * int(rng.choice([1, 2, 5, 25, 700])) + int(rng.choice([0, 0, 0, 1]))
    rows, name = int(rng.choice([1, 2, 9, 200])), rng.choice(["noise", "floats", "ramp", "sparse"])
    rows = min(rows, size // width + 1)
    table = make_bytes(name, rng, rows * width).reshape(rows, width)
    return table[rng.integers(0, rows, size // width + 1)].ravel()[:size]


def _patchwork(rng, size):
    makers = [make for make in CONTENTS.values() if make is not _patchwork]
    return np.concatenate([rng.choice(makers)(rng, size // 5 + 1) for _ in range(5)])[:size]


def _typed(make):
    return lambda rng, size: make(rng, size // 2 + 1).view(np.uint8)[:size]


CONTENTS = {
    "zeros": lambda rng, size: np.zeros(size),
    "one symbol": lambda rng, size: np.full(size, rng.integers(1, 256)),
    "two symbols": lambda rng, size: rng.choice(rng.permutation(256)[:2], size),
    "even alphabet": lambda rng, size: rng.integers(0, rng.choice([3, 17, 128, 130, 192]), size),
    "all symbols": lambda rng, size: rng.geometric(0.03, size) % 256,
    "noise": lambda rng, size: rng.integers(0, 256, size),
    "deep tree": _deep_tree,
    "rare outliers": _rare_outliers,
    "runs": _runs,
    "most runs": lambda rng, size: np.arange(size) // 8 % 251,
    "sparse": _sparse,
    "floats": _typed(lambda rng, count: rng.standard_normal(count, np.float32)),
    "ramp": _typed(lambda rng, count: np.cumsum(rng.integers(0, 9, count))),
    "repeated rows": _repeated_rows,
    "patchwork": _patchwork,
}


def make_bytes(name, rng, size):
    return np.ascontiguousarray(CONTENTS[name](rng, size), np.uint8)


def make_layout(rng):
    item = int(rng.choice([1, 1, 2, 3, 4, 4, 6, 8, 16]))
    pixel = int(rng.choice([1, 3, 4])) if item == 1 else item
    most = (128 << 10) // pixel
    block = pixel * int(rng.choice([1, 7, 33, 65, 1000, 4099, rng.integers(1, most), most]))
    strip = block * int(rng.integers(1, 4))
    strip -= pixel * int(rng.choice([0, rng.integers(block // pixel)]))
    return _native.ChunkLayout(item, pixel, block, strip, int(rng.integers(1, 3)))


def codings(layout, data):
    recipe = _native.Recipe
    return [
        _native.choose(layout, data).coding,
        _native.Coding(recipe.raw, layout.type_bytes, False),
        _native.Coding(recipe.runs, layout.type_bytes, False),
        _native.Coding(recipe.planes, layout.pixel_bytes, False),
        _native.Coding(recipe.planes, layout.pixel_bytes, True),
        _native.Coding(recipe.general, layout.pixel_bytes, False),
        _native.Coding(recipe.general, layout.pixel_bytes, True),
    ]
