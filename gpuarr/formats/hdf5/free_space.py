"""Making HDF5 remember a file's free space between commits, so that it is reused.

The library offers that only for a new file. All that it takes is one message in the superblock's
extension, which is added here as the HDF5 file format specification (version 3) lays it out.
"""

import struct

from gpuarr.formats.hdf5.structures.headers import sealed
from gpuarr.formats.hdf5.superblock import SUPERBLOCK_BYTES, has_extension
from gpuarr.storage.source import Storage

_FILE_SPACE_INFO, _MARK_IF_UNKNOWN_AND_NEVER_SHARED = 0x17, 0x14
_MANAGERS = 12
# Its version, strategy, whether to persist, threshold, page size, page margin and the file's end.
_SETTINGS = struct.Struct("<BBBQQHQ")
_MESSAGE_BYTES = _SETTINGS.size + 8 * _MANAGERS
# Mark, version, flags and size; then the message's type, size and flags.
_HEADER = struct.pack(
    "<4sBBBBHB",
    *(b"OHDR", 2, 0, _MESSAGE_BYTES + 4),
    *(_FILE_SPACE_INFO, _MESSAGE_BYTES, _MARK_IF_UNKNOWN_AND_NEVER_SHARED),
)


def keep_free_space(storage: Storage) -> None:
    """HDF5 must not have the file open, and it must end at its declared size."""
    superblock, start = storage.read_at(0, SUPERBLOCK_BYTES), storage.size()
    if not has_extension(superblock):
        end = start + len(_HEADER) + _MESSAGE_BYTES + 4
        settings = _SETTINGS.pack(1, 0, True, 1, 4096, 0, end)
        storage.write_at(start, sealed(_HEADER + settings + b"\xff" * 8 * _MANAGERS))
        addresses = struct.pack("<QQ", start, end)
        storage.write_at(0, sealed(superblock[:20] + addresses + superblock[36:44]))
