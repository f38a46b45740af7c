"""What the golden checkpoint with a tree of version 2 holds. The file names these classes."""

import enum
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np

REAL_STATE = "format-1-checkpoint-2/state.h5"


class Mode(enum.Enum):
    TRAIN = "train"


class Parts(enum.Flag):
    HEAD = 1
    BODY = 2


@dataclass(frozen=True)
class Config:
    rate: float
    mode: Mode


def python_values():
    return {
        "config": Config(0.1, Mode.TRAIN),
        "args": Namespace(data=Path("data/é"), more=SimpleNamespace(at=PureWindowsPath("C:/x"))),
        Mode.TRAIN: Parts.HEAD | Parts.BODY,
    }


def torch_values(torch):
    dense = torch.diag(torch.arange(1.0, 5))
    return {
        "small": [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1")],
        "sparse": [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))],
    }


def pytrees():
    from flax.core import freeze
    from flax.training.train_state import TrainState

    return TrainState(3, np.tanh, freeze({"w": np.arange(4.0)}), None, ())
