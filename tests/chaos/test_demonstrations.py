import json
from signal import SIGKILL

import pytest

from mqrl.run.demos.episodes import episodes_of
from mqrl.run.stored import demos
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.increments import segments
from mqrl.wire.demonstrations import MARK
from mqrl.wire.segment import decode
from tests.chaos.cluster import ROLES, running_cluster
from tests.chaos.faults import Storm
from tests.chaos.hosts import send
from tests.chaos.rounds import crashes
from tests.chaos.test_replay import SETTINGS, named, survivors
from tests.chaos.witness import Span

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EPISODES = 48


def span_of(segment):
    worker, count = named(segment["obs.0"][:1, 0])
    return Span(int(worker[0]), int(count[0]), int(count[0]) + len(segment["valid"]))


def test_through_a_storm_each_demonstrated_step_is_kept_once_and_then_learned_from(tmp_path):
    settings = {**SETTINGS, "start.demos": "tests.chaos.numbered:alternate", "start.demo_episodes": EPISODES}
    with running_cluster(tmp_path, settings, roles=ROLES[1:], env="NumberedHeld") as cluster:

        def stored_state():
            return (newest_state(cluster.objects) or {}).get("demonstrations", {}).get("state")

        cluster.wait_for(stored_state, "a checkpoint")
        assert stored_state() == "playing"
        for host in (cluster.learners()[0], cluster.hosts["collector"][0]):
            send(host.workers().values(), SIGKILL)
        (tmp_path / "go").touch()
        Storm(cluster, seed=5, losses=False).blow(4, 1.0)
        cluster.wait_for(lambda: stored_state() == "learned", "the clone")
        send(cluster.learners()[0].workers().values(), SIGKILL)
        cluster.wait_for_progress(updates=3)
        evidence = cluster.finish(lambda objects: list(segments(objects)))
        bundles, _ = demos.increments(cluster.objects, newest_state(cluster.objects)["demos"]["newest"])
        kept = [
            decode(data).arrays for bundle in bundles for data in demos.messages_in(cluster.objects, bundle)
        ]
        status, (replay, _) = json.loads(cluster.command("status", "--json")), survivors(cluster.objects)
    spans, ledger, archived = [span_of(segment) for segment in kept], evidence.ledger, evidence.trained

    assert spans == evidence.accepted[: len(kept)] == [span_of(own) for own in archived if MARK in own]
    assert all((own["choice"].ravel() == own["obs.0"][:-1, 0, 2] % 2).all() for own in kept)
    steps, episodes = sum(span.steps for span in spans), sum(int(own["terminated"].sum()) for own in kept)
    score = pytest.approx(sum(own.reward.sum() for own in episodes_of(kept) if own.terminated) / EPISODES)
    assert status["demos"] == {"state": "learned", "episodes": EPISODES, "steps": steps, "return_mean": score}
    assert episodes == EPISODES
    assert ledger["consumed"] == sum(span_of(own).steps for own in archived) == steps + len(replay.row)
    accepted = sum(span.steps for span in evidence.accepted)
    assert ledger["produced"] == ledger["consumed"] + ledger["dropped"] + ledger["queued"] == accepted
    assert crashes(cluster) == []
