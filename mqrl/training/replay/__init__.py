"""Replay buffers, in NumPy, and their division between the ranks of a learner."""
