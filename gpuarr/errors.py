"""The errors that gpuarr adds to Python's own."""


class GpuarrError(Exception):
    """The base of gpuarr's errors."""


class CorruptFileError(GpuarrError):
    """A file is damaged, or another program changed it behind its checksums."""


class UnsupportedError(GpuarrError):
    """The data or the file is valid, but gpuarr cannot handle it."""


class DeviceError(GpuarrError):
    """A GPU is missing or failed."""
