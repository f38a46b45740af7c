"""Writing one rank's file: an ordinary one, with an array for each of its pieces."""

import io
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlanner
from torch.distributed.checkpoint.planner import WriteItem

from gpuarr.api.planning import Contents
from gpuarr.api.saving import Save
from gpuarr.api.uploading import new_file
from gpuarr.dcp import keys
from gpuarr.dcp.planning import Assignment, Piece, id_of
from gpuarr.devices import torch_tensors
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import Addressable
from gpuarr.engines.spec import ArraySpec, new_salt, plan_array
from gpuarr.errors import UnsupportedError, naming
from gpuarr.formats.manifest import Manifest
from gpuarr.formats.sharded_spec import rank_shard
from gpuarr.kinds.sharded.writing import folder_beside, shard_location, sharded_target
from gpuarr.pipeline.call import Call


@dataclass
class Written:
    """What one rank tells the coordinator."""

    stored_bytes: int = 0  # with nothing to write, it makes no file
    plain: dict[str, Any] = field(default_factory=dict)
    # These go into the listing file, so that no rank opens another's for an optimizer's counters.
    scalars: dict[str, np.ndarray] = field(default_factory=dict)
    pickled: dict[str, int] = field(default_factory=dict)  # their sizes
    on_gpu: set[str] = field(default_factory=set)


def write_rank_file(
    items: list[WriteItem], planner: SavePlanner, task: Assignment, job: Save
) -> Written:
    if task.pieces.keys() != set(map(id_of, items)):
        raise UnsupportedError(
            "the planner's finish_plan added or dropped items: do that in create_local_plan or "
            "create_global_plan"
        )
    written, contents = Written(), Contents()
    specs: list[ArraySpec] = []
    alike: dict[object, ArraySpec] = {}
    for item in items:
        with naming(item.index.fqn.__repr__):
            memory = _take(item, planner, task, written)
        if memory is None:
            continue
        for piece in task.pieces[id_of(item)]:
            part = memory if piece.box is None else memory[piece.box]
            contents.add_memory(piece.name, part)
            kind = part.shape, part.dtype, piece.compression, piece.chunks
            if kind not in alike:
                alike[kind] = _plan(piece, part, job)
            specs.append(alike[kind].copy(piece.name, new_salt()))
    if not specs:
        return written

    shard = rank_shard(task.folder, task.rank)
    location = shard_location(folder_beside(sharded_target(job.path), task.folder), shard.file)
    manifest, raw_bytes = Manifest(tuple(specs), False, {}, shard.uuid), contents.raw_bytes
    with new_file(location, job.sync, job.progress, raw_bytes) as (file, progress):
        with Call(job.settings, progress, raw_bytes, "saving") as call:
            contents.write(file, job.format, manifest, call)
        return replace(written, stored_bytes=file.size())


def _take(
    item: WriteItem, planner: SavePlanner, task: Assignment, written: Written
) -> Addressable | None:
    """What the file must hold of it, if anything."""
    key, planned = item.index.fqn, item.tensor_data
    if planned is None and _pickles_values_as_they_are(planner):
        value = planner.lookup_object(item.index)
        if keys.is_plain(value, task.most_plain_bytes):
            written.plain[key] = value
            return None
    data = planner.resolve_data(item)
    if isinstance(data, io.BytesIO) and planned is None:
        pickle = np.frombuffer(data.getvalue(), np.uint8)
        written.pickled[key] = pickle.size
        return HostArray.of(pickle) if pickle.size else None
    assert planned is not None and not isinstance(data, io.BytesIO)
    if (data.shape, data.dtype) != (planned.chunk.sizes, planned.properties.dtype):
        raise ValueError(
            f"this rank's part is {data.dtype} of shape {tuple(data.shape)}, but was planned as "
            f"{planned.properties.dtype} of shape {tuple(planned.chunk.sizes)}. For uneven parts, "
            "give DTensor.from_local its shape= and stride=. A planner that changes a tensor must "
            "change its item in create_local_plan too."
        )
    if data.is_cuda:
        written.on_gpu.add(key)
    if data.ndim:
        return torch_tensors.memory_of(data, writing=False)
    torch_tensors.check_has_values(data)
    scalar = torch_tensors.memory_of(data.cpu(), writing=False)
    assert isinstance(scalar, HostArray)
    written.scalars[key] = scalar.bits.copy().view(scalar.dtype)
    return None


def _pickles_values_as_they_are(planner: SavePlanner) -> bool:
    steps = ("resolve_data", "transform_object")
    return all(getattr(type(planner), s, None) is getattr(DefaultSavePlanner, s) for s in steps)


def _plan(piece: Piece, part: Addressable, job: Save) -> ArraySpec:
    chunks = piece.chunks and tuple(map(min, piece.chunks, part.shape))
    encoding = job.format.encoding(part.shape, piece.compression)
    return plan_array(piece.name, part.shape, part.dtype, encoding, piece.compression, chunks, 0)
