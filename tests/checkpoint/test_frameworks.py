"""Checkpoints of PyTorch and JAX: on the CPU, and under --real-gpu on CUDA as well."""

import numpy as np
import pytest

import gpuarr
from gpuarr import checkpoint
from tests.support.both_devices import pytest_generate_tests  # noqa: F401
from tests.support.optional import skip_without
from tests.support.samples import run_python

TRAIN_TORCH = """
import hashlib, os, random, sys
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import numpy as np, torch, gpuarr
path, device, stage = sys.argv[1:]
torch.use_deterministic_algorithms(True)
seed = 1 if stage == "start" else 2
torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
rng = np.random.default_rng(seed)
layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.2, batch_first=True)
model = torch.nn.Sequential(
    torch.nn.Embedding(50, 32), layer, torch.nn.BatchNorm1d(7), torch.nn.Linear(32, 50)
).to(device)
model[3].weight = model[0].weight
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
generator = torch.cuda if device == "cuda" else torch

def train(steps):
    for _ in range(steps):
        words = torch.from_numpy(np.random.randint(50, size=(4, 7))).to(device)
        loss = (model(words) - torch.randn(50).to(device)).square().mean()
        optimizer.zero_grad()
        (loss * random.gauss(1, 0.1) * rng.random()).backward()
        optimizer.step(), scheduler.step()

if stage == "start":
    train(3)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    state["scheduler"] = scheduler.state_dict()
    state["rng"] = torch.get_rng_state(), generator.get_rng_state(), np.random.get_state()
    state["more"] = random.getstate(), rng.bit_generator.state
    gpuarr.checkpoint.save(state, path, wait=False)
else:
    state = gpuarr.checkpoint.load(path)
    model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    torch.set_rng_state(state["rng"][0]), generator.set_rng_state(state["rng"][1])
    np.random.set_state(state["rng"][2]), random.setstate(state["more"][0])
    rng.bit_generator.state = state["more"][1]
train(4)
values = b"".join(value.cpu().numpy().tobytes() for value in model.state_dict().values())
print(hashlib.sha256(values).hexdigest(), scheduler.get_last_lr())
"""

TRAIN_JAX = """
import hashlib, os, sys, typing
path, device, stage = sys.argv[1:]
if device == "cpu":
    os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=2")
import jax, jax.numpy as jnp, numpy as np, gpuarr

class State(typing.NamedTuple):
    params: dict
    moments: dict
    rate: jax.Array
    key: jax.Array

def start(seed):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["rows"])
    by_rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    w = jax.device_put(jax.random.normal(jax.random.key(seed), (8, 4), jnp.bfloat16), by_rows)
    return State({"w": w}, {"w": w * 0}, jnp.asarray(0.013), jax.random.key(seed, impl="rbg"))

@jax.jit
def step(state):
    key, use = jax.random.split(state.key)
    moment = 0.9 * state.moments["w"] + jax.random.normal(use, (8, 4), jnp.bfloat16)
    return State({"w": state.params["w"] - state.rate * moment}, {"w": moment}, state.rate, key)

if stage == "start":
    state = step(step(start(1)))
    gpuarr.checkpoint.save(state, path, wait=False)
elif stage == "new":
    state = gpuarr.checkpoint.load(path)
else:
    state = gpuarr.checkpoint.load(path, out=(live := start(2)))
    assert state.params["w"].sharding == live.params["w"].sharding
    assert not state.rate.committed
assert type(state) is State and state.rate.weak_type
w = np.asarray(step(step(state)).params["w"])
print(hashlib.sha256(w.tobytes()).hexdigest(), w.dtype)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.h5"


@pytest.fixture
def torch(request):
    torch = pytest.importorskip("torch")
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    return torch


def test_torch_resumes_bit_for_bit_in_a_new_process(torch, device, path):
    unbroken = run_python(TRAIN_TORCH, path, device, "start")
    assert run_python(TRAIN_TORCH, path, device, "resume") == unbroken


def test_jax_resumes_bit_for_bit_in_a_new_process(device, path):
    skip_without("jax")
    if device == "cuda" and pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA build")
    unbroken = run_python(TRAIN_JAX, path, device, "start")
    assert "bfloat16" in unbroken
    assert [run_python(TRAIN_JAX, path, device, stage) for stage in ("new", "out")] == [
        unbroken
    ] * 2


def tied_model(torch, device):
    layers = torch.nn.Embedding(300, 64), torch.nn.Linear(64, 300), torch.nn.BatchNorm1d(3)
    model = torch.nn.Sequential(*layers).to(device)
    model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_come_back_tied(torch, device, path):
    saved = tied_model(torch, device).state_dict()
    assert checkpoint.save(saved, path).raw_bytes < 1.1 * saved["0.weight"].nbytes
    loaded = checkpoint.load(path)
    assert loaded["0.weight"] is loaded["1.weight"]
    assert type(loaded) is type(saved) and loaded._metadata == saved._metadata
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    for load in (checkpoint.load, gpuarr.load):
        load(path, out=(model := tied_model(torch, device)).state_dict())
        torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)


def test_tensors_keep_their_kind_layout_and_place(torch, device, path):
    values = torch.randn(2, 3, 4, 5, device=device)
    state = {
        "parameter": torch.nn.Parameter(values),
        "frozen": torch.nn.Parameter(values + 1, requires_grad=False),
        "plain": values,
        "tracked": (values + 2).requires_grad_(),
        "channels_last": values.contiguous(memory_format=torch.channels_last).bfloat16(),
        "pointwise": torch.ones(4, 3, 1, 1, device=device).to(memory_format=torch.channels_last),
        "host": torch.get_rng_state(),
    }
    checkpoint.save(state, path)
    loaded = checkpoint.load(path)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0, check_stride=True)
    kinds = [[(type(x), x.requires_grad) for x in each.values()] for each in (loaded, state)]
    assert kinds[0] == kinds[1]
    assert loaded["parameter"].data_ptr() == loaded["plain"].data_ptr()


def test_what_torch_cannot_get_back_is_refused(torch, path):
    refused = {
        r"state_dict\(\)": torch.nn.Linear(1, 1),
        "as_subclass": torch.ones(2).as_subclass(type("Special", (torch.Tensor,), {})),
        "type layout": torch.strided,
    }
    for words, value in refused.items():
        with pytest.raises(TypeError, match=rf"state\['x'\].*{words}"):
            checkpoint.save({"x": value}, path)


def test_a_jax_template_is_checked_and_may_be_abstract(path):
    jax = pytest.importorskip("jax")
    state = {"key": jax.random.key(3), "w": jax.numpy.arange(4.0)}
    checkpoint.save(state, path)
    loaded = checkpoint.load(path, out=jax.eval_shape(lambda: state))
    assert loaded["key"] == state["key"] and np.array_equal(loaded["w"], state["w"])
    with pytest.raises(ValueError, match=r"out\['key'\].*dtype key"):
        checkpoint.load(path, out={**state, "key": jax.random.PRNGKey(3)})
