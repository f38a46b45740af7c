"""A training state against torch.save, and the pause that a background save costs its caller."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from bench import disk, state_dicts, targets
from bench.compare import compare
from bench.contenders import OURS, TORCH, for_checkpoints
from bench.options import Options
from bench.report import Report, in_mib
from bench.results import Target
from bench.state_dicts import DictWorker, Tensors
from bench.timing import interleave, timed
from bench.workloads import dense

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARRAY_MIB = 1024
STEPS = 3


def run(options: Options, report: Report) -> None:
    """SmolLM2 (270 MB to download) with AdamW's state, and the pause of wait=False."""
    import torch

    options = replace(options, gpu=False)
    array = dense(options.mib or ARRAY_MIB)
    ratio = _pauses("one array", {"data": torch.from_numpy(array)}, array.copy, options, report)
    name = "wait=False: pause against a copy"
    report.targets.append(Target(name, ratio, 1.3, at_most=True, as_stated=not options.mib))
    del array
    weights = weights_of_model(options, report)
    if weights is None:
        return
    for dtype in ("bfloat16", "float32"):
        state, name = training_state(weights, getattr(torch, dtype)), f"SmolLM2 in {dtype}"
        _round_trips(name, state, options, report)
        _pauses(name, state, partial(_clone_all, state), options, report)
    report.note(
        f"Everything is in host memory. The state is that of {STEPS} AdamW steps on random "
        "gradients. gpuarr flushes its file, which leaves it out of the cache. torch.save does not."
    )


def weights_of_model(options: Options, report: Report) -> Tensors | None:
    """None, with a note, if it is out of reach."""
    if not report.can_run(MODEL, "huggingface_hub", "safetensors"):
        return None
    try:
        weights = state_dicts.model(MODEL)
    except OSError as error:
        report.note(f"Left out, as it could not be fetched ({type(error).__name__}): {MODEL}.")
        return None
    return state_dicts.first(weights, options.mib) if options.mib else weights


def training_state(weights: Tensors, dtype: Any) -> dict[str, Any]:
    import torch

    parameters = {name: torch.nn.Parameter(w.to(dtype, copy=True)) for name, w in weights.items()}
    optimizer, rng = torch.optim.AdamW(parameters.values(), 1e-4), torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        for parameter in parameters.values():
            parameter.grad = torch.randn(parameter.shape, generator=rng).mul_(1e-3).to(dtype)
        optimizer.step()
    model = OrderedDict((name, parameter.detach()) for name, parameter in parameters.items())
    return {"model": model, "optimizer": optimizer.state_dict(), "step": STEPS}


def _clone_all(state: Any) -> list[Any]:
    return [tensor.clone() for tensor in state_dicts.tensors_in(state)]


def _round_trips(name: str, state: Any, options: Options, report: Report) -> None:
    with state_dicts.staged(name, state, options.scratch) as source:
        comparison = compare(source, for_checkpoints(), options, report, repeats=7, kind=DictWorker)
    report.add_results(comparison.results)
    ours, torch = map(comparison.of, (OURS, TORCH))
    if ours and torch:
        ratio, as_stated = ours.seconds / torch.seconds, not options.mib
        label = f"{name}: time against torch"
        report.targets.append(Target(label, ratio, 1, at_most=True, as_stated=as_stated))
        targets.smaller(report, ours, torch, 1, as_stated)


def _pauses(
    name: str, state: Any, copy: Callable[[], object], options: Options, report: Report
) -> float:
    """Returns gpuarr's pause over the time of a plain copy."""
    import torch.distributed.checkpoint as distributed

    import gpuarr

    path, folder = options.scratch / "background.h5", options.scratch / "distributed"

    def clocked(start: Callable[[], Any]) -> tuple[float, float]:
        pause, result = timed(start)
        rest = timed(result.result)[0] if isinstance(result, Future) else 0
        disk.remove(path)
        disk.remove(folder)
        return pause, pause + rest

    starts = {
        "a plain copy": copy,
        "gpuarr": partial(gpuarr.checkpoint.save, state, path, wait=False),
        "async_save": partial(distributed.async_save, state, checkpoint_id=folder, no_dist=True),
    }
    starts["gpuarr"]().result()
    if state_dicts.digest(gpuarr.checkpoint.load(path)) != state_dicts.digest(state):
        report.fail(f"the background save of {name} differs from its source")
    with warnings.catch_warnings(action="ignore"):  # That there is no process group.
        jobs = {who: partial(clocked, start) for who, start in starts.items()}
        runs = interleave(jobs, (options.repeats or 7) + 1)
    pauses = {who: median(pause for pause, _ in each[1:]) for who, each in runs.items()}
    mib = in_mib(sum(tensor.nbytes for tensor in state_dicts.tensors_in(state)))
    row = {"state": name, "MiB": mib} | {f"{who}, ms": 1e3 * s for who, s in pauses.items()}
    for who in ("gpuarr", "async_save"):
        row[f"{who} done, ms"] = 1e3 * median(whole for _, whole in runs[who][1:])
    report.add_row("The caller's pause", row)
    return pauses["gpuarr"] / pauses["a plain copy"]
