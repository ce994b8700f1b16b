import threading

import pytest

from mqrl.broker.queue import Credit
from mqrl.run.worker import Outcome
from tests.support.rig import BATCH, DQN, SEGMENT


def pause_updates(trainer, pause):
    update = trainer.update
    trainer.update = lambda *args: (pause(), update(*args))[1]


@pytest.mark.parametrize("collectors", [1, 16])
def test_one_collector_and_sixteen_give_the_same_samples_per_step(new_rig, collectors):
    rig = new_rig(
        {**DQN, "algo.samples_per_step": 0.75, "algo.tolerance_steps": 256, "stop.steps": 41 * BATCH}
    )
    fleet = [rig.collector() for _ in range(collectors)]
    rig.wait(lambda status: len(status["workers"]) == collectors)
    assert [worker.join() for worker in (rig.learner(), *fleet)] == [Outcome.FINISHED] * (collectors + 1)
    status = rig.status()
    replay, steps = status["replay"], status["steps"]
    assert (steps["consumed"], replay["replay_steps"], steps["dropped"]) == (41 * BATCH, 41 * BATCH, 0)
    assert (replay["gradient_steps"], replay["samples_per_step"]) == (40 * BATCH * 0.75 / 8, 0.75)


@pytest.mark.parametrize(
    ("collectors", "needed", "tolerance", "lead"),
    [(1, 1, 48, 48), (16, 16, 48, 48), (16, 1, None, 4 * BATCH), (16, 99, None, 16 * SEGMENT + BATCH)],
)
def test_collectors_lead_by_the_tolerance_or_else_by_a_segment_each(
    new_rig, collectors, needed, tolerance, lead
):
    def all_that_they_may():
        steps = 0
        while credits := [
            (s, credit) for s in senders if isinstance(credit := s.claim(needed=needed), Credit)
        ]:
            for sender, credit in credits:
                sender.push(credit.version.update)
                steps += SEGMENT
            assert steps < 1000
        return steps

    rig = new_rig(DQN | ({"algo.tolerance_steps": tolerance} if tolerance else {}))
    learner, turns = rig.learner(), threading.Semaphore(0)
    pause_updates(learner.trainer, lambda: turns.acquire(timeout=60))
    senders = [rig.sender() for _ in range(collectors)]
    try:
        senders[0].credit()
        assert all_that_they_may() == lead
        for updates in (1, 2, 3):
            turns.release()
            rig.wait_for(updates=updates)
            assert all_that_they_may() == BATCH
            assert senders[-1].claim(needed=needed) == "no_credit"
    finally:
        turns.release(100)


def test_status_says_which_side_waits(new_rig, monkeypatch):
    monkeypatch.setattr("mqrl.learner.progress.RATE_WINDOW_S", 0.3)
    rig, never = new_rig(DQN), threading.Event()
    learner = rig.learner()
    rig.sender().train(1)
    rig.wait(lambda status: status["replay"]["waiting"] == "learner")
    pause_updates(learner.trainer, lambda: never.wait(0.1))
    rig.collector()
    rig.wait(lambda status: status["updates"] > 3 and status["replay"]["waiting"] == "collectors")
    learner.stop()
    assert rig.status()["replay"]["waiting"] is None
