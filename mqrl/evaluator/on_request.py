"""Plays one version for `mqrl eval`. In a process of its own, the environment may print, crash or hang."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from mqrl.acting.evaluation import Score
from mqrl.algorithms import names_where
from mqrl.config.validation import validate
from mqrl.envs.batch import EnvBatch, Misbehaved
from mqrl.envs.ids import needs_extra
from mqrl.envs.make import make_batch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput
from mqrl.evaluator.scoring import Scorer, is_yardstick
from mqrl.evaluator.video import Video, cannot_render
from mqrl.multiagent.contest import Contestant, Result, score_of
from mqrl.multiagent.league import rating_gap
from mqrl.run.record import Record, open_run, require_same_spaces
from mqrl.run.retry import Retrier
from mqrl.run.stored.versions import load_version
from mqrl.run.watchdog import Watchdog
from mqrl.store import open_store
from mqrl.wire.tensors import Tensors


def answer(orders: dict[str, Any], retrier: Retrier) -> dict[str, Any]:
    objects, record = open_run(open_store(orders["store"]), orders["run"])
    record = with_simulations(record, orders["simulations"])
    version, tensors = load_version(objects, orders["version"])
    rival: str | Tensors | None = orders["against"]
    match: dict[str, Any] = {"against": rival}
    if isinstance(rival, str) and not is_yardstick(rival):
        if not (rival.isdecimal() or rival in ("latest", "best", "champion")):
            raise BadInput(f"--against is a version, random, perfect or rollouts:N, not {rival[:40]!r}.")
        match["against"], rival = load_version(objects, rival)
    watchdog = Watchdog(record.config.collector.step_timeout_s)
    scorer = Evaluation(record, tensors, rival, orders["policy"], orders["slot"], watchdog, retrier)
    # First, because it is the likelier to fail.
    video = scorer.film(Path(orders["video"])) if orders["video"] else None
    if not orders["episodes"]:
        return {"video": video}
    score, results = scorer.score(orders["episodes"])
    points = [result.points for result in results]
    counts = {name: points.count(value) for name, value in (("wins", 1), ("draws", 0.5), ("losses", 0))}
    return {
        "version": version,
        "episodes": len(score.returns),
        "mean": score.mean,
        "interval": score.interval,
        "returns": score.returns,
        "lengths": score.lengths,
        "cut": score.cut,
        "policies": None if rival else _by_policy(record, results),
        "match": {**match, **counts, "score": np.mean(points), "elo": rating_gap(points)} if rival else None,
        "video": video,
    }


def with_simulations(record: Record, simulations: str | None) -> Record:
    if simulations is None:
        return record
    if "simulations" not in (settings := type(algo := record.config.algo)).model_fields:
        others = names_where(lambda other: "simulations" in other.Settings.model_fields)
        raise BadInput(f"--simulations is for {others}, and {algo.name} does not search.")
    algo = validate(settings, {**algo.model_dump(), "simulations": simulations}, "--")
    return replace(record, config=record.config.model_copy(update={"algo": algo}))


@dataclass(frozen=True)
class Evaluation:
    record: Record
    tensors: Tensors
    rival: str | Tensors | None  # a yardstick's name, or another version
    policy: str | None
    slot: int
    watchdog: Watchdog
    retrier: Retrier

    def score(self, episodes: int) -> tuple[Score, list[Result]]:
        with self._environments(min(episodes, self.record.config.collector.envs)) as envs:
            return self._play(envs, episodes, lambda: self.retrier.sleep(0))

    def film(self, file: Path) -> dict[str, Any]:
        """The first seed's episode, in a copy of its own: rendering must not change the score."""
        with closing(Video(file)) as video, self._environments(1, render=True) as envs:

            def shoot() -> None:
                self.retrier.sleep(0)
                video.add(_picture(envs), envs.metadata.get("render_fps"))

            score, _ = self._play(envs, 1, shoot)
        return {"frames": video.frames, "return": score.mean}

    def _play(
        self, envs: EnvBatch | MultiAgentBatch, episodes: int, on_step: Callable[[], None]
    ) -> tuple[Score, list[Result]]:
        scorer = Scorer(self.record, envs, on_step)
        if not self.record.mapping:
            return _finite(scorer.score(self.tensors, episodes)), []
        rival: Contestant | None
        if isinstance(self.rival, dict):
            ours, rival = scorer.rivals(self.tensors, self.rival)
        else:
            ours = scorer.version(self.tensors)
            rival = scorer.yardstick(self.rival) if self.rival else None
        results = [result for own in scorer.rounds(ours, rival, episodes, self.policy) for result in own]
        return _finite(score_of(results)), results

    @contextmanager
    def _environments(self, count: int, *, render: bool = False) -> Iterator[EnvBatch | MultiAgentBatch]:
        with self.watchdog.watching():
            try:
                envs = make_batch(
                    self.record.config, count, self.slot, render=render, on_progress=self.watchdog.progress
                )
            except (BadInput, TypeError) as error:
                if render and "render_mode" in str(error):
                    raise cannot_render("it takes no render_mode") from None
                raise
            with closing(envs):
                envs.reset(0)
                require_same_spaces(self.record, envs.spec)
                yield envs


def _by_policy(record: Record, results: list[Result]) -> dict[str, float | None] | None:
    means = {}
    for name, entry in record.mapping.items():
        returns = [own for r in results if (own := r.episode.mean_return(entry.agents)) is not None]
        means[name] = float(np.mean(returns)) if returns and np.isfinite(returns).all() else None
    return means if any(means) else None


def _picture(envs: EnvBatch | MultiAgentBatch) -> Any:
    try:
        return envs.render()
    except NotImplementedError:
        raise cannot_render("it has no render()") from None
    except gym.error.DependencyNotInstalled:
        raise needs_extra("Drawing this environment", "video") from None


def _finite(score: Score) -> Score:
    if not np.isfinite(score.returns).all():
        raise Misbehaved("A reward was not finite, so there is no score. `mqrl check` may find where.")
    return score
