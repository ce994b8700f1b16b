from signal import SIGKILL, SIGSTOP

import pytest

from mqrl.run.stored.epochs import owned
from tests.chaos.checker import judge
from tests.chaos.cluster import PROCESS_COPIES, THROUGH_THE_STORE, running_cluster
from tests.chaos.faults import COPY_FAULTS, LOSS_FAULTS
from tests.chaos.hosts import send
from tests.chaos.intruders import INTRUSIONS
from tests.chaos.rounds import play_round
from tests.support.servers import find_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FAULTS, GAP_S = 30, 1.1


@pytest.mark.parametrize(
    ("server", "seed", "settings"),
    [("redis", 1, {}), ("valkey", 2, THROUGH_THE_STORE | PROCESS_COPIES)],
    ids=["redis", "valkey"],
)
def test_kills_freezes_cuts_and_intruders_lose_nothing_and_count_nothing_twice(
    tmp_path, server, seed, settings
):
    played = play_round(
        tmp_path, seed, FAULTS, GAP_S, losses=False, settings=settings, binary=find_server(server)
    )

    assert played.problems == []
    assert played.verdict.missing_steps == played.evidence.ledger["lost"] == 0
    assert played.faults.keys() >= {*INTRUSIONS, *(COPY_FAULTS if settings else ())}


def test_loss_faults_cost_only_what_they_destroyed_and_the_ledger_counts_it(tmp_path):
    played = play_round(tmp_path, 3, FAULTS, GAP_S, losses=True, settings={}, binary=find_server("redis"))

    assert played.problems == []
    assert played.faults.keys() & set(LOSS_FAULTS)


def test_each_loss_fault_does_lose_steps_and_a_living_collector_makes_the_count_exact(tmp_path):
    def lose_by(fault):
        """The learner is frozen first, so that what the fault destroys is nowhere else."""
        learner, excused = cluster.learners()[0].workers().values(), len(cluster.excused)
        send(learner, SIGSTOP)
        before = len(cluster.witness.accepted)
        cluster.wait_for(lambda: len(cluster.witness.accepted) >= before + 3, "three more segments")
        fault()
        send(learner, SIGKILL)
        assert len(cluster.excused) > excused
        cluster.wait_for_progress(updates=3)

    def wait_for_new_checkpoints():
        older = owned(cluster.objects, "checkpoints")
        cluster.wait_for(
            lambda: not any(c in older for c in owned(cluster.objects, "checkpoints")), "checkpoints"
        )

    settings = {**THROUGH_THE_STORE, "queue.max_mb": 64}
    with running_cluster(tmp_path, settings, roles=["learner", "collector"]) as cluster:
        wait_for_new_checkpoints()
        lose_by(cluster.corrupt_newest_checkpoint)
        lose_by(lambda: cluster.fail_over(behind_s=0.5))
        lose_by(cluster.wipe_redis)
        evidence = cluster.finish()
    verdict = judge(evidence)

    assert verdict.problems == []
    assert evidence.ledger["lost"] == verdict.missing_steps > 0


def judge_after_one_kill(folder, trainer, settings, checkpoints):
    settings = {"algo.name": f"tests.chaos.trainers:{trainer}", "queue.max_mb": 64, **settings}
    with running_cluster(folder, settings, roles=["learner", "collector"]) as cluster:
        cluster.wait_for(lambda: len(owned(cluster.objects, "checkpoints")) >= checkpoints, "checkpoints")
        send(cluster.learners()[0].workers().values(), SIGKILL)
        cluster.wait_for_progress(updates=1)
        return judge(cluster.finish())


def test_the_checker_catches_a_learner_that_trims_past_its_checkpoint(tmp_path):
    verdict = judge_after_one_kill(tmp_path, "TrimsPastTheCheckpoint", {"checkpoint.every_s": 3600}, 0)

    assert verdict.vanished
    assert not verdict.twice


def test_the_checker_catches_a_checkpoint_whose_cursor_is_behind_its_weights(tmp_path):
    verdict = judge_after_one_kill(tmp_path, "SavesAStaleCursor", {}, 3)

    assert verdict.twice
    assert not verdict.vanished
