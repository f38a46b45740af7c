"""Where a Writer's or a Reader's checkpoint is. torch may name that later, as a checkpoint_id."""

import os
from collections.abc import Mapping
from typing import Any

from gpuarr.errors import UnsupportedError
from gpuarr.storage import credentials
from gpuarr.storage.location import Location, lasting, locate


class StorageOptions:
    """As in a URL, only a pickle for a worker holds the credentials."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        if self._options is None or credentials.is_for_a_worker():
            return StorageOptions, (self._options,)
        return StorageOptions, (credentials.public_options(self._options),)

    def locate(self, path: Any) -> Location:
        """The same place after a change of the working folder."""
        return lasting(locate(path, self._options))


def is_location(checkpoint_id: str | os.PathLike[str]) -> bool:
    try:
        locate(checkpoint_id)
    except (TypeError, ValueError, OSError, UnsupportedError):
        return False
    return True
