"""gpuarr's benchmark. `python -m bench --help` lists the suites and their options."""
