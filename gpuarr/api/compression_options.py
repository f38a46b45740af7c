"""How a call's arrays are compressed, where `keep_bits` and `abs_error` may differ by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gpuarr.engines.spec import Compression
from gpuarr.errors import some_of
from gpuarr.formats.labels import FORBIDS_ROUNDING

_ROUNDING_OPTIONS = ("keep_bits", "abs_error")
_ROUNDED_DTYPES = "float16, bfloat16, float32, float64 and complex values"


@dataclass(frozen=True)
class CompressionOptions:
    common: Compression  # with the rounding that was given as one number
    named: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # each array's own rounding
    mapped: Collection[str] = ()  # the options that were given as mappings

    @classmethod
    def parse(cls, codec: Any, level: Any, keep_bits: Any, abs_error: Any = None) -> Self:
        common: dict[str, Any] = {"keep_bits": keep_bits, "abs_error": abs_error}
        named: dict[str, dict[str, Any]] = {}
        mapped = [option for option in common if isinstance(common[option], Mapping)]
        for option in mapped:
            for name, value in common.pop(option).items():
                parsed = Compression.parse(codec, level, **{option: value})
                named.setdefault(name, {})[option] = getattr(parsed, option)
        return cls(Compression.parse(codec, level, **common), named, mapped)

    @property
    def is_lossy(self) -> bool:
        return self.common.is_lossy or bool(self.named)

    @property
    def has_abs_error(self) -> bool:
        return self.common.abs_error is not None or "abs_error" in self.mapped

    def of(self, name: str, is_exact: bool = False) -> Compression:
        """An exact array, such as a coordinate, is rounded only where it is named."""
        compression = self.common.lossless() if is_exact else self.common
        return replace(compression, **self.named[name]) if name in self.named else compression

    def for_appending(self, name: str, is_exact: bool, has: Compression) -> Compression:
        """An option left at its default follows the file. A mapping speaks for every array."""
        given = self.of(name, is_exact)
        rounding = {
            option: getattr(given, option)
            for option in _ROUNDING_OPTIONS
            if option in self.mapped or getattr(given, option) is not None
        }
        if given.codec != "auto":
            has = replace(has, codec=given.codec, level=given.level)
        return replace(has, **rounding)

    def check_names(self, names: Collection[str]) -> None:
        known = set(names) if self.named else ()
        for name, options in self.named.items():
            if name not in known:
                raise ValueError(
                    f"{next(iter(options))} names {name!r}, but the arrays are {some_of(names)}"
                )

    def check_applied(self, planned: Mapping[str, Compression], never: Collection[str]) -> None:
        """An option that would do nothing is a mistake. `planned` is for each array's values."""
        for name, options in self.named.items():
            for option, value in options.items():
                if value is not None and not planned[name].is_lossy:
                    raise ValueError(
                        f"{option} rounds {_ROUNDED_DTYPES}, and {name!r} has none: leave it out"
                    )
        for option in _ROUNDING_OPTIONS:
            is_used = (getattr(each, option) is not None for each in planned.values())
            if getattr(self.common, option) is not None and not any(is_used):
                raise ValueError(
                    f"{option} rounds {_ROUNDED_DTYPES}, and there are none here: drop {option}=. "
                    f"Coordinates are rounded only by name. Arrays with a {FORBIDS_ROUNDING}, "
                    "never are."
                )
        for name in never:
            if planned[name].is_lossy:
                raise ValueError(
                    f"{name!r} has a {FORBIDS_ROUNDING}, so rounding would change what its values "
                    "mean: apply that attribute to them first, or leave it unrounded"
                )
