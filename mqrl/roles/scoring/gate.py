"""The evaluator's part in self-play: a candidate plays the champion, and takes its place if it is better."""

import logging
from typing import Any

import numpy as np

from mqrl.acting.evaluation import FIRST_SEED
from mqrl.errors import Corrupt
from mqrl.league.ratings import rating_gap, verdict
from mqrl.roles.scoring.examiner import Examiner
from mqrl.roles.worker import Job
from mqrl.run.stored.champions import champions, newest_pool, promote
from mqrl.store import Missing
from mqrl.store.layout import Bundle
from mqrl.wire.tensors import Tensors, load_tensors

log = logging.getLogger(__name__)


def gate(job: Job, examiner: Examiner, number: int, parts: dict[str, bytes]) -> dict[str, float]:
    """Returns the numbers to chart: always the rating, since a kill or a person may crown one uncharted."""
    results = _challenge(job, examiner, number, parts)
    charts = {"league/candidate_score": float(np.mean(results))} if results else {}
    if pool := job.patience.retry("The store", lambda: newest_pool(job.objects, champions(job.objects))):
        charts["league/rating"] = pool[-1]["rating"]
    return charts


def _challenge(job: Job, examiner: Examiner, number: int, parts: dict[str, bytes]) -> list[float]:
    """Returns the candidate's points. The first one has nobody to beat."""
    retry, candidate = job.patience.retry, load_tensors(parts["acting"])
    reigning, champion = retry("The store", lambda: _champion(job))
    if champion and _same_network(candidate, champion):
        return []
    passed, results = _play(job, examiner, number, candidate, champion) if champion else (True, [])

    def crown() -> dict[str, Any] | None:
        if champions(job.objects)[-1:] != ([reigning] if reigning else []):
            return None  # a person or another evaluator has crowned one meanwhile, or this is a retry
        return promote(job.objects, number, parts, rating_gap(results), games=len(results))

    if passed and (entry := retry("The store", crown)):
        how = f", with {np.mean(results):.0%} of {len(results)} games" if results else ""
        log.info("Version %d is the champion%s. Its rating is %.0f.", number, how, entry["rating"])
    return results


def _play(
    job: Job, examiner: Examiner, number: int, candidate: Tensors, champion: Tensors
) -> tuple[bool, list[float]]:
    settings, results = job.config.selfplay, list[float]()
    sides = examiner.rivals(candidate, champion)
    # Other games for each candidate, so that luck with one set of them does not repeat.
    for played in examiner.rounds(
        *sides, settings.max_games, None, FIRST_SEED + number * settings.max_games % 2**29
    ):
        results += [result.points for result in played]
        if (passed := verdict(results, settings.max_games, settings.threshold)) is not None:
            break
    return bool(passed), results


def _champion(job: Job) -> tuple[Bundle | None, Tensors | None]:
    if not (line := champions(job.objects)):
        return None, None
    try:
        return line[-1], load_tensors(job.objects.read(line[-1], "acting"))
    except (Missing, Corrupt) as error:
        log.warning("The champion is damaged: %s. The candidate takes its place.", error)
        return line[-1], None


def _same_network(a: Tensors, b: Tensors) -> bool:
    return all(np.array_equal(array, b[name]) for name, array in a.items() if "orders." not in name)
