"""What can be said of a run from outside. Nothing here changes it."""
