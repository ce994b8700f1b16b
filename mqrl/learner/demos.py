"""The learner's part in demonstrations: gathering a controller's, and having the trainer learn from them.

A run with a controller is first `playing`, while each segment is an update that only keeps it. One more
update is the `cloning`, and from then on they are `learned`. A data set is cloned before the first version.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from mqrl.errors import MqrlError
from mqrl.learner.intake import Accepted
from mqrl.run.demos.steps import block_steps
from mqrl.run.stored import demos as stored
from mqrl.run.stored.increments import Chain
from mqrl.run.worker import Job
from mqrl.training.gpu.transfer import Parts
from mqrl.training.interface import IMITATION_ROUNDS, Trainable
from mqrl.wire.demonstrations import EPISODES_LEFT, MARK, STEPS_KEPT
from mqrl.wire.segment import decode, encode
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)


class Demonstrations:
    """What has been demonstrated, and how far the trainer has come with it. Without any, `state` is None."""

    def __init__(self, job: Job, trainer: Trainable, chain: Chain) -> None:
        self._record, self._objects, self._retrier = job.record, job.objects, job.retrier
        self._start, self._trainer, self._chain = job.config.start, trainer, chain
        self.state = "playing" if self._start.controller else "cloning" if self._start.demos else None
        self.updates = 0  # that went by until they were learned
        self._totals, self._rounds = stored.Totals(), 0
        self._played: list[bytes] = []  # until the trainer has them
        self._saved = 0  # how many of those are in the chain
        self._is_loaded = False

    @property
    def pending(self) -> bool:
        """Whether the policy has yet to learn from them, and so is not to be played or scored."""
        return self.state in ("playing", "cloning")

    @property
    def unlearned(self) -> bool:
        """Whether it has steps that the policy has yet to learn from. No limit ends the run before that."""
        return self.pending and self._totals.steps > 0

    @property
    def charts(self) -> dict[str, float]:
        return {} if (score := self._totals.return_mean) is None else {"demos/return": score}

    def summary(self) -> dict[str, Any] | None:
        """Returns its part of the run's status."""
        totals = self._totals
        counts = {"episodes": totals.episodes, "steps": totals.steps, "return_mean": totals.return_mean}
        return {"state": self.state, **counts} if self.state else None

    def accepts(self, segment: Tensors) -> bool:
        """Returns False for a demonstration that is too late, or another segment that is too early."""
        return (MARK in segment) == (self.state == "playing")

    def mark(self, weights: Parts) -> Parts:
        """Returns a version's parts, with what they must tell collectors."""
        if not (self._start.controller and (self.pending or self._record.config.offline)):
            return weights
        left = self._start.demo_episodes - self._totals.episodes
        left = left if self.state == "playing" else 0 if self.state == "cloning" else -1
        told = {EPISODES_LEFT: np.array(left), STEPS_KEPT: np.array(self._totals.steps)}
        return {**weights, "acting": {**weights["acting"], **told}}

    def keep(self, accepted: Accepted, *, scores: bool) -> None:
        """Takes a segment of the controller's. It `scores` if it was played in the present task."""
        self._played.append(accepted.entry.data or encode(accepted.segment))
        self._totals.add(accepted.segment.arrays, scores=scores)
        if self._totals.episodes >= self._start.demo_episodes:
            self.state = "cloning"

    def learn(self, updates: int) -> Mapping[str, Any]:
        """Has the trainer learn from them all, in rounds between which the learner may stop and save."""
        self.state = "cloning"  # also where a limit has cut the controller's play short
        if not self._is_loaded:
            self._load(is_new=not self._rounds)
        log.info("Learning from the demonstrations: %s.", self._totals)
        while True:
            numbers = self._trainer.imitate(self._rounds)
            self._rounds += 1
            if self._rounds == IMITATION_ROUNDS:
                self.state, self.updates = "learned", updates
                return numbers
            self._retrier.sleep(0)

    def start_afresh(self) -> None:
        """Learns from a data set, in a run that has neither a checkpoint nor a trained version."""
        if self.state == "cloning":
            self._find_chain()
            self.learn(0)

    def salvage(self, weights: Tensors) -> None:
        """Takes up the store's demonstrations, if the version that the run goes on from has learned them."""
        if self.state and weights.get(EPISODES_LEFT, -1) < 0:
            self._find_chain()
            self.state = "learned"
            self._load(is_new=False)

    def save(self, epoch: int) -> dict[str, Any]:
        """Adds the controller's new segments to the chain, and returns its part of a checkpoint."""
        if unsaved := self._played[self._saved :]:
            stored.append(self._chain, unsaved, epoch, self._totals.rows)
        self._played = self._played if self.pending else []
        self._saved = len(self._played)
        counts = {"updates": self.updates, "rounds": self._rounds, "totals": asdict(self._totals)}
        return {"demonstrations": {"state": self.state, **counts}} if self.state else {}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        if not self.state:
            return
        saved = checkpoint["demonstrations"]
        self.state, self.updates, self._rounds = saved["state"], saved["updates"], saved["rounds"]
        self._totals = stored.Totals(**saved["totals"])
        self._chain.restore(checkpoint[stored.KIND])
        if self.pending:
            self._played = list(self._stored()[0])
            self._saved = len(self._played)
        elif self._trainer.replay:
            self._load(is_new=False)

    def forget_score(self, *, new_stage: bool = False) -> None:
        """Forgets the demonstrator's returns, since the task or its stage has changed.

        A controller plays the first stage. Logs are of the task itself, which a curriculum leads up to.
        """
        if self._start.controller or not new_stage:
            self._totals.scored, self._totals.returns = 0, 0.0

    def _load(self, *, is_new: bool) -> None:
        """Gives the trainer all the demonstrations. It counts new ones into its statistics."""
        messages: Iterable[bytes]
        messages, rows = (self._played, self._totals.rows) if self._played else self._stored()
        loaded, group, given, size = stored.Totals(), list[Tensors](), 0, block_steps(self._record.spec)
        self._trainer.expect_demonstrations(rows)
        for message in itertools.chain(messages, [b""]):
            if message:
                group.append(decode(message).arrays)
                loaded.add(group[-1])
            if loaded.steps - given >= (size if message else 1):  # a few steps would give a poor first scale
                self._trainer.add_demonstrations(group, is_new)
                group, given = [], loaded.steps
        if not loaded.steps and (self.pending or self._record.config.offline):
            raise MqrlError(
                f"The demonstrations of the run {self._objects.run!r} are gone from its demos/ folder. "
                "Restore that, or record the run again under another --run."
            )
        if not self._totals.steps:  # no checkpoint has counted them
            self._totals = loaded
            if self._record.task:
                self.forget_score()
        self._is_loaded = True

    def _find_chain(self) -> None:
        found = self._retrier.retry("The store", lambda: self._objects.bundles(stored.KIND))
        self._chain.restore({"newest": asdict(found[-1]) if found else None})

    def _stored(self) -> tuple[Iterator[bytes], int]:
        """Returns the chain's encoded segments, which are read as they are needed, and its observations."""
        retry, newest = self._retrier.retry, self._chain.save()["newest"]
        bundles, rows = retry("The store", lambda: stored.increments(self._objects, newest))

        def each() -> Iterator[bytes]:
            for bundle in bundles:
                self._retrier.sleep(0)
                yield from retry("The store", partial(stored.messages_in, self._objects, bundle))

        return each(), rows
