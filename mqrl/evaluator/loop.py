"""The evaluator's loop: it scores the newest version now and then, keeps the best, and picks champions."""

import json
import logging
import math
import os
import time
from contextlib import ExitStack, closing, suppress
from functools import cached_property

from mqrl.broker.versions import Version, announce_best
from mqrl.broker.view import View, read_view
from mqrl.errors import Corrupt
from mqrl.evaluator.gate import Gate
from mqrl.evaluator.scoring import Scorer
from mqrl.run.actors import check_envs, make_envs, scoring_copies
from mqrl.run.pacing import evaluation_pause_s
from mqrl.run.stored.best import record_score
from mqrl.run.stored.events import Row, write_events
from mqrl.run.stored.versions import fetch_whole
from mqrl.run.watchdog import Watchdog
from mqrl.run.worker import Heartbeat, Job, Outcome, lowest_spare_slot
from mqrl.store import Missing
from mqrl.store.layout import RunStore
from mqrl.training.host import usage
from mqrl.wire.tensors import load_tensors

log = logging.getLogger(__name__)

MAX_CORE_SHARE = 0.1  # so that long episodes do not slow the training beside it
JUDGE_CORE_SHARE = 0.5  # when the run waits for it to name a champion, or to say that the target is met
# Every score stays in the store, so pauses grow to this share of the evaluator's age, and up to this long.
MIN_PAUSE_SHARE, LONG_PAUSE_S = 0.01, 600.0


def run(job: Job) -> Outcome:
    """Runs an evaluator until the run ends or its record changes."""
    # Its slot gives its environments their `index`.
    with Heartbeat(job, "evaluator", lowest_spare_slot(job.config)) as heartbeat, ExitStack() as resources:
        return Evaluator(job, heartbeat, resources).watch()


class Evaluator:
    """The state of one evaluator. It makes its environments only once there is a version to score."""

    def __init__(self, job: Job, heartbeat: Heartbeat, resources: ExitStack) -> None:
        self.job, self.heartbeat, self.resources = job, heartbeat, resources
        self.watchdog = Watchdog(job.config.collector.step_timeout_s)
        self.target = job.config.stop.target_return if job.config.judged else None
        self.met_by = -1  # the version that met the target
        self.charted_steps: int | None = None

    def watch(self) -> Outcome:
        """Scores each new version when one is due, and rests in between so that training keeps its cores."""
        job, every_s = self.job, self.job.config.eval.every_s
        pause_s = evaluation_pause_s(job.objects.store, job.config)
        gating = job.config.selfplay.enabled  # then collectors are waiting for a first champion
        started, scored, due = time.monotonic(), None, time.monotonic() + (0 if gating else every_s)
        while True:
            self.heartbeat.state = "waiting"
            self.heartbeat.check()
            view = job.retrier.retry("Redis", lambda: read_view(job.broker))
            if job.is_outdated(view):
                return Outcome.AGAIN
            finished, version = view.finished(job.record.revision), _version_of_task(view, job.record.task)
            if self.met_by >= 0:  # nothing may replace the version that met the target as `best`
                if finished:
                    return Outcome.FINISHED
                job.retrier.retry("Redis", lambda: announce_best(job.broker, self.met_by))
            elif version and version.update != scored and (finished or time.monotonic() >= due):
                steps = json.loads(view.state["summary"])["trained_steps"]
                cpu_s = self._cpu_s()
                if self._score(version, steps) or finished:
                    share = MAX_CORE_SHARE if self.target is None and not gating else JUDGE_CORE_SHARE
                    rest_s = max(self._cpu_s() - cpu_s, 0) * (1 / share - 1)
                    aged_s = min(MIN_PAUSE_SHARE * (time.monotonic() - started), LONG_PAUSE_S)
                    scored, due = version.update, time.monotonic() + max(pause_s, rest_s, aged_s)
            elif finished:
                return Outcome.FINISHED
            job.retrier.sleep(0 if finished else min(0.1, every_s))

    def _cpu_s(self) -> float:
        """Returns the CPU time that it has used so far, with any processes of its copies."""
        return (
            usage(os.getpid()).cpu_s if self.job.config.collector.vector == "process" else time.process_time()
        )

    def _score(self, version: Version, steps: int) -> bool:
        """Plays a version, and stores and announces its score. Returns False if it could not be fetched."""
        job, retry = self.job, self.job.retrier.retry
        try:
            parts = retry("Fetching", lambda: fetch_whole(job.broker, job.objects, version))
        except (Missing, Corrupt):
            return False
        self.heartbeat.state, self.heartbeat.version = "evaluating", version.number
        with self.watchdog.watching():
            charts = self.gate.judge(version.number, parts) if job.config.selfplay.enabled else {}
            score = self.scorer.score(load_tensors(parts["acting"]), job.config.eval.episodes)
        if not math.isfinite(score.mean):
            log.warning("Version %d has no score: a reward was not finite.", version.number)
            return True
        result = {"version": version.number, "steps": steps, "mean": score.mean, "returns": score.returns}
        result["task"] = job.record.task
        is_best = retry("The store", lambda: record_score(job.objects, version, parts, result))
        if self.target is not None:
            self.met_by = version.number if score.mean >= self.target else -1
        if is_best or self.target is not None:
            retry("Redis", lambda: announce_best(job.broker, version.number))
        row = Row(step=steps, time=time.time(), scalars={"eval/return": score.mean, **charts})
        # A resumed learner publishes the weights that it ended with again, under a new number.
        if self.charted_steps is None:
            self.charted_steps = retry("The store", lambda: _steps_scored_before(job.objects, version))
        if steps > self.charted_steps:
            retry("The store", lambda: write_events(job.objects, "evaluator", version.number, [row]))
            self.charted_steps = steps
        log.info(
            "Version %d scores %.5g%s.", version.number, score.mean, ", the best so far" if is_best else ""
        )
        return True

    @cached_property
    def gate(self) -> Gate:
        return Gate(self.job, self.scorer)

    @cached_property
    def scorer(self) -> Scorer:
        job, config, slot = self.job, self.job.config, self.heartbeat.member.slot
        most = max(config.eval.episodes, config.selfplay.max_games // 2 if config.selfplay.enabled else 0)
        envs = make_envs(
            job.record, scoring_copies(job.record, most, capped=True), slot, self.watchdog.progress
        )
        self.resources.enter_context(closing(envs))
        check_envs(job.record, envs)
        job.on_working()
        return Scorer(job.record, envs, lambda: job.retrier.sleep(0), job.objects)


def _version_of_task(view: View, task: str) -> Version | None:
    """Returns the newest version, if it was trained on the present task.

    A version has one score, so one from before the task changed must keep the score that it had.
    """
    if not (view.version and task):
        return view.version
    summary = json.loads(view.state["summary"])
    return (
        view.version if summary.get("task") == task and view.version.number >= summary["task_from"] else None
    )


def _steps_scored_before(objects: RunStore, version: Version) -> int:
    """Returns the trained steps of the last version that was scored before this one, or -1."""
    for bundle in reversed(objects.bundles("scores")):
        with suppress(Missing, Corrupt):
            if bundle.number < version.number:
                return int(objects.read_json(bundle, "score")["steps"])
    return -1
