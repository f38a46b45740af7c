"""Streams, allocators and GPUs in calls that involve PyTorch or JAX, shown with stand-ins.

A test that takes `undo` runs twice: as gpuarr is, and with the precaution taken out.
"""

import contextlib
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import gpuarr
from gpuarr.devices import cuda, jax_arrays, placement, torch_tensors
from gpuarr.devices.host import HostArray
from tests.support import stand_ins
from tests.support.samples import assert_same, filled

ROWS, SIZE = 96, 8
DATA = np.arange(ROWS * 256, dtype="f4").reshape(ROWS, 256)
LARGE = filled((768, 1024), content="sparse")  # 3 MiB
ONE_SCHEDULE = pytest.mark.schedule("lazy")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("ordering") / "rows.h5"
    gpuarr.save(DATA, path, chunks=16)
    return path


@pytest.fixture
def large(tmp_path):
    gpuarr.save(LARGE, tmp_path / "large.h5")
    return tmp_path / "large.h5"


@pytest.fixture(params=[False, True], ids=["as it is", "undone"])
def undo(request, monkeypatch):
    """`undo(owner, name, value)` patches in the second run only, and says whether it did."""

    def patch(*arguments):
        if request.param:
            monkeypatch.setattr(*arguments)
        return request.param

    return patch


@contextlib.contextmanager
def installed(name, module, sim):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, name, module)
        yield module
    sim.drain()  # before its memory goes


@pytest.fixture
def torch(sim):
    torch_tensors.sees_gpu.cache_clear()
    with installed("torch", stand_ins.Torch(), sim) as module:
        yield module
    module.cuda.empty_cache()
    torch_tensors.sees_gpu.cache_clear()


@pytest.fixture
def jax(sim):
    with installed("jax", stand_ins.Jax(), sim) as module:
        yield module
    module.gpus.clear()


@pytest.fixture
def side(cupy):
    return cupy.cuda.Stream(non_blocking=True)


@pytest.fixture
def copy_late(stall):
    """Queues a slow copy, which holds neither of its arrays."""

    def copy(source, target, stream):
        source, target = (a.as_cupy() if hasattr(a, "as_cupy") else a for a in (source, target))
        stall(stream)
        target.data.copy_from_device_async(source.data, source.nbytes, stream)

    return copy


@pytest.fixture
def reads_right(cupy, sim, copy_late):
    """Whether DATA comes out if each part is dropped while `stream` has yet to read it."""

    def check(parts, stream):
        out, row = cupy.empty(DATA.shape, DATA.dtype), 0
        for part in parts:
            copy_late(part, out[row:], stream)
            row += part.shape[0]
            del part
        sim.drain()
        return np.array_equal(out.get(), DATA)

    return check


def parts_of(path, framework=None, engine="cpu"):
    with gpuarr.open(path, device=0) as file:
        for start in range(0, ROWS, 32):
            yield file["data"].read(slice(start, start + 32), framework=framework, engine=engine)


def batches_of(path, framework):
    for batch in gpuarr.Loader(path, SIZE, False, device=0, framework=framework, threads=1):
        yield batch.pop("data")


def from_cupys_pool(from_dlpack):
    def allocate(shape, dtype, gpu, committed=True):
        array, memory = cuda.allocate(shape, dtype, gpu)
        return from_dlpack(array), memory

    return allocate


def ignore_torchs_stream(undo):
    events_after = cuda.events_after
    return undo(cuda, "events_after", lambda gpu, *streams: events_after(gpu))


# Memory that a stream is still using


@pytest.mark.parametrize("engine", ["cpu", "gpu"])
def test_a_dropped_result_outlasts_work_on_any_stream(path, side, reads_right, undo, engine):
    undone = undo(placement.Placement, "wait_for_reuse", lambda place: None)
    assert reads_right(parts_of(path, engine=engine), side) != undone


@pytest.mark.parametrize("source", [parts_of, batches_of])
def test_a_dropped_tensor_outlasts_work_on_torchs_stream(
    path, torch, side, reads_right, undo, source
):
    undone = ignore_torchs_stream(undo)
    with torch.cuda.stream(side):
        assert reads_right(source(path, "torch"), side) != undone


def test_a_cupy_batch_outlasts_work_on_torchs_stream(path, torch, side, reads_right, undo):
    undone = ignore_torchs_stream(undo)
    with torch.cuda.stream(side):
        assert reads_right(batches_of(path, None), side) != undone


@pytest.mark.parametrize("source", [parts_of, batches_of])
def test_tensors_wait_for_no_other_stream(path, sim, torch, side, stall, source):
    stall(side)
    assert len(list(source(path, "torch"))) > 1
    assert not [e for e in sim.log if (e.phase, e.kind) == ("executed", "stall")]


@pytest.mark.parametrize("call", ["save", "append", "out"])
def test_a_given_tensor_is_used_after_the_work_on_torchs_stream(
    path, tmp_path, cupy, torch, side, copy_late, undo, call
):
    undone, late = ignore_torchs_stream(undo), cupy.asarray(DATA[::-1].copy())
    cupy.cuda.runtime.deviceSynchronize()
    with torch.cuda.stream(side):
        tensor = torch.empty(DATA.shape, torch.float32, "cuda:0")
        copy_late(late, tensor, side)
        if call == "out":
            gpuarr.load(path, out=tensor)
        elif call == "save":
            gpuarr.save(tensor, tmp_path / "a.h5")
        else:
            with gpuarr.Writer(tmp_path / "a.h5") as writer:
                writer.append(tensor)
    found = tensor.get() if call == "out" else gpuarr.load(tmp_path / "a.h5", "cpu")[::-1]
    assert np.array_equal(found, DATA) != undone


def test_a_jax_batch_outlasts_the_kernels_that_released_it(path, cupy, jax, reads_right, undo):
    def lend(array, gpu, committed=True):
        lent = cupy.asarray(array)
        cupy.cuda.get_current_stream().synchronize()
        return jax.dlpack.from_dlpack(lent)

    undone = undo(jax_arrays, "from_numpy", lend)
    assert reads_right(batches_of(path, "jax"), jax.gpus[0].stream) != undone


def test_a_jax_result_outlasts_the_kernels_that_released_it(path, jax, reads_right, undo):
    undone = undo(stand_ins.JaxArray, "block_until_ready", lambda array: array)
    assert reads_right(parts_of(path, "jax"), jax.gpus[0].stream) != undone


def test_a_jax_array_is_saved_once_it_is_computed(tmp_path, jax, stall):
    stall(jax.gpus[0].stream)
    gpuarr.save(jax.device_put(DATA, jax.gpus[0]), tmp_path / "a.h5")
    assert_same(gpuarr.load(tmp_path / "a.h5", "cpu"), DATA)


# Whose memory


@ONE_SCHEDULE
def test_torch_counts_and_frees_a_result(path, sim, torch, undo):
    undone = undo(torch_tensors, "allocate", from_cupys_pool(torch.from_dlpack))
    before = sim.counters.device_bytes
    tensor = gpuarr.load(path, 0, framework="torch")
    assert_same(tensor.get(), DATA)
    assert torch.cuda.memory_allocated() == (0 if undone else DATA.nbytes)
    del tensor
    torch.cuda.empty_cache()
    assert (sim.counters.device_bytes == before) != undone


@ONE_SCHEDULE
@pytest.mark.parametrize("engine", ["cpu", "gpu"])
def test_tensors_of_narrow_floats_are_not_kept_by_a_call(tmp_path, torch, no_gc, engine):
    arrays = {
        f"{dtype.__name__} {shape}": filled(shape, dtype)
        for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
        for shape in ((30, 20), (), (0, 2))
    }
    gpuarr.save(arrays, path := tmp_path / "a.h5")
    tensors = gpuarr.load(path, 0, framework="torch", engine=engine)
    assert_same({name: tensor.get() for name, tensor in tensors.items()}, arrays)
    gpuarr.save(tensors, path, engine=engine, sync=False)
    assert_same(gpuarr.load(path, "cpu"), arrays)
    del tensors
    assert torch.cuda.memory_allocated() == 0


@ONE_SCHEDULE
def test_a_saved_jax_array_is_freed_when_it_is_dropped(tmp_path, jax, no_gc):
    gpuarr.save(jax.device_put(DATA, jax.gpus[0]), tmp_path / "a.h5")
    assert jax.allocator.in_use == 0


@ONE_SCHEDULE
def test_an_open_writer_keeps_no_tensor(path, tmp_path, torch, no_gc):
    with gpuarr.Writer(tmp_path / "a.h5") as writer:
        writer.append(gpuarr.load(path, 0, framework="torch"))
        assert torch.cuda.memory_allocated() == 0
    assert_same(gpuarr.load(tmp_path / "a.h5", "cpu"), DATA)


@ONE_SCHEDULE
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_load_fits_in_the_memory_that_the_library_holds(large, sim, request, undo, framework):
    library = request.getfixturevalue(framework)
    if framework == "torch":
        library.empty(LARGE.shape, library.float32, "cuda:0")  # dropped, and so cached
        undone = undo(torch_tensors, "allocate", from_cupys_pool(library.from_dlpack))
    else:
        undone = undo(jax_arrays, "allocate", from_cupys_pool(library.dlpack.from_dlpack))
    sim.configure(capacity=5 << 20)
    with pytest.raises(MemoryError) if undone else contextlib.nullcontext():
        held = gpuarr.load(large, 0, framework=framework)
        assert_same(held.get(), LARGE)
    with pytest.raises(gpuarr.DeviceError, match=r"GPU 0.*in parts") as caught:
        gpuarr.load(large, 0, framework=framework)
    assert isinstance(caught.value, MemoryError)


@ONE_SCHEDULE
def test_jax_batches_that_do_not_fit_are_a_memory_error(large, jax):
    loader = gpuarr.Loader(large, 256, device=0, framework="jax")
    with pytest.raises(MemoryError, match="XLA_PYTHON_CLIENT_MEM_FRACTION"):
        [list(loader) for _ in range(2)]


@ONE_SCHEDULE
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_loader_gives_its_batches_back(path, cupy, request, no_gc, framework):
    library = request.getfixturevalue(framework)
    allocator = getattr(library, "cuda", library).allocator
    for batch in gpuarr.Loader(path, SIZE, device=0, framework=framework):
        assert allocator.in_use >= DATA[:SIZE].nbytes
        del batch
        break
    assert allocator.in_use == cupy.get_default_memory_pool().total_bytes() == 0


# Which GPU


@contextlib.contextmanager
def select_and_go_back(gpu):
    cupy = cuda.require_cupy()
    with cupy.cuda.Device(gpu):
        yield cupy


def append(rows, path):
    with gpuarr.Writer(path) as writer:
        writer.append(rows)


def scratch_on_the_current_gpu(batch):
    sys.modules["cupy"].empty(1)
    return batch


USES = {
    "save": lambda x, path, new: gpuarr.save(x, new, chunks=16),
    "save a transpose": lambda x, path, new: gpuarr.save(x.T, new),
    "save with kernels": lambda x, path, new: gpuarr.save(x[:2], new, engine="gpu"),
    "append": lambda x, path, new: append(x, new),
    "append rows": lambda x, path, new: append([x[0], x[1, :5]], new),
    "load": lambda x, path, new: gpuarr.load(path, 1),
    "load with kernels": lambda x, path, new: gpuarr.load(path, 1, engine="gpu"),
    "load out": lambda x, path, new: gpuarr.load(path, out=x),
    "load torch": lambda x, path, new: gpuarr.load(path, 1, framework="torch"),
    "load jax": lambda x, path, new: gpuarr.load(path, 1, framework="jax"),
    "loader": lambda x, path, new: list(gpuarr.Loader(path, SIZE, device=1)),
    "loader torch": lambda x, path, new: list(gpuarr.Loader(path, device=1, framework="torch")),
    "loader jax": lambda x, path, new: list(gpuarr.Loader(path, device=1, framework="jax")),
    "transform": lambda x, path, new: list(
        gpuarr.Loader(path, SIZE, device=1, transform=scratch_on_the_current_gpu)
    ),
}


@ONE_SCHEDULE
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("selected", [False, True], ids=["", "selected"])
def test_no_other_gpu_gets_a_context(path, tmp_path, cupy, sim, torch, jax, undo, use, selected):
    with cupy.cuda.Device(1):
        array = cupy.asarray(DATA)
    sim.drain()
    sim.clear()
    undone = undo(cuda, "on_device", select_and_go_back)

    def as_a_rank_does():
        if selected:
            cupy.cuda.Device(1).use()
        USES[use](array, path, tmp_path / "new.h5")

    with ThreadPoolExecutor(1) as pool:  # this thread has used GPU 0 already
        pool.submit(as_a_rank_does).result()
    if not undone:
        assert sim.contexts == {1}
    elif use.startswith("loader") or not selected:
        assert sim.contexts == {0, 1}
    else:  # it may run in the caller's thread alone
        assert 1 in sim.contexts


@ONE_SCHEDULE
def test_calls_on_the_host_touch_no_gpu(path, tmp_path, sim, torch, jax):
    sim.clear()
    for framework in (None, "torch", "jax"):
        gpuarr.save(gpuarr.load(path, "cpu", framework=framework), tmp_path / "a.h5")
        list(gpuarr.Loader(path, device="cpu", framework=framework, transform=dict))
    assert sim.contexts == set()


@ONE_SCHEDULE
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_the_current_gpu_is_the_librarys(path, sim, torch, device):
    torch.cuda.set_device(1)
    assert gpuarr.load(path, device, framework="torch").gpu == 1
    for gpus in ([0, 1], [1]):
        with installed("jax", stand_ins.Jax(gpus), sim):
            assert gpuarr.load(path, device, framework="jax").gpu == gpus[0]
            if gpus == [1]:
                with pytest.raises(gpuarr.DeviceError, match="cannot make an array on GPU 0"):
                    gpuarr.load(path, 0, framework="jax")


# Arrays that span GPUs

ALL = slice(None)
SHARDINGS = {
    "rows": [(slice(0, 48), ALL), (slice(48, 96), ALL)],
    "columns": [(ALL, slice(128, 256)), (ALL, slice(0, 128))],
    "replicas": [(ALL, ALL)] * 2,
    "pmap": [(0, ALL), (1, ALL)],
}


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("store", [gpuarr.save, append])
def test_shards_are_read_where_they_lie(tmp_path, sim, jax, stall, undo, sharding, store):
    undone = undo(jax_arrays, "memory_of", lambda array: HostArray.of(np.asarray(array)))
    values = DATA[:2] if sharding == "pmap" else DATA
    stall(jax.gpus[1].stream)
    store(stand_ins.ShardedJaxArray(values, SHARDINGS[sharding]), tmp_path / "a.h5")
    assert_same(gpuarr.load(tmp_path / "a.h5", "cpu"), values)
    assert jax.bytes_copied_to_host == values.nbytes * undone
    assert undone or sim.counters.device_to_host == values.nbytes


@ONE_SCHEDULE
def test_an_array_with_shards_in_other_processes_is_refused(tmp_path, jax):
    array = stand_ins.ShardedJaxArray(DATA, SHARDINGS["rows"])
    array.addressable_shards.pop()
    with pytest.raises(TypeError, match="process_allgather"):
        gpuarr.save(array, tmp_path / "a.h5")


# No memory, or no CuPy


@ONE_SCHEDULE
def test_a_freed_tensor_never_reaches_cuda(tmp_path, torch, undo):
    undone = undo(torch_tensors, "check_has_values", id)
    tensor = stand_ins.Tensor(stand_ins.Block(0, 0), DATA.shape, DATA.dtype, 0)
    error, words = (gpuarr.DeviceError, "failed") if undone else (ValueError, "storage was freed")
    with pytest.raises(error, match=words):
        gpuarr.save(tensor, tmp_path / "a.h5")


@ONE_SCHEDULE
def test_a_null_pointer_in_an_interface_is_refused(path, tmp_path, cupy):
    class Hollow:
        @property
        def __cuda_array_interface__(self):
            return {"shape": DATA.shape, "typestr": "<f4", "data": (0, False), "version": 3}

    with pytest.raises(TypeError, match="Hollow has no memory"):
        gpuarr.save(Hollow(), tmp_path / "a.h5")
    with pytest.raises(TypeError, match="Hollow has no memory"):
        gpuarr.load(path, out=Hollow())


def remove_cupy(monkeypatch):
    monkeypatch.setattr(cuda, "_import_cupy", lambda: "No module named 'cupy'")


@ONE_SCHEDULE
def test_without_cupy_the_advice_suits_the_call(path, tmp_path, torch, monkeypatch, undo):
    tensor = torch.empty(DATA.shape, torch.float32, "cuda:0")
    remove_cupy(monkeypatch)
    require_cupy = cuda.require_cupy
    undone = undo(cuda, "require_cupy", lambda way_out="": require_cupy())
    for call, advice in (
        (lambda: gpuarr.save(tensor, tmp_path / "a.h5"), "save x.cpu()"),
        (lambda: append(tensor, tmp_path / "a.h5"), "save x.cpu()"),
        (lambda: gpuarr.load(path, out=tensor), "a CPU tensor as out="),
    ):
        with pytest.raises(gpuarr.DeviceError, match="cuda12 or cuda13") as caught:
            call()
        assert (advice in str(caught.value), "device=" in str(caught.value)) == (not undone, undone)


@ONE_SCHEDULE
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_without_cupy_a_result_on_the_host_is_no_surprise(
    path, sim, request, monkeypatch, undo, framework
):
    request.getfixturevalue(framework)
    remove_cupy(monkeypatch)
    undone = undo(placement, "_warn_if_only_cupy_is_missing", id)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(gpuarr.load(path, "cpu", framework=framework), DATA)
        assert_same(gpuarr.load(path), DATA)
        assert not caught
        assert_same(gpuarr.load(path, framework=framework), DATA)
        with gpuarr.open(path, "auto") as file:
            file["data"].read(0, framework=framework)
        list(gpuarr.Loader(path, SIZE, framework=framework))
    found = [(each.filename, "needs CuPy" in str(each.message)) for each in caught]
    assert found == ([] if undone else [(__file__, True)] * 3)


@ONE_SCHEDULE
def test_without_cupy_jax_brings_its_shards_to_the_host(tmp_path, jax, monkeypatch):
    array = stand_ins.ShardedJaxArray(DATA, SHARDINGS["columns"])
    monkeypatch.setattr(cuda, "has_cupy", lambda: False)  # the stand-in itself needs it
    gpuarr.save(array, tmp_path / "a.h5")
    assert_same(gpuarr.load(tmp_path / "a.h5", "cpu"), DATA)
    assert jax.bytes_copied_to_host == DATA.nbytes
