"""What needs both the broker and the store. Nothing here imports torch.

Every role uses `catalog` and `record`, which say what the run is, and `retrier`, which waits out an outage.

The other modules are the learner's, in the order in which it needs them: `takeover` makes it the leader,
`intake` turns the log into batches, `learning` holds all that a checkpoint saves, `tenure` decides when
`publisher` and `saver` do their work, and `steering` carries out orders.
"""
