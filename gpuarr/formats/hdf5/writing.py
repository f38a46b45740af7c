"""Writing a new HDF5 file: the chunks as they come, and then the structures that list them."""

import operator
from collections.abc import Sequence

import numpy as np

from gpuarr import interrupts
from gpuarr.engines.spec import ArraySpec
from gpuarr.formats import frames
from gpuarr.formats.hdf5 import footer
from gpuarr.formats.hdf5.structures.attributes import sparse_marks, stock_copy
from gpuarr.formats.hdf5.structures.datasets import write_dataset
from gpuarr.formats.hdf5.structures.groups import write_groups
from gpuarr.formats.hdf5.structures.headers import Output
from gpuarr.formats.hdf5.structures.virtual import write_virtual_datasets
from gpuarr.formats.manifest import MANIFEST_NAME, Manifest
from gpuarr.formats.own_arrays import scalar_checksum
from gpuarr.storage.source import Storage


class Hdf5Builder:
    """A `Builder`."""

    framing = staticmethod(frames.hdf5_framing)

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._storage, self._manifest, self._out = storage, manifest, Output(storage)
        # The offset and the size of each chunk in turn.
        self._places = {spec.name: [0, 0] * spec.grid.count for spec in manifest.arrays}
        self._checksums: dict[str, int] = {}
        self._virtual = write_virtual_datasets(self._out, manifest.sharded)

    def write(
        self, spec: ArraySpec, indices: range, data: memoryview, edges: Sequence[int]
    ) -> None:
        stored = data[edges[0] : edges[-1]]
        shift = self._out.write(stored) - edges[0]
        places, start, stop = self._places[spec.name], 2 * indices[0], 2 * indices[-1] + 2
        places[start : stop : 2 * indices.step] = map(shift.__add__, edges[:-1])
        places[start + 1 : stop : 2 * indices.step] = map(operator.sub, edges[1:], edges)
        if spec.encoding == "scalar":
            self._checksums[spec.name] = scalar_checksum(spec, np.frombuffer(stored, np.uint8))

    def finish(self) -> None:
        manifest, datasets = self._manifest.with_checksums(self._checksums), dict(self._virtual)
        for spec in manifest.arrays:
            interrupts.check()
            datasets[spec.name] = write_dataset(self._out, spec, self._places[spec.name])
        attributes = {name: sparse_marks(sparse) for name, sparse in manifest.sparse.items()}
        attributes[""] = {MANIFEST_NAME: manifest.encode()}
        attributes[""].update((name, stock_copy(value)) for name, value in manifest.attrs.items())
        self._out.finish(write_groups(self._out, datasets, attributes))
        footer.write_index(self._storage, manifest, self._places)
