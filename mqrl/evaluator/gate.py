"""The evaluator's part in self-play: a candidate plays the champion, and takes its place if it is better."""

import hashlib
import logging
from typing import Any

import numpy as np

from mqrl.acting.evaluation import FIRST_SEED
from mqrl.errors import Corrupt
from mqrl.evaluator.scoring import Scorer
from mqrl.multiagent.league import rating_gap, verdict
from mqrl.run.stored.champions import champions, newest_pool, promote
from mqrl.run.worker import Job
from mqrl.store import Missing
from mqrl.store.layout import Bundle
from mqrl.wire.tensors import Tensors, load_tensors

log = logging.getLogger(__name__)


class Gate:
    """Decides whether a version becomes the champion.

    The same weights may come under many numbers: from a learner that waits for games, or that resumed. Each
    further match would be another chance for luck. So the games' seeds follow from the weights, which gives
    even a restarted evaluator the same verdict, and the last match is not played again.
    """

    def __init__(self, job: Job, scorer: Scorer) -> None:
        self._job, self._scorer = job, scorer
        self._lost: tuple[bytes, Bundle | None] | None = None  # the last loser's digest, and to whom

    def judge(self, number: int, parts: dict[str, bytes]) -> dict[str, float]:
        """Plays a version against the champion, and promotes it if it wins. Returns the numbers to chart.

        They always include the champion's rating, since a person or a killed evaluator may have promoted one.
        """
        job, results = self._job, self._challenge(number, parts)
        charts = {"league/candidate_score": float(np.mean(results))} if results else {}
        if pool := job.retrier.retry("The store", lambda: newest_pool(job.objects, champions(job.objects))):
            charts["league/rating"] = pool[-1]["rating"]
        return charts

    def _challenge(self, number: int, parts: dict[str, bytes]) -> list[float]:
        """Plays the match, if one is due, and returns the candidate's points. The first needs no match."""
        job, candidate = self._job, load_tensors(parts["acting"])
        current, champion = job.retrier.retry("The store", lambda: _champion(job))
        digest = _digest(candidate)
        if champion and (digest == _digest(champion) or (digest, current) == self._lost):
            return []
        passed, results = self._play(candidate, champion, digest) if champion else (True, [])

        def store_champion() -> dict[str, Any] | None:
            if champions(job.objects)[-1:] != ([current] if current else []):
                return None  # a person or another evaluator has promoted one meanwhile, or this is a retry
            return promote(job.objects, number, parts, rating_gap(results), games=len(results))

        if not passed:
            self._lost = (digest, current)
        elif entry := job.retrier.retry("The store", store_champion):
            how = f", with {np.mean(results):.0%} of {len(results)} games" if results else ""
            log.info("Version %d is the champion%s. Its rating is %.0f.", number, how, entry["rating"])
        return results

    def _play(self, candidate: Tensors, champion: Tensors, digest: bytes) -> tuple[bool, list[float]]:
        """Plays until the verdict is clear. Returns whether the candidate passed, and its points."""
        settings, results = self._job.config.selfplay, list[float]()
        sides = self._scorer.match_sides(candidate, champion)
        seed = FIRST_SEED + int.from_bytes(digest) % 2**29
        for played in self._scorer.rounds(*sides, settings.max_games, None, seed):
            results += [result.points for result in played]
            if (passed := verdict(results, settings.max_games, settings.threshold)) is not None:
                break
        return bool(passed), results


def _champion(job: Job) -> tuple[Bundle | None, Tensors | None]:
    """Returns the champion's bundle, if there is one, and its acting weights, unless they are damaged."""
    if not (line := champions(job.objects)):
        return None, None
    try:
        return line[-1], load_tensors(job.objects.read(line[-1], "acting"))
    except (Missing, Corrupt) as error:
        log.warning("The champion is damaged: %s. The candidate takes its place.", error)
        return line[-1], None


def _digest(acting: Tensors) -> bytes:
    """Returns a hash of a version's network, leaving out its exploration values."""
    arrays = [acting[name].tobytes() for name in sorted(acting) if "orders." not in name]
    return hashlib.sha256(b"".join(arrays)).digest()
