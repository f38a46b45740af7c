"""A checkpoint that an earlier release wrote, with each kind of node of version 2."""

from pathlib import Path

import pytest

import gpuarr
from tests.golden.real_state import REAL_STATE, python_values, torch_values
from tests.support.trees import assert_same_tree

GOLDEN = Path(__file__).parents[1] / "golden" / REAL_STATE  # pytree_checks.py reads its last part


def test_pythons_values():
    assert_same_tree(gpuarr.checkpoint.load(GOLDEN, name="python"), python_values())
    gpuarr.verify(GOLDEN)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_pytorchs_values():
    torch = pytest.importorskip("torch")
    loaded, expected = gpuarr.checkpoint.load(GOLDEN, name="torch"), torch_values(torch)
    assert_same_tree(loaded["small"], expected["small"])
    torch.testing.assert_close(loaded["sparse"], expected["sparse"], rtol=0, atol=0)
