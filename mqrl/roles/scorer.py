"""Plays one version for `mqrl eval`. In a process of its own, the environment may print, crash or hang."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.evaluation import Score, play
from mqrl.envs.batch import EnvBatch, Misbehaved
from mqrl.envs.ids import needs_extra
from mqrl.envs.make import make_batch
from mqrl.errors import BadInput
from mqrl.roles.equipment import make_actor
from mqrl.roles.video import Video, cannot_render
from mqrl.roles.watchdog import Watchdog
from mqrl.run.patience import Patience
from mqrl.run.record import Record, open_run, require_same_spaces
from mqrl.run.versions import load_version
from mqrl.store import open_store


def answer(orders: dict[str, Any], patience: Patience) -> dict[str, Any]:
    objects, record = open_run(open_store(orders["store"]), orders["run"])
    version, tensors = load_version(objects, orders["version"])
    actor = make_actor(record)
    actor.load(tensors)
    scorer = Scorer(record, actor, orders["slot"], Watchdog(record.config.collector.step_timeout_s), patience)
    # First, because it is the likelier to fail.
    video = scorer.film(Path(orders["video"])) if orders["video"] else None
    score = scorer.score(orders["episodes"])
    return {
        "version": version,
        "episodes": len(score.returns),
        "mean": score.mean,
        "interval": score.interval,
        "returns": score.returns,
        "lengths": score.lengths,
        "cut": score.cut,
        "video": video,
    }


@dataclass(frozen=True)
class Scorer:
    record: Record
    actor: Actor
    slot: int
    watchdog: Watchdog
    patience: Patience

    def score(self, episodes: int) -> Score:
        config = self.record.config
        with self._environments(min(episodes, config.collector.envs)) as envs:
            score = play(envs, self.actor, episodes, config.eval.max_steps, lambda: self.patience.sleep(0))
        return _finite(score)

    def film(self, file: Path) -> dict[str, Any]:
        """The first seed's episode, in a copy of its own: rendering must not change the score."""
        with closing(Video(file)) as video, self._environments(1, render=True) as envs:

            def shoot() -> None:
                self.patience.sleep(0)
                video.add(_picture(envs), envs.metadata.get("render_fps"))

            score = play(envs, self.actor, 1, self.record.config.eval.max_steps, shoot)
        return {"frames": video.frames, "return": _finite(score).mean}

    @contextmanager
    def _environments(self, count: int, *, render: bool = False) -> Iterator[EnvBatch]:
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


def _picture(envs: EnvBatch) -> Any:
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
