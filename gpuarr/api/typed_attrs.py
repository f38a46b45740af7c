"""xarray's attributes as JSON values, with notes on their types that bring them back exactly."""

import contextlib
import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuarr.devices import intake
from gpuarr.formats.arrays import Attrs, dtype_to_keep
from gpuarr.formats.manifest import check_attrs, to_json

_MOST_DEPTH = 64


def split_attrs(attrs: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Values that a file takes, and the types of those that had to change for that."""
    values, types = dict(attrs), {}
    for name, value in attrs.items():
        if not _is_taken_as_it_is(value):
            values[name], kind = _split(value, name, 0)
            if kind is not None:
                types[name] = kind
    return values, types


def join_attrs(values: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """A value that was edited since, so that its type no longer fits, stays as JSON."""
    attrs = dict(values)
    for name in types.keys() & values.keys():
        with contextlib.suppress(TypeError, ValueError, LookupError, OverflowError, AttributeError):
            with np.errstate(all="ignore"):
                typed = _join(values[name], types[name])
            if to_json(_split(typed, name, 0)[0]) == to_json(values[name]):
                attrs[name] = typed
    return attrs


def to_note(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """As JSON, for those that only the manifest's notes hold."""
    values, types = split_attrs(attrs)
    return {**check_attrs(values).to_json(), "types": types}


def from_note(note: Mapping[str, Any]) -> dict[str, Any]:
    return join_attrs(Attrs.from_json(note).typed(), note.get("types", {}))


def _is_taken_as_it_is(value: Any) -> bool:
    """A file keeps the dtype of numbers, but would lose the shape () or an empty one."""
    is_array = type(value) is np.ndarray and value.ndim > 0 and value.size > 0
    return (is_array or isinstance(value, np.number | np.bool_)) and bool(dtype_to_keep(value))


def _split(value: Any, name: Any, depth: int) -> tuple[Any, Any]:
    if depth > _MOST_DEPTH:
        raise ValueError(f"the attribute {name!r} is nested too deeply: flatten it")
    if type(value) is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind in "biufcmMSU" and value.dtype.char not in "gG":
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return _array_as_json(np.asarray(value)), {"dtype": value.dtype.str, "shape": shape}
    elif value is None or isinstance(value, bool | int | float | str):
        return value, None
    elif isinstance(value, bytes):
        return value.decode("latin-1"), "bytes"
    elif isinstance(value, complex):
        return [value.real, value.imag], "complex"
    elif type(value) in (datetime.datetime, datetime.date) or intake.is_a(
        value, "pandas.Timestamp"
    ):
        return value.isoformat(), type(value).__name__
    elif isinstance(value, list | tuple):
        pairs = [_split(item, name, depth + 1) for item in value]
        items, kinds = [item for item, _ in pairs], [kind for _, kind in pairs]
        if isinstance(value, tuple):
            return items, {"tuple": kinds}
        return items, {"list": kinds} if any(kinds) else None
    elif isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        parts = {key: _split(item, name, depth + 1) for key, item in value.items()}
        types = {key: kind for key, (_, kind) in parts.items() if kind}
        return {key: item for key, (item, _) in parts.items()}, {"dict": types} if types else None
    raise TypeError(
        f"the attribute {name!r} holds {value!r:.60}, which cannot be stored without pickling: "
        "replace it with its str(), or leave out all attributes with drop_attrs()"
    )


def _array_as_json(array: np.ndarray) -> Any:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    elif array.dtype.kind == "S":
        array = np.char.decode(array, "latin-1")
    elif array.dtype.kind in "mM":
        array = array.astype(str if array.dtype.kind == "M" else np.int64)
    return array.tolist()


def _join(value: Any, kind: Any) -> Any:
    match kind:
        case "bytes":
            return value.encode("latin-1")
        case "complex":
            return complex(*value)
        case "datetime" | "date":
            return getattr(datetime, kind).fromisoformat(value)
        case "Timestamp":
            import pandas

            return pandas.Timestamp(value)
        case {"list": kinds}:
            return [_join(*pair) for pair in zip(value, kinds, strict=True)]
        case {"tuple": kinds}:
            return tuple(_join(value, {"list": kinds}))
        case {"dict": kinds}:
            return {key: _join(item, kinds.get(key)) for key, item in value.items()}
        case {"dtype": dtype, "shape": shape}:
            array = _array_from_json(value, np.dtype(dtype)).reshape(shape or ())
            return array[()] if shape is None else array
    return value


def _array_from_json(value: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "c":
        value = np.array(value, np.float64).view(np.complex128)
    elif dtype.kind == "S":
        value = np.char.encode(np.array(value, str), "latin-1")
    return np.array(value, dtype)
