"""Keeps a collector's copies on the run's present stage, and the collector on its live settings."""

import json

from mqrl.acting.rollout import Sampler
from mqrl.broker.view import read_view
from mqrl.config.settings import Config
from mqrl.envs.arguments import Arguments
from mqrl.run.changes import Place, read_edition, with_live_settings
from mqrl.run.demos.sampler import DemonstratingSampler
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.worker import Job


class Follower:
    """Takes up what each version says of its place in the run."""

    def __init__(self, job: Job, arguments: Arguments) -> None:
        self._job, self._record, self._arguments = job, job.record, arguments
        self._sampler: Sampler | None = None
        self._at: tuple[int, int] | None = None

    def follow(self, place: Place, sampler: Sampler) -> None:
        sampler = sampler.usual if isinstance(sampler, DemonstratingSampler) else sampler
        job, record, is_new = self._job, self._record, sampler is not self._sampler
        # Never backwards: a learner that repeats lost updates takes the newest settings before it goes on.
        if place.revision == record.revision and place.changes > record.changes:
            newer = job.retrier.retry("The store", lambda: read_edition(job.objects, place[:2]))
            record = self._record = with_live_settings(record, newer)
        if not is_new and self._at == (record.changes, place.stage):
            return
        self._sampler, self._at = sampler, (record.changes, place.stage)
        record.algorithm.apply_to_sampler(sampler)
        kwargs = record.config.at_stage(place.stage).env.kwargs
        if kwargs != self._arguments.wanted or (is_new and record.config.curriculum.stages):
            self._arguments.change(kwargs)


def starting_config(job: Job) -> Config:
    """Returns the config to build copies with, so that a late collector starts at the run's stage."""
    if not job.config.curriculum.stages:
        return job.config
    view = job.retrier.retry("Redis", lambda: read_view(job.broker))
    if "summary" in view.state:
        summary = json.loads(view.state["summary"])
    else:
        summary = (job.retrier.retry("The store", lambda: newest_state(job.objects)) or {}).get("summary", {})
    return job.config.at_stage((summary.get("curriculum") or {"stage": 1})["stage"] - 1)
