"""What the golden files hold. It depends on no random generator, whose output could change."""

import hashlib
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np

from tests.support.trees import Pair

ATTRS = {"units": "µm", "step": 7, "nested": {"list": [1, 2.5, None, True]}}


def noise(count, dtype="u1"):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(b"golden").digest(size), dtype).copy()


def sparse():
    """Rows of three padded blocks."""
    x = np.zeros((3, 70_001), "<u4")
    x[:, 1000:60_000].reshape(3, -1, 1000)[..., :6] = (
        noise(3 * 59 * 6, "<u4").reshape(3, 59, 6) >> 1
    )
    return x.view("<f4")


def mapping():
    record = np.dtype(
        [("id", ">i2"), ("when", "<M8[s]"), ("tag", "<U2"), ("xy", "<f4", (2,))], align=True
    )
    records = np.zeros(5, record)
    records["id"], records["when"], records["tag"] = np.arange(5), np.arange(5), "é"
    return {
        "runs": sparse(),
        "planes": (noise(6000, "<u2") % 40 * 1000 + 7).astype("<u4").reshape(60, 100),
        "bytedelta": np.cumsum(noise(5000) % 9).astype("<i8"),
        "pixels": np.cumsum(noise(4 * 32 * 32 * 3).reshape(4, 32, 32, 3) % 3, axis=2).astype("u1"),
        "general": np.tile(noise(300), 100),
        "group/scalar": np.array(2.5),
        "empty": np.zeros((3, 0), "<i2"),
        "bfloat16": noise(50, ml_dtypes.bfloat16),
        "float8": noise(50, ml_dtypes.float8_e4m3fn),
        "records": records,
    }


def table():
    return (noise(40 * 50) % 16).astype("<f8").reshape(40, 50)


def ragged():
    return {
        "rows": [np.arange(n * 2, dtype="<i4").reshape(n, 2) for n in (3, 0, 2)],
        "bytes": [b"\0\xff", b"", b"abc"],
        "text": ["één", "", "three"],
        "label": np.arange(3, dtype="<i8"),
    }


# Each file of format version 1, and what it holds.
FORMAT_1 = {
    "mapping.h5": mapping,
    "gpu-engine.h5": lambda: {name: mapping()[name] for name in ("runs", "planes", "pixels")},
    "sparse.b2nd": sparse,
    "records.b2nd": lambda: mapping()["records"],
    "scalar.b2nd": lambda: mapping()["group/scalar"],
    **{
        f"{codec}.{kind}": table
        for codec in ("zstd", "lz4", "gzip", "none")
        for kind in ("h5", "b2nd")
    },
    "chunked.h5": table,
    "keep-bits.h5": table,
    "appended.h5": table,
    "appended.b2nd": table,
    "killed-in-commit.h5": table,
    "ragged.h5": ragged,
    "sharded.h5": table,
}


def csr_parts():
    """The values, indices and indptr of `table()` without its values below 12."""
    rows, columns = np.nonzero(table() >= 12)
    return table()[rows, columns], columns, rows.searchsorted(np.arange(41))


def edited():
    """Saved, edited in three commits, and then appended to."""
    x = np.concatenate([table(), table()[:3]])
    x[5], x[:20, 30:] = 1, 2
    created = np.zeros((7, 50), "<f4")
    created[2] = table()[2]
    return {"x": x, "scalar": np.array(3.5), "created": created}


# The files of format version 1 that have sparse matrices or editions.
EDITED = ("edited.h5", "killed-in-edit.h5")
SPARSE = "csr-and-csc.h5"


CHECKPOINT = "format-1-checkpoint/state.h5"


def state():
    weights = table()
    model = OrderedDict(w=weights, tied=weights, turned=weights.T)
    model._metadata = {"": {"version": 1}}
    plain = [None, True, -(7**40), -0.0, float("-inf"), "é\ud800", b"\0\xff", np.float32(0.1)]
    return {"model": model, 0: Pair(np.array(3), Counter([2, 5])), "0": weights[:2], (1, 2): plain}


INDEXED = "format-1-index-2"
# Enough for a heap, with one that skips its first blocks and one that lies outside them.
MANY_ATTRS = ATTRS | {f"n{n}": n for n in range(9)} | {"long": "é" * 1500, "huge": [0.5] * 1000}

OWN_STRUCTURES = "format-1-own-structures/many.h5"


def many():
    """Enough for a heap of two blocks, a tree of two levels, and an index's secondary block."""
    named = {f"a group/a rather long name, {n}": np.array(n, "<i2") for n in range(60)}
    return mapping() | named | {"thin": noise(250, "<i4")}


COPIES = "format-1-copies/repeated-rows.h5"


def wide_rows():
    return (np.arange(3 * 32_771, dtype="<u4") // 1000).reshape(3, -1)


def repeated_rows():
    """Planes of noise and of few symbols, without and with bytedelta, before flat padding."""
    picks = noise(60) % 24
    return {
        "plain": (noise(24 * 100, "<u4") >> 5).reshape(24, 100)[picks],
        "bytedelta": np.cumsum(noise(24 * 300).reshape(24, 300) % 50, axis=1).astype("<u2")[picks],
    }


LABELLED = "format-1-labels"
FIELD_ATTRS = {
    "units": "°C",
    "scale_factor": np.float32(0.1),
    "_FillValue": np.float32("nan"),
    "valid_range": np.array([0, 99], "i2"),
    "affine": np.eye(2),
    "flags": ["wet", "dry"],
}


def labelled():
    """Each array's values, dims and attributes. The file has `FIELD_ATTRS` too."""
    return {
        "field": (table()[:6, :4], ("time", "x"), FIELD_ATTRS),
        "time": (np.arange(6.0), ("time",), {"units": "s"}),
        "names": (list("abcdef"), ("time",), {"note": None}),
    }
