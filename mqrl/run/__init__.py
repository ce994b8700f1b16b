"""What the roles share: all that needs both Redis and the store, or the run's record.

- `catalog` finds a run, `record` says what it is, and `configure` builds its settings.
- `worker` gives a role its job and its heartbeat, `retry` waits out outages, and `watchdog` ends a hang.
- `queue_client` claims credits, fetches versions and pushes segments. `ledger` accounts for every step.
- `actors` builds the run's actors, samplers and trainer, and `forward` chooses what runs their networks.
- `home` keeps a live run on one store and one Redis, and `pacing` keeps its requests to S3 few.
- `stored/` has a module for each kind of object in the store, and `reports/` describes a run from outside.

Importing any of these modules imports no torch.
"""
