"""Storage for torch.distributed.checkpoint, which keeps the planning and the resharding.

dcp.save(state, storage_writer=gpuarr.dcp.Writer("last.h5"))
dcp.load(state, storage_reader=gpuarr.dcp.Reader("last.h5"))
"""

from gpuarr.dcp.reading import Reader
from gpuarr.dcp.writing import Writer

__all__ = ["Reader", "Writer"]
