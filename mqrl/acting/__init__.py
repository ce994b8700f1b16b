"""From observations to actions, in NumPy. Nothing here imports torch."""
