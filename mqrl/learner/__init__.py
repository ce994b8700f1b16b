"""The learner: turns the queue's segments into updates, and publishes versions and checkpoints."""
