"""Everything that a checkpoint holds: the trainer, the place in the log, and the counts."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from mqrl.learner.charts import Charts
from mqrl.learner.increments import Bulk
from mqrl.learner.intake import Accepted, Intake
from mqrl.learner.progress import Progress
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.run.stored.checkpoints import Checkpoint, History
from mqrl.store.layout import RunStore
from mqrl.training.interface import Trainable


class Learning:
    def __init__(self, record: Record, objects: RunStore, trainer: Trainable, retrier: Retrier) -> None:
        self.record, self.objects, self.trainer, self.retrier = record, objects, trainer, retrier
        self.epoch: int | None = None  # the last one in which this state led the run
        self.intake = Intake(record, objects, retrier)
        self.intake.wants = trainer.accepts_segment
        self.progress = Progress(record.revision, judged=record.config.judged, clock_from=record.clock_from)
        self.charts = Charts(record.config.env.info)
        self.bulk = Bulk(record, objects, trainer.replay)
        self.history = History()
        self.told_to_stop = False
        self.device: str | None = None  # cpu or cuda

    @property
    def steps(self) -> int:
        """What limits, schedules and charts count. Offline, each update stands for a batch of steps."""
        config = self.record.config
        return self.progress.updates * config.batch_size if config.offline else self.intake.ledger.consumed

    @property
    def limit_met(self) -> bool:
        return self.told_to_stop or self.progress.limit_met(self.record.config.stop, self.steps)

    def next_batch(self) -> list[Accepted] | None:
        """Offline, an update needs no new data."""
        return [] if self.record.config.offline else self.intake.next_batch(self.progress.updates)

    def update(self, batch: Sequence[Accepted]) -> None:
        started_s = self.progress.seconds
        steps_before = self.steps - sum(accepted.entry.steps for accepted in batch)
        segments = [accepted.segment.arrays for accepted in batch]
        self.charts.observe(batch, self.trainer.update(segments, self.progress.updates, steps_before))
        self.progress.count(batch, started_s)
        self.bulk.archive(batch)
        self.charts.add_row(self.progress, self.intake.ledger, self.steps)

    def begin_task(self, first_version: int, published_update: int) -> None:
        """Drops the segments of the task before, also those that are yet to come.

        Like a rollback it counts as an update, so that data from before can be told from data after.
        """
        progress = self.progress
        progress.task, progress.task_from = self.record.task, first_version
        progress.updates = self.intake.fresh_from = max(progress.updates, published_update) + 1

    def summary(self, state: str, version: int) -> dict[str, Any]:
        """What status is made from."""
        ledger, held = self.intake.ledger, self.intake.held
        steps_per_s, waiting = self.charts.stopwatch.rates(self.steps)
        return {
            "state": state,
            "revision": self.record.revision,
            "algo": self.record.config.algo.name,
            "device": self.device,
            "version": version,
            **self.progress.summary(),
            "reached": self.progress.reached(self.record.config.stop),
            "steps_per_s": steps_per_s,
            "waiting": waiting,
            "trained_steps": self.steps,
            **self.trainer.status_fields(),
            "advice": self.record.algorithm.advice,
            "seen": ledger.seen,
            "steps": {fate: getattr(ledger, fate) for fate in ("consumed", "dropped", "quarantined", "lost")},
            "held": {
                "steps": sum(e.steps for e in held),
                "segments": len(held),
                "bytes": sum(e.size for e in held),
                "oldest": held[0].id if held else None,
            },
            "quarantined_entries": ledger.quarantined_entries,
            "receipts": len(self.history.receipts),
        }

    def report(self, state: str, version: int) -> dict[str, Any]:
        """The fields of `ctl:state` that change as the run goes on."""
        summary, intake = self.summary(state, version), self.intake
        return {
            "updates": self.progress.updates,
            "settled": summary["seen"] - summary["held"]["steps"],
            "surplus": intake.surplus,
            "cursor": intake.ledger.cursor,
            "steps_per_s": summary["steps_per_s"],
            "summary": json.dumps(summary),
            **{f"drops:{name}": steps for name, steps in intake.ledger.new_drops().items()},
        }

    def save(self, state: str, version: int) -> Checkpoint:
        intake, held = self.intake.save()
        parts = {"intake": intake, "progress": self.progress.save(), "charts": self.charts.save()}
        header = {
            "summary": self.summary(state, version),
            "segments": self.record.schema.shape,
            "history": asdict(self.history),
        }
        return Checkpoint(
            {**header, **parts, **self.bulk.save(self.epoch or 0)}, {**self.trainer.save(), **held}
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        """Call it on a new Learning only."""
        other_task = checkpoint.state["progress"].get("task", "") != self.record.task
        self.trainer.restore(checkpoint.tensors)
        self.retrier.retry("The store", lambda: self.bulk.restore(checkpoint.state))
        self.intake.restore(checkpoint.state["intake"], checkpoint.tensors)
        self.progress.restore(checkpoint.state["progress"])
        if other_task:
            self.trainer.forget_returns()
            self.progress.returns.clear()
            self.progress.lengths.clear()
        self.charts.restore(checkpoint.state["charts"])
        self.history = History(**checkpoint.state["history"])
        if checkpoint.state["segments"] != self.record.schema.shape:
            self.intake.drop_held()  # made under other settings, through no fault of their sender
