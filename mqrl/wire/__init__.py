"""What travels between processes: segments and space descriptions. NumPy and msgpack only."""
