"""Opening a file, by its content."""

from gpuarr.errors import UnsupportedError
from gpuarr.formats import frames
from gpuarr.formats.files import OpenFile
from gpuarr.formats.foreign import npy, refusals, safetensors
from gpuarr.formats.stored import StoredFile

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def open_stored(path: str, verify: bool) -> StoredFile:
    file = OpenFile.for_reading(path)
    try:
        start = file.read_at(0, len(frames.MAGIC))
        if start.startswith(npy.MAGIC):
            return npy.open_npy(file)
        if safetensors.recognises(start):
            return safetensors.open_safetensors(file)
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            from gpuarr.formats.foreign import npz

            return npz.open_npz(file, verify)
        stored = open_own(file, verify)
        if stored is None:
            raise UnsupportedError(f"{path} was not written by gpuarr")
        return stored
    except BaseException:
        file.close()
        raise


def open_own(file: OpenFile, verify: bool) -> StoredFile | None:
    """None unless gpuarr wrote the file."""
    start = file.read_at(0, len(frames.MAGIC))
    if start.startswith(_HDF5_SIGNATURE):
        from gpuarr.formats.hdf5 import reading as hdf5

        return hdf5.open_own(file, verify)
    if start == frames.MAGIC:
        from gpuarr.formats.b2nd import reading as b2nd

        return b2nd.open_own(file, verify)
    raise refusals.for_file(file)
