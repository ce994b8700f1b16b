"""One host's work on a sweep: take trials, prune them, store their results, and score the winner afresh.

All that it decides is in the store before it takes effect, so the command can be killed at any moment.
"""

import contextlib
import logging
import math
import os
import queue
import signal
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from mqrl.api.terminal import number
from mqrl.config.imports import SourceFile, read_source, source_hash
from mqrl.errors import BadInput, MqrlError, Refused, Unavailable
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Interrupted, stop_signals
from mqrl.run.catalog import latest_revision
from mqrl.run.retry import Retrier, Stopped, jitter
from mqrl.store.layout import RunStore
from mqrl.sweeps.comparing import settings_text
from mqrl.sweeps.file import SweepFile
from mqrl.sweeps.leases import Lease, Leases
from mqrl.sweeps.planning import config_of, open_sweep, require_same_code, trials_in
from mqrl.sweeps.scoring import score_afresh
from mqrl.sweeps.stored import Result, StoredSweep
from mqrl.sweeps.trial import Trial

log = logging.getLogger(__name__)

PROGRESS_EVERY_S = (10.0, 300.0)  # at first, and at last
OUTAGE_S = 5.0  # the pause after a trial could not reach Redis or the store
CONTEST_S = 0.5  # the longest pause after two hosts have tried for one trial


@dataclass(frozen=True)
class Winner:
    """The best config, with its score on fresh episodes."""

    trial: int  # the best of its seeds
    score: float | None  # the mean over its seeds
    episodes: int  # for each of them
    seeds: int  # those that finished
    config: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """Where a sweep stands when a command ends."""

    sweep: StoredSweep
    states: dict[int, str]  # by trial
    left: int  # the trials that have no result, which is 0 unless a signal came
    winner: Winner | None


def run_sweep(location: RunLocation, file: SweepFile) -> Outcome:
    """Works on a sweep until each of its trials has ended, on whichever host, or until a signal comes."""
    sweep, code = open_sweep(location, file)
    if file.settings.parallel > 1:  # the trials could not share its port
        os.environ.pop("MQRL_HTTP", None)
    host = Host(location, file, sweep, code)
    host.work()
    states = {trial: host.state_of(trial) for trial in sweep.trials}
    left = trials_in(sweep, file) - len(sweep.results)
    try:
        return Outcome(sweep, states, left, None if left else _winner(location, file, sweep))
    except Interrupted:
        raise MqrlError("Stopped while the winner was being scored. Repeat the command to go on.") from None


class Host:
    """Keeps `sweep.parallel` trials going on this machine."""

    def __init__(self, location: RunLocation, file: SweepFile, sweep: StoredSweep, code: list[SourceFile]):
        self._location, self._file, self._sweep, self._code = location, file, sweep, code
        self._leases, self._retrier = Leases(sweep), Retrier()
        self._trials: list[Trial] = []
        self._failure: Exception | None = None  # once it has one, this host takes no more trials
        self._news = queue.SimpleQueue[None]()  # unlike an Event, it may be used in a signal handler
        self._pause_s = self._leases.renew_s
        self._started_at = self._shown_at = self._rests_until = time.monotonic()

    def work(self) -> None:
        """Returns when the sweep is over or a signal has stopped its trials here."""
        sweep, count = self._sweep, trials_in(self._sweep, self._file)
        searched = (
            f"{sweep.plan.method} search of {', '.join(sweep.plan.space)}" if sweep.plan.space else "seeds"
        )
        where = f"Sweep {sweep.name!r} in {sweep.store.url}"
        log.info("%s: %s; %s of %s trials have ended.", where, searched, len(sweep.results), count)
        with self._taking_signals(), contextlib.suppress(Stopped):
            try:
                while self._retrier.retry("The store", self._turn):
                    self._show_progress()
                    with contextlib.suppress(queue.Empty):
                        self._news.get(timeout=self._pause_s)
            finally:
                self._abandon_trials()
        if self._failure:
            raise self._failure

    def state_of(self, trial: int) -> str:
        if result := self._sweep.results.get(trial):
            return result.state
        return "running" if self._leases.is_taken(trial) else "waiting"

    def _turn(self) -> bool:
        """Does all that is due, and returns whether more is to come. It may fail anywhere and be repeated."""
        self._pause_s = self._leases.renew_s
        self._leases.look()
        for trial in list(self._trials):
            self._tend(trial)
        if self._retrier.stopping or self._failure:
            if not self._trials:
                self._leases.look()
            return bool(self._trials)
        if time.monotonic() >= self._rests_until:
            self._take_trials()
        return bool(self._trials) or len(self._sweep.results) < trials_in(self._sweep, self._file)

    def _tend(self, trial: Trial) -> None:
        """Renews a trial's lease and judges it, or stores how it ended."""
        lease, leases = trial.lease, self._leases
        # Scoring can be done again, so it holds up no stop.
        if trial.has_ended or (trial.is_scoring and trial.is_interrupted):
            self._conclude(trial)
        elif leases.is_lost(lease):
            if not trial.is_interrupted:
                log.warning("Another host has taken %s over, as this one seemed to be gone.", trial.name)
                trial.interrupt()
        else:
            lease.progress.pruned = lease.progress.pruned or self._is_poor(trial)
            leases.renew(lease)
            if lease.progress.pruned and not trial.is_scoring:
                trial.prune()

    def _conclude(self, trial: Trial) -> None:
        lease, sweep = trial.lease, self._sweep
        if trial.result and not self._leases.is_lost(lease):
            sweep.write("results", lease.trial, lease.generation, asdict(trial.result))
            done = f"{len(sweep.results)} of {trials_in(sweep, self._file)}"
            log.info("%s (%s) %s", trial.name, done, _ending_text(trial.result))
        if lease.trial in sweep.results:
            self._leases.drop(lease)
        else:
            self._leases.give_up(lease)
        self._trials.remove(trial)
        if isinstance(error := trial.error, Unavailable) and not isinstance(error, Refused):
            log.warning("%s is put off. %s", trial.name, error)
            self._rests_until = time.monotonic() + OUTAGE_S
        elif isinstance(error, MqrlError):
            self._give_way(
                MqrlError(f"This host cannot go on with {trial.name}, which is left for later. {error}")
            )
        elif error:
            self._give_way(error)

    def _give_way(self, failure: Exception) -> None:
        if self._trials and not self._failure:
            log.warning("%s\nThe trials that are running go on, and no more start here.", failure)
        self._failure = self._failure or failure

    def _is_poor(self, trial: Trial) -> bool:
        config, rung = trial.lease.trial // self._sweep.plan.seeds, trial.rung
        if not (rung and self._file.settings.prune and self._sweep.plan.space):
            return self._is_pruned(config)
        from mqrl.sweeps.search import is_behind

        curves = {number: progress.curve for number, progress in self._leases.progress().items()}
        return self._is_pruned(config) or is_behind(self._sweep, config, rung, curves)

    def _is_pruned(self, config: int) -> bool:
        return self._sweep.standing(config).state == "pruned"

    def _take_trials(self) -> None:
        """Fills this host's places with the first trials that are free, orphans among them."""
        sweep, leases = self._sweep, self._leases
        for trial in range(trials_in(sweep, self._file)):
            if len(self._trials) >= self._file.settings.parallel:
                return
            config, nth = divmod(trial, sweep.plan.seeds)
            # Whoever holds a config's first trial draws its settings.
            if trial in sweep.results or leases.is_taken(trial) or (nth and config not in sweep.configs):
                continue
            try:
                require_same_code(
                    sweep, ((f.name, source_hash(read_source(f.path) or b"")) for f in self._code)
                )
                if lease := leases.take(trial):
                    self._start(lease)
                else:
                    self._pause_s = CONTEST_S * jitter()
            except BadInput as error:
                self._give_way(error)
                self._pause_s = 0
                return

    def _start(self, lease: Lease) -> None:
        sweep, config, name = self._sweep, lease.trial // self._sweep.plan.seeds, self._sweep.run(lease.trial)
        try:
            is_recorded = latest_revision(RunStore(sweep.store, name))
            if config not in sweep.configs and not is_recorded:
                sweep.write("configs", config, lease.generation, {"settings": self._draw(config)})
        except MqrlError:
            self._leases.give_up(lease)
            raise
        if is_recorded and (lease.generation == 1 or config not in sweep.configs):
            self._leases.drop(lease)
            raise BadInput(
                f"The sweep needs the name {name!r}, which another run has taken. Move that one away."
            )
        lease.progress.pruned = lease.progress.pruned or self._is_pruned(config)
        if not lease.progress.pruned:
            verb = "resumes" if is_recorded else "starts"
            log.info(
                "%s %s: %s", name, verb, settings_text(sweep.settings(lease.trial)) or "the file's config"
            )
        location, settings = (
            replace(self._location, run=name),
            partial(config_of, sweep, self._file, lease.trial),
        )
        self._trials.append(
            trial := Trial(location, sweep.plan, lease, settings, partial(self._news.put, None))
        )
        if self._retrier.stopping:
            trial.interrupt()
        trial.start()

    def _draw(self, config: int) -> dict[str, Any]:
        if not (space := self._sweep.plan.space):
            return {}
        from mqrl.sweeps.search import propose  # repeating a config needs no Optuna

        return propose(self._sweep, config, self._file.configs_in(space))

    def _abandon_trials(self) -> None:
        """Stops the trials that an error or an outage has left. Their leases lapse."""
        for trial in self._trials:
            if not trial.is_interrupted:
                trial.interrupt()
        while not all(trial.has_ended or trial.is_scoring for trial in self._trials):
            time.sleep(0.05)

    def _show_progress(self) -> None:
        now, (first_s, last_s) = time.monotonic(), PROGRESS_EVERY_S
        if now >= self._shown_at + min(max(first_s, (now - self._started_at) / 20), last_s):
            self._shown_at = now
            for trial in self._trials:
                log.info("[%s] %s", trial.name, trial.progress_text)
            if not self._trials and now > self._rests_until + OUTAGE_S:
                others = ", ".join(map(self._sweep.run, sorted(self._sweep.leases)))
                log.info("Waiting for other hosts, which have %s.", others)

    @contextlib.contextmanager
    def _taking_signals(self) -> Iterator[None]:
        def pass_on(signal_number: int, _: object) -> None:
            self._retrier.stop()
            for trial in self._trials:
                trial.interrupt(signal_number)
            self._news.put(None)

        with contextlib.ExitStack() as restoring:
            for own in stop_signals():
                restoring.callback(signal.signal, own, signal.signal(own, pass_on))
            yield


def _winner(location: RunLocation, file: SweepFile, sweep: StoredSweep) -> Winner | None:
    """Returns the best config that finished, if any did. Its fresh scores are played once, and stored."""
    config, results = sweep.ranking()[0], sweep.results
    if sweep.standing(config).state != "finished":
        return None
    finished = [trial for trial in sweep.trials_of(config) if results[trial].state == "finished"]
    for trial in finished:
        if trial not in sweep.rescores:
            log.info("Scoring %s on fresh episodes.", sweep.run(trial))
            sweep.write(
                "rescores", trial, 0, score_afresh(replace(location, run=sweep.run(trial)), results[trial])
            )
    scores = [own for trial in finished if (own := sweep.rescores[trial]["score"]) is not None]

    def merit(trial: int) -> float:
        return -math.inf if (score := results[trial].score) is None else sweep.plan.sign * score

    best = max(finished, key=merit)
    episodes, table = sweep.rescores[best]["episodes"], config_of(sweep, file, best)
    return Winner(best, fmean(scores) if scores else None, episodes, len(finished), table)


def _ending_text(result: Result) -> str:
    if result.state == "failed":
        return f"failed. {result.problem}"
    if result.state == "pruned" and not result.steps:
        return "is left out, as its config was pruned."
    how = "finished" if result.state == "finished" else "was pruned"
    return f"{how} after {result.steps:,} steps, and scores {number(result.score)}."
