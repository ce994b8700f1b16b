import json
from signal import SIGKILL

import numpy as np
import pytest

from mqrl.run.stored.champions import champions
from mqrl.run.stored.epochs import owned
from mqrl.run.stored.increments import segments
from mqrl.run.stored.versions import load_version
from tests.chaos.checker import judge
from tests.chaos.cluster import running_cluster
from tests.chaos.duel import INFO, span_of
from tests.chaos.faults import Storm
from tests.chaos.hosts import send
from tests.chaos.rounds import crashes

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SETTINGS = {
    "env.target": "tests.chaos.duel:Duel",
    "env.info": INFO,
    "algo.name": "ppo",
    "algo.epochs": 1,
    "archive.enabled": "true",
    "collector.envs": 1,
    "collector.segment_steps": 16,
    "selfplay.enabled": "true",
    "selfplay.threshold": 0,  # so that there is a promotion at every turn
    "selfplay.max_games": 2,
    "selfplay.pool_size": 3,
    "eval.every_s": 0.3,
    "publish.keep": 2,
}


def test_through_a_storm_no_champion_changes_or_vanishes_and_each_segment_counts_once(
    tmp_path,
):
    def line():
        return cluster.objects.bundles("champions")

    def newest_played():
        pool = json.loads(cluster.command("status", "--json"))["league"]["pool"]
        return max((entry["version"] for entry in pool if entry["learner_score"] is not None), default=-1)

    with running_cluster(tmp_path, SETTINGS) as cluster:
        cluster.wait_for(lambda: len(line()) >= 2, "two champions")
        lines, storm = [line()], Storm(cluster, seed=5, losses=False)
        for faults in (7, 14):
            storm.blow(faults, 1.1)
            cluster.wait_for_progress(updates=1)
            lines.append(line())
        for host in (cluster.learners()[0], *cluster.hosts["evaluator"]):
            send(host.workers().values(), SIGKILL)
        cluster.wait_for(lambda: len(line()) >= len(lines[-1]) + 2, "champions after the storm")
        # On S3, the learner looks for champions only every few seconds.
        cluster.wait_for(lambda: newest_played() > lines[-1][-1].number, "a game against one of them")
        cluster.wait_for_progress(updates=5)
        evidence = cluster.finish(lambda objects: [span_of(segment) for segment in segments(objects)])
        last, league = line(), json.loads(cluster.command("status", "--json"))["league"]
        opponents = np.concatenate([segment["outcomes"][:, 0] for segment in segments(cluster.objects)])
        kept = {bundle.number for bundle in owned(cluster.objects, "versions")}
        numbers = [load_version(cluster.objects, bundle.number)[0] for bundle in champions(cluster.objects)]

    assert judge(evidence).problems == crashes(cluster) == []
    assert all(last[: len(earlier)] == earlier for earlier in lines)  # a bundle names its hashes
    assert numbers[0] not in kept
    assert set(opponents) <= set(numbers)
    assert opponents[-1] in numbers[len(lines[-1]) - 2 :]
    assert [entry["version"] for entry in league["pool"]] == numbers[-20:]
