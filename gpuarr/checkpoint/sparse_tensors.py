"""PyTorch's sparse tensors in any layout, as the dense tensors that they are made of."""

import sys
from typing import Any

from gpuarr.errors import CorruptFileError
from gpuarr.formats.tree_spec import Instance

_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_INDICES = {
    "coo": ("indices",),
    "csr": _BY_ROWS,
    "bsr": _BY_ROWS,
    "csc": _BY_COLUMNS,
    "bsc": _BY_COLUMNS,
}


def take_apart(tensor: Any) -> Instance:
    """The parts share the tensor's memory."""
    layout, plain = str(tensor.layout).removeprefix("torch.sparse_"), tensor.detach()
    if layout == "coo":  # whose public methods want it coalesced
        parts = {"indices": plain._indices(), "values": plain._values()}
    else:
        parts = {name: getattr(plain, name)() for name in (*_INDICES[layout], "values")}
    facts = {
        "layout": layout,
        "shape": list(tensor.shape),
        "count": plain._nnz(),
        "coalesced": layout == "coo" and plain.is_coalesced(),
        "parameter": isinstance(tensor, sys.modules["torch"].nn.Parameter),
        "requires_grad": tensor.requires_grad,
    }
    return Instance("sparse", "torch", "Tensor", parts, facts)


def check_before_saving(found: Instance) -> None:
    """PyTorch lets invalid ones be made, which could not be loaded."""
    try:
        _check(found.items, found.static)
    except RuntimeError as error:
        raise ValueError(
            f"this sparse tensor is invalid ({error}): build it again with its indices in range "
            "and in order, as SciPy's sum_duplicates() leaves them"
        ) from None


def difference(saved: Any, live: Any) -> str | None:
    """Why a live one's parts cannot take the saved ones. Both are an `Instance`'s `static`."""
    saved = saved if isinstance(saved, dict) else {}
    for fact in ("layout", "shape", "count"):
        if live[fact] != saved.get(fact):
            return f"is sparse with the {fact} {live[fact]}, but {saved.get(fact)} was saved"
    if live["coalesced"] and not saved.get("coalesced"):
        return "is coalesced, but what was saved is not"
    return None


def check(parts: dict[str, Any], facts: Any) -> None:
    """After an edit, an index could point anywhere."""
    try:
        _check(parts, facts)
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise CorruptFileError(
            f"the parts of a sparse tensor were changed since it was saved ({error}). gpuarr.load "
            "can still read them."
        ) from error


def build(parts: dict[str, Any], facts: Any) -> Any:
    check(parts, facts)
    tensor = _join(parts, facts, False)
    if facts.get("parameter"):
        return sys.modules["torch"].nn.Parameter(tensor, bool(facts.get("requires_grad")))
    return tensor.requires_grad_() if facts.get("requires_grad") else tensor


def _check(parts: dict[str, Any], facts: Any) -> None:
    """On the host, since a check that fails on a GPU leaves it unusable. No value is copied."""
    torch = sys.modules["torch"]
    on_host = {name: parts[name].cpu().contiguous() for name in _INDICES[facts["layout"]]}
    on_host["values"] = torch.empty(parts["values"].shape, dtype=torch.uint8, device="cpu")
    _join(on_host, facts, True)


def _join(parts: dict[str, Any], facts: Any, checked: bool) -> Any:
    torch, layout = sys.modules["torch"], facts["layout"]
    arguments = *(parts[name] for name in _INDICES[layout]), parts["values"], facts["shape"]
    options = {"device": parts["values"].device, "check_invariants": checked}
    if layout == "coo":
        return torch.sparse_coo_tensor(*arguments, is_coalesced=facts["coalesced"], **options)
    layout = getattr(torch, f"sparse_{layout}")
    return torch.sparse_compressed_tensor(*arguments, layout=layout, **options)
