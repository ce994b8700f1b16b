"""The learner turns the queue's segments into updates, and publishes versions and checkpoints.

Start with `loop.py`. It drives the other parts, each of which changes only its own state.
"""
