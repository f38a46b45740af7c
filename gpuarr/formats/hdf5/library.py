"""Reading a snapshot of one of gpuarr's files through the HDF5 library."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import h5py

from gpuarr import interrupts
from gpuarr.errors import UnsupportedError
from gpuarr.formats.hdf5.attributes import COMPLAINTS
from gpuarr.formats.hdf5.bridge import Bridge
from gpuarr.formats.hdf5.snapshot import Snapshot
from gpuarr.formats.manifest import damaged_metadata
from gpuarr.storage.source import faults_first


@contextmanager
def reporting_damage(path: str, part: str) -> Iterator[None]:
    try:
        yield
    except COMPLAINTS as error:
        if isinstance(error, OSError) and error.errno:  # from the system, not from HDF5
            raise
        if re.search("(family|multi|split|subfiling) (file )?driver should be used", str(error)):
            raise UnsupportedError(
                f"{path} is one part of an HDF5 file that is kept in several: join them with "
                "h5repart"
            ) from None
        raise damaged_metadata(path, f"HDF5 cannot read {part} ({error})") from error


@contextmanager
def opened(snapshot: Snapshot) -> Iterator[h5py.File]:
    with (
        interrupts.deferred(),
        faults_first(),
        reporting_damage(snapshot.path, "its structure"),
        Bridge(snapshot).open("r") as hdf5,
    ):
        yield hdf5
