"""The evaluator's scores, and the version `best`, which is a copy of the one with the highest score.

Each score names its task, and only those of one task are ever compared. Where a function is given no task, it
takes the present one from the run's record.
"""

import contextlib
from collections.abc import Container
from typing import Any

from mqrl.broker.versions import Version
from mqrl.errors import Corrupt, MqrlError
from mqrl.run.catalog import read_raw_record
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore, to_json, write_copy

JUDGED_EPISODES = 20  # the fewest on which an evaluator may say that the target is met

SHIP_SAMPLING = "Ship it with sampled actions: policy.act(obs, deterministic=False), or mqrl export --sample."


def best(objects: RunStore, task: str | None = None) -> tuple[Bundle, dict[str, Any]] | None:
    """Returns `best` and its score. It is the promoted or highest scoring version; of equals, the newest."""
    kept = _kept(objects)
    task = present_task(objects) if kept and task is None else task
    return _leader([pair for pair in kept if _task_of(pair[1]) == task])


def best_score(objects: RunStore, task: str | None = None) -> dict[str, Any]:
    """Returns the score of `best`, which is empty if there is none."""
    return leader[1] if (leader := best(objects, task)) else {}


def best_mean(objects: RunStore, task: str | None = None) -> float | None:
    return best_score(objects, task).get("mean")


def judged_mean(objects: RunStore, task: str) -> float | None:
    """Returns the best version's score, if it rests on enough episodes to end a run."""
    leader = best(objects, task)
    return leader[1]["mean"] if leader and len(leader[1]["returns"]) >= JUDGED_EPISODES else None


def retire_best(objects: RunStore, task: str) -> list[int]:
    """Turns the best version of each task before this one into a pinned version. Returns their numbers."""
    earlier, pinned = [pair for pair in _kept(objects) if _task_of(pair[1]) != task], []
    for other in {_task_of(score) for _, score in earlier}:
        leader = _leader([pair for pair in earlier if _task_of(pair[1]) == other])
        assert leader
        with contextlib.suppress(Missing, Corrupt):  # another process has just retired it, or it is of no use
            parts = {part: objects.read(leader[0], part) for part in PARTS["pins"]}
            write_copy(objects, Bundle.of("pins", leader[0].number, leader[0].epoch, parts), parts)
            pinned.append(leader[0].number)
    objects.remove(bundle for bundle, _ in earlier)
    return sorted(pinned)


def record_score(objects: RunStore, version: Version, parts: dict[str, bytes], score: dict[str, Any]) -> bool:
    """Stores a version's score, and returns whether that makes it the new `best`.

    `best` gets a copy of the bytes, so no retention can race with it.
    """
    objects.write_json("scores", version.number, version.bundle.epoch, score)
    leader = best(objects, _task_of(score))
    reign, bar = _standing(leader[1]) if leader else (0, [])
    if leader and bar > _standing(score)[1]:
        if not _yields_to(objects, leader[1], score):
            return False
        reign += 1
    if not (leader and leader[0].stem == version.bundle.stem):
        _replace_best(objects, version.bundle, parts, {**score, "reign": reign})
    return True


def make_best(objects: RunStore, bundle: Bundle, parts: dict[str, bytes]) -> None:
    """Makes a version `best` by a person's choice, until a later one scores as much as any has so far."""
    task = present_task(objects)
    retire_best(objects, task)
    for _ in range(5):  # an evaluator may be replacing `best` at this moment
        leader = best(objects, task)
        if leader and leader[0].stem == bundle.stem:
            return
        reign, bar = _standing(leader[1]) if leader else (0, [])
        score = scores(objects, {bundle.number}).get(bundle.number, {"mean": None, "returns": []})
        bar = max(bar, _standing(score)[1])
        objects.remove(b for b in objects.bundles("best", half_written=True) if b.stem == bundle.stem)
        promotion = {
            "version": bundle.number,
            "reign": reign + 1,
            "bar": bar[0] if len(bar) == 1 else bar or None,
        }
        _replace_best(objects, bundle, parts, {**score, **promotion, "task": task})
    raise MqrlError(f"The evaluator kept replacing version {bundle.number} as the best. Try again.")


def scores(objects: RunStore, numbers: Container[int]) -> dict[int, dict[str, Any]]:
    """Returns the scores that these versions have on the present task."""
    found, task = {}, present_task(objects)
    for bundle in objects.bundles("scores"):
        with contextlib.suppress(Missing, Corrupt):
            if bundle.number in numbers and _task_of(score := objects.read_json(bundle, "score")) == task:
                found[bundle.number] = score
    return found


def present_task(objects: RunStore) -> str:
    return raw.task if (raw := read_raw_record(objects)) else ""


def _task_of(score: dict[str, Any]) -> str:
    return str(score.get("task", ""))


def _kept(objects: RunStore) -> list[tuple[Bundle, dict[str, Any]]]:
    """Returns every copy under `best`, of any task, with its score."""
    kept = []
    for bundle in objects.bundles("best"):
        with contextlib.suppress(Missing, Corrupt):
            kept.append((bundle, objects.read_json(bundle, "score")))
    return kept


def _leader(kept: list[tuple[Bundle, dict[str, Any]]]) -> tuple[Bundle, dict[str, Any]] | None:
    return max(kept, key=lambda pair: (*_standing(pair[1]), pair[0].number), default=None)


def _standing(score: dict[str, Any]) -> tuple[int, list[float]]:
    """Returns what copies are ranked by: their `reign`, and then the score that a rival must reach.

    A new reign begins when a version becomes `best` without the highest score, so a later reign beats any
    score. Under `eval.metric`, a score's `merit` stands in for its mean.
    """
    bar = score.get("bar", score.get("merit", score["mean"]))
    return score.get("reign", 0), [] if bar is None else bar if isinstance(bar, list) else [bar]


def _replace_best(objects: RunStore, bundle: Bundle, parts: dict[str, bytes], score: dict[str, Any]) -> None:
    """Writes a new copy under `best`, and removes all of its task but the one that then ranks highest."""
    parts = {**parts, "score": to_json(score)}
    write_copy(objects, Bundle.of("best", bundle.number, bundle.epoch, parts), parts)
    found, kept = objects.bundles("best"), _kept(objects)
    if winner := _leader([pair for pair in kept if _task_of(pair[1]) == _task_of(score)]):
        spared = {winner[0].stem, *(b.stem for b, other in kept if _task_of(other) != _task_of(score))}
        objects.remove(b for b in found if b.stem not in spared)


def _yields_to(objects: RunStore, leading: dict[str, Any], score: dict[str, Any]) -> bool:
    """Returns whether the present `best` is replaced by a lower score, on which the target can be judged.

    Otherwise a lucky score of too few episodes, from before a resume, would hide every such score from the
    learner. A version that was promoted, or that leads by `eval.metric`, is replaced only by one that meets
    the target.
    """
    chosen = "bar" in leading or "merit" in leading
    if not (chosen or len(leading["returns"]) < JUDGED_EPISODES) or len(score["returns"]) < JUDGED_EPISODES:
        return False
    from mqrl.run.record import read_record  # pydantic and NumPy, which `mqrl status` does without

    record = read_record(objects)
    target = record.config.stop.target_return if record and record.config.judged else None
    return target is not None and (not chosen or score["mean"] >= target)
