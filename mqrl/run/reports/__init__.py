"""Reports on a run from outside: its status, metrics, lineage and audit. Nothing here changes the run."""
