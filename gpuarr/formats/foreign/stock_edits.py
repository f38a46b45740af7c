"""gpuarr's own files after a stock tool changed them.

Saved arrays are read as another program's only under verify=False, and only once gpuarr's own
reader has failed on them, so intact files pay nothing.
"""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from gpuarr.codecs.spec import ArraySpec
from gpuarr.errors import CorruptFileError, GpuarrError
from gpuarr.formats.checked import CheckedArray
from gpuarr.formats.files import OpenFile
from gpuarr.formats.foreign.common import attempt
from gpuarr.formats.manifest import RESERVED_PREFIX, Manifest, damaged_metadata
from gpuarr.formats.stored import StoredArray, Unreadable

if TYPE_CHECKING:
    from gpuarr.formats.foreign.hdf5.source import Source

Arrays = dict[str, StoredArray | Unreadable]


def tolerate_in_b2nd(file: OpenFile, array: CheckedArray) -> None:
    def open_stock() -> Any:
        from gpuarr.formats.foreign.b2nd import open_b2nd

        return open_b2nd(file).get(name)

    name = array.name
    _give_stand_in(array, open_stock)


def tolerate_in_hdf5(file: OpenFile, manifest: Manifest, dense: Arrays) -> None:
    """Change `dense` to what a stock reader would find under the saved names."""
    from gpuarr.formats.foreign.hdf5.datasets import open_dataset
    from gpuarr.formats.foreign.hdf5.source import Source

    root = cache(partial(Source, file, False))

    def find(name: str) -> "tuple[Source, tuple[bytes, ...]] | None":
        with root().guard(repr(name)):
            return root().follow((), name.encode(), [])

    def open_stock(name: str, dtype: Any) -> StoredArray:
        if found := find(name):
            return open_dataset(*found, name, dtype)
        raise damaged_metadata(file.path, f"{name!r} is gone")

    for spec in manifest.arrays:
        array = dense[spec.name]
        if isinstance(array, CheckedArray):
            _give_stand_in(array, partial(open_stock, spec.name, spec.dtype))
        elif isinstance(array, Unreadable):
            found = attempt(open_stock, spec.name, spec.dtype)
            if spec.name.rpartition("/")[0] in manifest.ragged:
                if _can_be_ragged_part(found, spec):
                    dense[spec.name] = found
                continue
            dense[spec.name] = found
            with contextlib.suppress(GpuarrError):
                if not find(spec.name):
                    del dense[spec.name]
    if manifest.arrays and not dense:
        raise damaged_metadata(file.path, "none of its arrays is left")


def _can_be_ragged_part(found: StoredArray | Unreadable, spec: ArraySpec) -> bool:
    if isinstance(found, Unreadable) or (found.dtype, len(found.shape)) != (
        spec.dtype,
        len(spec.shape),
    ):
        return False
    return found.shape[0] > 0 or not spec.name.endswith("/offsets")


def _give_stand_in(array: CheckedArray, open_stock: Callable[[], StoredArray]) -> None:
    path, name, shape, dtype = array.path, array.name, array.shape, array.dtype

    @cache
    def stand_in() -> StoredArray:
        found = open_stock()
        # A Writer may have added rows since.
        if (found.dtype, found.shape[1:]) != (dtype, shape[1:]) or found.shape < shape:
            raise CorruptFileError(f"{name!r} in {path} changed after it was opened: open it again")
        return found

    array.stand_in = stand_in


def _saved_names(manifest: Manifest) -> set[str]:
    names = {spec.name for spec in manifest.arrays}
    return names | {spec.name for spec in manifest.sharded}


def has_added_links(hdf5: Any, manifest: Manifest) -> bool:
    """Whether any group has more links than gpuarr gave it. Opens no dataset."""
    expected: dict[str, set[str]] = {}
    for name in _saved_names(manifest):
        while name:
            name, _, leaf = name.rpartition("/")
            expected.setdefault(name, set()).add(leaf)
    for group, leaves in (expected or {"": set()}).items():
        found: list[bytes] = []
        # Damage here is for the reading of the saved arrays to report.
        with contextlib.suppress(OSError, KeyError, ValueError, RuntimeError):
            hdf5.id.links.iterate(found.append, obj_name=b"/" + group.encode())
        names = (leaf.decode(errors="replace") for leaf in found)
        if any(leaf not in leaves and not leaf.startswith(RESERVED_PREFIX) for leaf in names):
            return True
    return False


def open_added(file: OpenFile, manifest: Manifest, verify: bool) -> Arrays:
    """The datasets that gpuarr did not save."""
    from gpuarr.formats.foreign.hdf5.listing import Listing
    from gpuarr.formats.foreign.hdf5.source import Source

    try:
        found = Listing(Source(file, verify), skip=_saved_names(manifest)).arrays
    except GpuarrError:
        return {}
    return {name: array for name, array in found.items() if not name.startswith(RESERVED_PREFIX)}
