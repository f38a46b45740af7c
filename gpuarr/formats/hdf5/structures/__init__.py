"""The HDF5 structures of a new file, as version 3 of the file format specification has them.

The library takes 135 µs for each dataset, more than a small array's values take. These use its
default parameters, but for a heap's first block size. Versions since 1.10 read and change them.
"""
