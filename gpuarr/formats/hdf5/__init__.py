"""HDF5 files, through h5py for their structure and direct I/O for their chunks."""
