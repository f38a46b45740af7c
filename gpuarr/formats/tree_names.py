"""Readable, distinct HDF5 paths for the arrays of a checkpoint's tree."""

import re

from gpuarr.formats.manifest import LONE_NAME, MAX_NAME_BYTES, RESERVED_PREFIX
from gpuarr.formats.tree_spec import Path

_UNFIT = re.compile("[\0\ud800-\udfff]")
_FLAT_CHARACTERS = 200  # of up to four bytes each


class Names:
    def __init__(self) -> None:
        self._arrays: set[str] = set()
        self._groups: set[str] = set()

    def new(self, path: Path) -> str:
        """The keys between slashes. Where that is taken or too long, a numbered flat name."""
        parts = _UNFIT.sub("_", "/".join(map(key_text, path)) if path else LONE_NAME).split("/")
        parts = [f"_{p}" if p in ("", ".") or p.startswith(RESERVED_PREFIX) else p for p in parts]
        name = "/".join(parts)
        flat = name.replace("/", ".")[:_FLAT_CHARACTERS]
        groups = [] if len(name.encode()) > MAX_NAME_BYTES else _groups_of(parts)
        number = len(self._arrays)
        while not self._is_free(name, groups):
            name, groups, number = f"{flat}~{number}", [], number + 1
        self._arrays.add(name)
        self._groups.update(groups)
        return name

    def _is_free(self, name: str, groups: list[str]) -> bool:
        is_taken = name in self._arrays or name in self._groups
        fits = len(name.encode()) <= MAX_NAME_BYTES
        return fits and not is_taken and self._arrays.isdisjoint(groups)


def _groups_of(parts: list[str]) -> list[str]:
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]


def key_text(key: object) -> str:
    if isinstance(key, tuple):
        return ",".join(map(key_text, key))
    if isinstance(key, bytes):
        return key.decode(errors="replace")
    return hex(key) if type(key) is int and key.bit_length() > 63 else str(key)
