"""What the command line chose."""

from dataclasses import dataclass
from pathlib import Path

WARM = "warm"
COLD = "cold"


@dataclass(frozen=True)
class Options:
    """None means the suite's own default."""

    scratch: Path  # An empty folder on the disk under test, removed afterwards.
    gpu: bool = False
    arrays: tuple[str, ...] | None = None
    mib: float | None = None
    repeats: int | None = None
    slow_repeats: int = 1
    contenders: tuple[str, ...] | None = None
    caches: tuple[str, ...] | None = None
    parts: int | None = None
    in_process: bool = False
