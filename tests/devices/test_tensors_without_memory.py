"""A tensor with no memory behind it is refused by name, with the way out, wherever it is given."""

import numpy as np
import pytest

import gpuarr
from tests.support.samples import assert_same

SHAPE = (4, 6)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def sharded_weight(torch):
    """From the state dict of a model under FSDP. The fake process group opens no socket."""
    fake_pg = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=fake_pg.FakeStore())
    try:
        model = torch.nn.Linear(*SHAPE[::-1])
        torch.nn.init.constant_(model.weight, 3)
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        yield model.state_dict()["weight"]
    finally:
        torch.distributed.destroy_process_group()


def with_storage_of(nbytes, torch):
    flat = torch.ones(48)
    view = flat[24:].view(SHAPE)
    flat.untyped_storage().resize_(nbytes)
    return view


def fake(torch):
    with torch._subclasses.FakeTensorMode():
        return torch.empty(SHAPE)


def wrapper(torch):
    class Quantised(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *arguments, **options: NotImplemented)

    return torch.Tensor._make_wrapper_subclass(Quantised, SHAPE)


HOLLOW = {
    "DTensor": (None, TypeError, r"DTensor.*to_local\(\)"),
    "meta": (lambda t: t.empty(SHAPE, device="meta"), gpuarr.UnsupportedError, "meta.*to_empty"),
    "freed": (lambda t: with_storage_of(0, t), ValueError, "storage was freed.*state_dict"),
    "shrunk": (lambda t: with_storage_of(188, t), ValueError, "storage was freed or shrunk"),
    "fake": (fake, TypeError, "FakeTensor.*outside FakeTensorMode"),
    "lazy": (lambda t: t.nn.LazyLinear(4).weight, TypeError, "Uninitialized.*run its module"),
    "wrapper": (wrapper, TypeError, "Quantised has no storage.*the plain tensor"),
}


def append(rows, path):
    with gpuarr.Writer(path, mode="a") as writer:
        writer.append(rows)


def read_into(out, path):
    with gpuarr.open(path) as file:
        file["data"].read(out=out)


USES = {
    "save": gpuarr.save,
    "save a dict": lambda x, path: gpuarr.save({"fine": np.ones(3), "weight": x}, path),
    "save a list": lambda x, path: gpuarr.save([x, x], path),
    "save nested lists": lambda x, path: gpuarr.save([[x]], path),
    "append": append,
    "append rows": lambda x, path: append([x], path),
    "load": lambda x, path: gpuarr.load(path, out=x),
    "read": read_into,
}


@pytest.mark.parametrize(
    ("kind", "use"),
    [(kind, use) for kind in HOLLOW for use in USES if (kind, use) != ("DTensor", "load")],
)
def test_it_is_refused_and_the_file_is_unchanged(tmp_path, request, torch, kind, use):
    path, (make, error, words) = tmp_path / "a.h5", HOLLOW[kind]
    gpuarr.save(np.ones(SHAPE, "f4"), path)
    tensor = make(torch) if make else request.getfixturevalue("sharded_weight")
    with pytest.raises(error, match=words):
        USES[use](tensor, path)
    assert_same(gpuarr.load(path, "cpu"), np.ones(SHAPE, "f4"))


def test_a_tensor_within_vmap_is_refused(tmp_path, torch):
    with pytest.raises(TypeError, match="outside vmap"):
        torch.vmap(lambda row: gpuarr.save(row, tmp_path / "a.h5"))(torch.ones(SHAPE))


def test_the_ways_out_of_a_dtensor_work(tmp_path, sharded_weight):
    for plain in (sharded_weight.full_tensor(), sharded_weight.to_local()):
        gpuarr.save(plain, tmp_path / "a.h5", sync=False)
        assert_same(gpuarr.load(tmp_path / "a.h5", "cpu"), np.full(SHAPE, 3, "f4"))
