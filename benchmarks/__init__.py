"""Benchmarks of mqrl against other libraries."""
