"""The learner's loop, over a trainer that behaves as a GPU does."""

import pytest
import torch

from mqrl.errors import BadInput
from tests.support.rig import BATCH, SEGMENT, Recorder


class Overlapping(Recorder):
    def __init__(self):
        super().__init__()
        self.waits = []  # (the update that was waited for, the updates handed over by then)

    def weights_later(self):
        update, weights = self.updates, self.weights()
        return lambda: self.waits.append((update, self.updates)) or weights


@pytest.mark.parametrize(("every", "waits"), [(1, [(1, 2), (2, 3), (3, 3)]), (2, [(2, 3)])])
def test_a_version_is_waited_for_only_once_the_next_update_is_under_way(new_rig, every, waits):
    rig = new_rig({"publish.every_updates": every})
    learner, sender = rig.learner(Overlapping()), rig.sender()
    rig.wait(lambda _: rig.published)
    learner.awake.clear()
    for _ in range(3 * BATCH // SEGMENT):
        sender.push(0)
    learner.awake.set()
    rig.wait(lambda _: rig.published[-1][1] == waits[-1][0])
    assert learner.trainer.waits == waits
    assert [update for _, update in rig.published] == [0, *(update for update, _ in waits)]
    assert rig.fetch(rig.version(), "rest")["updates"] == waits[-1][0]


def test_a_learner_that_stops_while_it_owes_a_version_saves_its_last_weights(new_rig):
    rig = new_rig({"stop.steps": BATCH})
    learner = rig.learner(Overlapping())
    rig.sender().send(BATCH // SEGMENT)
    learner.join()
    assert rig.saved()["updates"] == rig.version().update == rig.fetch(rig.version(), "rest")["updates"] == 1


def test_a_full_gpu_ends_the_learner_with_an_error_that_is_not_restarted(new_rig):
    def overflow():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    rig, trainer = new_rig(), Recorder()
    trainer.before_update = overflow
    learner, sender = rig.learner(trainer), rig.sender()
    rig.wait(lambda _: rig.published)
    for _ in range(BATCH // SEGMENT):
        sender.push(0)
    with pytest.raises(BadInput, match=f"Lower algo.batch_steps from {BATCH}"):
        learner.join()
