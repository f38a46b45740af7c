"""PyTorch's sparse tensors, DTensors and small values in a checkpoint."""

import sys

import pytest

import gpuarr
from gpuarr import checkpoint
from tests.checkpoint.test_frameworks import path, torch  # noqa: F401
from tests.checkpoint.test_trees import round_trip
from tests.support.both_devices import pytest_generate_tests  # noqa: F401
from tests.support.trees import assert_same_tree

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def test_dtypes_sizes_and_devices(torch, path, monkeypatch):
    state = {torch.int8: [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1")]}
    assert_same_tree(round_trip(state, path), state)
    live = {torch.int8: [torch.float32, torch.Size([1]), torch.device("cpu")]}
    assert_same_tree(checkpoint.load(path, out=live), state)
    monkeypatch.delitem(sys.modules, "torch")
    assert_same_tree(checkpoint.load(path), {"int8": ["bfloat16", (2, 3), "cuda:1"]})
    assert "torch" not in sys.modules


def sparse_tensors(torch, device, scale=1):
    dense = scale * torch.eye(4, device=device).roll(scale, 1)
    twice = torch.tensor([[2, scale, 2]], device=device)
    return {
        "coo": dense.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor(twice, dense[:3].bfloat16(), (5, 4)),
        "three axes": dense.reshape(2, 2, 4).to_sparse(),
        "empty": (0 * dense).to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "batched": torch.stack([dense, -dense]).to_sparse_csr(),
        "bsr": (dense + 1).to_sparse_bsr((2, 2)),
        "bsc": (dense + 1).to_sparse_bsc((2, 1)),
        "parameter": torch.nn.Parameter(dense.to_sparse()),
    }


def test_a_sparse_tensor_keeps_its_layout(torch, device, path):
    loaded = round_trip(saved := sparse_tensors(torch, device), path)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert loaded["coo"].is_coalesced() and loaded["uncoalesced"]._nnz() == 3
    assert isinstance(loaded["parameter"], torch.nn.Parameter) and loaded["parameter"].requires_grad


def test_out_fills_the_sparse_tensors_behind_a_state_dict(torch, device, path):
    checkpoint.save(saved := sparse_tensors(torch, device), path)
    live = sparse_tensors(torch, device, 2)
    checkpoint.load(path, out={name: tensor.detach() for name, tensor in live.items()})
    torch.testing.assert_close(live, saved, rtol=0, atol=0)
    others = {
        "count 0, but 4": live["empty"],
        "layout csr, but coo": live["csr"],
        "sparse Tensor": live["coo"].to_dense(),
    }
    for words, other in others.items():
        with pytest.raises(ValueError, match=f"{words}.*put None"):
            checkpoint.load(path, name="coo", out=other)


def test_an_invalid_sparse_tensor_is_never_saved_or_made(torch, path):
    outside = torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False)
    with pytest.raises(ValueError, match=r"state\['x'\].*invalid"):
        checkpoint.save({"x": outside}, path)
    checkpoint.save({"x": torch.eye(3).to_sparse_csr()}, path)
    with gpuarr.open(path, mode="r+") as file:
        file["x/col_indices"][0] = 7
    with pytest.raises(gpuarr.CorruptFileError, match="sparse tensor"):
        checkpoint.load(path)


@pytest.fixture
def as_rank(torch):
    """PyTorch's fake process group lets this one process be each of four ranks in turn."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def leave():
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()

    def join(rank):
        leave()
        torch.distributed.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
        return init_device_mesh("cpu", (2, 2))

    hook = sys.excepthook
    yield join
    leave()
    sys.excepthook = hook


@pytest.mark.parametrize("rank", range(4))
def test_out_fills_a_dtensors_local_part_and_reads_only_that(torch, path, as_rank, rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, whole = as_rank(rank), torch.arange(1.0, 41).reshape(8, 5)
    cases = {
        "both axes": (whole, [Shard(0), Shard(1)]),
        "tied": (whole, [Shard(0), Shard(1)]),
        "some empty": (whole[:3] + 1, [Shard(0), Shard(0)]),
        "replicas": (whole + 2, [Replicate(), Shard(1)]),
        "fsdp over tp": (whole + 3, [_StridedShard(0, split_factor=2), Shard(0)]),
        "scalar": (torch.tensor(4.0), [Replicate(), Replicate()]),
    }
    checkpoint.save({name: values for name, (values, _) in cases.items()}, path, sync=False)

    def spread(scale):
        return {
            name: distribute_tensor(scale * values, mesh, placements, src_data_rank=None)
            for name, (values, placements) in cases.items()
        }

    expected = {name: tensor.to_local() for name, tensor in spread(1).items()}
    totals = set()
    for load in (checkpoint.load, gpuarr.load):
        live = spread(0)
        live["tied"] = live["both axes"].requires_grad_()
        load(path, out=live, progress=lambda done, total: totals.add(total))
        for name in cases:
            assert live[name].to_local().equal(expected[name]), name
        assert totals == {sum(tensor.nbytes for tensor in expected.values())}

    # As in a safetensors file, which leaves out a tied name.
    gpuarr.save({"w": whole[:3] + 1}, path)
    lone, tied = spread(0)["some empty"], spread(0)["some empty"]
    assert gpuarr.load(path, name="w", out=lone) is lone
    gpuarr.load(path, out={"w": tied, "head": tied.detach()})
    for tensor in (lone, tied):
        assert tensor.to_local().equal(expected["some empty"])


def test_what_cannot_be_done_with_a_dtensor_names_what_can(torch, path, as_rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, whole = as_rank(3), torch.ones(8)
    checkpoint.save(whole, path)

    def spread(values, *placements):
        return distribute_tensor(values, mesh, placements, src_data_rank=None)

    refused = [
        (spread(torch.zeros(16), Shard(0), Replicate()), "over all its ranks"),
        (spread(whole.half(), Shard(0), Replicate()), "dtype float32"),
        (spread(whole, _StridedShard(0, split_factor=2), Replicate()), "redistribute"),
        (DTensor.from_local(whole, mesh, [Partial(), Replicate()]), "redistribute"),
    ]
    for live, words in refused:
        with pytest.raises((ValueError, gpuarr.UnsupportedError), match=words):
            checkpoint.load(path, out=live)
    live = spread(0 * whole, Shard(0), Shard(0))
    with pytest.raises(TypeError, match=r"state\['w'\].*gpuarr\.dcp\.Writer"):
        checkpoint.save({"w": live}, path)
    with gpuarr.open(path) as file:
        with pytest.raises(TypeError, match=r"fill a DTensor.*to_local"):
            file["data"].read(out=live)
        file["data"].read(slice(6, 8), out=live.to_local())
    assert live.to_local().all()
