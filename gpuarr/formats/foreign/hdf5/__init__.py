"""Other programs' HDF5 files, which include NetCDF-4 and MATLAB v7.3."""
