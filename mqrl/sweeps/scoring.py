"""A trial's score by `eval.metric`: that of its best version, at its end and again on fresh episodes."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from mqrl.acting.evaluation import FIRST_SEED
from mqrl.api.evaluating import Question, Report, report_on
from mqrl.errors import BadInput
from mqrl.fleet.location import RunLocation
from mqrl.fleet.task import edited_files
from mqrl.run.record import Record, open_run
from mqrl.run.stored.best import best_score, scores
from mqrl.store.layout import RunStore
from mqrl.sweeps.comparing import figure_of
from mqrl.sweeps.stored import Result, sign_of

FRESH_SEED = FIRST_SEED + 10**6  # beyond the episodes of any evaluator
FRESH_FACTOR, MOST_FRESH = 3, 100_000  # times `eval.episodes`


class Edited(BadInput):
    """A trial cannot be played, as its environment's code is no longer the one that it trained on."""


def with_score(result: Result, location: RunLocation, objects: RunStore, record: Record) -> Result:
    """Adds the score of the run's best version to its result.

    The last version of a finished trial must have had its chance. So it is played here if the run has no
    evaluator, or if that was killed or ran out of time.
    """
    metric, found = record.config.eval.metric, []
    if best := best_score(objects, record.task):
        own = {"mean": best["mean"], "version": best["version"], "sample": "greedy_mean" in best}
        found.append(replace(result, score=figure_of(best, metric), **own))
    if result.state == "finished" and not _is_last_scored(objects, record, result):
        report = _play(location, "latest", None, None, sample=False)
        report = _play(location, "latest", None, None, sample=True) if report.advice else report
        own = {"mean": report.mean, "version": report.version, "sample": report.sample}
        found.append(replace(result, score=_figure(report, metric), **own))
    sign = sign_of(metric)
    return max(found, key=lambda r: (r.score is not None, sign * (r.score or 0), r.mean or 0), default=result)


def score_afresh(location: RunLocation, result: Result) -> dict[str, float | None]:
    """Plays a trial's best version on episodes that had no part in choosing it."""
    settings = open_run(location.store, location.run)[1].config.eval
    episodes = min(FRESH_FACTOR * settings.episodes, MOST_FRESH)
    report = _play(location, str(result.version), episodes, FRESH_SEED, sample=result.sample)
    return {"score": _figure(report, settings.metric), "episodes": report.episodes}


def _is_last_scored(objects: RunStore, record: Record, result: Result) -> bool:
    if result.reached and record.config.judged:  # the version that met the target stays the best
        return True
    newest = scores(objects, {bundle.number for bundle in objects.bundles("scores")[-1:]})
    return any(score["steps"] >= result.steps for score in newest.values())


def _play(
    location: RunLocation, version: str, episodes: int | None, seed: int | None, *, sample: bool
) -> Report:
    record = open_run(location.store, location.run)[1]
    if edited := [file.name for file in edited_files(record) if Path(file.path).exists()]:
        raise Edited(
            f"{', '.join(edited)} changed after {location.run} began, so it would be scored on another task. "
            "Undo the edit, and repeat the command."
        )
    unused = dict.fromkeys(("policy", "against", "simulations", "video"))
    return report_on(
        location, Question(version=version, episodes=episodes, sample=sample, seed=seed, **unused), {}
    )


def _figure(report: Report, metric: str) -> float | None:
    figures = {**report.info, "return": report.mean, "length": fmean(report.lengths)}
    return figures.get(metric.removeprefix("-"))
