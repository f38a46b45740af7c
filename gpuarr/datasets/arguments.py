"""Checking what users pass to Dataset and Loader."""

import math
import numbers
import re
import unicodedata
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from gpuarr.datasets.joined import Column
from gpuarr.devices import intake
from gpuarr.engines.spec import whole_number
from gpuarr.layout.dtypes import is_extension

# A comma before exactly three digits could mark either thousands or decimals, so it is refused.
_SIZE = re.compile(
    r"""(?P<number> [0-9]+(?:_[0-9]+)* (?:\.[0-9]*|,(?![0-9]{3}(?![0-9]))[0-9]+)? | \.[0-9]+ )
        (?P<exponent> e\+?[0-9]{1,2} )? \s*
        (?: (?P<prefix>[kmgt]) (?P<binary>i)? )? (?:b|bytes?)?""",
    re.VERBOSE,
)


def at_least(least: int, value: Any, name: str) -> int:
    if (number := whole_number(value, name)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_ | int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def parse_buffer(value: Any) -> int:
    """Bytes, from a number or from text. GB is 10^9 bytes and GiB 2^30, in any case."""
    problem = (
        f'buffer must be a size such as "1GB", "512 MiB" or "1.5gb", or whole bytes, not {value!r}'
    )
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).removeprefix("\ufeff").strip().lower()
        if not (match := _SIZE.fullmatch(text)):
            raise ValueError(problem + " (write no thousands separators)" * ("," in text))
        size = Fraction(match["number"].replace(",", ".") + (match["exponent"] or ""))
        if prefix := match["prefix"]:
            size = size * (1024 if match["binary"] else 1000) ** ("kmgt".index(prefix) + 1) // 1
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = Fraction(float(value)) if math.isfinite(value) else Fraction(0)
    else:
        raise TypeError(problem)
    if size < 1 or size % 1:
        raise ValueError(problem)
    return int(size)


def parse_pads(pad_value: Any, columns: Sequence[Column]) -> dict[str, np.ndarray]:
    """The padding of each ragged array, from one value for all or a mapping by name."""
    dtypes = {column.name: column.dtype for column in columns if column.row_kind == "array"}
    if not isinstance(pad_value, Mapping):
        pad_value = dict.fromkeys(dtypes, pad_value)
    for name in pad_value:
        if name not in dtypes:
            known = ", ".join(map(repr, dtypes)) or "none"
            raise ValueError(f"pad_value names {name!r}, but the arrays to pad are: {known}")
    return {name: _pad(pad_value.get(name, 0), name, dtype) for name, dtype in dtypes.items()}


def _pad(value: Any, name: str, dtype: np.dtype) -> np.ndarray:
    if type(value) is int and value == 0:
        return np.zeros((), dtype)
    try:
        with np.errstate(all="ignore"):
            pad = np.array(value, dtype)
        if dtype.kind in "fc" or (is_extension(dtype) and "float" in dtype.name):
            # Rounding is fine, but turning into an infinity is not.
            fits = np.isfinite(complex(value)) == np.isfinite(pad) and not isinstance(value, str)
        else:
            fits = pad == value or dtype.kind in "mM"
        if pad.ndim == 0 and fits:
            return pad
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"pad_value {value!r} is not one value that {name!r}, of dtype {dtype}, can hold: "
        "pass another, or one for each array as pad_value={name: value}"
    )


def parse_indices(indices: Any, count: int) -> np.ndarray:
    """A new int64 array of indices from 0 up. Negative ones count from the end."""
    if hasattr(indices, "__cuda_array_interface__"):
        indices = indices.tolist()
    if not (hasattr(indices, "__array__") or np.iterable(indices)):
        raise TypeError(f"indices must be a sequence of whole numbers, not {indices!r}")
    found = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
    if found.dtype == bool and found.ndim == 1:
        if len(found) != count:
            raise IndexError(f"the mask has {len(found)} entries, but there are {count} rows")
        return np.flatnonzero(found)
    if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
        raise TypeError(
            "indices must be a flat sequence of whole numbers, or a mask of booleans, "
            f"but these are {found.dtype} of shape {found.shape}"
        )
    for extreme in (int(found.min()), int(found.max())) if found.size else ():
        if not -count <= extreme < count:
            raise IndexError(f"index {extreme} is out of range for a dataset of {count} rows")
    found = found.astype(np.int64)
    found[found < 0] += count
    return found


def parse_split(parts: Any, count: int) -> list[int]:
    """The rows in each part, from fractions that add up to 1 or counts that add up to all."""
    problem = (
        f"split takes fractions that add up to 1, such as [0.7, 0.3], or numbers of rows that add "
        f"up to {count}, not {parts!r}"
    )
    given = np.asarray(parts)
    if given.ndim != 1 or given.dtype.kind not in "iuf":
        raise TypeError(problem)
    if not (given >= 0).all():
        raise ValueError(problem)
    if given.dtype.kind != "f" and given.sum() == count:
        return given.tolist()
    if not abs(given.sum() - 1) < 1e-6:
        raise ValueError(problem)
    fractions = [Fraction(float(fraction)) for fraction in given]
    edges = [round(count * sum(fractions[:n]) / sum(fractions)) for n in range(len(fractions) + 1)]
    return np.diff(edges).tolist()


def for_each_row(values: Any, count: int, name: str) -> np.ndarray:
    """By position, from a sequence or from any library's array."""
    if isinstance(values, Mapping) or not hasattr(values, "__len__"):
        raise TypeError(
            f"{name} takes a value for each row, or a stored array's name, not {values!r:.60}"
        )
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} values, but the dataset has {count} rows")
    if isinstance(values, list) and values and isinstance(values[0], list | tuple | set):
        return np.array([repr(sorted(v) if isinstance(v, set) else list(v)) for v in values])
    on_host = intake.numpy_takes(values)
    return np.asarray(values if on_host else values.tolist())


def parse_weights(weights: np.ndarray) -> np.ndarray:
    """As float64 of at most 1, so that their sum cannot overflow."""
    if weights.ndim != 1 or not (weights.dtype.kind in "biuf" or is_extension(weights.dtype)):
        raise TypeError(
            f"weights must be one number for each row, not {weights.dtype} of shape {weights.shape}"
        )
    weights = weights.astype(np.float64)
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(
            f"weights must be finite and not negative, but row {bad[0]} has {weights[bad[0]]}"
        )
    if len(weights) and not weights.any():
        raise ValueError("weights are all zero, so no row could be drawn")
    return np.divide(weights, weights.max(initial=0) or 1, out=weights)


def parse_strata(labels: np.ndarray) -> np.ndarray:
    """For each row a number from 0 up, which equal labels share."""
    if labels.dtype.kind == "f" and (labels[np.isfinite(labels)] % 1).any():
        raise ValueError("stratify needs classes, but these have fractions: see numpy.digitize")
    if labels.dtype.hasobject:
        labels = labels.astype(str)
    rows = labels.reshape(len(labels), math.prod(labels.shape[1:]))
    return np.unique(rows, axis=0 if labels.ndim > 1 else None, return_inverse=True)[1].ravel()
