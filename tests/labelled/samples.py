"""xarray objects of every kind, and the check that one came back whole."""

import datetime

import numpy as np
import pytest

xr, pd = pytest.importorskip("xarray"), pytest.importorskip("pandas")
cftime = pytest.importorskip("cftime")

UNITS = ("s", "ms", "us", "ns")
KINDS = (
    *("?", "i1", "u2", ">i4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"),
    *(f"{kind}8[{unit}]" for kind in "Mm" for unit in UNITS),
    *("U", "S", "S1", "T", "str", "bytes", "noleap", "360_day", "standard"),
)
WORDS = ("", "a", "Zürich", "東京", " padded ", "🌊\n", "in\0side")
ATTRS = {
    "units": "days since the flood",
    "scale_factor": np.float32(0.1),
    "_FillValue": -1,
    "missing_value": float("nan"),
    "dtype": "bool",
    "_Encoding": "ascii",
    "calendar": 7,
    "coordinates": "nowhere",
    "flag_values": np.int16([1, 2, 4]),
    "one": np.float64([1.5]),
    "zero_d": np.array(3, "u1"),
    "empty": np.zeros((0, 2), "f4"),
    "names": np.array(["a", "é"]),
    "word": np.str_("é"),
    "raw": b"\xff\0",
    "tags": np.array([b"\xfe", b"ok"]),
    "pair": (1, (2.5, "x")),
    "z": 1 - 2j,
    "zs": np.complex64([1j, np.inf]),
    "when": np.datetime64("2020-01-02T03:04:05.000000006"),
    "spans": np.array([5, "NaT"], "m8[h]"),
    "created": datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
    "day": datetime.date(2020, 1, 2),
    "stamp": pd.Timestamp("2020-01-02 03:04:05.000000006"),
    "nested": {"a": [np.int8(1), None, {"b": b"c"}], "big": 2**70},
    "none": None,
    "yes": True,
    "a/b": "slashed",
}


def values(random, kind, shape):
    count = int(np.prod(shape))
    words = [WORDS[at] for at in random.integers(len(WORDS), size=count)]
    if kind in ("U", "T", "str"):
        flat = np.array(words, {"str": object, "U": "U9"}.get(kind, kind))
    elif kind in ("S", "S1", "bytes"):
        flat = np.array([word.encode("utf-16")[:5] + b"\xff" for word in words], object)
        flat = flat if kind == "bytes" else flat.astype("S6" if kind == "S" else kind)
    elif kind in ("noleap", "360_day", "standard"):
        step = int(random.choice([1, 10**6]))
        counts = random.integers(-(10**16), 10**17, count) // step * step
        flat = np.array(cftime.num2date(counts, "microseconds since 1000-01-01", kind), object)
    elif np.dtype(kind).kind in "Mm":
        step = int(random.choice([1, 10**3, 10**9]))
        flat = (random.integers(-(2**62), 2**62, count) // step * step).astype(kind)
        flat[random.random(count) < 0.2] = "NaT"
    elif kind == "?":
        flat = random.random(count) < 0.5
    else:
        flat = np.frombuffer(random.bytes(count * np.dtype(kind).itemsize), kind).copy()
    return flat.reshape(shape)


def some_attrs(random):
    return {name: value for name, value in ATTRS.items() if random.random() < 0.15}


def random_dataset(seed):
    random = np.random.default_rng(seed)
    sizes = {dim: int(random.choice([0, 1, 2, 3, 5, 7])) for dim in ("time", "y z", "é", "data")}

    def variable(dims=None, kinds=KINDS):
        if dims is None:
            dims = random.permutation(list(sizes))[: random.integers(4)].tolist()
        data = values(random, str(random.choice(kinds)), [sizes[dim] for dim in dims])
        return xr.Variable(dims, data, some_attrs(random))

    for_indexes = [kind for kind in KINDS if kind not in ("f2", ">i4")]  # pandas refuses those
    coords = {dim: variable([dim], for_indexes) for dim in sizes if random.random() < 0.6}
    coords |= {name: variable() for name in ("lat", "grid cell") if random.random() < 0.7}
    return xr.Dataset({name: variable() for name in ("u", "m/s", "w")}, coords, some_attrs(random))


def assert_same_attrs(found, expected):
    """By their reprs, which show the types too."""
    assert {n: repr(v) for n, v in found.items()} == {n: repr(v) for n, v in expected.items()}


def assert_whole(found, expected):
    """`identical`, and also the dtypes and the attributes' types, which that overlooks."""
    xr.testing.assert_identical(found, expected)
    assert_same_attrs(found.attrs, expected.attrs)
    if isinstance(expected, xr.DataArray):
        found, expected = (each.to_dataset(name="values") for each in (found, expected))
    for name, variable in expected.variables.items():
        assert found.variables[name].dtype == variable.dtype, name
        assert_same_attrs(found.variables[name].attrs, variable.attrs)


def weather():
    """What a colleague would be handed. The golden files hold it, so it must never change."""
    ramp = np.arange(24).reshape(4, 2, 3)
    times = np.array(["2020-01-01", "2020-01-02T06", "2020-01-03", "2020-01-04"], "M8[ns]")
    return xr.Dataset(
        {
            "t": (("time", "y", "x"), (ramp / 4).astype("f4"), {"range": np.float32([0, 6])}),
            "wet": (("y", "x"), ramp[0] % 2 == 0),
            "seen": ("x", np.array(["2021-03-04T05:06:07.000000008", "NaT", "1999"], "M8[ns]")),
            "lead": ("y", np.array([90, "NaT"], "m8[s]")),
            "owner": ("y", ["Åsa", "Bo"]),
        },
        {
            "time": ("time", times, {"long_name": "Time"}),
            "x": ["Zürich", "Oslo", "東京"],
            "lat": (("y", "x"), ramp[1] + 0.123456789, {"units": "degrees_north"}),
            "height": ((), 2.0, {"units": "m"}),
            "model_day": ("y", [cftime.Datetime360Day(2000, 2, day) for day in (29, 30)]),
        },
        {"title": "Väder", "version": np.int16(3)},
    )


def golden():
    """What the golden files hold, by their names."""
    dataset = weather()
    array = dataset["t"].stack(cell=("y", "x")).assign_attrs(raw=b"\xff", when=ATTRS["when"])
    flags = xr.Dataset({"flags": ("time", [b"\xff", b"ok", b"", b"a"])}, {"time": dataset["time"]})
    flags["time"].encoding = {"units": "days since 1850-01-01", "calendar": "standard"}
    return {"dataset.h5": dataset, "dataarray.h5": array, "bytes.h5": flags}
