"""`gpuarr.Loader`: shuffled batches, prefetched and delivered to a device."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuarr import _native, process
from gpuarr.datasets import arguments, dicts, order
from gpuarr.datasets.columns import LENGTHS_SUFFIX, check_row_reads, in_groups
from gpuarr.datasets.dataset import Dataset
from gpuarr.datasets.gpu_rows import GpuWindows
from gpuarr.datasets.joined import Rows, ascends
from gpuarr.datasets.planning import plan_draws, plan_reads
from gpuarr.datasets.prefetch import Prefetcher, Share
from gpuarr.datasets.ranks import Ranks, Role
from gpuarr.devices import cuda, host
from gpuarr.devices.feed import Feed, StagedBatch, check_deliverable
from gpuarr.devices.placement import Placement
from gpuarr.engines.spec import whole_number
from gpuarr.layout.selection import as_array
from gpuarr.layout.sizes import format_bytes
from gpuarr.pipeline.call import Settings
from gpuarr.storage.location import Where, is_file_object

Batch = dict[str, Any]

_COUNTS = ("epoch", "division", "restart", "batch")
# The settings in a state that differ between ranks that each have their own shard.
_OF_ONE_SHARD = ("shard", "rows", "selection", "weights", "buffer", "layout")
_DIFFERENCES = {
    "selection": "for other rows, or other files",
    "layout": "for a file with other arrays or chunks",
    "weights": "with other weights",
    "shard": "with the rows divided among the ranks in another way",
}


@dataclass
class _Progress:
    epoch: int
    # Ranks divide the rows anew only after a whole pass, since one of them may leave a pass alone.
    division: int
    restart: int = 0  # how many passes of this division were left early
    batch: int = 0  # how many have been delivered
    settings: Mapping[str, Any] | None = None  # with which they were
    is_started: bool = False  # so the next pass is of the next epoch

    def following(self) -> "_Progress":
        if self.settings is not None and self.batch == self.settings["batches"]:
            return _Progress(self.epoch + 1, self.division + 1)
        return _Progress(self.epoch + 1, self.division, self.restart + 1)


class Loader:
    """Batches of a Dataset, as dicts of arrays. Without `weights`, an epoch has every row once.

    Args:
        dataset: A `gpuarr.Dataset`, or the path, glob or list of paths for one.
        shuffle: Read long ranges of the file in random order, and mix them within `buffer`.
            The order is fixed by `seed` and the epoch, and each pass starts a new epoch.
        buffer: The memory for decoded rows. Data that fits is read once and kept. With no
            transform, rows that are going to a GPU with room to spare are decoded and kept there.
        device, framework: As for `gpuarr.load`. Strings and bytes stay on the host.
        rank, world_size: By default torch.distributed's when a pass starts. Ranks get disjoint
            rows, and equal numbers of batches. A rank's own `shard` is not divided again.
        drop_last: Deliver only full batches.
        pad_value: Pads a ragged array `x`, which comes with `x_lengths`. Can be a dict by name.
        transform: Takes a batch on the host and returns the dict to deliver. Runs on threads.
            The batch's `rng` is a NumPy Generator, fixed by seed, epoch, rank and batch number.
        weights: A number for each row, or a stored array's name. An epoch is then `len(dataset)`
            draws with replacement, in proportion to them.
        threads: How many decode, and make batches, at once. It never changes the order.
        storage_options: As for `gpuarr.load`, where `dataset` is a URL.

    Example:
        for batch in gpuarr.Loader(train, batch_size=64, framework="torch"):
            loss = criterion(model(batch["data"]), batch["labels"])
    """

    batch_sampler = None  # Lightning reads this from whatever has a `sampler`

    def __init__(
        self,
        dataset: Dataset | Where | Sequence[Where],
        batch_size: int = 256,
        shuffle: bool = True,
        seed: int = 0,
        buffer: int | str = "1GB",
        device: Any = "auto",
        framework: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        pad_value: Any = 0,
        transform: Callable[[Batch], Mapping[str, Any]] | None = None,
        *,
        weights: Any = None,
        threads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.dataset = _as_dataset(dataset, storage_options)
        self.batch_size = arguments.at_least(1, batch_size, "batch_size")
        self._ranks = Ranks(rank, world_size)
        self._shuffle = arguments.flag(shuffle, "shuffle")
        self._drop_last = arguments.flag(drop_last, "drop_last")
        self._seed = whole_number(seed, "seed")
        self._buffer = arguments.parse_buffer(buffer)
        self._device, self._framework = device, framework
        self._threads = Settings.parse("auto", threads).threads
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a batch, or None, not {transform!r}")
        self._transform = transform
        self._progress = _Progress(0, 0)
        self._pads = arguments.parse_pads(pad_value, self.dataset._columns())
        self._totals = None if weights is None else self._running_totals(weights)
        self._weights_checksum = None if self._totals is None else _native.crc32c(self._totals)
        self._rows_checksum = _checksum(self.dataset._rows) ^ self.dataset._contents.checksum()
        self._planned: Share | None = None
        if not self._ranks.lack_one():
            self._share()  # bad arguments are refused now, rather than in the loop

    def __len__(self) -> int:
        return self._share().batches.count

    def __iter__(self) -> Iterator[Batch]:
        """A pass starts when its first batch is asked for. Lightning calls `iter` just to check."""
        share, last = self._share(), self._progress
        if last.is_started:
            last = last.following()
        batch, settings = self._first_batch(last, share), self._order_settings(share)
        self._progress = replace(last, batch=batch, settings=settings, is_started=True)
        yield from self._run(self._progress, share)

    @property
    def rank(self) -> int:
        return self._ranks.find(self.dataset._shards).rank

    @property
    def world_size(self) -> int:
        return self._ranks.find(self.dataset._shards).world_size

    @property
    def epoch(self) -> int:
        """That of the pass that is under way or was left early, and otherwise that of the next."""
        return self._progress.epoch

    @property
    def sampler(self) -> Any:
        """Has only `set_epoch`, which Lightning and loops written for a DataLoader call here."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A loaded state of the same epoch stays in force."""
        epoch = arguments.at_least(0, epoch, "epoch")
        if self._progress.is_started or epoch != self.epoch or not self._progress.batch:
            self._progress = _Progress(epoch, epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as JSON values. One rank's serves them all."""
        progress = self._progress
        settings = progress.settings or self._order_settings(self._share())
        counts = {name: getattr(progress, name) for name in _COUNTS}
        return {**settings, "seed": self._seed, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from where `state_dict` was called, with that seed."""
        if not isinstance(state, Mapping) or not state.keys() >= {"seed", "epoch", "batch", "rows"}:
            raise ValueError("load_state_dict takes what a gpuarr.Loader's state_dict returned")
        seed = whole_number(state["seed"], "seed")
        state = {"division": state["epoch"], "restart": 0, **state}
        epoch, division, restart, batch = (arguments.at_least(0, state[n], n) for n in _COUNTS)
        progress = _Progress(epoch, division, restart, batch, state if batch else None)
        # A state of several ranks may be loaded before they meet. The pass checks it in any case.
        if state.get("world_size") == 1 or not self._ranks.are_open():
            self._first_batch(progress, self._share())
        self._seed, self._progress = seed, progress

    def __repr__(self) -> str:
        return f"<gpuarr.Loader of batches of {self.batch_size} from {self.dataset!r}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planned": None}  # it holds open arrays and decoded rows

    def _share(self) -> Share:
        role = self._ranks.find(self.dataset._shards)
        if self._planned is None or self._planned.role != role:
            self._planned = None  # its rows would count against the memory for the new one
            self._planned = self._plan(role)
        return self._planned

    def _plan(self, role: Role) -> Share:
        # Whatever starts the process group late also selects each rank's GPU late.
        placement = Placement.parse(self._device, self._framework)
        columns, rows, size = self.dataset._columns(), self.dataset._rows, self.batch_size
        if role.has_own_shard:
            bounds = self.dataset._size_bounds
            batches = order.Batches.among(range(len(rows)), bounds, size, self._drop_last)
        else:
            batches = order.Batches.of(len(rows), size, role.rank, role.world_size, self._drop_last)
        if not self._shuffle:  # this rank gets the same rows in every epoch, and needs no others
            rows = order.pick(rows, batches.share)
            batches = order.Batches(range(len(rows)), size, batches.count)
        elif not ascends(rows):
            rows = np.sort(as_array(rows))
        plan = plan_reads(columns, rows, self._buffer)
        share = Share(role, placement, batches, columns, rows, plan, self._pads, {})
        self._check_arrays(share)
        self._check_buffer(share)
        return share

    def _running_totals(self, weights: Any) -> np.ndarray | None:
        """Of the weights, in the order of the rows in the file."""
        if not self._shuffle:
            raise ValueError("weights draws rows at random: drop shuffle=False, or weights=")
        weights = arguments.parse_weights(self.dataset._for_each_row(weights, "weights"))
        if not len(weights):
            return None
        if not ascends(self.dataset._rows):
            weights = weights[np.argsort(as_array(self.dataset._rows), kind="stable")]
        totals = np.cumsum(weights, out=weights)
        totals /= totals[-1]
        return totals

    def _first_batch(self, progress: _Progress, share: Share) -> int:
        """Where a pass goes on from a loaded state. Between epochs, any setting may change."""
        saved, count = progress.settings, share.batches.count
        if saved is None:
            return 0
        if progress.batch == saved.get("batches"):
            return count
        settings = self._order_settings(share)
        del settings["batches"]  # which follows from the others
        if share.role.has_own_shard and saved.get("shard") not in (None, share.role.rank):
            for name in _OF_ONE_SHARD:  # the rank that saved it checks these
                del settings[name]
        for name, value in settings.items():
            if saved.get(name) != value:
                difference = (
                    f"with {name}={saved.get(name)!r}, but this Loader has {name}={value!r}"
                )
                raise ValueError(
                    f"the state was saved mid-epoch {_DIFFERENCES.get(name, difference)}, so rows "
                    "would repeat or be lost: make the Loader as it was, or start the epoch again "
                    'with load_state_dict(state | {"batch": 0})'
                )
        if progress.batch > count:
            raise ValueError(f"the state is at batch {progress.batch}, but an epoch has {count}")
        return progress.batch

    def _run(self, progress: _Progress, share: Share) -> Iterator[Batch]:
        key = (self._seed, progress.epoch)
        epoch = self._epoch(share, progress)
        dicts.introduce()  # before the threads would race to
        feed, gpu = Feed(share.placement), share.placement.gpu
        on_gpu = GpuWindows(feed)
        if gpu is not None and self._transform is None:
            unread = [column for column in share.columns if column.name not in share.resident]
            on_gpu.reserve(unread, share.rows, share.plan, self._totals is not None)

        def finish(batch: Batch, number: int) -> StagedBatch:
            rng_key = (*key, share.role.rank, number)
            # A new thread is on GPU 0, where a transform would make a context on every rank.
            with contextlib.nullcontext() if gpu is None else cuda.on_device(gpu):
                # An exit must wait for a thread inside the transform, PyTorch or JAX.
                return process.as_user(lambda: feed.stage(self._transformed(batch, rng_key)))

        def send_next() -> None:
            feed.send(prefetcher.take())
            prefetcher.start()

        prefetcher = Prefetcher(share, epoch, progress.batch, self._threads, on_gpu, finish)
        with feed, prefetcher:
            prefetcher.start()
            while progress.batch < share.batches.count:
                if not feed.in_flight:
                    send_next()
                if gpu is not None and prefetcher.is_ready():
                    send_next()  # it uploads while the caller works on the batch before
                yield _counted(feed.receive(), progress)
        if self._progress is progress:  # and not since replaced, as by `set_epoch`
            self._progress = progress.following()

    def _epoch(self, share: Share, progress: _Progress) -> order.Epoch:
        key, restart = (self._seed, progress.epoch), 0
        if not self._shuffle:
            return order.Epoch(share.plan.layout, share.batches, None)
        if self._totals is None:
            if share.role.world_size > 1 and not share.role.has_own_shard:
                key, restart = (self._seed, progress.division), progress.restart
            return order.Epoch(share.plan.layout, share.batches, key, restart=restart)
        drawn = order.draws(self._totals, "draws", *key)
        layout = plan_draws(share.columns, order.pick(share.rows, drawn), share.plan)
        return order.Epoch(layout, share.batches, key, drawn)

    def _transformed(self, batch: Batch, rng_key: tuple[int, ...]) -> Mapping[str, Any]:
        if self._transform is None:
            return batch
        made = self._transform(dicts.seeded_batch(batch, order.random_word("rng", *rng_key)))
        if not isinstance(made, Mapping):
            raise TypeError(f"transform must return the batch as a dict, not {type(made).__name__}")
        return made

    def _order_settings(self, share: Share) -> dict[str, Any]:
        """Everything but the seed and the epoch that decides which rows a batch holds."""
        layout = share.plan.layout
        shape = layout.window_bytes, layout.run_bytes, layout.row_bytes.each, len(layout.run_starts)
        streams = self._shuffle and layout.window_bytes is not None
        return {
            "world_size": share.role.world_size,
            "shard": share.role.rank if share.role.has_own_shard else None,
            "rows": len(self.dataset),
            "selection": self._rows_checksum,
            "batch_size": self.batch_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "weights": self._weights_checksum,
            "buffer": self._buffer if streams else None,
            "layout": _native.crc32c(repr(shape).encode()) if streams else None,
            "batches": share.batches.count,
        }

    def _check_arrays(self, share: Share) -> None:
        for column in share.columns:
            lengths = column.name + LENGTHS_SUFFIX
            if column.name in self._pads and lengths in self.dataset.arrays:
                raise ValueError(
                    f"the lengths of {column.name!r} would hide the file's array {lengths!r}: "
                    "leave that out with gpuarr.Dataset(path, arrays=[...])"
                )
            if column.name not in share.plan.resident:
                check_row_reads(column, self._buffer)
            if self._transform is None:
                check_deliverable(share.placement, column.dtype)

    def _check_buffer(self, share: Share) -> None:
        plan, shown = share.plan, format_bytes(self._buffer)
        try:
            host.check_fits(min(self._buffer, plan.total_bytes))
        except MemoryError:
            free = format_bytes(host.available_memory())
            raise MemoryError(f"buffer is {shown}, but only {free} is free: lower it") from None
        layout = plan.layout
        if self._shuffle and layout.window_bytes is not None and share.batches.count > 1:
            batch_bytes = int(layout.row_bytes.before(layout.rows)) * self.batch_size // layout.rows
            if batch_bytes > layout.window_bytes:
                process.warn_user(
                    f"buffer counts bytes, and {shown} is too few to mix batches of "
                    f"{format_bytes(batch_bytes)}: raise it",
                    UserWarning,
                )


def _as_dataset(dataset: Any, storage_options: Any) -> Dataset:
    paths = dataset if isinstance(dataset, list | tuple | set) else [dataset]
    are_files = all(isinstance(p, str | os.PathLike) or is_file_object(p) for p in paths)
    if isinstance(dataset, Iterator) or are_files:
        return Dataset(dataset, storage_options=storage_options)
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"a Loader takes a gpuarr.Dataset or a path, not {type(dataset).__name__}. Take parts "
            "of a Dataset with its split(), shard() or subset(); store other data with gpuarr.pack."
        )
    if type(dataset).__getitem__ is not Dataset.__getitem__:
        raise TypeError(
            f"a Loader reads whole batches, and would bypass {type(dataset).__name__}.__getitem__: "
            "pass that work as transform="
        )
    return dataset


def _counted(batch: Batch, progress: _Progress) -> Batch:
    """Spares the generator a variable, which would keep the batch alive after the caller's."""
    progress.batch += 1
    return batch


def _checksum(rows: Rows) -> int:
    sums = [_native.crc32c(as_array(group).astype("<i8")) for _, group in in_groups(rows)]
    return _native.crc32c(np.array(sums, "<u4"))
