"""Host and GPU memory: the only place that moves bytes to or from a GPU."""
