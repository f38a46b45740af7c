"""What saving and loading Dask arrays share."""

from typing import Any


def require_dask() -> Any:
    try:
        import dask.array
    except ImportError as error:
        raise ImportError(
            f"gpuarr.dask needs Dask ({error}). Install gpuarr's dask extra, or run "
            '`pip install "dask[array,distributed]"`.',
            name="dask",
        ) from error
    return dask


def task_threads(threads: int | None, *, on_gpu: bool) -> int | None:
    """Dask already runs a task on each core, but only one for each GPU."""
    return threads or (None if on_gpu else 1)
