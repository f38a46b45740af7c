"""`gpuarr.dcp.Reader`."""

import contextlib
import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    LoadPlan,
    LoadPlanner,
    Metadata,
    StorageReader,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.futures import Future

from gpuarr.checkpoint.loading import dense_array, read_tree, restore
from gpuarr.checkpoint.tree import show
from gpuarr.dcp import keys
from gpuarr.dcp.places import StorageOptions, is_location
from gpuarr.devices import intake, torch_tensors
from gpuarr.devices.placement import Placement
from gpuarr.errors import GpuarrError, UnsupportedError, naming
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.formats.tree_spec import Instance, Leaf, Path
from gpuarr.formats.windows import box_of
from gpuarr.kinds.opening import OpenFile, omissions_of, open_stored, warn_of
from gpuarr.layout.grid import slabs
from gpuarr.layout.indexing import whole
from gpuarr.pipeline.call import Call, Progress, Settings, check_progress
from gpuarr.reading.outputs import fill_all
from gpuarr.reading.results import STREAMED_BYTES, Results, check_out, read_new
from gpuarr.storage.location import Location, Where

_HOST_TENSOR = Placement(None, True, "torch")


class Reader(StorageReader):
    """Each rank reads the chunks under its own parts, whatever the number of ranks that saved them.

    It also reads what `gpuarr.checkpoint.save` wrote, and any file of named arrays. The options
    are `gpuarr.checkpoint.load`'s.

    Args:
        path: A path or a URL. Without it, give the load a `checkpoint_id`.

    Example:
        dcp.load(state, storage_reader=gpuarr.dcp.Reader("last.h5"))
    """

    def __init__(
        self,
        path: Where | None = None,
        *,
        engine: str = "auto",
        verify: bool = True,
        threads: int | None = None,
        progress: Progress = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_progress(progress)
        self._settings = Settings.parse(engine, threads)
        self._verify, self._progress = verify, progress
        self._storage = StorageOptions(storage_options)
        self._path: Location | None = None
        self._opened: tuple[OpenFile, dict[str, Any]] | None = None  # with its values by key
        self.reset(path)  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._path = self._storage.locate(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_location(checkpoint_id)

    # With keyword arguments, torch would ask again for one rank's own metadata.
    def read_metadata(self) -> Metadata:
        if self._path is None:
            raise TypeError("give the Reader a path, or give the load a checkpoint_id")
        file = open_stored(self._path, self._verify)
        paths: dict[str, Path] = {}
        values: dict[str, Any] = {}
        for path, value in _values_in(file):
            key = keys.key_of(path)
            if paths.setdefault(key, path) is not path:
                raise UnsupportedError(
                    f"torch would call both {show(paths[key])} and {show(path)} of {file.path} "
                    f"{key!r}: read it with gpuarr.checkpoint.load"
                )
            values[key] = value
        warn_of(omissions_of(file, (), whole=True))
        self._opened = file, values
        return Metadata({key: _describe(file, value) for key, value in values.items()}, paths)

    def set_up_storage_reader(self, metadata: Metadata, *args: Any, **kwargs: Any) -> None:
        """There is nothing to do: `read_metadata` left the file open."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        assert self._opened is not None
        file, _ = self._opened
        return replace(plan, storage_data=(file.uuid, file.edition))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise GpuarrError(
                f"the ranks found different checkpoints at {self._path}: give them all the same "
                "file, and load again once no save is replacing it"
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        assert self._opened is not None
        (file, values), self._opened = self._opened, None
        with contextlib.closing(file):
            parts, others, state = [], [], getattr(planner, "state_dict", {})
            boxes: dict[object, StoredArray] = {}  # so that a tied tensor is read once
            for item in plan.items:
                value = values[item.storage_index.fqn]
                with naming(item.dest_index.fqn.__repr__):
                    _check_fillable(state.get(item.dest_index.fqn), value)
                if item.type == LoadItemType.BYTE_IO:
                    others.append((item, value))
                    continue
                place = value.array, item.storage_offsets, item.lengths
                if place not in boxes:
                    spans = zip(item.storage_offsets, item.lengths, strict=True)
                    box = tuple(slice(start, start + length) for start, length in spans)
                    boxes[place] = box_of(dense_array(file, value.array), box)
                parts.append((item, boxes[place]))
            self._read_tensors(parts, planner)
            for item, value in others:
                planner.load_bytes(item, _as_torch_saves_it(file, value))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_tensors(
        self, parts: list[tuple[ReadItem, StoredArray]], planner: LoadPlanner
    ) -> None:
        total = sum(array.raw_bytes for _, array in parts)
        # Another planner may lend a temporary tensor, which it takes back in commit_tensor.
        turns = [parts] if _fills_the_state_itself(planner) else [[part] for part in parts]
        with Call(self._settings, self._progress, total, "loading") as call:
            for turn in turns:
                tensors = [planner.resolve_tensor(item).detach() for item, _ in turn]
                targets = []
                for (item, array), tensor in zip(turn, tensors, strict=True):
                    with naming(item.dest_index.fqn.__repr__):
                        if _takes_the_bits(tensor, array):
                            targets.append((array, intake.writable(tensor)))
                            check_out(targets[-1][1], array, array.shape, None)
                        else:
                            _convert_into(tensor, array, call)
                fill_all(targets, Results(call, host_allowed=True))
                call.close_lanes()  # which waits for the GPU
                for (item, _), tensor in zip(turn, tensors, strict=True):
                    planner.commit_tensor(item, tensor)


def _values_in(file: OpenFile) -> Iterable[tuple[Path, Any]]:
    if TREE_NAME not in file.arrays:  # such as a safetensors file
        names = [name for name, _ in file.arrays.items()]  # which opens them together
        return [(tuple(name.split("/")), Leaf(name, "torch")) for name in names]
    state = read_tree(file)
    if not isinstance(state, Mapping):
        raise UnsupportedError(
            f"torch loads a dict, which {file.path} does not hold: use gpuarr.checkpoint.load"
        )
    return keys.flatten(state)


def _describe(file: OpenFile, value: Any) -> TensorStorageMetadata | BytesStorageMetadata:
    """A tensor is given as one chunk, so that a rank asks for each of its parts once."""
    if not keys.is_tensor(value):
        return BytesStorageMetadata()
    array = dense_array(file, value.array)
    dtype, shape = getattr(torch, torch_tensors.check_dtype(array.dtype)), torch.Size(array.shape)
    chunk = ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
    return TensorStorageMetadata(TensorProperties(dtype), shape, [chunk])


def _as_torch_saves_it(file: OpenFile, node: Any) -> io.BytesIO:
    """A planner takes a value in no other form."""
    value = restore(file, node)
    if isinstance(node, Leaf) and node.pickled:
        return io.BytesIO(value)
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return stream


def _check_fillable(live: Any, saved: Any) -> None:
    """Refuse the loads that torch would silently get wrong."""
    if not isinstance(live, torch.Tensor):
        return
    if keys.is_tensor(saved):
        # torch takes every part for one box, which a strided shard may not be.
        if any(hasattr(each, "split_factor") for each in getattr(live, "placements", ())):
            torch_tensors.local_part(live)
    elif isinstance(saved, Instance) or (isinstance(saved, Leaf) and not saved.pickled):
        # It would go into the state's dict, and leave the model's own tensor as it was.
        raise TypeError(
            "it was not saved as a dense tensor of torch's, so torch would not fill one with it: "
            "use gpuarr.checkpoint.load(path, out=state)"
        )


def _fills_the_state_itself(planner: LoadPlanner) -> bool:
    steps = ("resolve_tensor", "transform_tensor", "commit_tensor")
    return all(getattr(type(planner), s, None) is getattr(DefaultLoadPlanner, s) for s in steps)


def _takes_the_bits(tensor: torch.Tensor, array: StoredArray) -> bool:
    is_plain = type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg())
    is_alike = tensor.dtype == getattr(torch, array.dtype.name)
    return is_plain and is_alike and (tensor.is_cpu or tensor.is_cuda)


def _convert_into(tensor: torch.Tensor, array: StoredArray, call: Call) -> None:
    """By `copy_`, as torch's own reader does it, but a slab at a time."""
    if tensor.shape != array.shape:
        raise ValueError(f"the planner gave shape {tuple(tensor.shape)} for shape {array.shape}")
    if tensor.is_meta:
        torch_tensors.check_has_values(tensor)
    is_whole = type(tensor) is not torch.Tensor or array.raw_bytes <= STREAMED_BYTES
    for box in [None] if is_whole else slabs(array.shape, array.dtype.itemsize, STREAMED_BYTES):
        part, target = (array, tensor) if box is None else (box_of(array, box), tensor[box])
        target.copy_(read_new(part, whole(part.shape), _HOST_TENSOR, Settings("cpu")))
        call.advance(part.raw_bytes)
