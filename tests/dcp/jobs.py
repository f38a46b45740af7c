"""What each rank does in the tests. The only collectives are FSDP2's own and the checkpoint's."""

import contextlib
import io
import itertools
import os
import runpy
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import gpuarr
from gpuarr.dcp import Reader, Writer
from tests.support.intercepting import intercepting

WRITER_STEPS = (
    "set_up_storage_writer",
    "prepare_local_plan",
    "prepare_global_plan",
    "write_data",
    "finish",
)


def mesh_of(device, *shape):
    if device == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    names = ("dp", "tp")[: len(shape) or 1]
    return init_device_mesh(device, shape or (dist.get_world_size(),), mesh_dim_names=names)


def engine_for(device):
    return {"engine": "gpu" if device == "cuda" else "auto"}


def noise(shape, seed=0, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 50).to(dtype)


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor.to(mesh.device_type), mesh, placements, src_data_rank=None)


def parts_of(state):
    """A copy on the host, with each DTensor as its shape, its offsets and this rank's part."""
    if isinstance(state, DTensor):
        (chunk,) = state.__create_chunk_list__()
        return "part", state.shape, chunk.offsets, state.to_local().detach().cpu().clone()
    if isinstance(state, dict):
        return {key: parts_of(value) for key, value in state.items()}
    return state.detach().cpu().clone() if isinstance(state, torch.Tensor) else state


def joined(states):
    """The whole state, from each rank's `parts_of`."""
    first = states[0]
    if isinstance(first, dict):
        return {key: joined([state[key] for state in states]) for key in first}
    if not (isinstance(first, tuple) and first[0] == "part"):
        return first
    whole = torch.zeros(first[1], dtype=first[3].dtype)
    for _, _, offsets, part in states:
        whole[tuple(slice(at, at + n) for at, n in zip(offsets, part.shape, strict=True))] = part
    return whole


class Training:
    """FSDP2 with AdamW. The last layer has fewer rows than there are ranks."""

    def __init__(self, device, seed):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(9, 37), torch.nn.LayerNorm(37), torch.nn.Linear(37, 2)
        self.model, self.device = torch.nn.Sequential(*layers).to(device), device
        fully_shard(self.model, mesh=mesh_of(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2 * (seed + 1))

    def step(self, number):
        self.model(
            noise((5, 9), number + dist.get_rank()).to(self.device)
        ).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **parts)


def train_and_save(device, path, torchs_folder):
    training = Training(device, 0)
    for number in range(2):
        training.step(number)
    dcp.save({"run": training, "step": 2}, storage_writer=Writer(path, **engine_for(device)))
    dcp.save({"run": training, "step": 2}, checkpoint_id=torchs_folder)
    return parts_of({"run": training.state_dict(), "step": 2})


def resume(device, path, torchs_folder):
    """The state once loaded and after a step, by way of gpuarr and then of torch's own files."""
    states = []
    for reader in (Reader(path, **engine_for(device)), dcp.FileSystemReader(torchs_folder)):
        state = {"run": Training(device, 1), "step": 0}
        dcp.load(state, storage_reader=reader)
        states.append(parts_of({"run": state["run"].state_dict(), "step": state["step"]}))
        state["run"].step(2)
        states.append(parts_of(state["run"].state_dict()))
    return states


def _two_layers(device, seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 8)).to(device)


def save_tensor_parallel(device, path):
    """Two by two: FSDP2 over tensor parallel, whose parts are strided."""
    mesh, model = mesh_of(device, 2, 2), _two_layers(device, 0)
    whole = parts_of(model.state_dict())
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    fully_shard(parallelize_module(model, mesh["tp"], plan, src_data_rank=None), mesh=mesh["dp"])
    dcp.save(model.state_dict(), storage_writer=Writer(path, **engine_for(device)))
    return whole


def load_tensor_parallel(device, path):
    """On four ranks, it is under FSDP2 again."""
    model, plan = _two_layers(device, 1), {"0": RowwiseParallel(), "1": ColwiseParallel()}
    if dist.get_world_size() == 4:
        mesh = mesh_of(device, 2, 2)
        parallelize_module(model, mesh["tp"], plan, src_data_rank=None)
        fully_shard(model, mesh=mesh["dp"])
    else:
        parallelize_module(model, mesh_of(device), plan, src_data_rank=None)
    dcp.load(model.state_dict(), storage_reader=Reader(path, **engine_for(device)))
    return parts_of(model.state_dict())


def odd_tensors(seed=0):
    shapes = [(7, 5), (1, 9), (2, 1), (0, 4), (3, 0), (5, 2, 3), (301, 40), (2, 2)]
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.float16, torch.bool]
    pairs = zip(shapes, itertools.cycle(dtypes))
    return {f"x{n}": noise(shape, seed + n, dtype) for n, (shape, dtype) in enumerate(pairs)}


def _odd_state(device, seed, shape, axes):
    mesh = mesh_of(device, *shape)
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    return {name: spread(x, mesh, *placements) for name, x in odd_tensors(seed).items()}


def save_odd(device, path, shape, axes, options=None, seed=0):
    writer = Writer(path, **engine_for(device), **options or {})
    dcp.save(_odd_state(device, seed, shape, axes), storage_writer=writer)


def load_odd(device, path, shape, axes, options=None):
    state = _odd_state(device, 99, shape, axes)
    dcp.load(state, storage_reader=Reader(path, **engine_for(device), **options or {}))
    return parts_of(state)


def save_in_the_background(device, path):
    """The second save starts while the first is under way."""
    earlier, state = (_odd_state(device, seed, (), [0]) for seed in (1, 0))
    savings = [dcp.async_save(each, storage_writer=Writer(path)) for each in (earlier, state)]
    for tensor in state.values():
        tensor.to_local().zero_()
    for saving in savings:
        saving.result()


def load_strided(path):
    """Each rank has two runs of rows, and then the advice is followed."""
    state = {"x": spread(torch.zeros(8, 2), mesh_of("cpu"), _StridedShard(0, split_factor=2))}
    with pytest.raises(dcp.CheckpointException, match=r"'x': .*redistribute it"):
        dcp.load(state, storage_reader=Reader(path))
    state["x"] = state["x"].redistribute(placements=[Shard(0)])
    dcp.load(state, storage_reader=Reader(path))
    return parts_of(state)


def load_rows(path, shape):
    state = {"x": spread(torch.zeros(shape), mesh_of("cpu"), Shard(0))}
    try:
        dcp.load(state, storage_reader=Reader(path[dist.get_rank()]))
    except dcp.CheckpointException as error:
        return {rank: repr(cause) for rank, (cause, _) in error.failures.items()}
    return parts_of(state)


def save_rows(path, shape, options):
    state = {"x": spread(noise(shape), mesh_of("cpu"), Shard(0))}
    dcp.save(state, storage_writer=Writer(path, **options))


def save_alone(path):
    state = {"x": spread(noise((4, 2)), mesh_of("cpu"), Shard(0))}
    try:
        dcp.save(state, storage_writer=Writer(path), no_dist=True)
    except dcp.CheckpointException as error:
        return str(error)


def version(number):
    return {"x": noise((6, 4), number), "number": number}


def save_with_a_fault(device, path, number, victim, nth, kill, options=None, in_files=True):
    """Fail or kill one rank at the nth of its steps. Gives that step, and whether the save failed.

    The steps are the start and the end of each of the Writer's methods, and each change to a file.
    """
    state, counter, reached = version(number), itertools.count(), []
    state["x"] = spread(state["x"], mesh_of(device), Shard(0))
    writer = Writer(path, **engine_for(device), **options or {})

    def step(name):
        if dist.get_rank() == victim and next(counter) == nth:
            reached.append(name)
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(28, "injected")

    def watch(name, method):
        def watched(*arguments, **keywords):
            step(f"before {name}")
            result = method(*arguments, **keywords)
            step(f"after {name}")
            return result

        return watched

    for name in WRITER_STEPS:
        setattr(writer, name, watch(name, getattr(writer, name)))
    with intercepting(lambda _, name, *rest: step(name)) if in_files else contextlib.nullcontext():
        try:
            dcp.save(state, storage_writer=writer)
        except (dcp.CheckpointException, RuntimeError):  # the second is gloo's
            return reached, True
    return reached, False


def fail_at_each_step(device, path, victim, options=None):
    """For each step: its name, whether the save failed, its number, and what the path then held."""
    outcomes = []
    for nth in itertools.count():
        reached, failed = save_with_a_fault(device, path, nth + 1, victim, nth, False, options)
        found = gpuarr.checkpoint.load(path, "cpu", **options or {})
        dist.broadcast_object_list(shared := [reached], victim)
        outcomes.append((shared[0], failed, nth + 1, found))
        if not shared[0]:
            return outcomes
        dist.barrier()


def run_example(device, folder, steps):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "resume_fsdp.py"))
    mesh_of(device)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        example["train"](folder, steps, 2, device)
    return printed.getvalue()
