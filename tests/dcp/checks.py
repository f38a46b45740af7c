"""Looking at a distributed checkpoint."""

import numpy as np
import torch


def rank_files(path):
    return sorted(path.parent.glob(f"{path.name}.shards-*/*.h5"))


def bits_of(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(found, expected, where="state"):
    """Down to the bits and the order of the keys. Any dict stands for another."""
    if isinstance(expected, dict):
        assert list(found) == list(expected), where
        for key, value in expected.items():
            assert_same(found[key], value, f"{where}[{key!r}]")
        return
    assert type(found) is type(expected), where
    if isinstance(expected, torch.Tensor):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), where
        assert bits_of(found) == bits_of(expected), where
    elif isinstance(expected, list | tuple):
        assert_same(dict(enumerate(found)), dict(enumerate(expected)), where)
    else:
        assert np.array_equal(found, expected), where
