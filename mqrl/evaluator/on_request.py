"""Scores one version for `mqrl eval` and `mqrl.evaluate`, and records a video of it.

It runs in a process of its own, where the environment may print, crash or hang.
"""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from mqrl.acting.evaluation import FIRST_SEED, Score
from mqrl.algorithms import names_where
from mqrl.config.validation import validate
from mqrl.envs.batch import EnvBatch, Misbehaved
from mqrl.envs.ids import needs_extra
from mqrl.envs.make import make_batch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput, MqrlError
from mqrl.evaluator.ranking import Ranking
from mqrl.evaluator.scoring import Scorer, is_baseline
from mqrl.multiagent.league import rating_gap
from mqrl.multiagent.matches import MatchResult, Player, score_of
from mqrl.run.actors import check_envs, make_envs, scoring_copies
from mqrl.run.record import Record, open_run
from mqrl.run.retry import Retrier
from mqrl.run.stored.best import SHIP_SAMPLING, best_score, scores
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.code import ready_to_play
from mqrl.run.stored.versions import load_version
from mqrl.run.watchdog import Watchdog
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from mqrl.wire.tensors import Tensors


def answer(request: dict[str, Any], retrier: Retrier) -> dict[str, Any]:
    """Plays what `mqrl eval` asks for, and returns the result as JSON values."""
    objects, record = open_run(open_store(request["store"]), request["run"])
    trained = with_simulations(ready_to_play(objects, record), request["simulations"])
    record = replace(trained, config=trained.config.evaluated(request["settings"]))
    version, tensors = load_version(objects, request["version"])
    opponent: str | Tensors | None = request["against"]
    match: dict[str, Any] = {"against": opponent}
    if isinstance(opponent, str) and not is_baseline(opponent):
        if not (opponent.isdecimal() or opponent in ("latest", "best", "champion")):
            raise BadInput(f"--against is a version, random, perfect or rollouts:N, not {opponent[:40]!r}.")
        match["against"], opponent = load_version(objects, opponent)
    watchdog = Watchdog(record.config.collector.step_timeout_s)
    how = request["policy"], request["sample"], FIRST_SEED if request["seed"] is None else request["seed"]
    evaluation = Evaluation(record, tensors, opponent, *how, request["slot"], watchdog, retrier)
    # First, because it is the likelier to fail.
    video = evaluation.record_video(Path(request["video"])) if request["video"] else None
    if not request["episodes"]:
        return {"video": video}
    ranking, summary, sampled = Ranking(record), _summary(objects, record), None
    with evaluation.environments(scoring_copies(record, request["episodes"], capped=False)) as envs:
        score, results = evaluation.play(envs, request["episodes"])
        if ranking.may_sample and not (opponent or request["sample"] or request["policy"]):
            own = scores(objects, {version}).get(version)
            # The last training episodes say nothing of another variant, or of a version from long before.
            is_comparable = _task(record) == _task(trained) and (
                not own or version >= summary.get("version", 0)
            )
            if "greedy_mean" in (own or best_score(objects)) or (
                is_comparable and ranking.falls_short_of_training(score, summary)
            ):
                sampled, _ = replace(evaluation, sample=True).play(envs, request["episodes"])
    known = summary.get("info", {})
    points = [result.points for result in results]
    counts = {name: points.count(value) for name, value in (("wins", 1), ("draws", 0.5), ("losses", 0))}
    if opponent:
        match |= {**counts, "score": np.mean(points), "elo": rating_gap(points)}
    return {
        "version": version,
        "episodes": len(score.returns),
        "mean": score.mean,
        "interval": score.interval,
        "returns": score.returns,
        "lengths": score.lengths,
        "info": ranking.metrics.means(score.metrics, known),
        "cut": score.cut,
        "sample": request["sample"],
        "sampled": sampled and {"mean": sampled.mean, "info": ranking.metrics.means(sampled.metrics, known)},
        "advice": SHIP_SAMPLING if sampled and ranking.is_far_better(sampled, score) else None,
        "policies": None if opponent else _by_policy(record, results),
        "match": match if opponent else None,
        "video": video,
    }


def _summary(objects: RunStore, record: Record) -> dict[str, Any]:
    """Returns the learner's last saved summary, if that is of the present task."""
    summary: dict[str, Any] = state["summary"] if (state := newest_state(objects)) else {}
    return summary if summary.get("task", "") == record.task else {}


def _task(record: Record) -> object:
    env = record.config.at_stage().env
    return env.target, env.kwargs, env.wrappers


def with_simulations(record: Record, simulations: int | str | None) -> Record:
    """Returns the record with `--simulations` in place of `algo.simulations`, if that was given."""
    if simulations is None:
        return record
    if "simulations" not in (settings := type(algo := record.config.algo)).model_fields:
        others = names_where(lambda other: "simulations" in other.Settings.model_fields)
        raise BadInput(f"--simulations is for {others}, and {algo.name} does not search.")
    algo = validate(settings, {**algo.model_dump(), "simulations": simulations}, "--")
    return replace(record, config=record.config.model_copy(update={"algo": algo}))


@dataclass(frozen=True)
class Evaluation:
    """One version, and the opponent that it is to play, if any."""

    record: Record
    tensors: Tensors
    opponent: str | Tensors | None  # a baseline's name, or another version
    policy: str | None
    sample: bool
    seed: int
    slot: int
    watchdog: Watchdog
    retrier: Retrier

    def record_video(self, file: Path) -> dict[str, Any]:
        """Records the first seed's episode in a copy of its own, so that rendering changes no score."""
        with closing(Video(file)) as video, self.environments(1, render=True) as envs:

            def add_frame() -> None:
                self.retrier.sleep(0)
                video.add(_picture(envs), envs.metadata.get("render_fps"))

            score, _ = self.play(envs, 1, add_frame)
        return {"frames": video.frames, "return": score.mean}

    def play(
        self, envs: EnvBatch | MultiAgentBatch, episodes: int, on_step: Callable[[], None] | None = None
    ) -> tuple[Score, list[MatchResult]]:
        """Returns the version's score and, with several agents, the result of each episode."""
        scorer = Scorer(self.record, envs, on_step or (lambda: self.retrier.sleep(0)))
        if not self.record.mapping:
            return _finite(scorer.score(self.tensors, episodes, self.seed, sample=self.sample)), []
        opponent: Player | None
        if isinstance(self.opponent, dict):
            ours, opponent = scorer.match_sides(self.tensors, self.opponent)
        else:
            ours = scorer.version(self.tensors, sample=self.sample)
            opponent = scorer.baseline(self.opponent) if self.opponent else None
        rounds = scorer.rounds(ours, opponent, episodes, self.policy, self.seed)
        results = [result for own in rounds for result in own]
        return _finite(score_of(results, envs.info.metrics)), results

    @contextmanager
    def environments(self, count: int, *, render: bool = False) -> Iterator[EnvBatch | MultiAgentBatch]:
        progress = self.watchdog.progress
        with self.watchdog.watching():
            try:
                if render:
                    envs = make_batch(self.record.config, count, self.slot, render=True, on_progress=progress)
                else:
                    envs = make_envs(self.record, count, self.slot, progress)
            except (BadInput, TypeError) as error:
                if render and "render_mode" in str(error):
                    raise cannot_render("it takes no render_mode") from None
                raise
            with closing(envs):
                check_envs(self.record, envs)
                yield envs


def _by_policy(record: Record, results: list[MatchResult]) -> dict[str, float | None] | None:
    """Returns each policy's mean return, or None if the run has no named policies."""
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


_ENCODING = {
    # Players want yuv420p, and that wants even sides.
    ".mp4": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-preset", "veryfast"],
    # A palette a frame, because one for the whole video would hold all its frames back.
    ".gif": ["-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"],
}
_MAX_GIF_FPS = 50  # browsers slow a faster one down to 10


def cannot_render(why: str) -> BadInput:
    return BadInput(
        f"The environment cannot be filmed: {why}. It must take `render_mode`, as must its factory, and "
        'with "rgb_array" its render() must return an array [height, width, 3]. Or leave --video out.'
    )


class Video:
    """Streams pictures through ffmpeg into an MP4 or GIF file, so that a long episode takes no memory."""

    def __init__(self, file: Path) -> None:
        try:
            import imageio_ffmpeg  # type: ignore[import-untyped]

            self._program = imageio_ffmpeg.get_ffmpeg_exe()
        except (ImportError, RuntimeError):
            raise needs_extra("--video", "video") from None
        self.frames = 0
        self._file = file
        self._encoder: subprocess.Popen[bytes] | None = None
        self._shape: tuple[int, ...] = ()

    def add(self, picture: Any, fps: Any) -> None:
        pixels = _as_rgb(picture)
        if self._encoder is None:
            self._encoder, self._shape = self._start(pixels, fps), pixels.shape
        if pixels.shape != self._shape:
            raise cannot_render(f"its pictures change in size, from {self._shape} to {pixels.shape}")
        assert self._encoder.stdin
        with suppress(BrokenPipeError):  # `close` tells why
            self._encoder.stdin.write(pixels.tobytes())
        self.frames += 1

    def close(self) -> None:
        if self._encoder:
            complaint = self._encoder.communicate()[1].decode(errors="replace").strip()
            if self._encoder.returncode:
                raise MqrlError(f"ffmpeg could not write the video: {complaint[-500:]}")

    def _start(self, pixels: np.ndarray, fps: Any) -> "subprocess.Popen[bytes]":
        rate = float(fps) if isinstance(fps, Real) and 0 < float(fps) <= 1000 else 30.0
        rate = min(rate, _MAX_GIF_FPS) if self._file.suffix == ".gif" else rate
        size = f"{pixels.shape[1]}x{pixels.shape[0]}"
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", f"{rate:g}", "-i", "-"]
        output = [*_ENCODING[self._file.suffix], f"file:{self._file}"]
        return subprocess.Popen(
            [self._program, "-y", "-loglevel", "error", *source, *output],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )


def _as_rgb(picture: Any) -> np.ndarray:
    """Returns a picture as bytes [height, width, 3]. It may also be grey, RGBA, or floats in [0, 1]."""
    if not isinstance(picture, np.ndarray):
        raise cannot_render(f"render() returned {'None' if picture is None else type(picture).__name__}")
    pixels = picture[..., None] if picture.ndim == 2 else picture
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise cannot_render(f"render() returned an array of shape {picture.shape}")
    if pixels.dtype != np.uint8:
        is_share = pixels.dtype.kind in "fb" and pixels.max() <= 1
        pixels = np.clip(pixels * (255.0 if is_share else 1.0), 0, 255).astype(np.uint8)
    return np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
