"""The loops that a run's processes spend their lives in."""
