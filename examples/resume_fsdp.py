"""Train with FSDP2, keep the last three checkpoints, and resume from the newest.

torchrun --nproc-per-node 2 examples/resume_fsdp.py checkpoints --steps 100

Run it again with more steps, or with another number of processes, and it goes on from there.
"""

import argparse
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gpuarr

KEPT, FILE_NAME = 3, "state.h5"
WIDTH, BATCH_ROWS = 32, 48


class Training:
    """A small model that learns the mean of each row."""

    def __init__(self, device):
        torch.manual_seed(0)
        layers = torch.nn.Linear(WIDTH, 128), torch.nn.GELU(), torch.nn.Linear(128, 1)
        self.model, self.device, self.step = torch.nn.Sequential(*layers).to(device), device, 0
        fully_shard(self.model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)

    def take_step(self):
        """The batch follows from the step, so a resumed run sees the same data."""
        batch = torch.randn(BATCH_ROWS, WIDTH, generator=torch.Generator().manual_seed(self.step))
        rows = batch[dist.get_rank() :: dist.get_world_size()].to(self.device)
        loss = (self.model(rows) - rows.mean(1, keepdim=True)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.item()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.step = state["step"]


def finished(root):
    """Oldest first. The file appears only once every rank has written and flushed its part."""
    return sorted(root.glob(f"step-*/{FILE_NAME}"))


def save(training, root):
    path = root / f"step-{training.step:09}" / FILE_NAME
    dcp.save(training.state_dict(), storage_writer=gpuarr.dcp.Writer(path))
    if dist.get_rank() == 0:
        delete_older(root)


def delete_older(root):
    """Each checkpoint has a folder to itself, so this also takes what a killed save left."""
    kept = [path.parent for path in finished(root)[-KEPT:]]
    for folder in root.glob("step-*"):
        if folder not in kept:
            (folder / FILE_NAME).unlink(missing_ok=True)  # first, so that it stops counting
            shutil.rmtree(folder)


def train(root, steps, every, device):
    def say(text):
        if dist.get_rank() == 0:
            print(text, flush=True)

    training, earlier = Training(device), finished(root)
    if earlier:
        state = training.state_dict()
        dcp.load(state, storage_reader=gpuarr.dcp.Reader(earlier[-1]))
        training.load_state_dict(state)
        say(f"resumed after step {training.step}")
    while training.step < steps:
        loss = training.take_step()
        if training.step % every == 0 or training.step == steps:
            save(training, root)
            say(f"step {training.step}: loss {loss:.5f}, saved")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints; all ranks must share it")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=20, help="the steps between checkpoints")
    arguments = parser.parse_args()

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")
    train(arguments.folder, arguments.steps, arguments.every, "cuda" if has_gpus else "cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
