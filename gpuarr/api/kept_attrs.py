"""The attributes and dims that a saved file takes over from a source that is on disk."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gpuarr.api.arrays import Array
from gpuarr.api.file import File
from gpuarr.api.planning import Contents
from gpuarr.devices import intake
from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import Attrs, as_attrs
from gpuarr.formats.foreign.hdf5.dimension_scales import labels_from
from gpuarr.formats.labels import Labels, no_labels
from gpuarr.formats.manifest import RESERVED_PREFIX, check_attrs
from gpuarr.kinds.opening import summarise

_DROP_ALL = "read the arrays into memory and save those, or run `gpuarr convert --drop-attrs`"
_NOTES_ON_NAME = ("name", "coordinate")  # for xarray


def attrs_to_save(x: Any, given: Any, used: Container[str] = ()) -> dict[str, Any]:
    """Those of the file of `x`, with the given ones over them. A given None leaves one out.

    The `used` ones have replaced an array's.
    """
    if intake.is_in_memory(x):
        return check_attrs(given)
    given, kept = check_attrs(given), _attrs_of(x)
    _check_whole(kept)
    dropped = {n for n, v in given.items() if v is None and (n in used or kept.get(n) is not None)}
    if not (kept or dropped):
        return given
    return _checked({n: v for n, v in (kept.typed() | given.typed()).items() if n not in dropped})


def bring_labels(contents: Contents, arrays: Mapping[str, Any], given: Any, lone: bool) -> set[str]:
    """Give `contents` those of its arrays. A given "x/units" replaces the `units` of the array x.

    Returns the given names that did so.
    """
    given, used = check_attrs(given).typed(), set()
    for name, value in arrays.items():
        if intake.is_in_memory(value):
            continue
        labels = labels_brought(name, value)
        attrs = labels.attrs.copy()
        for key in labels.attrs:
            full_name = key if lone and key in given else f"{name}/{key}"
            if full_name in given:
                used.add(full_name)
                attrs[key] = given[full_name]
                if attrs[key] is None:
                    del attrs[key]
        contents.label(name, *checked_labels(name, labels._replace(attrs=attrs)))
    return used


def labels_brought(name: str, value: Any) -> Labels:
    """Those of an array that is to be stored under this name."""
    if isinstance(value, Array):
        labels = value._labels()
        if name == value.name:
            return labels
        notes = {key: note for key, note in labels.xarray.items() if key not in _NOTES_ON_NAME}
        return labels._replace(xarray=notes)
    if intake.is_a(value, "h5py.Dataset"):
        from gpuarr.api import hdf5_attrs  # imports h5py
        from gpuarr.formats.foreign.hdf5 import netcdf
        from gpuarr.formats.hdf5.attributes import name_in

        known = netcdf.dimension_names(value, partial(name_in, value)) or None
        return labels_from(value.name or name, value.ndim, hdf5_attrs.of_h5py_object(value), known)
    if intake.is_a(value, "zarr.Array"):
        from gpuarr.formats.foreign.zarr import ZarrArray

        array = ZarrArray("the Zarr store", name, value)
        return Labels(array.dims(), array.attrs())
    return no_labels()


def checked_labels(name: str, labels: Labels) -> Labels:
    _check_whole(labels.attrs)
    return labels._replace(attrs=_checked(labels.attrs, f"{name}/"))


def _check_whole(attrs: Attrs) -> None:
    if attrs.omissions:
        raise UnsupportedError(
            f"the source has attributes that cannot be copied: {summarise(attrs.omissions)} To go "
            f"without them, {_DROP_ALL}."
        )


def _checked(attrs: dict[str, Any], prefix: str = "") -> Attrs:
    try:
        return check_attrs(attrs)
    except (TypeError, ValueError) as error:
        how = f", with {prefix!r} before its name" if prefix else ""
        raise UnsupportedError(
            f"the source has attributes that cannot be copied: {error}. Pass attrs={{name: None}} "
            f"to leave one out{how}. To go without any, {_DROP_ALL}."
        ) from None


def _attrs_of(x: Any) -> Attrs:
    if isinstance(x, File):
        return _of_file(x, list(x), every_group=True)
    is_mapping = intake.is_mapping(x)
    attrs, owned = _of_arrays(x if is_mapping else {"": x})
    if is_mapping:
        owned[""] = _of_another_librarys(x)
    attrs.dtypes = dtypes = dict(attrs.dtypes)
    for owner, its_attrs in owned.items():
        attrs.omissions += its_attrs.omissions
        for name, value in its_attrs.items():
            full_name = f"{owner}/{name}" if owner else name
            if owner and (full_name in attrs or full_name in owned[""]):
                raise UnsupportedError(
                    f"two attributes would be {full_name!r}: rename {owner!r}, or {_DROP_ALL}"
                )
            attrs[full_name], dtypes[full_name] = value, its_attrs.dtypes.get(name, "")
    return attrs


def _of_arrays(arrays: Mapping[str, Any]) -> tuple[Attrs, dict[str, Attrs]]:
    """Those on which their files agree, and those named after each array, such as "x/units"."""
    by_file: dict[Any, dict[str, str]] = defaultdict(dict)
    owned, shared = {}, None
    for key, value in arrays.items():
        if isinstance(value, Array):
            by_file[value._file][key] = value.name
        elif not intake.is_in_memory(value):
            owned[key] = _of_another_librarys(value)
    for file, names in by_file.items():
        found = _by_owner(_of_file(file, list(names.values()), every_group=False), file)
        if len(by_file) > 1 and file._open().lone:
            own = found[min(names.values())]
            own.update(found[""] | own)
            own.dtypes = {**found[""].dtypes, **own.dtypes}
            found[""].clear()
        owned |= {key: found[name] for key, name in names.items()}
        owned[min(names)].omissions += found[""].omissions
        if shared is None:
            shared = found[""]
        else:
            shared = shared.without(
                {n for n, v in shared.items() if (n, v) not in found[""].items()}
            )
    return Attrs() if shared is None else shared.copy(), owned


def _by_owner(attrs: Attrs, file: File) -> dict[str, Attrs]:
    """The attribute "x/units" belongs to the array x. The file's own are under the empty name."""
    owned: dict[str, Attrs] = defaultdict(Attrs)
    for name, value in attrs.items():
        owner = name.rpartition("/")[0]
        while owner and owner not in file:
            owner = owner.rpartition("/")[0]
        owned[owner][name.removeprefix(f"{owner}/") if owner else name] = value
    owned[""].omissions, owned[""].dtypes = attrs.omissions, attrs.dtypes
    return owned


def _of_file(file: File, names: list[str], *, every_group: bool) -> Attrs:
    stored = file._open()
    if stored.source is None:  # it is open for editing
        return as_attrs(file.attrs).without(())
    if stored.format != "hdf5":
        return stored.attrs
    from gpuarr.api import hdf5_attrs  # imports h5py

    picked = replace(stored, arrays={name: stored.get(name) for name in names})
    return hdf5_attrs.all_attrs(picked, every_group=every_group)


def _of_another_librarys(value: Any) -> Attrs:
    """An h5py group's, or a Blosc2 array's, which are also those of its file."""
    if intake.is_a(value, "h5py.Group"):
        from gpuarr.api import hdf5_attrs

        return hdf5_attrs.of_h5py_object(value)
    if intake.is_a(value, "blosc2.NDArray"):
        layers = value.schunk.vlmeta
        return Attrs({n: layers[n] for n in layers if not n.startswith(RESERVED_PREFIX)})
    return Attrs()
