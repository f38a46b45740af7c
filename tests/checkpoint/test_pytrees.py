"""JAX's registered pytrees and meshes, in a process of JAX's own."""

from tests.support.optional import skip_without
from tests.support.samples import run_python

skip_without("jax", "flax", "optax")


def test_in_a_process_with_two_devices(tmp_path):
    """JAX's threads make later forks unsafe, and one import of Flax serves every check."""
    source = """
        import os, sys
        os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=2")
        from tests.checkpoint import pytree_checks
        pytree_checks.run_all(sys.argv[1])
    """
    assert run_python(source, tmp_path / "state.h5").count("check_") == 8
