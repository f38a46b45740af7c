"""What describes a sparse matrix, beside its three dense parts."""

from typing import Any, NamedTuple

PARTS = ("data", "indices", "indptr")  # as anndata and SciPy name them


class SparseSpec(NamedTuple):
    form: str  # "csr" or "csc"
    shape: tuple[int, int]
    is_matrix: bool = False  # it was of a class for which * is the matrix product
    is_coo: bool = False  # it was PyTorch's COO tensor, and comes back whole as one

    @property
    def major(self) -> int:
        """The axis along which it is cheap to slice. A *line* is a position along it."""
        return int(self.form == "csc")

    @property
    def lines(self) -> int:
        return self.shape[self.major]

    @property
    def width(self) -> int:
        return self.shape[1 - self.major]

    def with_lines(self, lines: int, width: int | None = None) -> "SparseSpec":
        width = self.width if width is None else width
        return self._replace(shape=(width, lines) if self.major else (lines, width), is_coo=False)

    def to_json(self) -> dict[str, Any]:
        entry = {"kind": "sparse", "form": self.form, "shape": self.shape, "matrix": self.is_matrix}
        return entry | {"coo": True} if self.is_coo else entry

    @classmethod
    def parse(
        cls, form: Any, shape: Any, is_matrix: Any = False, is_coo: Any = False
    ) -> "SparseSpec":
        rows, columns = shape
        if form not in ("csr", "csc") or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
            raise ValueError(f"no sparse matrix is {form!r:.20} of shape {shape!r:.60}")
        return cls(form, (rows, columns), bool(is_matrix), bool(is_coo))


def sparse_parts(name: str) -> list[str]:
    return [f"{name}/{part}" for part in PARTS]
