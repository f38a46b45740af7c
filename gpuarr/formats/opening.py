"""Opening a file, by its content. A reader that needs a heavy library is imported late."""

from gpuarr.errors import CorruptFileError
from gpuarr.formats import frames
from gpuarr.formats.files import OpenFile
from gpuarr.formats.foreign import npy, refusals, safetensors
from gpuarr.formats.stored import StoredFile

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SMALLEST_USER_BLOCK = 512
_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")  # a first member, or an empty archive's end


def open_stored(path: str, verify: bool) -> StoredFile:
    try:
        file = OpenFile.for_reading(path)
    except IsADirectoryError as error:
        raise refusals.for_folder(path) or error from None
    try:
        return _open_any(file, verify)
    except BaseException:
        file.close()
        raise


def open_own(file: OpenFile, verify: bool) -> StoredFile | None:
    """None for an HDF5 or Blosc2 file that gpuarr did not write."""
    if _is_frame(file):
        from gpuarr.formats.b2nd import reading as b2nd

        return b2nd.open_own(file, verify)
    if _is_hdf5(file):
        from gpuarr.formats.hdf5 import reading as hdf5

        return hdf5.open_own(file, verify)
    raise refusals.for_file(file)


def _open_any(file: OpenFile, verify: bool) -> StoredFile:
    start = file.read_at(0, len(frames.MAGIC))
    if start.startswith(npy.MAGIC):
        return npy.open_npy(file)
    if safetensors.recognises(start):
        return safetensors.open_safetensors(file)
    if start.startswith(_ZIP_SIGNATURES):
        from gpuarr.formats.foreign.npz import open_npz

        return open_npz(file, verify)
    try:
        if stored := open_own(file, verify):
            return stored
    except CorruptFileError:
        # Only the user's word lets a file that may be gpuarr's skip its checks.
        if verify or not (_is_frame(file) or _is_hdf5(file)):
            raise
    if _is_frame(file):
        from gpuarr.formats.foreign.b2nd import open_b2nd

        return open_b2nd(file)
    from gpuarr.formats.foreign.hdf5.listing import open_hdf5

    return open_hdf5(file, verify)


def _is_frame(file: OpenFile) -> bool:
    return file.read_at(0, len(frames.MAGIC)) == frames.MAGIC


def _is_hdf5(file: OpenFile) -> bool:
    """The signature may follow a user block, whose size is a power of two."""
    offset = 0
    while (found := file.read_at(offset, len(_HDF5_SIGNATURE))) and found != _HDF5_SIGNATURE:
        offset = max(_SMALLEST_USER_BLOCK, 2 * offset)
    return bool(found)
