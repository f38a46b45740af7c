"""Datasets and their types, in a file that the library has open."""

from typing import Any

import numpy as np
from h5py import h5d, h5p, h5s, h5t

from gpuarr.engines.spec import ArraySpec
from gpuarr.formats.hdf5.attributes import decode_type, write_text
from gpuarr.formats.hdf5.structures.datasets import filters_for, inner_limits
from gpuarr.formats.hdf5.structures.types import encode_type
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE


def hdf5_type(dtype: np.dtype) -> h5t.TypeID:
    return decode_type(encode_type(dtype))


def create_dataset(root: Any, spec: ArraySpec) -> None:
    options, space = h5p.create(h5p.DATASET_CREATE), h5s.create(h5s.SCALAR)
    options.set_obj_track_times(False)
    if spec.shape:
        space = h5s.create_simple(spec.shape, (h5s.UNLIMITED, *inner_limits(spec)))
        options.set_chunk(spec.declared_chunks)
        for number, _, flags, values in filters_for(spec):
            options.set_filter(number, flags, values)
    link = h5p.create(h5p.LINK_CREATE)
    link.set_create_intermediate_group(True)
    link.set_char_encoding(h5t.CSET_UTF8)
    dataset = h5d.create(root, spec.name.encode(), hdf5_type(spec.dtype), space, options, link)
    write_text(dataset, DTYPE_ATTRIBUTE, str(spec.dtype).encode())


def read_scalar(dataset: h5d.DatasetID, spec: ArraySpec) -> np.ndarray:
    value = np.zeros(spec.dtype.itemsize, np.uint8)
    # External storage would be some other file of this machine's.
    if not (dataset.dtype.hasobject or dataset.get_create_plist().get_external_count()):
        dataset.read(h5s.ALL, h5s.ALL, value, dataset.get_type())
    return value
