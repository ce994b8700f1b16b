"""What travels between processes: segments, tensors and descriptions of spaces. It imports no torch."""
