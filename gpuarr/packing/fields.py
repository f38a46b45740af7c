"""A sample as named fields, and the layout that all samples of a pack must share."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarr.changing.casting import cast_exactly
from gpuarr.devices import cuda, intake
from gpuarr.devices.host import HostArray
from gpuarr.formats.manifest import LONE_NAME, MAX_NAME_BYTES, check_array_names
from gpuarr.layout import dtypes
from gpuarr.layout.grid import Shape

LABELS, NAMES = "labels", "names"

Value = np.ndarray | bytes | str
Fields = dict[str, Value]
Ragged = bool | frozenset[str] | None


class _Numbers(np.ndarray):
    """Made from Python's numbers, so its dtype is a guess that may give way to another."""


def to_fields(sample: Any, encode_label: Callable[[Any], Any] | None = None) -> Fields:
    """Copies the arrays, since a source may reuse its buffers."""
    if isinstance(sample, tuple) and hasattr(sample, "_fields"):
        sample = dict(zip(sample._fields, sample, strict=True))
    elif isinstance(sample, tuple):
        if len(sample) not in (1, 2):
            raise ValueError(
                f"it is a tuple of {len(sample)}, but only (data, label) has known names: "
                "give a dict that names the parts"
            )
        sample = dict(zip((LONE_NAME, LABELS), sample, strict=False))
    if encode_label and isinstance(sample, Mapping) and LABELS in sample:
        sample = {**sample, LABELS: encode_label(sample[LABELS])}
    fields: Fields = {}
    _flatten(sample if isinstance(sample, Mapping) else {LONE_NAME: sample}, "", fields)
    if not fields:
        raise ValueError("it holds no arrays")
    return fields


def _flatten(mapping: Mapping[Any, Any], prefix: str, fields: Fields) -> None:
    if type(mapping) is not dict:
        _refuse_labels(mapping)
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if len(name) > MAX_NAME_BYTES:  # now, since each part inside it would repeat the name
            check_array_names([name])
        if isinstance(value, Mapping):
            _flatten(value, f"{name}/", fields)
        elif name in fields:
            raise ValueError(f"two of its parts are both named {name!r}")
        else:
            fields[name] = to_value(name, value)


def to_value(name: str, value: Any) -> Value:
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value.copy()
    _refuse_labels(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU" and not value.ndim:
        value = value.item()
    if isinstance(value, str):
        value.encode()  # refuses lone surrogates here, where the sample can be named
        return str(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if intake.is_a(value, "torch.Tensor"):
        intake.check_plain(value)
        value = value.cpu()
    elif cuda.is_cupy_array(value):
        value = value.get()
    elif isinstance(value, list | tuple) and value and hasattr(value[0], "dtype"):
        return _stack(name, [to_value(name, part) for part in value])
    try:
        memory = intake.readable(value)
    except TypeError as error:
        if hasattr(value, "shape"):
            raise TypeError(f"{name!r}: {error}") from None
        if name == LABELS and isinstance(value, list | tuple | set):
            raise TypeError(
                f"its labels {value!r:.40} are not numbers: for a list of names, pass classes="
            ) from None
        raise TypeError(
            f"{name!r} is {value!r:.40}, which is not an array, numbers, bytes or a string: "
            "convert it, or leave it out with a key"
        ) from None
    array = memory.bits.copy().view(memory.dtype) if isinstance(memory, HostArray) else value
    array = np.asarray(array)
    is_python = type(value) in (bool, int, float, complex, list, tuple, range)
    return array.view(_Numbers) if is_python else array


def _refuse_labels(value: Any) -> None:
    if message := intake.lost_labels(value):
        raise ValueError(message)


def _stack(name: str, parts: list[Value]) -> np.ndarray:
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) < len(parts) or len({(part.shape, part.dtype) for part in arrays}) > 1:
        raise ValueError(f"{name!r} is a list of unlike parts: name them in a dict, or pick by key")
    return np.stack(arrays)


def size_of(fields: Fields) -> int:
    return sum([v.nbytes if isinstance(v, np.ndarray) else len(v) for v in fields.values()])


@dataclass(frozen=True)
class Column:
    """What one field is in every sample. For a ragged one, `shape` leaves out the first axis."""

    kind: str  # "dense", "ragged", "bytes" or "str"
    dtype: np.dtype | None = None
    shape: Shape = ()

    def conform(self, name: str, value: Value) -> Value:
        if self.dtype is None:
            if _kind(value) == self.kind:
                return value
        elif isinstance(value, np.ndarray):
            ragged = self.kind == "ragged"
            if isinstance(value, _Numbers):
                value = np.asarray(value)
                with contextlib.suppress(TypeError, ValueError):  # it is then a misfit
                    value = cast_exactly(value, self.dtype)
                if ragged and value.shape == (0,):
                    value = value.reshape(0, *self.shape)
            if value.dtype == self.dtype and value.ndim == len(self.shape) + ragged:
                if value.shape[ragged:] == self.shape:
                    return value
                if not ragged and value.shape[1:] == self.shape[1:]:
                    raise self._misfit(name, value, " (if its length may vary, declare it ragged)")
        raise self._misfit(name, value)

    def _misfit(self, name: str, value: Value, hint: str = "") -> ValueError:
        found = f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else _kind(value)
        shape = str(("n", *self.shape) if self.kind == "ragged" else self.shape).replace("'", "")
        wanted = self.kind if self.dtype is None else f"{self.dtype} {shape}"
        return ValueError(f"{name!r} is {found} here, but {wanted} in the others{hint}")

    def join(self, values: list[Any]) -> Any:
        """Conforming values, as `Writer.append` takes them."""
        if self.dtype is None or self.kind == "ragged":
            return values
        bits = dtypes.bits_dtype(self.dtype)
        return np.array([value.view(bits) for value in values], bits).view(self.dtype)

    def to_json(self) -> list[Any]:
        return [self.kind, None if self.dtype is None else dtypes.to_json(self.dtype), self.shape]

    @classmethod
    def from_json(cls, value: list[Any]) -> "Column":
        kind, dtype, shape = value
        return cls(kind, None if dtype is None else dtypes.from_json(dtype), tuple(shape))


Layout = dict[str, Column]


def _kind(value: Value) -> str:
    return "array" if isinstance(value, np.ndarray) else type(value).__name__


def conform(layout: Layout, fields: Fields) -> Fields:
    """The fields as they will be stored. Raises ValueError for a misshapen sample."""
    if fields.keys() != layout.keys():
        raise ValueError(f"it holds {list(fields)}, but the others hold {list(layout)}")
    return {name: column.conform(name, fields[name]) for name, column in layout.items()}


def parse_ragged(ragged: Any) -> Ragged:
    if ragged is None or isinstance(ragged, bool):
        return ragged
    return frozenset([ragged] if isinstance(ragged, str) else ragged)


def infer_layout(samples: Sequence[Fields], ragged: Ragged, *, wary: bool) -> Layout:
    """The layout of most samples, so that a stray one is blamed even if it comes first.

    If `wary`, a few odd lengths count as faults, rather than as a sign of a ragged field.
    """

    def form(fields: Fields) -> frozenset[tuple[str, str]]:
        return frozenset((name, _kind(value)) for name, value in fields.items())

    usual = _commonest(map(form, samples))
    samples = [fields for fields in samples if form(fields) == usual]
    names = list(samples[0])
    check_array_names(names)
    if isinstance(ragged, frozenset) and (unknown := sorted(ragged - set(names))):
        raise ValueError(f"ragged names {unknown[0]!r}, but the samples hold {names}")
    return {
        name: _infer_column(
            [fields[name] for fields in samples],
            name in ragged or None if isinstance(ragged, frozenset) else ragged,
            wary,
        )
        for name in names
    }


def _infer_column(values: list[Any], ragged: bool | None, wary: bool) -> Column:
    if not isinstance(values[0], np.ndarray):
        return Column(_kind(values[0]))
    # An empty list says nothing of the dtype or the further axes.
    telling = [v for v in values if v.size or not isinstance(v, _Numbers)] or values
    if definite := [value.dtype for value in telling if not isinstance(value, _Numbers)]:
        dtype = _commonest(definite)
    else:
        dtype = np.result_type(*{value.dtype for value in telling})
    rank, inner = _commonest((value.ndim, value.shape[1:]) for value in telling)
    if not rank:
        return Column("dense", dtype)
    lengths = Counter(
        len(v) for v in values if (v.ndim, v.shape[1:]) == (rank, inner) or v.shape == (0,)
    )
    ((length, count),) = lengths.most_common(1)
    if ragged is None:
        ragged = len(lengths) > 2 and 2 * count <= lengths.total() if wary else len(lengths) > 1
    return Column("ragged", dtype, inner) if ragged else Column("dense", dtype, (length, *inner))


def _commonest(votes: Iterable[Hashable]) -> Any:
    return Counter(votes).most_common(1)[0][0]
