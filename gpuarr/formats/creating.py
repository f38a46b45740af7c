"""Choosing the format of a new file, by its name."""

import os
from typing import Protocol

from gpuarr.codecs.spec import ArraySpec, Compression
from gpuarr.formats.files import Storage
from gpuarr.formats.manifest import Manifest
from gpuarr.formats.stored import ChunkSink
from gpuarr.layout.grid import Shape

_OTHER_SUFFIXES = (
    ".arrow .b2 .b2frame .b2z .bz2 .csv .feather .fits .gz .joblib .jpeg .jpg .json .lz4 .mat .nc "
    ".npy .npz .parquet .pickle .pkl .png .pt .pth .safetensors .tar .tif .tiff .tsv .txt .xz "
    ".zarr .zip .zst"
)


class Builder(Protocol):
    holds_mappings: bool

    @staticmethod
    def encoding(shape: Shape, compression: Compression) -> str: ...
    def __init__(self, storage: Storage) -> None: ...
    def add(self, spec: ArraySpec) -> ChunkSink: ...
    def finish(self, manifest: Manifest) -> None: ...
    def close(self) -> None: ...


def format_for(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _OTHER_SUFFIXES.split():
        raise ValueError(
            f"{path}: the suffix {suffix} promises a format that gpuarr does not write. "
            "Use .h5 for HDF5, or .b2nd for Blosc2."
        )
    return "b2nd" if suffix == ".b2nd" else "hdf5"


def builder_for(path: str) -> type[Builder]:
    return builder_of(format_for(path))


def builder_of(format: str) -> type[Builder]:
    if format == "b2nd":
        from gpuarr.formats.b2nd.writing import B2ndBuilder

        return B2ndBuilder
    from gpuarr.formats.hdf5.writing import Hdf5Builder

    return Hdf5Builder
