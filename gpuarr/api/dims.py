"""The user's `dims=`: which arrays it names the axes of, and whether their lengths agree."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpuarr.errors import some_of
from gpuarr.formats.labels import Dims, Labels, axis_coordinates, beside, no_labels
from gpuarr.formats.manifest import check_dims
from gpuarr.layout.grid import Shape


def with_dims(
    labels: Mapping[str, Labels], shapes: Mapping[str, Shape], dims: Any
) -> dict[str, Labels]:
    """A flat array that is named after one of the new dimensions becomes its coordinate."""
    given, named = dims_by_name(dims, shapes), dict(labels)
    for name, its_dims in given.items():
        named[name] = named.get(name, no_labels())._replace(dims=its_dims)
    check_lengths(named, shapes, given)
    for name in axis_coordinates(named, shapes) - given.keys():
        found = named.get(name, no_labels())
        named[name] = found._replace(dims=found.dims or (name.rpartition("/")[2],))
    return {name: named[name] for name in shapes if named.get(name)}


def dims_by_name(dims: Any, shapes: Mapping[str, Shape]) -> dict[str, Dims | None]:
    """One tuple is for each array that has that many axes."""
    if not isinstance(dims, Mapping):
        rank = len(dims) if isinstance(dims, list | tuple) else 1
        names = [name for name, shape in shapes.items() if len(shape) == rank]
        dims = dict.fromkeys(names or shapes, dims)
    for name in dims:
        if name not in shapes:
            raise ValueError(f"dims names {name!r}, but the arrays are {some_of(shapes)}")
    return {name: check_dims(each, len(shapes[name]), name) for name, each in dims.items()}


def check_lengths(
    labels: Mapping[str, Labels], shapes: Mapping[str, Shape], names: Iterable[str]
) -> None:
    """That each dimension of these arrays has one length in its group."""
    lengths: dict[str, dict[int, str]] = {}  # by the dimension's path: an array with each length
    for name, each in labels.items():
        for dim, length in zip(each.dims or (), shapes[name], strict=False):
            if dim is not None:
                lengths.setdefault(beside(name, dim), {}).setdefault(length, name)
    for name in names:
        for dim in filter(None, labels[name].dims or ()):
            if len(lengths[beside(name, dim)]) > 1:
                found = (f"{n} in {where!r}" for n, where in lengths[beside(name, dim)].items())
                raise ValueError(
                    f"the dimension {dim!r} would have the length {' and '.join(found)}: check "
                    "the order of the dims, or give axes of different lengths different names"
                )
