"""A plugin that has Lightning save its checkpoints with gpuarr, in the background."""

import contextlib
import importlib
import inspect
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import FrameType
from typing import Any

import gpuarr.checkpoint
from gpuarr import process
from gpuarr.checkpoint import leaves, tree
from gpuarr.storage.location import locate

__all__ = ["CheckpointIO"]

_PACKAGES = ("lightning.fabric", "lightning_fabric")  # the second is pytorch_lightning's
_PREFIXES = ("", "datamodule_")  # of the keys for hyperparameters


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
        self._wait, self._options = wait or options.get("engine") == "gpu", options
        self._pending: dict[Future[Any], str] = {}  # saves and removals, with their paths
        self._remover: ThreadPoolExecutor | None = None
        self._watched: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"wait": self._wait, **self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned process must tell its own Lightning of this class."""
        CheckpointIO.__init__(self, **state)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        path = os.fspath(path)
        trainer = None if self._wait else _trainer_that_can_go_on(path)
        options = dict(self._options)
        if storage_options is not None:
            options["storage_options"] = storage_options
        location = locate(path, options.get("storage_options"))
        if isinstance(location, str):
            os.makedirs(os.path.dirname(location) or ".", exist_ok=True)
        checkpoint = _with_plain_hyperparameters(checkpoint)
        self._wait_for(path)
        result = gpuarr.checkpoint.save(checkpoint, path, wait=trainer is None, **options)
        if trainer is not None:
            self._pending[result] = path
            self._watch(trainer.checkpoint_callbacks)
        self._collect(trainer is None)  # last, so that an earlier failure does not cost this save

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
        if all(future.done() for future in self._pending):
            self._collect(True)
            _remove(path)
            return
        self._remover = self._remover or ThreadPoolExecutor(1, "gpuarr-remove")
        self._pending[self._remover.submit(_remove_after, list(self._pending), path)] = path

    def teardown(self) -> None:
        try:
            self._collect(True)
        finally:
            if self._remover is not None:
                self._remover.shutdown()
            self._remover = None
            while self._watched:
                del self._watched.pop().file_exists
        # Only the first rank saves, and any may read next. After an error, some would not come.
        frame = _caller("Trainer._teardown")
        if frame and frame.f_back and frame.f_back.f_code.co_name == "_run":
            frame.f_locals["self"].strategy.barrier()

    def _watch(self, callbacks: list[Any]) -> None:
        """`ModelCheckpoint` numbers a name that is taken, so it must see what is still to land."""
        for callback in callbacks:
            if hasattr(callback, "file_exists") and "file_exists" not in vars(callback):
                callback.file_exists = partial(self._exists, callback.file_exists)
                self._watched.append(callback)

    def _exists(self, file_exists: Any, path: Any, trainer: Any) -> Any:
        self._wait_for(os.fspath(path))
        return file_exists(path, trainer)

    def _wait_for(self, path: str) -> None:
        for future in [future for future, other in self._pending.items() if other == path]:
            future.exception()

    def _collect(self, wait: bool) -> None:
        """Raise the first failure. Those that follow it are often of the same cause."""
        done = [future for future in self._pending if wait or future.done()]
        errors = [future.exception() for future in done]
        for future in done:
            del self._pending[future]
        for error in errors:
            if error is not None:
                raise error


def _caller(name: str) -> FrameType | None:
    """Lightning does not tell a plugin who calls it, or for which Trainer."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != name:
        frame = frame.f_back
    return frame


def _trainer_that_can_go_on(path: str) -> Any:
    """None unless this is `ModelCheckpoint`'s own save, and nothing will use the file at once.

    Others who save, such as a user, a subclass or SLURM's handler, may use it or be killed next.
    """
    frame = _caller("ModelCheckpoint._save_checkpoint")
    if frame is None or frame.f_locals.get("filepath") != path:
        return None
    callback, trainer = frame.f_locals["self"], frame.f_locals["trainer"]
    is_stock = type(callback) is frame.f_globals["ModelCheckpoint"]
    if not is_stock or callback.save_last == "link" or any(map(_uploads, trainer.loggers)):
        return None
    return trainer


def _uploads(logger: Any) -> bool:
    owner = logger.after_save_checkpoint.__qualname__.partition(".")[0]
    return owner not in ("Logger", "TensorBoardLogger") and getattr(logger, "_log_model", True)


def _with_plain_hyperparameters(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A run resumes without them, so one that is code must not stop it."""
    checkpoint = dict(checkpoint)
    for prefix in [each for each in _PREFIXES if f"{each}hyper_parameters" in checkpoint]:
        checkpoint.pop(f"{prefix}hparams_type", None)  # OmegaConf's class
        values = _plain(checkpoint[f"{prefix}hyper_parameters"])
        for name in [name for name in values if not _can_be_saved(values[name])]:
            process.warn_user(
                f"the hyperparameter {name!r} is left out of the checkpoint, which cannot hold a "
                f"{type(values.pop(name)).__name__}: pass it again when you build the model. "
                f"save_hyperparameters(ignore=[{name!r}]) stops this warning."
            )
        checkpoint[f"{prefix}hyper_parameters"] = values
    return checkpoint


def _plain(value: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        with contextlib.suppress(ValueError):  # an interpolation leads nowhere
            return omegaconf.OmegaConf.to_container(value, resolve=True)
        return omegaconf.OmegaConf.to_container(value)
    if isinstance(value, dict):  # Lightning's AttributeDict too
        return {name: _plain(item) for name, item in value.items()}
    return value


def _can_be_saved(value: Any) -> bool:
    def take(part: Any, path: tree.Path) -> tree.Leaf | None:
        found = leaves.take_apart(part)
        return None if found is None else found[0]

    try:
        tree.describe(value, take)
    except TypeError:
        return False
    return True


def _remove_after(earlier: list[Future[Any]], path: str) -> None:
    if all(future.exception() is None for future in earlier):
        _remove(path)


def _remove(path: str) -> None:
    """Through fsspec, with which Lightning lists its checkpoints too."""
    from fsspec.core import url_to_fs

    files, inner = url_to_fs(path)
    with contextlib.suppress(FileNotFoundError):
        files.rm_file(inner)
