"""Everything that mqrl keeps in Redis. `keys` documents the keys; each state change is a script in `lua/`."""
