"""Errors for files that gpuarr knows but does not read. Each names the way out."""

import os
import re
import struct
import zlib

from gpuarr.errors import CorruptFileError, GpuarrError, UnsupportedError
from gpuarr.formats.zarr import stores
from gpuarr.storage.source import ByteSource

LFS_MARK = b"version https://git-lfs"
LFS_POINTER = "a Git LFS pointer, not the data: fetch that with `git lfs pull`"

_START_BYTES = 4096
# With UTF-16's mark, or with no control characters.
_TEXT = re.compile(
    rb"(\xff\xfe|\xfe\xff).+|[^\0-\x08\x0e-\x1f\x89\x93\x9e][^\0-\x08\x0e-\x1f]+", re.S
)
# Pickled first in what torch.save wrote before it moved to zip archives.
OLD_TORCH_MARK = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_NEVER = "and gpuarr never unpickles, since that can run any code. If you trust the file,"
_CONVERT = "run `gpuarr convert --allow-pickle` on it"
_TORCH = (
    "a PyTorch checkpoint, which is a pickle, and gpuarr never unpickles as it loads. Run "
    "`gpuarr convert` on it, which runs no code, or read it with torch.load(weights_only=True)"
)
_ZARR = "copy it to an .h5 file with `gpuarr convert`, or read it with zarr.open"
_OLD_MATLAB = (
    "a MATLAB file older than v7.3: save it again with save(..., '-v7.3'), or read it with "
    "scipy.io.loadmat"
)
_NETCDF = "a NetCDF classic file: convert it with `nccopy -k nc4`, or read it with netCDF4"
_OTHER_FORMATS = {
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\x89PNG\r\n": "PNG",
    b"\xff\xd8\xff": "JPEG",
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "TIFF"),
    b"RIFF": "RIFF, such as WAV",
    b"SIMPLE  =": "FITS",
    b"\x0e\x03\x13\x01": "HDF4",
    b"GRIB": "GRIB",
    b"GGUF": "GGUF",
    b"SQLite format 3": "SQLite",
    b"%%MatrixMarket": "Matrix Market",
}
_OTHER_LIBRARY = "read it with a library for that, and save the arrays with gpuarr.save"
_COMPRESSORS = {
    b"\x04\x22\x4d\x18": "lz4",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
_WHOLE = "compressed as a whole with {}: decompress it first"
_BY_SIGNATURE = {
    **dict.fromkeys((b"CDF\x01", b"CDF\x02", b"CDF\x05"), _NETCDF),
    b"MATLAB 5.0": _OLD_MATLAB,
    LFS_MARK: LFS_POINTER,
    **{mark: f"in the format {name}: {_OTHER_LIBRARY}" for mark, name in _OTHER_FORMATS.items()},
    **{mark: _WHOLE.format(name) for mark, name in _COMPRESSORS.items()},
}


class _TextError(UnsupportedError, CorruptFileError):
    """It may be a sound table, or the page that a failed download left."""


def for_file(file: ByteSource) -> GpuarrError:
    """The error for a file that no reader recognises."""
    start = file.read_at(0, _START_BYTES)
    if not start:
        return CorruptFileError(
            f"{file.path} is empty: whatever wrote or copied it did not finish. Write it again."
        )
    if what := _describe(start):
        return UnsupportedError(f"{file.path} is {what}.")
    unknown = "in no format that gpuarr reads (HDF5, .b2nd, .npy, .npz, safetensors)"
    if _TEXT.fullmatch(start):
        return _TextError(f"{file.path} is text, {unknown}: try numpy.loadtxt or pandas.")
    return CorruptFileError(f"{file.path} is {unknown}, or its start is damaged")


def for_archive(path: str, names: list[str]) -> UnsupportedError:
    """The error for a zip archive that holds no .npy file."""
    what = "a zip archive with no .npy file in it: unzip it, and read the files that it holds"
    leaves = set(map(os.path.basename, names))
    if "data.pkl" in leaves:
        what = _TORCH
    elif leaves.intersection(stores.MARKS):
        what = f"a zipped Zarr store: unzip it, {_ZARR}"
    return UnsupportedError(f"{path} is {what}.")


def for_joined_archives(path: str, last_names: list[str]) -> UnsupportedError:
    if "data.pkl" in map(os.path.basename, last_names):
        return UnsupportedError(
            f"{path} is several PyTorch files in a row, as is a shard of a distributed checkpoint. "
            "Join the shards with `python -m torch.distributed.checkpoint.format_utils "
            "dcp_to_torch FOLDER whole.pt`, and run `gpuarr convert` on the result."
        )
    return UnsupportedError(
        f"{path} holds more than its zip directory lists, as when numpy.savez wrote twice to one "
        "open file. numpy.load reads the arrays that were written last: save those again."
    )


def for_folder(path: str) -> UnsupportedError | None:
    """None for an ordinary folder."""
    if stores.is_store(path):
        return UnsupportedError(f"{path} is a Zarr store: {_ZARR}.")
    if os.path.exists(os.path.join(path, "chunks.b2frame")):
        return UnsupportedError(
            f"{path} is a Blosc2 array stored as a folder: make one file of it with "
            "blosc2.open(path).copy(urlpath=..., contiguous=True)."
        )
    if os.path.exists(os.path.join(path, "__0_0.distcp")):
        return UnsupportedError(
            f"{path} is a distributed checkpoint in PyTorch's own format: load it with "
            "torch.distributed.checkpoint.load(state, checkpoint_id=path)."
        )
    return None


def _describe(start: bytes) -> str | None:
    if start[257:262] == b"ustar":
        return "a tar archive: unpack it, and read the files that it holds"
    for signature, what in _BY_SIGNATURE.items():
        if start.startswith(signature):
            return what
    if _is_pickle(start):
        return _TORCH if OLD_TORCH_MARK in start[:32] else f"a pickle, {_NEVER} {_CONVERT}"
    if start.startswith(b"\x1f\x8b\x08"):
        try:
            inner = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(start, 64)
        except zlib.error:
            return None
        if _is_pickle(inner):
            return f"a gzip-compressed pickle, {_NEVER} {_CONVERT}"
        return _WHOLE.format("gzip")
    return _OLD_MATLAB if _is_matlab_4(start) else None


def _is_pickle(start: bytes) -> bool:
    # Protocols 0 and 1 have no signature, but these open an array, a dict and a list.
    old = (b"cnumpy", b"ccopy_reg\n", b"cpandas", b"(dp0\n", b"(lp0\n", b"}q\0", b"]q\0")
    return start.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5", *old))


def _is_matlab_4(start: bytes) -> bool:
    """Five integers (type, rows, columns, is complex, length of the name), then a name."""
    kind, is_complex, length = struct.unpack_from("<I8xII", start.ljust(20))
    name = start[20 : 20 + length].decode("latin-1")
    return kind < 53 and is_complex < 2 and name.endswith("\0") and name[:-1].isidentifier()
