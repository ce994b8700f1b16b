"""Finding and fetching versions: by the version key, by number, and `best`."""

from dataclasses import replace
from typing import Any

from mqrl.broker.connection import Broker
from mqrl.broker.versions import Version, cached_part
from mqrl.errors import BadInput, Corrupt, MqrlError
from mqrl.run.epochs import owned
from mqrl.run.record import read_record
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore, sha256, to_json
from mqrl.wire.tensors import Tensors, load_tensors

JUDGED_EPISODES = 20  # the fewest on which an evaluator may say that the target is met


def fetch_part(broker: Broker, objects: RunStore, version: Version, part: str) -> bytes:
    """From the cache or else the store, with its hash checked. Raises Missing or Corrupt."""
    data = cached_part(broker, version, part)
    if data is not None and sha256(data) == version.bundle.hashes[part]:
        return data
    return objects.read(version.bundle, part)


def load_version(objects: RunStore, wanted: int | str) -> tuple[int, Tensors]:
    """The number and all the tensors of `latest`, `best` or a numbered version, from the store alone."""
    failure: MqrlError | None = None
    for _ in range(5):  # a live run's retention may remove it between the listing and the read
        bundle = _find(objects, str(wanted).strip().lower())
        try:
            parts = [load_tensors(objects.read(bundle, part)) for part in PARTS["versions"]]
        except Missing as error:
            failure = error
        except Corrupt as error:
            raise Corrupt(f"Version {bundle.number} is damaged: {error}. Choose another version.") from None
        else:
            return bundle.number, {name: array for part in parts for name, array in part.items()}
    raise MqrlError(f"Version {wanted} kept vanishing while it was read: {failure}")


def best(objects: RunStore) -> tuple[Bundle, dict[str, Any]] | None:
    """The kept version with the highest score; of equals, the newest."""
    scored = []
    for bundle in objects.bundles("best"):
        try:
            scored.append((bundle, objects.read_json(bundle, "score")))
        except (Missing, Corrupt):
            continue
    return max(scored, key=lambda pair: (pair[1]["mean"], pair[0].number), default=None)


def judged_mean(objects: RunStore) -> float | None:
    """The best version's score, if it rests on enough episodes to end a run."""
    leader = best(objects)
    return leader[1]["mean"] if leader and len(leader[1]["returns"]) >= JUDGED_EPISODES else None


def record_score(objects: RunStore, version: Version, parts: dict[str, bytes], score: dict[str, Any]) -> bool:
    """True if it is the new best. `best` has a copy of the bytes, so no retention can race with it."""
    objects.write_json("scores", version.number, version.bundle.epoch, score)
    leader = best(objects)
    if leader and leader[1]["mean"] > score["mean"] and not _gives_way(objects, leader[1], score):
        return False
    parts = {**parts, "score": to_json(score)}
    if leader and leader[0].stem == version.bundle.stem:
        return True
    beaten = objects.bundles("best", half_written=True)
    kept = replace(
        version.bundle, kind="best", hashes={**version.bundle.hashes, "score": sha256(parts["score"])}
    )
    objects.write(kept, parts)
    objects.remove(bundle for bundle in beaten if bundle.number < kept.number)
    return True


def _gives_way(objects: RunStore, leading: dict[str, Any], score: dict[str, Any]) -> bool:
    """A lucky score of too few episodes, from before a resume, would hide every verdict from the learner."""
    if not len(leading["returns"]) < JUDGED_EPISODES <= len(score["returns"]):
        return False
    record = read_record(objects)
    return bool(record and record.config.replay and record.config.stop.target_return is not None)


def _find(objects: RunStore, wanted: str) -> Bundle:
    if wanted == "best":
        if leader := best(objects):
            return leader[0]
        raise BadInput(
            f"The run {objects.run!r} has no best version, as no evaluator has scored one. Use latest."
        )
    if wanted != "latest" and not (wanted.isdecimal() and len(wanted) < 19):
        raise BadInput(f"A version is a number, latest or best, not {wanted[:40]!r}.")
    if not (stored := owned(objects, "versions")):
        raise BadInput(f"The run {objects.run!r} has no version yet. Train it first.")
    if wanted == "latest":
        return stored[-1]
    by_number = {bundle.number: bundle for bundle in [*objects.bundles("best"), *stored]}
    if int(wanted) not in by_number:
        kept = ", ".join(map(str, sorted(by_number)[-20:]))
        raise BadInput(f"The store does not keep version {wanted} of {objects.run!r}. It has: {kept}.")
    return by_number[int(wanted)]
