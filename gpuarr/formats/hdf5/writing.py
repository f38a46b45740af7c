"""Writing a new HDF5 file: the chunks as they come, and then the structures that list them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpuarr import interrupts
from gpuarr.engines.spec import ArraySpec
from gpuarr.formats import frames
from gpuarr.formats.group_attrs import groups_of
from gpuarr.formats.hdf5 import footer
from gpuarr.formats.hdf5.scales import (
    SCALES,
    USERS,
    bare_spec,
    dense_shapes,
    describe_bare,
    marks_for,
    plan_scales,
)
from gpuarr.formats.hdf5.stock_copies import array_copies, group_copies, sparse_marks
from gpuarr.formats.hdf5.structures.attributes import Value
from gpuarr.formats.hdf5.structures.datasets import write_dataset, write_empty_dataset
from gpuarr.formats.hdf5.structures.groups import write_groups
from gpuarr.formats.hdf5.structures.headers import Output
from gpuarr.formats.hdf5.structures.references import ScaleLists, user_list
from gpuarr.formats.hdf5.structures.virtual import write_mappings, write_virtual_dataset
from gpuarr.formats.manifest import MANIFEST_NAME, Manifest
from gpuarr.formats.own_arrays import scalar_checksum
from gpuarr.formats.sharded_spec import ShardedSpec
from gpuarr.storage.source import Storage

Attributes = dict[str, dict[str, Value]]  # by the path of their owner


class Hdf5Builder:
    """A `Builder`."""

    framing = staticmethod(frames.hdf5_framing)

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._storage, self._manifest, self._out = storage, manifest, Output(storage)
        # The offset and the size of each chunk in turn.
        self._places = {spec.name: [0, 0] * spec.grid.count for spec in manifest.arrays}
        self._checksums: dict[str, int] = {}
        self._mappings = write_mappings(self._out, manifest.sharded) if manifest.sharded else {}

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
        manifest = self._manifest.with_checksums(self._checksums)
        if manifest.xarray:
            manifest = manifest.with_attr_groups(_possible_groups(manifest))
        attributes = _array_attributes(manifest)
        if manifest.labels:
            taken = {*manifest.names, *manifest.attr_groups}
            taken.update(groups_of(taken))
            scales = plan_scales(
                dense_shapes(manifest), manifest.labels, lambda path, _: path not in taken
            )
            manifest = replace(manifest, scales=scales)
        datasets = self._write_datasets(manifest, attributes)
        if manifest.attrs:
            attributes |= {group: dict(copies) for group, copies in group_copies(manifest).items()}
        attributes[""] = {MANIFEST_NAME: manifest.encode(), **attributes.get("", {})}
        # NetCDF must meet our numbered scales before any that another program adds without one.
        in_order = bool(manifest.scales)
        root = write_groups(self._out, datasets, attributes, manifest.attr_groups, in_order)
        self._out.finish(root)
        footer.write_index(self._storage, manifest, self._places)

    def _write_datasets(self, manifest: Manifest, attributes: Attributes) -> dict[str, int]:
        """Returns their addresses."""
        specs: list[ArraySpec | ShardedSpec] = [*manifest.sharded, *manifest.arrays]
        addresses: dict[str, int] = {}
        if not manifest.scales:
            return {
                spec.name: self._write_dataset(spec, attributes.get(spec.name, {}))
                for spec in specs
            }
        bare = describe_bare(manifest.scales, dense_shapes(manifest))
        specs += (bare_spec(path, each.length) for path, each in bare.items())
        marks = marks_for(manifest.scales, bare)
        lists = ScaleLists(self._out, sum(len(each.get(SCALES, ())) for each in marks.values()))
        # A scale holds the addresses of the datasets that use it, so it comes after them.
        for spec in sorted(specs, key=lambda spec: spec.name in manifest.scales):
            attrs = attributes.get(spec.name, {}) | marks.get(spec.name, {})
            if SCALES in attrs:
                attrs[SCALES] = lists.add(marks[spec.name][SCALES])
            if USERS in attrs:
                attrs[USERS] = user_list(marks[spec.name][USERS], addresses)
            if spec.name in bare and not bare[spec.name].is_unlimited:
                addresses[spec.name] = write_empty_dataset(self._out, spec.shape[0], attrs)
            else:
                addresses[spec.name] = self._write_dataset(spec, attrs)
        lists.finish(addresses)
        return addresses

    def _write_dataset(self, spec: ArraySpec | ShardedSpec, attrs: Mapping[str, Value]) -> int:
        interrupts.check()
        if isinstance(spec, ShardedSpec):
            return write_virtual_dataset(self._out, spec, self._mappings[spec.name], attrs)
        return write_dataset(self._out, spec, self._places.get(spec.name, []), attrs)


def _array_attributes(manifest: Manifest) -> Attributes:
    attributes: Attributes = {}
    if manifest.labels:
        specs: list[ArraySpec | ShardedSpec] = [*manifest.arrays, *manifest.sharded]
        dtypes = {spec.name: spec.dtype for spec in specs}
        for name, labels in manifest.labels.items():
            attributes[name] = dict(array_copies(labels.attrs, dtypes.get(name)))
    for name, sparse in manifest.sparse.items():
        attributes.setdefault(name, {}).update(sparse_marks(sparse))
    return attributes


def _possible_groups(manifest: Manifest) -> list[str]:
    """Those of a DataTree or of a copied file, unless an array is in the way."""
    wanted = {*manifest.attr_groups, *manifest.xarray.get("groups", ())}
    arrays = manifest.shapes.keys()
    return [group for group in wanted if arrays.isdisjoint(groups_of([f"{group}/"]))]
