"""Dtypes, chunk grids and selections: pure functions, no I/O."""
