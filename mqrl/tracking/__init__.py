"""Copies a run's config and charts from its store to experiment trackers."""
