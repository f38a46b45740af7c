"""A plugin that has Lightning save its checkpoints with gpuarr, in the background."""

import contextlib
import importlib
import inspect
import os
import re
import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import gpuarr.checkpoint
from gpuarr.storage.location import locate

__all__ = ["CheckpointIO"]

_PACKAGES = ("lightning.fabric", "lightning_fabric")  # the second is pytorch_lightning's
_MODEL_CHECKPOINT_KEYS = {"dirpath", "best_model_path", "last_model_path", "best_k_models"}


class CheckpointIO:
    """Saves, loads and removes a Trainer's checkpoints as `gpuarr.checkpoint` files.

    Args:
        wait: True finishes each save before training goes on. By default, `ModelCheckpoint`'s
            saves go on in the background, and the Trainer waits for them before it returns.
        options: Those of `gpuarr.checkpoint.save`.

    Example:
        trainer = Trainer(plugins=gpuarr.lightning.CheckpointIO())
    """

    def __init__(self, *, wait: bool = False, **options: Any) -> None:
        # Each of Lightning's two packages has a base class of its own, and asks for that one.
        for package in [name for name in _PACKAGES if name in sys.modules] or _PACKAGES[:1]:
            importlib.import_module(f"{package}.plugins").CheckpointIO.register(CheckpointIO)
        # So that a wrong name fails now, and not after the first epoch.
        inspect.signature(gpuarr.checkpoint.save).bind(None, "", **options)
        self._wait, self._options = wait, options
        self._pending: list[Future[Any]] = []  # saves and removals
        self._remover: ThreadPoolExecutor | None = None
        self._written: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {"wait": self._wait, **self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned process must tell its own Lightning of this class."""
        CheckpointIO.__init__(self, **state)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        path = os.fspath(path)
        wait = self._wait or not self._may_land_later(checkpoint, path)
        self._collect(wait)
        options = dict(self._options)
        if storage_options is not None:
            options["storage_options"] = storage_options
        location = locate(path, options.get("storage_options"))
        if isinstance(location, str):
            os.makedirs(os.path.dirname(location) or ".", exist_ok=True)
        try:
            result = gpuarr.checkpoint.save(checkpoint, path, wait=wait, **options)
        except TypeError as error:
            if "hyper_parameters'][" in str(error):
                error.add_note("Or leave it out, with save_hyperparameters(ignore=[...]).")
            raise
        self._written.add(path)
        if not wait:
            self._pending.append(result)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> Any:
        """On the host unless `map_location` is a device. No code runs, whatever `weights_only`."""
        self._collect(True)
        device = "cpu" if map_location is None else map_location
        shared = ("threads", "progress", "storage_options")
        options = {name: value for name, value in self._options.items() if name in shared}
        return gpuarr.checkpoint.load(path, device, **options)

    def remove_checkpoint(self, path: Any) -> None:
        """Only once the saves before it have landed, since they are to take its place."""
        path = os.fspath(path)
        self._written.discard(path)
        if all(future.done() for future in self._pending):
            self._collect(True)
            _remove(path)
            return
        self._remover = self._remover or ThreadPoolExecutor(1, "gpuarr-remove")
        self._pending.append(self._remover.submit(_remove_after, list(self._pending), path))

    def teardown(self) -> None:
        try:
            self._collect(True)
        finally:
            if self._remover is not None:
                self._remover.shutdown()
            self._remover = None

    def _collect(self, wait: bool) -> None:
        """Raise the first failure. Those that follow it are often of the same cause."""
        done = [future for future in self._pending if wait or future.done()]
        errors = [future.exception() for future in done]
        self._pending = [future for future in self._pending if future not in done]
        for error in errors:
            if error is not None:
                raise error

    def _may_land_later(self, checkpoint: Mapping[str, Any], path: str) -> bool:
        """Whether this is `ModelCheckpoint`'s save, and it will not look for the file meanwhile.

        Others who save, such as a user or SLURM's handler, may use the file or be killed at once.
        """
        if "loops" not in checkpoint:  # it is not a Trainer's
            return False
        callbacks = checkpoint.get("callbacks", {}).values()
        states = [
            s for s in callbacks if isinstance(s, dict) and s.keys() >= _MODEL_CHECKPOINT_KEYS
        ]
        if not any(path in _paths_in(state) for state in states):
            return False
        if any(os.path.islink(state["last_model_path"]) for state in states):
            return False  # the link is about to point here
        if path in self._written:
            return True
        # It numbers a name that is taken, so it must not choose this one again before it shows.
        folders = [str(state["dirpath"]) for state in states]
        return len(set(folders)) == len(folders) and _is_named_for_now(checkpoint, path)


def _paths_in(state: Mapping[str, Any]) -> list[str]:
    return [state["best_model_path"], state["last_model_path"], *state["best_k_models"]]


def _is_named_for_now(checkpoint: Mapping[str, Any], path: str) -> bool:
    """Whether the name has the step's number, or that of an epoch that is over."""
    progress = checkpoint["loops"].get("fit_loop", {}).get("epoch_loop.batch_progress", {})
    counters = {"step": checkpoint.get("global_step")}
    if progress.get("is_last_batch"):
        counters["epoch"] = checkpoint.get("epoch")
    name = os.path.basename(path)
    return any(re.search(rf"{word}\D?0*{count}(?!\d)", name) for word, count in counters.items())


def _remove_after(earlier: list[Future[Any]], path: str) -> None:
    if all(future.exception() is None for future in earlier):
        _remove(path)


def _remove(path: str) -> None:
    """Through fsspec, with which Lightning lists its checkpoints too."""
    from fsspec.core import url_to_fs

    files, inner = url_to_fs(path)
    with contextlib.suppress(FileNotFoundError):
        files.rm_file(inner)
