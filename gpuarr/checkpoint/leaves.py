"""Each framework's arrays: what a checkpoint notes of them, and how they become that again."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarr.checkpoint import sparse_tensors
from gpuarr.devices import cuda, intake, jax_arrays, sparse_matrices, torch_tensors
from gpuarr.devices.memory import Addressable, Memory
from gpuarr.formats.arrays import StoredArray
from gpuarr.formats.tree_spec import Leaf
from gpuarr.layout.grid import Shape


def take_apart(value: Any) -> tuple[Leaf, Memory] | None:
    """The leaf has no name yet. None for anything but an array that can come back as it was."""
    if type(value) in (np.ndarray, np.memmap):
        leaf, memory = Leaf("", "numpy"), intake.readable(np.asarray(value))
    elif cuda.is_cupy_array(value):
        leaf, memory = Leaf("", "cupy", gpu=True), intake.readable(value)
    elif intake.is_a(value, "torch.Tensor"):
        if sparse_matrices.is_sparse(value):
            sparse_tensors.check_before_saving(sparse_tensors.take_apart(value))
            return None  # it is made of dense ones
        torch = sys.modules["torch"]
        memory = torch_tensors.memory_of(value, writing=False)
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError(
                f"a {type(value).__name__} would come back as a plain tensor: give "
                "x.as_subclass(torch.Tensor)"
            )
        flags = type(value) is torch.nn.Parameter, value.requires_grad
        leaf = Leaf("", "torch", value.is_cuda, (), *flags)
    elif intake.is_a(value, "jax.Array"):
        return _take_jax_apart(value)
    else:
        intake.check_plain(value)
        return None
    assert isinstance(memory, Addressable)
    order = axis_order(memory.shape, memory.strides)
    return replace(leaf, order=order) if order else leaf, memory


def axis_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    """Fused optimizers need their state laid out as its parameter is, as in channels_last."""
    if len(strides) < 2 or 0 in strides or 0 in shape:
        return ()
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    return () if order == sorted(order) else tuple(order)


def _take_jax_apart(value: Any) -> tuple[Leaf, Memory]:
    import jax

    key_impl, is_traced = "", isinstance(value, jax.core.Tracer)
    if not is_traced and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        key_impl, value = str(jax.random.key_impl(value)), jax.random.key_data(value)
    memory = jax_arrays.memory_of(value)
    on_gpu = any(device.platform == "gpu" for device in value.devices())
    return Leaf("", "jax", on_gpu, weak_type=value.weak_type, key_impl=key_impl), memory


def dress(leaf: Leaf, values: Any) -> Any:
    """`values` is an array of the leaf's framework, or NumPy's for JAX on the host."""
    if leaf.pickled:
        return values.tobytes()
    if leaf.framework == "jax":
        import jax

        return _dress_jax(leaf, values, None if leaf.gpu else jax.local_devices(backend="cpu")[0])
    if leaf.framework == "torch" and leaf.parameter:
        return sys.modules["torch"].nn.Parameter(values, leaf.requires_grad)
    if leaf.framework == "torch" and leaf.requires_grad:
        return values.detach().requires_grad_()
    return values


def _dress_jax(leaf: Leaf, values: Any, device: Any) -> Any:
    """A host array is not committed to `device`, so that it still mixes with sharded ones."""
    import jax

    with jax.default_device(device):
        values = jax.device_put(values)
        if leaf.weak_type:  # which decides what it promotes other arrays to
            zero = np.zeros((), values.dtype).item()
            weak = jax.numpy.full(values.shape, zero)
            values = weak.at[...].set(values) if weak.dtype == values.dtype else values
        return jax.random.wrap_key_data(values, impl=leaf.key_impl) if leaf.key_impl else values


def is_jax_template(value: Any) -> bool:
    return intake.is_a(value, "jax.Array") or intake.is_a(value, "jax.ShapeDtypeStruct")


def check_jax_template(leaf: Leaf, array: StoredArray, template: Any) -> None:
    import jax

    jax_arrays.check_dtype(array.dtype, on_gpu=False)
    saved = jax.ShapeDtypeStruct(array.shape, array.dtype)
    if leaf.key_impl:
        saved = jax.eval_shape(lambda x: jax.random.wrap_key_data(x, impl=leaf.key_impl), saved)
    if (template.shape, template.dtype) != (saved.shape, saved.dtype):
        raise ValueError(
            f"out= must have shape {saved.shape} and dtype {saved.dtype}, "
            f"but has shape {template.shape} and dtype {template.dtype}"
        )
    _sharding_of(template)


def _sharding_of(template: Any) -> Any:
    """What `eval_shape` gives names a mesh's axes, but not its devices."""
    import jax

    sharding = template.sharding
    mesh = getattr(sharding, "mesh", None)
    if mesh is None or isinstance(mesh, jax.sharding.Mesh):
        return sharding
    if mesh.empty:
        return None
    current = jax.sharding.get_mesh()
    if current.shape != mesh.shape:
        raise ValueError(
            f"its sharding is over {dict(mesh.shape)}, but names no devices: load it under "
            "jax.set_mesh with such a mesh"
        )
    return sharding.update(mesh=current)


def like_jax_template(leaf: Leaf, values: np.ndarray, template: Any) -> Any:
    """JAX's arrays cannot be filled, so a new one is placed and sharded as the template is."""
    import jax

    sharding = _sharding_of(template)
    if sharding is None:
        return _dress_jax(leaf, values, None)
    if not getattr(template, "committed", True) and len(sharding.device_set) == 1:
        return _dress_jax(leaf, values, *sharding.device_set)
    return jax.device_put(_dress_jax(leaf, values, jax.local_devices(backend="cpu")[0]), sharding)
