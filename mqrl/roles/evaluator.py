"""The evaluator: now and then, plays the newest version on fixed seeds, and keeps the best."""

import json
import logging
import math
import time
from contextlib import ExitStack, closing, suppress

from mqrl.acting.evaluation import Score, play
from mqrl.broker.versions import Version, announce_best
from mqrl.broker.view import look
from mqrl.envs.batch import EnvBatch
from mqrl.envs.make import make_batch
from mqrl.errors import Corrupt
from mqrl.roles.equipment import make_actor
from mqrl.roles.guest import lowest_spare_slot
from mqrl.roles.watchdog import Watchdog
from mqrl.roles.worker import Job, Outcome, Presence
from mqrl.run.events import Row, write_events
from mqrl.run.record import require_same_spaces
from mqrl.run.versions import fetch_part, record_score
from mqrl.store import Missing
from mqrl.store.layout import PARTS, RunStore
from mqrl.wire.tensors import load_tensors

log = logging.getLogger(__name__)

MAX_CORE_SHARE = 0.1  # so that long episodes do not slow the training beside it
JUDGE_CORE_SHARE = 0.5  # when the run goes on until it says that the target is met
MIN_PAUSE_SHARE, LONG_PAUSE_S = 0.01, 600.0  # of its age, up to this: every score stays in the store


def run(job: Job) -> Outcome:
    # Its slot gives its environments their `index`.
    with Presence(job, "evaluator", lowest_spare_slot(job.config)) as presence, ExitStack() as resources:
        return Evaluator(job, presence, resources).watch()


class Evaluator:
    def __init__(self, job: Job, presence: Presence, resources: ExitStack) -> None:
        self.job, self.presence, self.resources = job, presence, resources
        self.watchdog = Watchdog(job.config.collector.step_timeout_s)
        self.actor = make_actor(job.record, objects=job.objects, long_lived=True)
        self.target = job.config.stop.target_return if job.config.replay else None
        self.met_by = -1
        self.envs: EnvBatch | None = None
        self.charted_steps: int | None = None

    def watch(self) -> Outcome:
        job, every_s = self.job, self.job.config.eval.every_s
        started, scored, due = time.monotonic(), None, time.monotonic() + every_s
        while True:
            self.presence.state = "waiting"
            self.presence.check()
            view = job.patience.retry("Redis", lambda: look(job.broker))
            if int(view.state.get("revision", 0)) > job.record.revision:
                return Outcome.AGAIN
            finished, version = view.finished(job.record.revision), view.version
            if self.met_by >= 0:  # nothing may replace the version that met the target as `best`
                if finished:
                    return Outcome.FINISHED
                job.patience.retry("Redis", lambda: announce_best(job.broker, self.met_by))
            elif version and version.update != scored and (finished or time.monotonic() >= due):
                steps = json.loads(view.state["summary"])["trained_steps"]
                cpu_s = time.process_time()
                if self._score(version, steps) or finished:
                    share = MAX_CORE_SHARE if self.target is None else JUDGE_CORE_SHARE
                    rest_s = (time.process_time() - cpu_s) * (1 / share - 1)
                    aged_s = min(MIN_PAUSE_SHARE * (time.monotonic() - started), LONG_PAUSE_S)
                    scored, due = version.update, time.monotonic() + max(every_s, rest_s, aged_s)
            elif finished:
                return Outcome.FINISHED
            job.patience.sleep(0 if finished else min(0.1, every_s))

    def _score(self, version: Version, steps: int) -> bool:
        job, retry = self.job, self.job.patience.retry
        try:
            parts = retry(
                "Fetching",
                lambda: {p: fetch_part(job.broker, job.objects, version, p) for p in PARTS["versions"]},
            )
        except (Missing, Corrupt):
            return False
        self.presence.state, self.presence.version = "evaluating", version.number
        self.actor.load(load_tensors(parts["acting"]))
        score = self._play()
        if not math.isfinite(score.mean):
            log.warning("Version %d has no score: a reward was not finite.", version.number)
            return True
        result = {"version": version.number, "steps": steps, "mean": score.mean, "returns": score.returns}
        is_best = retry("The store", lambda: record_score(job.objects, version, parts, result))
        if self.target is not None:
            self.met_by = version.number if score.mean >= self.target else -1
            retry("Redis", lambda: announce_best(job.broker, version.number))
        row = Row(step=steps, time=time.time(), scalars={"eval/return": score.mean})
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

    def _play(self) -> Score:
        job, settings = self.job, self.job.config.eval
        with self.watchdog.watching():
            if self.envs is None:
                count, slot = min(settings.episodes, job.config.collector.envs), self.presence.member.slot
                self.envs = make_batch(job.config, count, slot, on_progress=self.watchdog.progress)
                self.resources.enter_context(closing(self.envs))
                self.envs.reset(0)
                require_same_spaces(job.record, self.envs.spec)
                job.on_working()
            return play(
                self.envs, self.actor, settings.episodes, settings.max_steps, lambda: job.patience.sleep(0)
            )


def _steps_scored_before(objects: RunStore, version: Version) -> int:
    for bundle in reversed(objects.bundles("scores")):
        with suppress(Missing, Corrupt):
            if bundle.number < version.number:
                return int(objects.read_json(bundle, "score")["steps"])
    return -1
