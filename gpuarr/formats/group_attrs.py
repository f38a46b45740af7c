"""A group's attributes are among the file's, with names such as "g/units"."""

from collections.abc import Iterable, Mapping

from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import Attrs


def groups_of(names: Iterable[str]) -> list[str]:
    """All that hold these arrays, each after those around it."""
    return sorted({name[:at] for name in names for at, mark in enumerate(name) if mark == "/"})


def joined_attrs(path: str, own: Attrs, owners: Mapping[str, Attrs]) -> Attrs:
    """The file's own, and the attribute `a` of each owner `g` as "g/a"."""
    attrs = own.copy()
    attrs.dtypes = dtypes = dict(own.dtypes)
    for owner, its_attrs in owners.items():
        attrs.omissions += its_attrs.omissions
        for name, value in its_attrs.items():
            full_name = f"{owner}/{name}"
            if full_name in attrs and repr(attrs[full_name]) != repr(value):
                raise UnsupportedError(
                    f"two attributes of {path} would be {full_name!r}: rename one, or copy the "
                    "arrays alone with `gpuarr convert --drop-attrs`"
                )
            attrs[full_name] = value
            if name in its_attrs.dtypes:
                dtypes[full_name] = its_attrs.dtypes[name]
    return attrs


def split_attrs(attrs: Attrs, groups: Iterable[str]) -> dict[str, Attrs]:
    """By the group that each is named for. The file's own are under the empty name."""
    owned = {group: Attrs() for group in ("", *groups)}
    dtypes: dict[str, dict[str, str]] = {group: {} for group in owned}
    for full_name, value in attrs.items():
        group = full_name.rstrip("/").rpartition("/")[0]
        while group not in owned:
            group = group.rpartition("/")[0]
        name = full_name.removeprefix(f"{group}/") if group else full_name
        owned[group][name] = value
        if full_name in attrs.dtypes:
            dtypes[group][name] = attrs.dtypes[full_name]
    for group, its_attrs in owned.items():
        its_attrs.dtypes = dtypes[group]
    return owned
