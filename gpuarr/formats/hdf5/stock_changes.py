"""The attributes and labels of a file that another program may have changed."""

from typing import Any

from gpuarr import interrupts
from gpuarr.errors import CorruptFileError
from gpuarr.formats.arrays import Attrs, as_attrs
from gpuarr.formats.hdf5.attributes import COMPLAINTS, file_attrs, read_manifest
from gpuarr.formats.hdf5.library import opened, reporting_damage
from gpuarr.formats.hdf5.snapshot import Snapshot, read_consistently
from gpuarr.formats.hdf5.stock_labels import StockLabels, follow_scales
from gpuarr.formats.labels import Labels, no_labels
from gpuarr.formats.manifest import Manifest
from gpuarr.storage.source import ByteSource


def current_attrs(file: ByteSource, opened_with: Manifest) -> Attrs:
    """Other programs' edits show. gpuarr's commits since the file was opened do not."""
    first = as_attrs(opened_with.attrs)

    def read(snapshot: Snapshot) -> Attrs:
        with opened(snapshot) as hdf5:
            latest = read_manifest(hdf5, file.path) or opened_with
            return _edited(first, latest.attrs, file_attrs(hdf5, file.path, file.size(), latest))

    try:
        return read_consistently(file, read)
    except CorruptFileError as error:
        return _as_saved(first, error)


def current_labels(file: ByteSource, opened_with: Manifest) -> dict[str, Labels]:
    """The same for every array at once, since each would parse the manifest again."""
    sharded = {spec.name for spec in opened_with.sharded}
    names = [name for name in opened_with.shapes if name not in sharded]
    first = {name: opened_with.labels.get(name, no_labels()) for name in names}

    def read(snapshot: Snapshot) -> dict[str, Attrs]:
        found, file_bytes = {}, file.size()
        with opened(snapshot) as hdf5:
            latest = read_manifest(hdf5, file.path) or opened_with
            stock = StockLabels(latest)
            for name in first.keys() & latest.shapes.keys():
                interrupts.check()
                try:
                    with reporting_damage(file.path, f"the attributes of {name!r}"):
                        current = stock.read(hdf5, name, file.path, file_bytes)
                    saved = latest.labels.get(name, no_labels()).attrs
                    found[name] = _edited(first[name].attrs, saved, current)
                except CorruptFileError as error:
                    found[name] = _as_saved(first[name].attrs, error)
        return found

    try:
        found = read_consistently(file, read)
    except CorruptFileError as error:
        found = {name: _as_saved(labels.attrs, error) for name, labels in first.items()}
    return {
        **opened_with.labels,
        **{name: first[name]._replace(attrs=found[name]) for name in found},
    }


def damaged_labels(file: ByteSource, opened_with: Manifest) -> list[str]:
    """The copies for stock readers. Only this follows the scales' links into the global heap."""

    def read(snapshot: Snapshot) -> list[str]:
        findings = []
        with opened(snapshot) as hdf5:
            latest = read_manifest(hdf5, file.path) or opened_with
            users = (name for axes in latest.scales.values() for name, _ in axes)
            names = {*latest.labels, *latest.scales, *users} - {s.name for s in latest.sharded}
            for name in sorted(names):
                interrupts.check()
                try:
                    follow_scales(hdf5, name)
                except COMPLAINTS as error:
                    if isinstance(error, OSError) and error.errno:  # from the system, not from HDF5
                        raise
                    findings.append(
                        f"the labels of {name!r} as other programs read them, which `gpuarr "
                        "convert` writes anew"
                    )
        return findings

    return read_consistently(file, read) if opened_with.labels else []


def _edited(first: Attrs, saved: dict[str, Any], current: Attrs) -> Attrs:
    """`first`, with the changes that lead from `saved` to `current`."""
    attrs = first.without(saved.keys() - current.keys())
    changed = {n: v for n, v in current.items() if n not in saved or v is not saved[n]}
    attrs.update(changed)
    attrs.omissions = current.omissions
    attrs.dtypes = {name: dtype for name, dtype in first.dtypes.items() if name not in changed}
    attrs.dtypes |= {name: dtype for name, dtype in current.dtypes.items() if name in changed}
    return attrs


def _as_saved(saved: Attrs, error: CorruptFileError) -> Attrs:
    attrs = saved.copy()
    attrs.omissions = (f"only the attributes that gpuarr saved can be read: {error}",)
    return attrs
