"""Scores versions on fixed seeds, for `best`, the self-play gate and `mqrl eval`."""
