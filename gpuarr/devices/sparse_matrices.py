"""SciPy's, CuPy's and PyTorch's sparse matrices, taken apart and put together."""

import importlib
from typing import Any

import numpy as np

from gpuarr.devices import cuda, intake
from gpuarr.devices.placement import Placement
from gpuarr.errors import DeviceError, UnsupportedError
from gpuarr.layout.dtypes import as_complex

_MODULES = ("scipy.sparse", "cupyx.scipy.sparse")
_SCIPY_DTYPES, _CUPY_DTYPES = "?bBhHiIlLqQfdgFDG", "?fdFD"


def is_sparse(value: Any) -> bool:
    if intake.is_a(value, "torch.Tensor"):
        return str(value.layout).startswith("torch.sparse")
    return any(
        intake.is_a(value, f"{m}.{kind}") for m in _MODULES for kind in ("spmatrix", "sparray")
    )


def take_apart(matrix: Any) -> tuple[str, tuple[int, ...], bool, bool, list[Any]]:
    """What a `SparseSpec` says of it, and then its values, indices and indptr."""
    shape = tuple(map(int, matrix.shape))
    is_torch = intake.is_a(matrix, "torch.Tensor")
    if len(shape) != 2 or (is_torch and matrix.dense_dim()):
        raise UnsupportedError(
            f"only sparse matrices of two axes are stored, and this has the shape {shape}: "
            "reshape it, or save its indices and values as a mapping"
        )
    if is_torch:
        form, parts = _from_torch(matrix.detach())
        return form, shape, False, str(matrix.layout) == "torch.sparse_coo", parts
    matrix = matrix if matrix.format in ("csr", "csc") else matrix.tocsr()
    count = int(matrix.indptr[-1])  # SciPy allows spare room after the values
    is_matrix = any(intake.is_a(matrix, f"{module}.spmatrix") for module in _MODULES)
    parts = [matrix.data[:count], matrix.indices[:count], matrix.indptr]
    return matrix.format, shape, is_matrix, False, parts


def _from_torch(tensor: Any) -> tuple[str, list[Any]]:
    layout = str(tensor.layout).removeprefix("torch.sparse_")
    if layout == "csc":
        return "csc", [tensor.values(), tensor.row_indices(), tensor.ccol_indices()]
    if layout == "csr":
        return "csr", [tensor.values(), tensor.col_indices(), tensor.crow_indices()]
    import torch

    # Not by `to_sparse_csr`, which would warn someone who never asked for CSR that it is in beta.
    tensor = tensor.to_sparse_coo().coalesce()
    rows, columns = tensor.indices().contiguous()
    indptr = torch.searchsorted(rows, torch.arange(tensor.shape[0] + 1, device=rows.device))
    return "csr", [tensor.values(), columns, indptr]


def place_for(
    name: str, dtype: np.dtype, index_dtype: np.dtype, placement: Placement
) -> tuple[Placement, np.dtype]:
    """Where a matrix goes, and its dtype there. Call it before reading, to refuse early."""
    dtype = as_complex(dtype)
    dtype = dtype.newbyteorder("=") if dtype.kind in "iufc" else dtype
    if placement.framework == "jax":
        raise UnsupportedError(f"{name!r} is sparse: for JAX, load it with sparse=False")
    if placement.framework:
        return placement.for_dtype(dtype), dtype
    if placement.gpu is not None:
        lacks = f"{dtype} values" if dtype.char not in _CUPY_DTYPES else None
        if index_dtype.itemsize > 4 and not hasattr(_cupyx(), "csr_array"):  # they came together
            lacks = "64-bit indices in this version"
        if lacks is None:
            return placement, dtype
        if placement.named:
            raise UnsupportedError(
                f"{name!r} is sparse, and CuPy's sparse matrices have no {lacks}: pass "
                'device="cpu" or framework="torch"'
            )
    if dtype.char not in _SCIPY_DTYPES or dtype.isbuiltin == 2:
        raise UnsupportedError(
            f"SciPy's sparse matrices cannot hold {name!r}, which is {dtype}: "
            'pass framework="torch", or sparse=False'
        )
    scipy_sparse()
    return Placement(None, placement.named), dtype


def put_together(
    form: str,
    shape: tuple[int, int],
    is_matrix: bool,
    is_coo: bool,
    parts: list[Any],
    placement: Placement,
) -> Any:
    """The parts are in their place and valid. For PyTorch they are also in canonical order."""
    data, indices, indptr = parts
    if placement.framework:
        import torch

        if is_coo:
            counts = indptr.diff().long()
            rows = torch.repeat_interleave(counts, output_size=len(indices))
            places = torch.stack([rows, indices.long()])
            return torch.sparse_coo_tensor(
                places, data, shape, device=data.device, check_invariants=False, is_coalesced=True
            )
        layout = getattr(torch, f"sparse_{form}")
        return torch.sparse_compressed_tensor(
            indptr, indices, data, shape, layout=layout, device=data.device, check_invariants=False
        )
    kinds = f"{form}_matrix", f"{form}_{'matrix' if is_matrix else 'array'}"
    if placement.gpu is None:
        return getattr(scipy_sparse(), kinds[1])((data, indices, indptr), shape)
    with cuda.on_device(placement.gpu):
        kind = getattr(_cupyx(), kinds[1], None) or getattr(_cupyx(), kinds[0])
        try:
            return kind((data, indices, indptr), shape)
        except ImportError as error:
            raise DeviceError(
                f'CuPy\'s sparse matrices need cuSPARSE ({error}): install it, or pass device="cpu"'
            ) from error


def scipy_sparse() -> Any:
    try:
        return importlib.import_module("scipy.sparse")
    except ImportError:
        raise UnsupportedError(
            "a sparse matrix on the host needs SciPy: install gpuarr's sparse extra, or pass "
            "sparse=False"
        ) from None


def _cupyx() -> Any:
    return importlib.import_module("cupyx.scipy.sparse")
