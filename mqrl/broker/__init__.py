"""Everything that mqrl keeps in Redis. Each state change is one call of a script in `lua/`.

`connection` runs the scripts and names the keys, and `cluster` finds the node that has them. Collectors push
to the `queue`, and the learner reads it and writes under its `lease`. `registry` lists the living workers,
and `home` their supervisors. `versions` reads what the learner has published, `steering` passes on orders and
the collector count, and `view` reads the run's state.
"""
