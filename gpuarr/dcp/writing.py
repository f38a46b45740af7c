"""`gpuarr.dcp.Writer`."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from gpuarr.api.compression_options import CompressionOptions
from gpuarr.api.planning import Contents
from gpuarr.api.saving import Save
from gpuarr.checkpoint import tree
from gpuarr.dcp import keys, unfinished
from gpuarr.dcp.places import StorageOptions, is_location
from gpuarr.dcp.planning import Layout
from gpuarr.dcp.rank_file import Written, write_rank_file
from gpuarr.errors import UnsupportedError
from gpuarr.formats.manifest import TREE_NAME, check_attrs
from gpuarr.formats.sharded_spec import ShardedSpec, rank_shard
from gpuarr.formats.tree_spec import Leaf
from gpuarr.kinds.sharded.writing import AnyShardedSave, sharded_save, sharded_target
from gpuarr.pipeline.call import Call, Progress, Settings
from gpuarr.storage.location import Where, as_target
from gpuarr.storage.transaction import sync_folder


class Writer(StorageWriter):
    """Each rank writes one file, and the coordinator then publishes the HDF5 file that lists them.

    The options are `gpuarr.checkpoint.save`'s. Unless `sync` is False, all is flushed to stable
    storage by the time that the save returns. An earlier checkpoint at `path` is whole until then.

    Args:
        path: A path that all ranks share, or a bucket's URL. Missing folders are made. Without
            it, give the save a `checkpoint_id`.

    Example:
        dcp.save(state, storage_writer=gpuarr.dcp.Writer("last.h5"))
    """

    def __init__(
        self,
        path: Where | None = None,
        *,
        codec: str = "auto",
        level: int | None = None,
        chunks: Any = None,
        attrs: Mapping[str, Any] | None = None,
        keep_bits: Any = None,
        abs_error: Any = None,
        engine: str = "auto",
        threads: int | None = None,
        sync: bool | None = None,
        progress: Progress = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        compression = CompressionOptions.parse(codec, level, keep_bits, abs_error)
        sync = True if sync is None else sync
        self._options = compression, Settings.parse(engine, threads), sync, progress
        self._chunks, self._attrs = chunks, check_attrs(attrs)
        self._storage = StorageOptions(storage_options)
        self._path: Any = None
        if path is not None:
            self._aim_at(path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            unfinished.wait_for_earlier_ones()  # which may be using this Writer
            self._aim_at(checkpoint_id)

    def storage_meta(self) -> None:
        """A save's first step. It comes before any use of the planner, which saves may share."""
        unfinished.wait_for_earlier_ones()
        unfinished.abandon_those_that_failed()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_location(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError(
                "one rank must learn that all have written before it publishes the checkpoint: "
                "drop use_collectives=False"
            )
        job = self._job()
        # On every rank, since a network file system remembers for a while that one was missing.
        if isinstance(job.path, str):
            _make_folders(os.path.dirname(job.path), bool(job.sync))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if not all(getattr(plan, "usable", True) for plan in plans):
            raise _no_plan_caching()
        job = self._job()
        staged = sharded_save(sharded_target(job.path), job.sync)
        layout = Layout(plans, staged.folder_name, job, self._chunks)
        unfinished.add(staged, layout)
        staged.begin()
        tasks = zip(plans, layout.assignments, strict=True)
        return [replace(plan, storage_data=task) for plan, task in tasks]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        if getattr(planner, "_enable_plan_caching", False):  # now, and not only at the next save
            raise _no_plan_caching()
        written = write_rank_file(plan.items, planner, plan.storage_data, self._job())
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(""), written.stored_bytes, written)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        staged, layout = unfinished.take()
        try:
            self._publish(staged, layout, [result.storage_data for (result,) in results])
        except BaseException:
            staged.abandon()
            raise

    def _publish(self, staged: AnyShardedSave, layout: Layout, ranks: list[Written]) -> None:
        state, sharded = _state_of(layout, ranks)
        description = tree.describe(state, lambda value, _: value if type(value) is Leaf else None)
        contents, format = Contents(), self._job().format
        contents.add(TREE_NAME, np.frombuffer(description, np.uint8))
        for written in ranks:
            for key, scalar in written.scalars.items():
                contents.add(layout.names[key], scalar)
        manifest = contents.plan(format, layout.lossless, None, False, self._attrs)
        sizes = {
            rank_shard(staged.folder_name, rank).file: written.stored_bytes
            for rank, written in enumerate(ranks)
            if written.stored_bytes
        }
        with staged.commit(sizes) as file, Call(Settings("cpu")) as call:
            contents.write(file, format, replace(manifest, sharded=sharded), call)

    def _aim_at(self, path: Where) -> None:
        self._path = sharded_target(self._storage.locate(path))
        self._job()  # so that a bad option shows now

    def _job(self) -> Save:
        if self._path is None:
            raise TypeError("give the Writer a path, or give the save a checkpoint_id")
        path = as_target(self._path)
        return Save.parse(None, path, *self._options, wait=True, storage_options=None)


def _state_of(layout: Layout, ranks: list[Written]) -> tuple[Any, tuple[ShardedSpec, ...]]:
    """The tree, and the arrays that its leaves name."""
    on_gpu = set[str]().union(*(written.on_gpu for written in ranks))
    specs = dict(layout.tensors)
    tensors = itertools.chain(specs, *(written.scalars for written in ranks))
    values: dict[str, Any] = {k: Leaf(layout.names[k], "torch", k in on_gpu) for k in tensors}
    for rank, written in enumerate(ranks):
        values.update(written.plain)
        for key, size in written.pickled.items():
            specs[key] = layout.pickled(key, rank, size)
            values[key] = Leaf(specs[key].name, "numpy", pickled=True)
    state = keys.nest({path: values[key] for key, path in layout.paths.items()})
    return state, tuple(specs.values())


def _make_folders(folder: str, sync: bool) -> None:
    if not os.path.exists(folder):
        _make_folders(os.path.dirname(folder), sync)
        os.makedirs(folder, exist_ok=True)
        if sync:
            sync_folder(os.path.dirname(folder))


def _no_plan_caching() -> UnsupportedError:
    return UnsupportedError(
        "each save tells the ranks a new folder, which a cached plan would keep from them: make "
        "the planner without enable_plan_caching=True"
    )
