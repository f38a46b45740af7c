"""Training data: packing samples into one file, and reading them back in batches."""
