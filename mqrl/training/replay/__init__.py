"""The replay: a ring of steps, their priorities and their frames. In NumPy."""
