"""The evaluator's loop: it scores the newest version now and then, keeps the best, and picks champions."""

import functools
import json
import logging
import math
import os
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from mqrl.acting.evaluation import Score
from mqrl.broker.versions import Version, announce_best
from mqrl.broker.view import View, read_view
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import Corrupt
from mqrl.evaluator.gate import Gate
from mqrl.evaluator.ranking import Ranking
from mqrl.evaluator.scoring import Scorer
from mqrl.run.actors import check_envs, make_envs, scoring_copies
from mqrl.run.changes import read_edition, with_live_settings
from mqrl.run.pacing import evaluation_pause_s
from mqrl.run.stored.best import SHIP_SAMPLING, best_score, record_score
from mqrl.run.stored.events import Row, write_events
from mqrl.run.stored.versions import fetch_whole
from mqrl.run.watchdog import Watchdog
from mqrl.run.worker import Heartbeat, Job, Outcome, lowest_spare_slot
from mqrl.store import Missing
from mqrl.store.layout import RunStore
from mqrl.training.host import usage
from mqrl.wire.tensors import Tensors, load_tensors

log = logging.getLogger(__name__)

MAX_CORE_SHARE = 0.1  # so that long episodes do not slow the training beside it
JUDGE_CORE_SHARE = 0.5  # when the run waits for it to name a champion, or to say that the target is met
# Every score stays in the store, so pauses grow to this share of the evaluator's age, and up to this long.
MIN_PAUSE_SHARE, LONG_PAUSE_S = 0.01, 600.0
GREEDY_ONLY = (
    4  # evaluations after one in which sampled play proved no better, so that such trials stay cheap
)


def run(job: Job) -> Outcome:
    """Runs an evaluator until the run ends or its record changes."""
    # Its slot gives its environments their `index`.
    with Heartbeat(job, "evaluator", lowest_spare_slot(job.config)) as heartbeat, ExitStack() as resources:
        outcome = (evaluator := Evaluator(job, heartbeat, resources)).watch()
    if outcome is Outcome.FINISHED:
        score = job.retrier.retry("The store", lambda: best_score(job.objects, evaluator.job.record.task))
        if "greedy_mean" in score:
            log.info("Greedy play of the best version, %d, is far worse. %s", score["version"], SHIP_SAMPLING)
    return outcome


class Evaluator:
    """The state of one evaluator. It makes its environments only once there is a version to score."""

    def __init__(self, job: Job, heartbeat: Heartbeat, resources: ExitStack) -> None:
        self.job, self.heartbeat, self.resources = job, heartbeat, resources
        self.watchdog = Watchdog(job.config.collector.step_timeout_s)
        self.target = job.config.stop.target_return if job.config.judged else None
        self.met_by = -1  # the version that met the target
        self.charted_steps: int | None = None
        self.ranking = Ranking(job.record)
        self.greedy_only = 0  # evaluations to go before sampled play is tried again
        self.has_warned = False
        self._envs: EnvBatch | MultiAgentBatch | None = None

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
            if self._follow_changes(view):
                scored = None
            finished, version = (
                view.finished(job.record.revision),
                _version_of_task(view, self.job.record.task),
            )
            version = None if view.awaits_clone else version
            if self.met_by >= 0:  # nothing may replace the version that met the target as `best`
                if finished:
                    return Outcome.FINISHED
                job.retrier.retry("Redis", lambda: announce_best(job.broker, self.met_by))
            elif version and version.update != scored and (finished or time.monotonic() >= due):
                cpu_s = self._cpu_s()
                if self._score(version, json.loads(view.state["summary"]), is_last=finished) or finished:
                    share = MAX_CORE_SHARE if self.target is None and not gating else JUDGE_CORE_SHARE
                    rest_s = max(self._cpu_s() - cpu_s, 0) * (1 / share - 1)
                    aged_s = min(MIN_PAUSE_SHARE * (time.monotonic() - started), LONG_PAUSE_S)
                    scored, due = version.update, time.monotonic() + max(pause_s, rest_s, aged_s)
            elif finished:
                return Outcome.FINISHED
            job.retrier.sleep(0 if finished else min(0.1, every_s))

    def _follow_changes(self, view: View) -> bool:
        """Takes the learner's live settings. Returns whether they ask for a new score."""
        job, edition = self.job, (int(view.state.get("revision", 0)), int(view.state.get("changes", 0)))
        if edition <= job.record.edition:
            return False
        newer = job.retrier.retry("The store", lambda: read_edition(job.objects, edition))
        self.job = replace(job, record=with_live_settings(job.record, newer))
        target = newer.config.stop.target_return if newer.config.judged else None
        if (newer.task, target) == (job.record.task, self.target):
            return False
        self.target, self.met_by = target, -1
        if self._envs:
            self._envs.arguments.change(self.job.config.evaluated().env.kwargs)
        return newer.task != job.record.task

    def _cpu_s(self) -> float:
        """Returns the CPU time that it has used so far, with any processes of its copies."""
        return (
            usage(os.getpid()).cpu_s if self.job.config.collector.vector == "process" else time.process_time()
        )

    def _score(self, version: Version, summary: dict[str, Any], *, is_last: bool) -> bool:
        """Plays a version, and stores and announces its score. Returns False if it could not be fetched."""
        job, retry, steps = self.job, self.job.retrier.retry, summary["trained_steps"]
        try:
            parts = retry("Fetching", lambda: fetch_whole(job.broker, job.objects, version))
        except (Missing, Corrupt):
            return False
        self.heartbeat.state, self.heartbeat.version = "evaluating", version.number
        with self.watchdog.watching():
            charts = self.gate.judge(version.number, parts) if job.config.selfplay.enabled else {}
            greedy, sampled = self._play(load_tensors(parts["acting"]), summary, is_last=is_last)
        score = sampled if sampled and self.ranking.is_far_better(sampled, greedy) else greedy
        if not math.isfinite(score.mean):
            log.warning("Version %d has no score: a reward was not finite.", version.number)
            return True
        if sampled:
            self.greedy_only = 0 if score is sampled else GREEDY_ONLY
        means = functools.partial(self.ranking.metrics.means, known=summary.get("info", {}))
        result = {"version": version.number, "steps": steps, "mean": score.mean, "returns": score.returns}
        result |= {"task": job.record.task, "info": means(score.metrics), **self._merit(score)}
        result |= {} if score is greedy else {"greedy_mean": greedy.mean}
        for prefix, own in (("eval", greedy), ("eval/sampled", sampled)):
            figures = {"return": own.mean, **means(own.metrics)} if own else {}
            charts |= {f"{prefix}/{key}": value for key, value in figures.items() if abs(value) < 3e38}
        is_best = retry("The store", lambda: record_score(job.objects, version, parts, result))
        if self.target is not None:
            self.met_by = version.number if score.mean >= self.target else -1
        if is_best or self.target is not None:
            retry("Redis", lambda: announce_best(job.broker, version.number))
        row = Row(step=steps, time=time.time(), scalars=charts)
        # A resumed learner publishes the weights that it ended with again, under a new number.
        if self.charted_steps is None:
            self.charted_steps = retry("The store", lambda: _steps_scored_before(job.objects, version))
        if steps > self.charted_steps:
            retry("The store", lambda: write_events(job.objects, "evaluator", version.number, [row]))
            self.charted_steps = steps
        text = "".join(f", {key} {mean:.4g}" for key, mean in means(score.metrics).items())
        text += "" if score is greedy else f" with sampled actions ({greedy.mean:.5g} with greedy ones)"
        log.info(
            "Version %d scores %.5g%s%s.", version.number, score.mean, text, ", the best so far" * is_best
        )
        return True

    def _play(self, acting: Tensors, summary: dict[str, Any], *, is_last: bool) -> tuple[Score, Score | None]:
        """Returns the score of greedy play and, if that falls far short of training, that of sampled play."""
        episodes = self.job.config.eval.episodes
        greedy = self.scorer.score(acting, episodes)
        may_sample = (
            self.ranking.may_sample and math.isfinite(greedy.mean) and (is_last or not self.greedy_only)
        )
        self.greedy_only = max(self.greedy_only - 1, 0)
        if may_sample and self.ranking.falls_short_of_training(greedy, summary):
            return greedy, self.scorer.score(acting, episodes, sample=True)
        return greedy, None

    def _merit(self, score: Score) -> dict[str, list[float]]:
        """Returns what a stored score is ranked by, unless that is its mean."""
        settings = self.job.config.eval
        if self.ranking.lacks_metric(score) and not self.has_warned:
            self.has_warned = True
            log.warning(
                "No episode of this evaluation had a number under %r in its `info`. Until one does, the "
                "return picks `best`. `mqrl check` shows what `info` has.",
                settings.metric_key,
            )
        return {} if settings.metric == "return" else {"merit": self.ranking.merit(score)}

    @cached_property
    def gate(self) -> Gate:
        return Gate(self.job, self.scorer)

    @cached_property
    def scorer(self) -> Scorer:
        job, config, slot = self.job, self.job.config, self.heartbeat.member.slot
        most = max(config.eval.episodes, config.selfplay.max_games // 2 if config.selfplay.enabled else 0)
        record = replace(job.record, config=config.evaluated()) if config.eval.kwargs else job.record
        envs = make_envs(record, scoring_copies(record, most, capped=True), slot, self.watchdog.progress)
        self._envs = self.resources.enter_context(closing(envs))
        check_envs(record, envs)
        job.on_working()
        return Scorer(record, envs, lambda: job.retrier.sleep(0), job.objects)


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
