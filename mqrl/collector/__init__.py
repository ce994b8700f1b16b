"""The collector: plays environments with the newest version, and pushes segments to Redis."""
