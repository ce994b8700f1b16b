"""Everything that a checkpoint holds: the trainer, its place in the log, and the counts."""

import contextlib
import json
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from mqrl.broker.view import Totals
from mqrl.config.tables import changed_values
from mqrl.errors import BadInput, Corrupt
from mqrl.learner.demos import Demonstrations
from mqrl.learner.intake import Accepted, Intake
from mqrl.learner.progress import Charts, Progress
from mqrl.run.changes import Place, with_live_settings
from mqrl.run.record import Record
from mqrl.run.reports.changes import described
from mqrl.run.stored.checkpoints import Checkpoint, History
from mqrl.run.stored.increments import Chain, newest_first
from mqrl.run.worker import Job
from mqrl.store import Missing
from mqrl.store.layout import Bundle, RunStore
from mqrl.training.interface import StoredReplay, Trainable
from mqrl.wire.segment import encode
from mqrl.wire.tensors import Tensors, load_tensors

log = logging.getLogger(__name__)

SWEEP_EVERY = 16  # retired increments
KEEP_READ_BYTES = 128 << 20  # of a chain that is being restored; the rest is read twice

# What a rollback leaves as it is: the replay, the counts that pace it, and the opponents.
_KEPT = ("replay.", "counts.", "league.")


class LearnerState:
    """What a learner saves and restores as one, so that its weights and its ledger always agree.

    It outlives a lease: a process that regains one, with no other learner in between, goes on from memory.
    Only its own methods, and those of its parts, change it.
    """

    def __init__(self, job: Job, trainer: Trainable, device: str | None) -> None:
        self.record, self._retrier, self._device = job.record, job.retrier, device
        self._progress, self._history = Progress(job.record), History()
        self.trainer = trainer
        self.charts = Charts(self._progress, job.config.env.info)
        self.increments = Increments(job.record, job.objects, trainer.replay)
        self.demos = demos = Demonstrations(job, trainer, self.increments.demos)
        # It must not refer to `self`, or a replay that is let go would wait for the garbage collector.
        self.intake = Intake(job, lambda segment: demos.accepts(segment) and trainer.accepts_segment(segment))
        self.epoch = 0  # the last one in which this state led the run, if any
        self.told_to_stop = False
        self._changed_at: dict[str, int] | None = None  # when this process last took other settings

    @property
    def updates(self) -> int:
        return self._progress.updates

    @property
    def steps(self) -> int:
        """The steps that limits, schedules and charts count. Offline, each update stands for a batch."""
        config = self.record.config
        if not config.offline:
            return self.intake.ledger.consumed
        return 0 if self.demos.pending else (self.updates - self.demos.updates) * config.batch_size

    @property
    def is_finished(self) -> bool:
        """Whether the run has met one of its limits, or was told to stop."""
        return self.told_to_stop or (self._progress.limit_met(self.steps) and not self.demos.unlearned)

    @property
    def place(self) -> Place:
        return Place(*self.record.edition, self._progress.stage)

    @property
    def last_version(self) -> int | None:
        return self._history.version

    @property
    def receipts(self) -> dict[str, dict[str, Any]]:
        """What came of each admin order that has been carried out, by the order's id."""
        return self._history.receipts

    def next_batch(self) -> list[Accepted] | None:
        """Returns the next update's segments, or None if too few have been read. Offline it needs none."""
        if self.demos.state == "playing" and not self._progress.limit_met(self.steps):
            return self.intake.next_batch(self.updates, singly=True)
        return (
            [] if self.record.config.offline or self.demos.pending else self.intake.next_batch(self.updates)
        )

    def update(self, batch: Sequence[Accepted]) -> None:
        """Trains on a batch, and counts it."""
        started_s = self._progress.seconds
        if self.demos.pending:
            self._demonstrate(batch, started_s)
            return
        steps_before = self.steps - sum(accepted.entry.steps for accepted in batch)
        segments = [self._for_the_trainer(accepted) for accepted in batch]
        self.charts.observe(
            batch, {**self.trainer.update(segments, self.updates, steps_before), **self.demos.charts}
        )
        self._progress.count(batch, started_s)
        self.increments.archive(batch)
        self.charts.add_row(self.intake.ledger, self.steps)
        if why := self._progress.leave_stage_if_over(self.steps):
            self._forget_returns(new_stage=True)
            stage, stages = self._progress.stage + 1, len(self.record.config.curriculum.stages)
            self._history.change(self.updates, self.steps, stage=stage, why=why)
            log.info("Stage %d of %d begins at %s steps, after %s.", stage, stages, f"{self.steps:,}", why)

    def apply_settings(self, other: Record) -> None:
        """Takes the live settings of another edition of its record."""
        record = self.record = with_live_settings(self.record, other)
        self.trainer.apply_settings(record.config, {name: e.config for name, e in record.policies.items()})
        self._progress.apply_settings(record.config)

    def note_change(self, before: Record, after: Record) -> str | None:
        """Adds to the history how two editions differ, if they do. Returns that in words."""
        self._changed_at = {"updates": self.updates, "steps": self.steps}
        settings = changed_values(before.config.table(), after.config.table())
        settings.pop("import_dirs", None)
        if not settings and before.task == after.task:
            return None
        self._history.change(self.updates, self.steps, settings=settings, new_task=before.task != after.task)
        return described(self._history.changes[-1])

    def begin_live_task_if_new(self, first_version: int) -> bool:
        """If a live change has made a new task, scores it from this version on. No segment is dropped."""
        progress = self._progress
        if is_new := progress.task != self.record.task:
            progress.task, progress.task_from, progress.best_mean = self.record.task, first_version, None
            self._forget_returns()
        return is_new

    def _demonstrate(self, batch: Sequence[Accepted], started_s: float) -> None:
        """Keeps a demonstration, or with an empty batch, learns from all. Either one leads to a version."""
        every = self.record.config.publish.every_updates
        updates = self.updates + every - self.updates % every
        if batch:
            self.demos.keep(batch[0], scores=self._progress.scores(batch[0]))
        else:
            self.charts.observe([], {**self.demos.learn(updates), **self.demos.charts})
        self._progress.count([], started_s)  # their returns are not the policy's
        self._progress.updates = updates
        self.increments.archive(batch)
        self.charts.add_row(self.intake.ledger, self.steps)

    def begin_epoch(self, number: int) -> None:
        self.epoch = number

    def begin_branch(self, first_version: int, rolled_back_to: int | None = None) -> None:
        """Notes in the lineage that the versions from this one on come from a start, resume or rollback."""
        parent = self.last_version if rolled_back_to is None else rolled_back_to
        how = "start" if parent is None else "resume" if rolled_back_to is None else "rollback"
        self._history.branch(how, first_version, self.epoch, parent, self.updates, self.steps)

    def begin_task_if_new(self, first_version: int, published_update: int) -> None:
        """If the task has changed, drops the segments of the one before, also those that are yet to come.

        Like a rollback it counts as an update, so that data from before can be told from data after.
        """
        progress = self._progress
        if progress.task != self.record.task:
            progress.task, progress.task_from = self.record.task, first_version
            progress.updates = max(progress.updates, published_update) + 1
            self.intake.drop_older_than(progress.updates)

    def roll_back(self, weights: Tensors, saved: Tensors | None) -> str | None:
        """Takes the trainer back to a pinned version. Returns why not, if that does not fit it.

        It counts as an update, so that data from before it can be told from data after.
        """
        present = self.trainer.save()
        try:
            if saved:
                back = {k: v for k, v in saved.items() if not k.startswith(_KEPT)}
                self.trainer.restore(back | {k: v for k, v in present.items() if k.startswith(_KEPT)})
            else:
                self.trainer.load_weights(weights)
        except (BadInput, KeyError, ValueError, RuntimeError) as error:
            self.trainer.restore(present)
            return f"It does not fit the run's present settings ({error!r:.200})."
        self._progress.updates += 1
        self._progress.forget_returns()
        self.intake.drop_older_than(self.updates if self.record.config.replay is None else 0)
        return None

    def salvage(self, version: int, steps: int, chart_files: int, totals: Totals, published: int) -> None:
        """Sets the counts of a run that goes on from a version, past the `published` update."""
        config = self.record.config
        self.note_version(version)
        self.charts.restore({"rows": [], "files": chart_files})
        if not config.offline:
            self.intake.skip_log(totals, consumed=steps)
        self._progress.updates = max(steps // config.batch_size, published + 1)
        self.intake.drop_older_than(self.updates)

    def note_version(self, number: int) -> None:
        self._history.version = number

    def note_receipt(self, order_id: str, receipt: dict[str, Any]) -> None:
        self._history.receipts[order_id] = receipt

    def note_stop_order(self, given: bool) -> None:
        self.told_to_stop = given

    def note_best_mean(self, mean: float | None) -> None:
        self._progress.best_mean = mean

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Keeps a pause, or the time as a standby, out of the run's minutes and rates."""
        seconds = self._progress.seconds if self.epoch else 0.0
        try:
            yield
        finally:
            self._progress.resume_clock(seconds)
            self.charts.stopwatch.restart()

    def report(self, run_state: str, version: int, *, all_drops: bool) -> dict[str, Any]:
        """Returns the fields of Redis's `ctl:state` that change as the run goes on."""
        summary, intake = self._summary(run_state, version), self.intake
        return {
            "updates": self.updates,
            "changes": self.record.changes,
            "settled": summary["seen"] - summary["held"]["steps"],
            "surplus": intake.surplus,
            "cursor": intake.ledger.cursor,
            "steps_per_s": summary["steps_per_s"],
            "pace": round(summary["steps_per_s"] / max(1 - summary["waiting"], 0.01)),
            "summary": json.dumps(summary),
            **{f"drops:{name}": steps for name, steps in intake.take_drops(again=all_drops).items()},
        }

    def save(self, run_state: str, version: int) -> Checkpoint:
        """Returns a copy of the state, which later updates do not change."""
        intake, held = self.intake.save()
        saved = {
            "summary": self._summary(run_state, version),
            "segments": self.record.schema.shape,
            "history": asdict(self._history),
            "intake": intake,
            "progress": self._progress.save(),
            "charts": self.charts.save(),
            **self.demos.save(self.epoch),
            **self.increments.save(self.epoch),
        }
        return Checkpoint(saved, {**self.trainer.save(), **held})

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes a checkpoint's state. This one must be new."""
        saved = checkpoint.state
        self.trainer.restore(checkpoint.tensors)
        self._retrier.retry("The store", lambda: self.increments.restore(saved))
        self.demos.restore(saved)
        self.intake.restore(saved["intake"], checkpoint.tensors)
        self._progress.restore(saved["progress"])
        if self._progress.task != self.record.task:
            self._forget_returns()
        self.charts.restore(saved["charts"])
        self._history = History(**saved["history"])
        if saved["segments"] != self.record.schema.shape:
            self.intake.drop_held()  # made under other settings, through no fault of their sender

    def _for_the_trainer(self, accepted: Accepted) -> Tensors:
        """Returns a segment's arrays, without the policies' returns if those are of an earlier task."""
        arrays = accepted.segment.arrays
        is_outdated = self.record.spec.agents and "returns" in arrays and not self._progress.scores(accepted)
        return arrays | {"returns": arrays["returns"][:0]} if is_outdated else arrays

    def _forget_returns(self, *, new_stage: bool = False) -> None:
        self.trainer.forget_returns()
        self.demos.forget_score(new_stage=new_stage)
        self._progress.forget_returns()

    def _summary(self, run_state: str, version: int) -> dict[str, Any]:
        """Returns what the run's status is made from. `run_state` is running, stopped or finished."""
        steps_per_s, waiting = self.charts.stopwatch.rates(self.steps)
        return {
            "state": run_state,
            "revision": self.record.revision,
            "changes": self.record.changes,
            "changed_at": self._changed_at,
            "algo": self.record.config.algo.name,
            "device": self._device,
            "version": version,
            **self._progress.summary(),
            "steps_per_s": steps_per_s,
            "waiting": waiting,
            "trained_steps": self.steps,
            **self.trainer.status_fields(),
            "demos": self.demos.summary(),
            "advice": self.record.algorithm.advice,
            **self.intake.summary(),
            "receipts": len(self.receipts),
        }


class Increments:
    """What is too large to save whole in each checkpoint: the replay, and the archive of consumed segments.

    Each is a chain, to which a checkpoint adds what is new. The checkpointer's thread writes and sweeps.
    """

    def __init__(self, record: Record, objects: RunStore, replay: StoredReplay | None) -> None:
        self._objects, self._replay, self._archiving = objects, replay, record.config.archive.enabled
        self._chains = {kind: Chain(kind) for kind in ("replay", "archive")}
        self.demos = Chain("demos")  # which `Demonstrations` appends to
        self._chains |= {"demos": self.demos} if record.config.start.demos else {}
        self._consumed: list[bytes] = []
        # The oldest increment that each of the last checkpoints needs. A fallback may use any that is kept.
        self._needed: deque[int] = deque(maxlen=record.config.checkpoint.keep + 1)
        self._swept_to = 0

    def archive(self, batch: Sequence[Accepted]) -> None:
        """Keeps a batch for the archive's next increment, if the run has an archive."""
        if self._archiving:
            self._consumed += [accepted.entry.data or encode(accepted.segment) for accepted in batch]

    def continue_archive(self, newest: Bundle) -> None:
        """Makes the archive go on from its newest increment, where no checkpoint names one."""
        self._chains["archive"].restore({"newest": asdict(newest)})

    def save(self, epoch: int) -> dict[str, Any]:
        """Adds what is new to the chains, and returns how a checkpoint names them."""
        if self._consumed:
            messages = {str(n): np.frombuffer(data, np.uint8) for n, data in enumerate(self._consumed)}
            self._chains["archive"].append(messages, epoch)
            self._consumed = []
        if self._replay and (increment := self._replay.take_increment()):
            self._chains["replay"].append(increment, epoch, self._replay.head)
            self._chains["replay"].retire(self._replay.tail)
        # Without `needed`, learners that each live for only a few checkpoints would never sweep.
        return {"needed": list(self._needed), **{kind: chain.save() for kind, chain in self._chains.items()}}

    def write(self) -> None:
        """Stores the new increments. That must come before the checkpoint that names them."""
        for chain in self._chains.values():
            chain.write(self._objects)

    def sweep(self, state: dict[str, Any]) -> None:
        """Deletes the increments that no kept checkpoint needs, once the one with `state` is stored.

        Listing them costs more as the replay grows, so it is done only now and then.
        """
        oldest = min(self._needed) if len(self._needed) == self._needed.maxlen else 0
        if oldest >= self._swept_to + SWEEP_EVERY:
            found = self._objects.bundles("replay", half_written=True)
            self._objects.remove(bundle for bundle in found if bundle.number < oldest)
            self._swept_to = oldest
        self._needed.append(state["replay"]["oldest"])

    def restore(self, state: dict[str, Any]) -> None:
        """Refills the replay from its chain, leaving out a damaged increment and those before it.

        Every kept checkpoint shares the older increments, so an earlier checkpoint would fare no better.
        """
        self._chains["archive"].restore(state["archive"])
        sound: list[tuple[Bundle, int]] = []
        at_hand: dict[int, bytes] = {}
        room = KEEP_READ_BYTES
        try:
            # All are checked before any is applied, since those before a damaged one must be left out.
            for bundle, end in newest_first(self._objects, state["replay"]):
                data = self._objects.read(bundle, "tensors")
                sound.append((bundle, end))
                if (room := room - len(data)) >= 0:
                    at_hand[bundle.number] = data
        except (Missing, Corrupt) as error:
            log.warning("Part of the stored replay is damaged: %s. Going on with the steps after it.", error)
        for bundle, _ in reversed(sound):
            assert self._replay
            data = at_hand.pop(bundle.number, b"") or self._objects.read(bundle, "tensors")
            self._replay.apply_increment(load_tensors(data))
        self._chains["replay"].restore(state["replay"], sound[::-1])
        self._needed.extend([*state["needed"], state["replay"]["oldest"]])
