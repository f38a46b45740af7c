"""A training state on two ranks, against torch's own files for torch.distributed.checkpoint."""

import ctypes
import gc
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench import disk, state_dicts, targets
from bench.memory import HostPeak
from bench.options import Options
from bench.report import Report, in_mib
from bench.results import Target
from bench.suites.checkpoint import MODEL, STEPS, training_state, weights_of_model
from bench.timing import interleave, timed

RANKS = 2
OURS, TORCH = "gpuarr", "FileSystemWriter"


def run(options: Options, report: Report) -> None:
    """SmolLM2 (270 MB to download) with AdamW's state, saved and loaded by two ranks."""
    import torch

    weights = weights_of_model(options, report)
    if weights is None:
        return
    names = [f"SmolLM2 in {dtype}" for dtype in ("bfloat16", "float32")]
    for name in names:
        state = training_state(weights, getattr(torch, name.split()[-1]))
        torch.save(state, options.scratch / name)
        disk.flush(options.scratch / name)  # Or its writeback would land in someone's timing.
        del state
    report.progress(f"{RANKS} ranks")
    torch.multiprocessing.spawn(_be_a_rank, (names, options.scratch, options.repeats or 7), RANKS)
    ranks = [json.loads((options.scratch / f"{rank}.json").read_text()) for rank in range(RANKS)]
    for name in names:
        _judge(name, [rank[name] for rank in ranks], not options.mib, report)
    report.note(
        f"Each tensor of {MODEL} is split by rows, in host memory, with the state of {STEPS} AdamW "
        "steps on random gradients. Both flush their files. That leaves gpuarr's out of the cache, "
        "and torch's in it; before a cold load, both are dropped from it. A time is the slower "
        "rank's, and the memory is the most in any run."
    )


def _judge(name: str, ranks: list[dict[str, Any]], as_stated: bool, report: Report) -> None:
    rows = {}
    for who in (OURS, TORCH):
        rounds = list(zip(*(rank[who] for rank in ranks), strict=True))
        trials = [trial for each in rounds for trial in each]
        if not all(trial["exact"] for trial in trials):
            report.fail(f"{who} loaded other values of {name} than it saved")
        rows[who] = {"state": name, "storage": who}
        for step in ("save", "load", "cold load"):  # The first round pays for imports.
            rows[who][f"{step} s"] = median(max(t[step] for t in each) for each in rounds[1:])
        rows[who]["files MiB"] = in_mib(trials[0]["stored_bytes"])
        rows[who]["extra MiB a rank"] = in_mib(max(trial["extra_bytes"] for trial in trials))
        report.add_row("Save and load", rows[who])
    size = ranks[0][OURS][0]["stored_bytes"] / ranks[0][TORCH][0]["stored_bytes"]
    extra = rows[OURS]["extra MiB a rank"]
    target = partial(Target, at_most=True, as_stated=as_stated)
    for load in ("load", "cold load"):
        ours, theirs = (rows[who]["save s"] + rows[who][f"{load} s"] for who in (OURS, TORCH))
        report.targets.append(target(f"{name}: save and {load} against {TORCH}", ours / theirs, 1))
    report.targets += [
        target(f"{name}: size against {TORCH}", size, 1),
        target(f"{name}: extra memory of a rank", extra, targets.EXTRA_MEMORY_MIB, "MiB"),
    ]


def _be_a_rank(rank: int, names: list[str], scratch: Path, repeats: int) -> None:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # As torchrun does.
    dist.init_process_group("gloo", (scratch / "meeting").as_uri(), rank=rank, world_size=RANKS)
    take_trials(names, scratch, repeats)
    dist.destroy_process_group()


def take_trials(names: list[str], scratch: Path, repeats: int) -> None:
    """On each rank, which leaves its own in `scratch`."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    from gpuarr.dcp import Reader, Writer

    mesh, folder = dist.device_mesh.init_device_mesh("cpu", (RANKS,)), scratch / "saved"
    storages = {
        OURS: (partial(Writer, folder / "last.h5"), partial(Reader, folder / "last.h5")),
        TORCH: (partial(dcp.FileSystemWriter, folder), partial(dcp.FileSystemReader, folder)),
    }
    trials = {}
    for name in names:
        state = _own_part(torch.load(scratch / name, mmap=True), mesh)
        jobs = {who: partial(_round_trip, state, folder, *made) for who, made in storages.items()}
        trials[name] = interleave(jobs, repeats + 1)
        del state, jobs
    (scratch / f"{dist.get_rank()}.json").write_text(json.dumps(trials))


def _own_part(state: Any, mesh: Any) -> Any:
    """As FSDP2 would hold it."""
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor

    if isinstance(state, dict):
        return {str(key): _own_part(value, mesh) for key, value in state.items()}
    if not isinstance(state, torch.Tensor):
        return state
    if not state.ndim:
        return state.clone()
    return distribute_tensor(state, mesh, [Shard(0)], src_data_rank=None).clone()


def _round_trip(
    state: Any, folder: Path, writer: Callable[[], Any], reader: Callable[[], Any]
) -> dict[str, Any]:
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    parts = [t.to_local() if t.ndim else t for t in state_dicts.tensors_in(state)]
    saved = state_dicts.digest([parts, state["step"]])
    trial: dict[str, Any] = {"exact": True}
    trial["save"], extra = _measure(lambda: dcp.save(state, storage_writer=writer()))
    trial |= {"stored_bytes": disk.stored_bytes(folder), "extra_bytes": extra}
    for step in ("load", "cold load"):
        if step == "cold load":
            disk.drop_cache(folder)
        state["step"] = None
        for part in parts:
            part.zero_()
        trial[step], extra = _measure(lambda: dcp.load(state, storage_reader=reader()))
        trial["extra_bytes"] = max(trial["extra_bytes"], extra)
        trial["exact"] &= state_dicts.digest([parts, state["step"]]) == saved
    if dist.get_rank() == 0:
        disk.remove(folder)
    return trial


def _measure(job: Callable[[], object]) -> tuple[float, int]:
    """Its seconds and its peak memory."""
    import torch.distributed as dist

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or what an earlier run freed would hide this one's use.
    HostPeak.reset()
    memory = HostPeak()
    dist.barrier()
    return timed(job)[0], memory.peak()
