"""What the command prints. Text from a file must never act on the terminal."""

import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from gpuarr.errors import GpuarrError


def escape(text: str) -> str:
    """Control characters, line breaks and the marks that reorder text become visible escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str = "") -> None:
    print(escape(line))


def complain(line: str) -> None:
    print(f"gpuarr: {escape(line)}", file=sys.stderr)


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif isinstance(error, KeyError) and error.args:
        text = str(error.args[0])
    elif isinstance(error, GpuarrError | OSError | TypeError | ValueError) and str(error):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    for note in getattr(error, "__notes__", ()):
        text = f"{text.removesuffix('.')}. {note}"
    return text


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """A row's last cell may be of any length, and leaves the columns' widths alone."""
    rows = [list(map(escape, row)) for row in rows]
    widths = [
        max((len(row[column]) for row in rows if column < len(row) - 1), default=0)
        for column in range(max(map(len, rows)))
    ]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def say_json(value: Any) -> None:
    print(json.dumps(_strict(value), indent=2, default=str))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
